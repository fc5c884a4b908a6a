"""Reads gpt-oss's MXFP4 experts: e2m1 weights, two in a byte, with a power of two as the scale of each 32."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.checkpoint.quantization.format import (
    MatrixShape,
    QuantFormat,
    QuantizedModule,
    SchemeLookup,
    count_groups,
    unpack_words,
)
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.tensor_names import expert_number
from jaxserve.models.weight_format import QuantScheme

_SCHEME = QuantScheme("mxfp4", bits=4, group_size=32, floating=True)
_BYTES = ("U8",)


def read_settings(settings: dict[str, Any], head_module: str) -> SchemeLookup:
    """Only experts are ever stored in this format."""
    return lambda module: None if expert_number(module) is None else _SCHEME


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    out_features, in_features = shape
    num_groups = count_groups(scheme, in_features)
    return {
        "weight_blocks": ExpectedTensor((out_features, num_groups, scheme.group_size // 2), _BYTES),
        "weight_scales": ExpectedTensor((out_features, num_groups), _BYTES),
    }


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    """The scales stay exponents."""
    out_features, in_features = shape
    words = tensors.read(f"{module}.weight_blocks", ()).reshape(out_features, -1).view(np.int32)
    exponents = tensors.read(f"{module}.weight_scales", ())
    return QuantizedModule(lambda rows: unpack_words(words[rows], scheme.bits, in_features), exponents, zeros=None)


FORMAT = QuantFormat(
    name="mxfp4",
    read_settings=read_settings,
    expected_tensors=expected_tensors,
    read_module=read_module,
    marker_tensors=("weight_blocks",),
)
