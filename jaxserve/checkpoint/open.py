"""Opens a folder's weights, whichever form they are in."""

import logging
from fnmatch import fnmatchcase
from pathlib import Path

from jaxserve.checkpoint.held_files import HeldFiles
from jaxserve.checkpoint.orbax.reader import OCDBT_MANIFEST, Converted, OrbaxArrays, is_converted
from jaxserve.checkpoint.quantization.formats import stored_tensors
from jaxserve.checkpoint.quantization.survey import settle_schemes
from jaxserve.checkpoint.tensors import DTYPES, Expected, Safetensors, Tensors, check_headers, hold_safetensors
from jaxserve.checkpoint.tied_head import untie_stored_head
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig

log = logging.getLogger("jaxserve")

Stored = Safetensors | Converted

# An index that changes no order is not read, and activations are scaled token by token, which needs no stored scale.
_UNUSED_QUANTIZATION_TENSORS = ("g_idx", "weight_shape", "input_scale", "input_zero_point")


def open_tensors(folder: Path) -> Stored:
    return Converted(folder) if is_converted(folder) else Safetensors(hold_safetensors(folder))


def reopen_tensors(files: HeldFiles) -> Tensors:
    """Takes the files that `open_tensors` opened, perhaps in another process, and does not look at their folder."""
    return OrbaxArrays(files) if OCDBT_MANIFEST in files.descriptors else Safetensors(files)


def expected_tensors(model: ModelConfig, tensors: Stored) -> dict[str, Expected]:
    expected = {name: Expected(shape) for name, shape in model.checkpoint_shapes().items()}
    shapes = model.linear_shapes()
    for module, scheme in model.weight_format.schemes.items():
        del expected[f"{module}.weight"]
        expected |= stored_tensors(module, scheme, shapes[module], tensors.headers)
    return expected


def open_checked_tensors(folder: Path, model: ModelConfig) -> tuple[Stored, ModelConfig]:
    """Checks the tensors against the model, and returns the model as they show it to be."""
    tensors = open_tensors(folder)
    model = untie_stored_head(model, tensors, folder)
    model = settle_schemes(model, tensors, folder)
    expected = expected_tensors(model, tensors)
    check_headers(folder, tensors.headers, expected)
    unused = [name for name in tensors.headers if name not in expected and not _is_ignored(name, model)]
    if model.weight_format.schemes:
        unused = [name for name in unused if not _is_blank(name, model, tensors, folder)]
    if unused:
        log.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
    return tensors, model


def _is_ignored(name: str, model: ModelConfig) -> bool:
    if name == f"{model.spec.head_module}.weight":  # A checkpoint with a tied head often stores the embedding twice.
        return True
    if name.endswith(_UNUSED_QUANTIZATION_TENSORS):
        return True
    return any(fnmatchcase(name, pattern) for pattern in model.spec.ignored_tensors)


def _is_blank(name: str, model: ModelConfig, tensors: Stored, folder: Path) -> bool:
    """Older GPTQ files have a bias of zeros for every matrix, and older symmetric ones their zero points."""
    if not name.endswith((".bias", "weight_zero_point")) or tensors.headers[name].dtype not in DTYPES:
        return False
    blank = not tensors.read(name, ()).any()
    if (
        not blank and model.weight_format.quantization != "int8"
    ):  # Its tool would apply it, where transformers does not.
        problem = f"{folder} has a {name} that is not zero, but its config.json declares no such thing"
        raise StartupError(problem, "the config.json that came with these weights")
    return blank
