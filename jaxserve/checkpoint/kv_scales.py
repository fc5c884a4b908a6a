"""Reads the scales that a checkpoint was calibrated with for an fp8 KV cache."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from jaxserve.checkpoint.tensors import FLOATS, CheckpointReader, TensorHeader
from jaxserve.errors import StartupError
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.model_config import ModelConfig

log = logging.getLogger("jaxserve")

# Where the tools put the scales of keys and of values, within an attention module. Early ones had one for both.
_SCALE_NAMES = (
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale", "kv_scale"),
)
# Tools also store scales for 8-bit queries and weights of the softmax, and zero points that symmetry makes zero.
_UNUSED_NAMES = (".q_scale", ".prob_scale", ".k_zero_point", ".v_zero_point", ".q_zero_point")


def is_kv_scale(name: str) -> bool:
    return any(name.endswith((f".{key}", f".{value}")) for key, value in _SCALE_NAMES)


def is_attention_calibration(name: str) -> bool:
    """Returns whether this tensor is for 8-bit attention, so that a server may well have no use for it."""
    return is_kv_scale(name) or name.endswith(_UNUSED_NAMES)


def with_kv_scales(model: ModelConfig, tensors: CheckpointReader, folder: Path) -> ModelConfig:
    """Returns the model with the scales of each layer that has them, if its KV cache is in fp8."""
    if not model.kv_format.fp8:
        return model
    scales = {}
    unread = {name for name in tensors.headers if is_kv_scale(name)}
    for prefix, block in model.spec.blocks():
        if not isinstance(block.body, AttentionSpec):
            continue
        names = _find_names(block.body, tensors.headers, folder)
        if names:
            key_name, value_name = names
            scales[prefix] = _read_scale(tensors, key_name, folder), _read_scale(tensors, value_name, folder)
            unread -= set(names)
    if unread:
        log.warning("the fp8 KV cache does not use %d of the checkpoint's scales, such as %s", len(unread), min(unread))
    return replace(model, kv_format=replace(model.kv_format, scales=scales))


def _find_names(attention: AttentionSpec, headers: Mapping[str, TensorHeader], folder: Path) -> list[str] | None:
    module = attention.output.modules[0].name.rpartition(".")[0]
    for suffixes in _SCALE_NAMES:
        names = [f"{module}.{suffix}" for suffix in suffixes]
        missing = [name for name in names if name not in headers]
        if not missing:
            return names
        if len(missing) < len(names):
            raise StartupError(f"{folder} lacks the tensor {missing[0]}", "download the checkpoint again")
    return None


def _read_scale(tensors: CheckpointReader, name: str, folder: Path) -> float:
    """Of a scale for each head, this takes the largest. fp8 is floating point, so the other heads lose only range."""
    fix = "another calibration, or --kv-cache-dtype with the model's own type, such as bfloat16"
    header = tensors.headers[name]
    if header.dtype not in FLOATS or not math.prod(header.shape):
        raise StartupError(f"{name} in {folder} is {header.dtype} of the shape {list(header.shape)}, not a scale", fix)
    scale = float(tensors.read(name, ()).astype("float32").max())
    if not 0 < scale < math.inf:
        raise StartupError(f"{name} in {folder} is {scale}, but a scale must be a positive number", fix)
    return scale
