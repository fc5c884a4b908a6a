"""Opens a folder's weights, whether they are safetensors or converted, and checks them against the model."""

import logging
from fnmatch import fnmatchcase
from pathlib import Path

from jaxserve.checkpoint.held_files import HeldFiles
from jaxserve.checkpoint.kv_scales import is_attention_calibration, with_kv_scales
from jaxserve.checkpoint.orbax.reader import OCDBT_MANIFEST, ConvertedReader, OrbaxArrays, is_converted
from jaxserve.checkpoint.quantization.detect import format_of, is_unused_tensor
from jaxserve.checkpoint.quantization.format import expected_group_index
from jaxserve.checkpoint.quantization.reconcile import reconcile_schemes
from jaxserve.checkpoint.safetensors_reader import SafetensorsReader, hold_safetensors
from jaxserve.checkpoint.tensors import DTYPES, CheckpointReader, ExpectedTensor, TensorSource, check_headers
from jaxserve.checkpoint.tied_head import untie_stored_head
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig

log = logging.getLogger("jaxserve")


def open_tensors(folder: Path) -> CheckpointReader:
    if is_converted(folder):
        return ConvertedReader(folder)
    return SafetensorsReader(hold_safetensors(folder))


def reopen_tensors(files: HeldFiles) -> TensorSource:
    """Takes the files that `open_tensors` opened, perhaps in another process, and does not look at their folder."""
    if OCDBT_MANIFEST in files.descriptors:
        return OrbaxArrays(files)
    return SafetensorsReader(files)


def expected_tensors(model: ModelConfig, tensors: CheckpointReader) -> dict[str, ExpectedTensor]:
    """Lists every tensor that loading the model reads."""
    expected = {name: ExpectedTensor(shape) for name, shape in model.checkpoint_shapes().items()}
    shapes = model.linear_shapes()
    for module, scheme in model.weight_format.schemes.items():
        quant_format = format_of(model)
        del expected[f"{module}.weight"]
        for name, tensor in quant_format.expected_tensors(module, scheme, shapes[module], tensors.headers).items():
            expected[f"{module}.{name}"] = tensor
        if scheme.act_order_id:
            _, in_features = shapes[module]
            expected[f"{module}.{quant_format.group_index}"] = expected_group_index(in_features)
    return expected


def open_checked_tensors(folder: Path, model: ModelConfig) -> tuple[CheckpointReader, ModelConfig]:
    """Checks the tensors against the model, and returns the model as they show it to be."""
    tensors = open_tensors(folder)
    model = untie_stored_head(model, tensors, folder)
    model = reconcile_schemes(model, tensors, folder)
    model = with_kv_scales(model, tensors, folder)
    expected = expected_tensors(model, tensors)
    check_headers(folder, tensors.headers, expected)
    unused = [name for name in tensors.headers if name not in expected and not _is_ignored(name, model)]
    if model.weight_format.schemes:
        unused = [name for name in unused if not _is_zero_placeholder(name, model, tensors, folder)]
    if unused:
        log.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
    return tensors, model


def _is_ignored(name: str, model: ModelConfig) -> bool:
    if name == f"{model.spec.head_module}.weight":  # A checkpoint with a tied head often stores the embedding twice.
        return True
    if is_unused_tensor(name) or is_attention_calibration(name):
        return True
    return any(fnmatchcase(name, pattern) for pattern in model.spec.ignored_tensors)


def _is_zero_placeholder(name: str, model: ModelConfig, tensors: CheckpointReader, folder: Path) -> bool:
    """Older GPTQ files have a bias of zeros for every module, and older symmetric files have zero points of 0.

    If such a tensor is not zero, the quantisation tool would apply it and transformers would not, so that is an error.
    """
    if not name.endswith((".bias", "weight_zero_point")) or tensors.headers[name].dtype not in DTYPES:
        return False
    is_zero = not tensors.read(name, ()).any()
    if not is_zero and model.weight_format.quantization != "int8":
        problem = f"{folder} has a {name} that is not zero, but its config.json declares no such thing"
        raise StartupError(problem, "the config.json that came with these weights")
    return is_zero
