"""Reads AWQ checkpoints in AutoAWQ's GEMM layout."""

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
    is_listed,
    parse_settings,
)
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.weight_format import QuantScheme

# A word holds eight outputs, in the order 0, 2, 4, 6, 1, 3, 5, 7 from its low bits up. This is each output's shift.
_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)


class _AwqSettings(msgspec.Struct):
    bits: int | None = None
    w_bit: int | None = None
    group_size: GroupSize | None = None
    q_group_size: GroupSize = 128
    zero_point: bool = True
    version: str = "gemm"
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


def read_settings(settings: dict[str, Any], head_module: str) -> SchemeLookup:
    awq = parse_settings(settings, _AwqSettings)
    layout = (awq.format or awq.version).lower()
    if awq.backend == "llm-awq":
        layout = "llm-awq"
    bits = awq.bits or awq.w_bit or 4
    if bits != 4 or layout != "gemm":
        raise UnsupportedQuantization(f"AWQ with {bits} bits in the layout {layout}")
    if not awq.zero_point:
        raise UnsupportedQuantization("AWQ without zero points")

    group_size = max(awq.group_size or awq.q_group_size, 0)
    scheme = QuantScheme("awq", bits=4, group_size=group_size, symmetric=False)
    skipped_names = [head_module, *(awq.modules_to_not_convert or ())]
    return lambda module: None if is_listed(module, skipped_names) else scheme


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    out_features, in_features = shape
    num_groups = count_groups(scheme, in_features)
    num_words = count_words(out_features, scheme.bits)
    return {
        "qweight": ExpectedTensor((in_features, num_words), INT32),
        "qzeros": ExpectedTensor((num_groups, num_words), INT32),
        "scales": ExpectedTensor((num_groups, out_features)),
    }


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    out_features, _ = shape
    words = np.ascontiguousarray(tensors.read(f"{module}.qweight", ()).T)
    zeros = _unpack_rows(tensors.read(f"{module}.qzeros", ()).T, np.arange(out_features))
    scales = tensors.read(f"{module}.scales", ()).T.astype(np.float32)
    return QuantizedModule(lambda rows: _unpack_rows(words, rows), scales, zeros)


def _unpack_rows(words: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the codes of these outputs. `words` is [out / 8, columns]."""
    shifted = words[rows // 8].view(np.uint32) >> _SHIFTS[rows % 8, None]
    return shifted.astype(np.uint8) & 15


FORMAT = QuantFormat(
    name="awq",
    read_settings=read_settings,
    expected_tensors=expected_tensors,
    read_module=read_module,
    settings_file="quant_config.json",
    marker_tensors=("qweight",),
)
