"""Quantises a plain checkpoint as it is loaded, for `--quantization int8` and `--quantization fp8`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxserve.checkpoint.quantization.format import MatrixShape, QuantFormat, QuantizedModule, SchemeLookup
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.weight_format import QuantScheme

_ROWS_PER_READ = 1024
_LARGEST_INT8 = 127
_LARGEST_FP8 = 448

_SCHEMES = {
    "int8": QuantScheme("float", bits=8),
    "fp8": QuantScheme("float", bits=8, floating=True, quantizes_activations=True),
}


def read_settings(scheme: QuantScheme, settings: dict[str, Any], head_module: str) -> SchemeLookup:
    """There are no settings: every module but the head is quantised."""
    return lambda module: None if module == head_module else scheme


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    return {"weight": ExpectedTensor(shape)}


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    """Rounds to the nearest code. A scale covers a whole row, so that every mesh gets the same weights."""
    out_features, _ = shape
    codes = np.empty(shape, "float8_e4m3fn" if scheme.floating else "uint8")
    scales = np.empty((out_features, 1), np.float32)
    largest = _LARGEST_FP8 if scheme.floating else _LARGEST_INT8
    for start in range(0, out_features, _ROWS_PER_READ):
        rows = slice(start, min(start + _ROWS_PER_READ, out_features))
        weights = tensors.read(f"{module}.weight", (rows,)).astype(np.float32)
        scales[rows] = np.abs(weights).max(1, keepdims=True) / largest
        with np.errstate(invalid="ignore"):  # A weight that is not finite still shows, through its row's scale.
            scaled = weights / np.maximum(scales[rows], 1e-30)
            codes[rows] = scaled if scheme.floating else np.rint(scaled) + 128
    return QuantizedModule(lambda rows: codes[rows], scales, zeros=None)


FORMATS = {
    name: QuantFormat(name, partial(read_settings, scheme), expected_tensors, read_module)
    for name, scheme in _SCHEMES.items()
}
