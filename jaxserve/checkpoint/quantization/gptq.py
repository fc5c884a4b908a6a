"""Reads GPTQ checkpoints, as AutoGPTQ and GPTQModel write them."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from jaxserve.checkpoint.quantization.format import (
    INT32,
    GroupSize,
    MatrixShape,
    QuantFormat,
    QuantizedModule,
    SchemeLookup,
    UnsupportedQuantization,
    count_groups,
    count_words,
    parse_settings,
    unpack_words,
)
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.weight_format import QuantScheme

# Format v1 stores each zero point less one. GPTQModel subtracts this from the whole word, so a zero point of 0 borrows
# from the next field. Adding it to the whole word undoes that exactly.
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class _GptqSettings(msgspec.Struct):
    bits: int
    group_size: GroupSize = 128
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    rotation: str | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None  # Overrides, by a pattern of module names.


def read_settings(settings: dict[str, Any], head_module: str) -> SchemeLookup:
    defaults = parse_settings(settings, _GptqSettings)
    listed_modules: list[str] = []
    for names in defaults.modules_in_block_to_quantize or ():
        listed_modules += names

    def scheme_of(module: str) -> QuantScheme | None:
        if module == head_module:
            if not defaults.lm_head:
                return None
        elif listed_modules and not module.endswith(tuple(listed_modules)):
            return None
        overrides = _dynamic_overrides(defaults, module)
        if overrides is None:
            return None
        return _scheme(parse_settings(settings | overrides, _GptqSettings))

    return scheme_of


def _dynamic_overrides(settings: _GptqSettings, module: str) -> dict[str, Any] | None:
    """Returns the overrides of the first pattern that matches the module, or None if that pattern excludes it."""
    for pattern, overrides in (settings.dynamic or {}).items():
        if re.match(pattern.removeprefix("+:").removeprefix("-:"), module):
            if pattern.startswith("-:") or overrides is False:
                return None
            return overrides if isinstance(overrides, dict) else {}
    return {}


def _scheme(settings: _GptqSettings) -> QuantScheme:
    layout = settings.checkpoint_format or settings.format or "gptq"
    if settings.is_marlin_format:
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2") or settings.pack_dtype != "int32" or settings.rotation:
        rotated = ", rotated" if settings.rotation else ""
        raise UnsupportedQuantization(f"GPTQ in the format {layout}, in {settings.pack_dtype}{rotated}")
    if settings.bits not in (4, 8):
        raise UnsupportedQuantization(f"GPTQ with {settings.bits} bits")
    group_size = max(settings.group_size, 0)
    return QuantScheme(
        layout="gptq" if layout == "gptq" else "gptq_v2",
        bits=settings.bits,
        group_size=group_size,
        symmetric=settings.sym,
        act_order_id=int(settings.desc_act and group_size > 0),
    )


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    out_features, in_features = shape
    num_groups = count_groups(scheme, in_features)
    return {
        "qweight": ExpectedTensor((count_words(in_features, scheme.bits), out_features), INT32),
        "qzeros": ExpectedTensor((num_groups, count_words(out_features, scheme.bits)), INT32),
        "scales": ExpectedTensor((num_groups, out_features)),
    }


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    out_features, in_features = shape
    words = np.ascontiguousarray(tensors.read(f"{module}.qweight", ()).T)
    packed_zeros = tensors.read(f"{module}.qzeros", ())
    if scheme.layout == "gptq":
        packed_zeros = packed_zeros + np.int32(_ONE_IN_EACH_FIELD[scheme.bits])
    zeros = unpack_words(packed_zeros, scheme.bits, out_features).T
    scales = tensors.read(f"{module}.scales", ()).T.astype(np.float32)
    return QuantizedModule(lambda rows: unpack_words(words[rows], scheme.bits, in_features), scales, zeros)


FORMAT = QuantFormat(
    name="gptq",
    read_settings=read_settings,
    expected_tensors=expected_tensors,
    read_module=read_module,
    settings_file="quantize_config.json",
    group_index="g_idx",
    marker_tensors=("qweight",),
    unused_tensors=("g_idx",),  # An index that changes no order is not needed.
)
