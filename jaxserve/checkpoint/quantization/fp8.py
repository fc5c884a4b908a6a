"""Reads checkpoints whose method is "fp8": e4m3 weights, with a scale for each module, each row or each block."""

from collections.abc import Mapping
from typing import Any

import msgspec

from jaxserve.checkpoint.quantization.format import (
    BlockShape,
    MatrixShape,
    QuantFormat,
    QuantizedModule,
    SchemeLookup,
    UnsupportedQuantization,
    expected_scales,
    is_listed,
    parse_settings,
    read_scales,
)
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.weight_format import QuantScheme


class _Fp8Settings(msgspec.Struct):
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    weight_block_size: BlockShape | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"


def read_settings(settings: dict[str, Any], head_module: str) -> SchemeLookup:
    fp8 = parse_settings(settings, _Fp8Settings)
    if fp8.fmt != "e4m3":
        raise UnsupportedQuantization(f"fp8 with the fmt {fp8.fmt}")
    if fp8.expert_dtype != "fp8":
        raise UnsupportedQuantization(f"fp8 with the expert_dtype {fp8.expert_dtype}")
    block_rows, group_size = fp8.weight_block_size or (1, 0)
    scheme = QuantScheme(
        "plain", bits=8, group_size=group_size, floating=True, block_rows=block_rows, quantizes_activations=True
    )
    skipped_names = [head_module, *(fp8.ignored_layers or ()), *(fp8.modules_to_not_convert or ())]
    return lambda module: None if is_listed(module, skipped_names) else scheme


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    return {"weight": ExpectedTensor(shape, ("F8_E4M3",)), "weight_scale": expected_scales(scheme, shape)}


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    scales = read_scales(tensors, module, scheme, shape)
    weight = tensors.read(f"{module}.weight", ())
    return QuantizedModule(lambda rows: weight[rows], scales, zeros=None)


FORMAT = QuantFormat(
    name="fp8",
    read_settings=read_settings,
    expected_tensors=expected_tensors,
    read_module=read_module,
    marker_tensors=("weight_scale",),
    unused_tensors=("input_scale", "activation_scale"),  # Activations are scaled token by token.
)
