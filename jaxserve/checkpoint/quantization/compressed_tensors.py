"""Reads compressed-tensors checkpoints, as llm-compressor writes them: W4A16, W8A16, W8A8 and FP8."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from jaxserve.checkpoint.quantization.format import (
    INT32,
    BlockShape,
    GroupSize,
    MatrixShape,
    QuantFormat,
    QuantizedModule,
    SchemeLookup,
    UnsupportedQuantization,
    count_groups,
    count_words,
    expected_scales,
    parse_settings,
    read_scales,
    unpack_words,
)
from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.weight_format import QuantScheme

_STORAGE_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_WEIGHT_TYPES = (("int", 4), ("int", 8), ("float", 8))


class _QuantizationArgs(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: GroupSize | None = None
    strategy: str | None = None
    block_structure: BlockShape | None = None
    actorder: str | bool | None = None


class _ConfigGroup(msgspec.Struct):
    targets: list[str]  # Each is a module's name, "re:" and a pattern, or the class "Linear".
    weights: _QuantizationArgs | None = None
    input_activations: _QuantizationArgs | None = None
    output_activations: _QuantizationArgs | None = None
    format: str | None = None


class _CompressedTensorsSettings(msgspec.Struct):
    config_groups: dict[str, _ConfigGroup] = {}
    format: str = ""
    ignore: list[str] | None = None
    kv_cache_scheme: _QuantizationArgs | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_settings(settings: dict[str, Any], head_module: str) -> SchemeLookup:
    config = parse_settings(settings, _CompressedTensorsSettings)
    if config.kv_cache_scheme:
        _check_kv_cache_scheme(config.kv_cache_scheme)
    if config.transform_config:
        raise UnsupportedQuantization("transforms")
    if config.sparsity_config and config.sparsity_config.get("format", "dense") != "dense":
        raise UnsupportedQuantization("sparse storage")

    groups_by_target: dict[str, _ConfigGroup] = {}
    for group in config.config_groups.values():
        for target in group.targets:
            groups_by_target.setdefault(target, group)
    # A name beats a pattern, and a pattern beats the class.
    targets = sorted(groups_by_target, key=lambda target: (target == "Linear", target.startswith("re:"), target))

    def scheme_of(module: str) -> QuantScheme | None:
        best_target = next((target for target in targets if _matches(target, module)), None)
        if best_target is None:
            return None
        group = groups_by_target[best_target]
        if not group.weights or any(_matches(target, module) for target in config.ignore or ()):
            return None
        return _scheme(group, group.weights, group.format or config.format)

    return scheme_of


def _check_kv_cache_scheme(scheme: _QuantizationArgs) -> None:
    if (scheme.type, scheme.num_bits) != ("float", 8):
        raise UnsupportedQuantization(f"a KV cache in {scheme.type}{scheme.num_bits}")
    if not scheme.symmetric:
        raise UnsupportedQuantization("a KV cache with zero points")
    if scheme.strategy not in (None, "tensor", "attn_head"):
        raise UnsupportedQuantization(f"a KV cache with a scale for each {scheme.strategy}")


def _matches(target: str, module: str) -> bool:
    if target.startswith("re:"):
        return bool(re.match(target.removeprefix("re:"), module))
    return target in (module, "Linear")


def _scheme(group: _ConfigGroup, weights: _QuantizationArgs, storage: str) -> QuantScheme:
    weight_type = weights.type, weights.num_bits
    weight_name = f"{weights.type}{weights.num_bits}"
    is_fp8 = weight_type == ("float", 8)
    is_packed = storage == "pack-quantized"
    if storage not in _STORAGE_FORMATS:
        raise UnsupportedQuantization(f"compressed-tensors' format {storage}")
    if weight_type not in _WEIGHT_TYPES or (is_fp8 and is_packed):
        raise UnsupportedQuantization(f"{weight_name} weights in the format {storage}")

    group_size = max(weights.group_size or 0, 0)
    strategy = weights.strategy or ("group" if group_size else "tensor")
    block_rows = 1
    if strategy in ("tensor", "channel"):
        group_size = 0
    elif strategy == "block" and is_fp8 and weights.block_structure:
        block_rows, group_size = weights.block_structure
    elif strategy != "group" or not group_size:
        raise UnsupportedQuantization(f"{weight_name} weights with the strategy {strategy}")

    inputs = group.input_activations
    inputs_differ = inputs and (inputs.type, inputs.num_bits) != weight_type
    if group.output_activations or inputs_differ or (is_fp8 and not weights.symmetric):
        input_name = f"{inputs.type}{inputs.num_bits}" if inputs else "16-bit"
        raise UnsupportedQuantization(f"{weight_name} weights with {input_name} inputs, or quantised outputs")
    if inputs and inputs.num_bits != 8:
        raise UnsupportedQuantization(f"activations of {inputs.num_bits} bits")

    return QuantScheme(
        layout="packed" if is_packed else "plain",
        bits=weights.num_bits,
        group_size=group_size,
        symmetric=weights.symmetric,
        floating=is_fp8,
        block_rows=block_rows,
        act_order_id=int(group_size > 0 and weights.actorder in (True, "group", "dynamic")),
        quantizes_activations=bool(inputs),
    )


def expected_tensors(
    module: str, scheme: QuantScheme, shape: MatrixShape, headers: Mapping[str, TensorHeader]
) -> dict[str, ExpectedTensor]:
    out_features, in_features = shape
    num_groups = count_groups(scheme, in_features)
    may_be_scalar = not scheme.group_size  # The "tensor" strategy stores one zero point for the whole module.
    expected = {}
    if scheme.layout == "packed":
        expected["weight_packed"] = ExpectedTensor((out_features, count_words(in_features, scheme.bits)), INT32)
    else:
        expected["weight"] = ExpectedTensor(shape, ("F8_E4M3",) if scheme.floating else ("I8",))
    expected["weight_scale"] = expected_scales(scheme, shape)
    if not scheme.symmetric:
        zeros = headers.get(f"{module}.weight_zero_point")
        if zeros and zeros.dtype == "I32":
            expected["weight_zero_point"] = ExpectedTensor((count_words(out_features, scheme.bits), num_groups), INT32)
        else:  # Older versions did not pack the zero points.
            expected["weight_zero_point"] = ExpectedTensor((out_features, num_groups), ("I8",), may_be_scalar)
    return expected


def read_module(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> QuantizedModule:
    out_features, in_features = shape
    num_groups = count_groups(scheme, in_features)
    middle_code = 2 ** (scheme.bits - 1)  # Unpacked integers are signed, and adding this makes them codes.

    scales = read_scales(tensors, module, scheme, shape)
    zeros = None
    if not scheme.symmetric:
        stored_zeros = tensors.read(f"{module}.weight_zero_point", ())
        if stored_zeros.dtype == np.int32:
            zeros = unpack_words(stored_zeros.T, scheme.bits, out_features).T
        else:
            codes = np.reshape(stored_zeros.astype(np.int16) + middle_code, (-1, num_groups))
            zeros = np.broadcast_to(codes, (out_features, num_groups))

    if scheme.layout == "packed":
        words = tensors.read(f"{module}.weight_packed", ())
        return QuantizedModule(lambda rows: unpack_words(words[rows], scheme.bits, in_features), scales, zeros)
    weight = tensors.read(f"{module}.weight", ())
    if scheme.floating:
        return QuantizedModule(lambda rows: weight[rows], scales, zeros)
    return QuantizedModule(lambda rows: weight[rows].view(np.uint8) + np.uint8(middle_code), scales, zeros)


FORMAT = QuantFormat(
    name="compressed-tensors",
    read_settings=read_settings,
    expected_tensors=expected_tensors,
    read_module=read_module,
    group_index="weight_g_idx",
    marker_tensors=("weight_packed", "weight_scale"),
    # Activations are scaled token by token, which needs no stored scale.
    unused_tensors=("weight_g_idx", "weight_shape", "input_scale", "input_zero_point"),
)
