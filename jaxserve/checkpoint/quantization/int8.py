"""Quantises a plain checkpoint to int8 as it is loaded, for `--quantization int8`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.quantization.format import (
    MatrixShape,
    QuantFormat,
    QuantizedModule,
    SchemeLookup,
)
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.weight_format import QuantScheme

_ROWS_PER_READ = 1024


def read_settings(settings: dict[str, Any], head_module: str) -> SchemeLookup:
    """There are no settings: every module but the head is quantised."""
    scheme = QuantScheme("float", bits=8)
    return lambda module: None if module == head_module else scheme


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    return {"weight": ExpectedTensor(shape)}


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    """Rounds to the nearest of 255 levels. A scale covers a whole row, so that every mesh gets the same weights."""
    out_features, _ = shape
    codes = np.empty(shape, np.uint8)
    scales = np.empty((out_features, 1), np.float32)
    for start in range(0, out_features, _ROWS_PER_READ):
        rows = slice(start, min(start + _ROWS_PER_READ, out_features))
        weights = tensors.read(f"{module}.weight", (rows,)).astype(np.float32)
        scales[rows] = np.abs(weights).max(1, keepdims=True) / 127
        with np.errstate(invalid="ignore"):  # A weight that is not finite still shows, through its row's scale.
            codes[rows] = np.rint(weights / np.maximum(scales[rows], 1e-30)) + 128
    return QuantizedModule(lambda rows: codes[rows], scales, zeros=None)


FORMAT = QuantFormat("int8", read_settings, expected_tensors, read_module)
