"""Reads AutoFP8 checkpoints: e4m3 weights, with one scale for a module or one for each row."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from jaxserve.checkpoint.quantization.format import (
    MatrixShape,
    QuantFormat,
    QuantizedModule,
    SchemeLookup,
    UnsupportedQuantization,
    parse_settings,
)
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.weight_format import QuantScheme


class _Fp8Settings(msgspec.Struct):
    ignored_layers: list[str] | None = None
    weight_block_size: Any = None


def read_settings(settings: dict[str, Any], head_module: str) -> SchemeLookup:
    fp8 = parse_settings(settings, _Fp8Settings)
    if fp8.weight_block_size:
        raise UnsupportedQuantization("fp8 weights in blocks")
    scheme = QuantScheme("plain", bits=8, fp8=True, quantizes_activations=True)
    skipped_modules = [head_module, *(fp8.ignored_layers or ())]
    return lambda module: None if module in skipped_modules else scheme


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    out_features, _ = shape
    return {
        "weight": ExpectedTensor(shape, ("F8_E4M3",)),
        "weight_scale": ExpectedTensor((out_features, 1), may_be_scalar=True),
    }


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    out_features, _ = shape
    stored_scales = tensors.read(f"{module}.weight_scale", ()).astype(np.float32)
    scales = np.broadcast_to(stored_scales.reshape(-1, 1), (out_features, 1))
    weight = tensors.read(f"{module}.weight", ())
    return QuantizedModule(lambda rows: weight[rows], scales, zeros=None)


FORMAT = QuantFormat(
    name="fp8",
    read_settings=read_settings,
    expected_tensors=expected_tensors,
    read_module=read_module,
    marker_tensors=("weight_scale",),
    unused_tensors=("input_scale",),  # Activations are scaled token by token.
)
