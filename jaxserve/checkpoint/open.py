"""Opens a folder's weights, whether they are safetensors or converted, and checks them against the model."""

import logging
from pathlib import Path

from jaxserve.checkpoint.held_files import HeldFiles, hold
from jaxserve.checkpoint.kv_scales import is_attention_calibration, with_kv_scales
from jaxserve.checkpoint.orbax.reader import OCDBT_MANIFEST, ConvertedReader, OrbaxArrays, is_converted
from jaxserve.checkpoint.quantization.detect import format_of, is_unused_tensor
from jaxserve.checkpoint.quantization.format import expected_group_index
from jaxserve.checkpoint.quantization.reconcile import reconcile_schemes
from jaxserve.checkpoint.renamed import RenamedCheckpoint, with_stored_tensors
from jaxserve.checkpoint.safetensors_reader import SafetensorsReader, hold_safetensors, weight_files
from jaxserve.checkpoint.tensors import DTYPES, CheckpointReader, ExpectedTensor, TensorSource, check_headers
from jaxserve.checkpoint.tied_head import untie_stored_head
from jaxserve.checkpoint.torch_reader import TORCH_FILE, TorchReader
from jaxserve.errors import StartupError
from jaxserve.models.eagle3 import TARGET_OFFSETS
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.tensor_names import ALL_EXPERTS, for_expert

log = logging.getLogger("jaxserve")


def open_tensors(folder: Path) -> CheckpointReader:
    if is_converted(folder):
        return ConvertedReader(folder)
    return SafetensorsReader(hold_safetensors(folder))


def open_head_tensors(folder: Path) -> CheckpointReader:
    """Only an EAGLE-3 head may be in PyTorch's own format, and that is read only if there are no safetensors."""
    if not has_safetensors(folder) and (folder / TORCH_FILE).exists():
        return TorchReader(hold(folder, [TORCH_FILE]))
    return open_tensors(folder)


def has_safetensors(folder: Path) -> bool:
    return any((folder / name).exists() for name in weight_files(folder))


def reopen_tensors(files: HeldFiles) -> TensorSource:
    """Takes the files that `open_tensors` opened, perhaps in another process, and does not look at their folder."""
    if OCDBT_MANIFEST in files.descriptors:
        return OrbaxArrays(files)
    if TORCH_FILE in files.descriptors:
        return TorchReader(files)
    return SafetensorsReader(files)


def needed_tensors(model: ModelConfig, checkpoint: CheckpointReader) -> list[str]:
    """Lists every tensor that loading the model reads, by the checkpoint's names."""
    tensors = RenamedCheckpoint(checkpoint, model)
    return list(dict.fromkeys(map(tensors.stored_name, _expected_tensors(model, tensors))))


def open_for_planning(folder: Path, model: ModelConfig) -> ModelConfig:
    """Returns the model with a head of its own if the tensors show that it has one, and checks nothing else."""
    checkpoint = open_tensors(folder)
    model = with_stored_tensors(model, checkpoint.headers)
    return untie_stored_head(model, RenamedCheckpoint(checkpoint, model), folder)


def open_checked_tensors(folder: Path, model: ModelConfig) -> tuple[CheckpointReader, ModelConfig]:
    """Checks the tensors against the model, and returns the model as they show it to be."""
    checkpoint = open_tensors(folder)
    return checkpoint, check_tensors(checkpoint, model)


def check_tensors(checkpoint: CheckpointReader, model: ModelConfig) -> ModelConfig:
    """Does the same for a checkpoint that is open."""
    folder = checkpoint.files.folder
    model = with_stored_tensors(model, checkpoint.headers)
    tensors = RenamedCheckpoint(checkpoint, model)
    model = untie_stored_head(model, tensors, folder)
    model = reconcile_schemes(model, tensors, folder)
    model = with_kv_scales(model, tensors, folder)
    expected = _expected_tensors(model, tensors)
    check_headers(folder, tensors.headers, expected, tensors.display_name)
    unused = [name for name in tensors.headers if name not in expected and not _is_ignored(name, model)]
    if model.weight_format.schemes:
        unused = [name for name in unused if not _is_zero_placeholder(name, model, tensors, folder)]
    if unused:
        example = tensors.stored_name(unused[0])
        log.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), example)
    return model


def _expected_tensors(model: ModelConfig, tensors: RenamedCheckpoint) -> dict[str, ExpectedTensor]:
    """Lists every tensor that loading the model reads, by the spec's names."""
    expected = {name: ExpectedTensor(shape) for name, shape in model.checkpoint_shapes().items()}
    eagle = model.spec.eagle
    if eagle and eagle.target_offsets:
        expected[eagle.target_offsets] = expected[eagle.target_offsets]._replace(dtypes=("I64", "I32"))
    if eagle and eagle.borrows_head:
        del expected[f"{model.spec.head_module}.weight"]
    shapes = model.linear_shapes()
    for module, scheme in model.weight_format.schemes.items():
        quant_format = format_of(model, scheme)
        expected.pop(f"{module}.weight", None)
        quantised = quant_format.expected_tensors(for_expert(module, 0), scheme, shapes[module], tensors.headers)
        expected |= {f"{module}.{name}": tensor for name, tensor in quantised.items()}
        if scheme.act_order_id:
            _, in_features = shapes[module]
            expected[f"{module}.{quant_format.group_index}"] = expected_group_index(in_features)

    expert_modules = model.expert_modules()
    for name in [name for name in expected if ALL_EXPERTS in name]:
        module, _, field = name.rpartition(".")
        expected |= dict.fromkeys([f"{member}.{field}" for member in expert_modules[module]], expected.pop(name))
    return expected


def _is_ignored(name: str, model: ModelConfig) -> bool:
    if name == f"{model.spec.head_module}.weight":  # A checkpoint with a tied head often stores the embedding twice.
        return True
    if model.spec.eagle and name == TARGET_OFFSETS:  # A head with the whole vocabulary may store offsets of zero.
        return True
    return is_unused_tensor(name) or is_attention_calibration(name)


def _is_zero_placeholder(name: str, model: ModelConfig, tensors: CheckpointReader, folder: Path) -> bool:
    """Older GPTQ files have a bias of zeros for every module, and older symmetric files have zero points of 0.

    If such a tensor is not zero, the quantisation tool would apply it and transformers would not, so that is an error.
    """
    if not name.endswith((".bias", "weight_zero_point")) or tensors.headers[name].dtype not in DTYPES:
        return False
    is_zero = not tensors.read(name, ()).any()
    is_stored_quantised = any(scheme.layout != "float" for scheme in model.weight_format.schemes.values())
    if not is_zero and is_stored_quantised:
        problem = f"{folder} has a {name} that is not zero, but its config.json declares no such thing"
        raise StartupError(problem, "the config.json that came with these weights")
    return is_zero
