"""Describes the arrays that hold a linear layer or a norm on a mesh: their shapes, their axes and their sources."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from jaxserve.models.linear import LinearSpec, ShardedLinear, ShardPart, Shards, shards_for_expert
from jaxserve.models.weight_format import ITEM_SIZES, WeightFormat
from jaxserve_sharding.padding import Span, even_spans
from jaxserve_sharding.rules import shard_shape, split_axis

Axes = tuple[str | None, ...]

# The logical axes of a weight matrix, [out, in], for each way of splitting it.
MATRIX_AXES: dict[str, Axes] = {"output": ("features", None), "input": (None, "features"), "none": (None, None)}

# For each of LoRA's two factors, the axis along which the slots are stacked.
LORA_SLOT_AXES = {"lora_a": 0, "lora_b": 1}


class NormSpec(msgspec.Struct, frozen=True):
    """An RMS norm over the last axis."""

    tensor: str | None  # The name of its scale in the checkpoint, if it has one.
    size: int
    eps: float
    offset: float = 0.0  # This is added to the scale.


@dataclass(frozen=True)
class ExpertStack:
    """Says how an array holds the same weight of many experts, along its first axis."""

    one_expert: "WeightSpec"  # The names of its tensors have ALL_EXPERTS in the place of the expert's number.
    spans: Sequence[Span]  # The experts on each device.


@dataclass(frozen=True)
class WeightSpec:
    """One array of the model. Its shape includes the padding that makes it divide among the devices."""

    shape: tuple[int, ...]
    axes: Axes
    shards: Shards  # The parts name tensors of the checkpoint, and lie end to end along `axis`.
    linear: ShardedLinear | None = None  # The layer that it belongs to.
    field: str = "weight"  # Or "bias", a field of `Quantised`, "columns" (an act-order index), or a LoRA factor.
    dtype: str | None = None  # None is the type that the model computes in.
    stack: ExpertStack | None = None

    @property
    def axis(self) -> int:
        return split_axis(self.axes) or 0

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return shard_shape(self.shape, self.axes, len(self.shards))

    def for_expert(self, expert: int) -> "WeightSpec":
        """Takes the `one_expert` of a stack, and returns it with the names of this expert's tensors."""
        linear = self.linear and self.linear.for_expert(expert)
        return replace(self, shards=shards_for_expert(self.shards, expert), linear=linear)

    @property
    def is_lora(self) -> bool:
        return self.field in LORA_SLOT_AXES


WeightSpecs = dict[str, WeightSpec]


def bytes_per_device(weights: WeightSpecs, dtype: str) -> int:
    return sum(math.prod(weight.shard_shape) * ITEM_SIZES[weight.dtype or dtype] for weight in weights.values())


def under(prefix: str, weights: WeightSpecs) -> WeightSpecs:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def norm_weights(name: str, norm: NormSpec | None, tp: int, order: Sequence[Span] = ()) -> WeightSpecs:
    """`order` is that of the features on the device, if it may differ from the checkpoint's."""
    if not norm or not norm.tensor:
        return {}
    parts = [ShardPart(norm.tensor, span) for span in order or [Span(0, norm.size, norm.size)]]
    return {name: WeightSpec((norm.size,), (None,), [parts] * tp)}


def vector_weights(name: str, tensor: str | None, size: int, tp: int, dtype: str | None = None) -> WeightSpecs:
    """Lists a vector that is whole on every device, or nothing if there is no such tensor."""
    return {name: replace(_replicated_vector(tensor, size, tp), dtype=dtype)} if tensor else {}


def stack_weights(one_expert: WeightSpecs, num_experts: int, is_parallel: bool) -> WeightSpecs:
    """Stacks each array of an expert for all experts. With `is_parallel`, a device has a shard of only some of them."""
    stacks = {}
    for name, weight in one_expert.items():
        tp = len(weight.shards)
        if is_parallel:
            spans = even_spans(num_experts, tp, alignment=1)
            shape = (tp * spans[0].size, *weight.shard_shape)
            axes: Axes = ("experts", *[None] * len(weight.axes))
        else:
            spans = [Span(0, num_experts, num_experts)] * tp
            shape = (num_experts, *weight.shape)
            axes = (None, *weight.axes)
        stacks[name] = replace(weight, shape=shape, axes=axes, stack=ExpertStack(weight, spans))
    return stacks


def linear_weights(
    name: str, spec: LinearSpec, shards: Shards, weight_format: WeightFormat, ordered_by: str | None = None
) -> WeightSpecs:
    """Lists the arrays of a linear layer, as `NAME.FIELD`.

    Modules are fused into one matrix only if their quantisation is the same. Otherwise each gets a matrix of its own,
    as `NAME.0.FIELD`, `NAME.1.FIELD` and so on.
    """
    modules = list(dict.fromkeys(module.name for module in spec.modules))
    schemes = [weight_format.schemes.get(module) for module in modules]
    weights: WeightSpecs = {}
    if len(set(schemes)) > 1:
        for index, module in enumerate(modules):
            module_rows = tuple(rows for rows in spec.modules if rows.name == module)
            module_spec = msgspec.structs.replace(spec, modules=module_rows)
            module_shards = [[part for part in parts if part.name == module] for parts in shards]
            weights |= linear_weights(f"{name}.{index}", module_spec, module_shards, weight_format, ordered_by)
        return weights

    linear = ShardedLinear(spec, shards, schemes[0], ordered_by)
    lora_rows = weight_format.lora_slots * weight_format.max_lora_rank * len(modules)
    for weight in _matrix_weights(linear) + _lora_weights(linear, lora_rows):
        weights[f"{name}.{weight.field}"] = weight
    if spec.bias:
        weights[f"{name}.bias"] = _bias(linear)
    return weights


def whole_linear_weights(name: str, spec: LinearSpec, tp: int, weight_format: WeightFormat) -> WeightSpecs:
    """Lists the arrays of a linear layer that is not split."""
    parts = [ShardPart(rows.name, Span(0, rows.num_rows, rows.num_rows), rows.first_row) for rows in spec.modules]
    return linear_weights(name, spec, [parts] * tp, weight_format)


def _matrix_weights(linear: ShardedLinear) -> list[WeightSpec]:
    out_features, in_features = linear.shard_shape
    out_axis, in_axis = MATRIX_AXES[linear.spec.split]
    scheme = linear.scheme
    if scheme is None:
        return [_weight(linear, "weight", (out_features, in_features), (out_axis, in_axis))]
    packed_shape = linear.packed_shape
    if not packed_shape:
        dtype = "float8_e4m3fn" if scheme.floating else "int8"
        return [
            _weight(linear, "values", (out_features, in_features), (out_axis, in_axis), dtype),
            _weight(linear, "scales", (1, out_features), (in_axis, out_axis), "float32"),
        ]

    columns, group_size, gathers = linear.packing
    num_words = columns * scheme.bits // 16
    num_groups = columns // group_size
    weights = [
        _weight(linear, "values", (out_features, num_words), (out_axis, in_axis), "uint16"),
        _weight(linear, "scales", (num_groups, out_features), (in_axis, out_axis), packed_shape.scale_dtype),
    ]
    if not scheme.symmetric:
        weights.append(_weight(linear, "zeros", (num_groups, out_features), (in_axis, out_axis)))
    if gathers:
        weights.append(_weight(linear, "columns", (columns,), (in_axis,), "int32"))
    return weights


def _lora_weights(linear: ShardedLinear, total_rank: int) -> list[WeightSpec]:
    """`total_rank` is that of all slots and all modules together."""
    if not total_rank:
        return []
    out_features, in_features = linear.shard_shape
    out_axis, in_axis = MATRIX_AXES[linear.spec.split]
    return [
        _weight(linear, "lora_a", (total_rank, in_features), (None, in_axis)),
        _weight(linear, "lora_b", (out_features, total_rank), (out_axis, None)),
    ]


def _bias(linear: ShardedLinear) -> WeightSpec:
    out_features = linear.shard_shape[0]
    if linear.splits_inputs:  # It is added once, after the all-reduce.
        return _replicated_vector(f"{linear.modules[0]}.bias", out_features, len(linear.shards))
    return _weight(linear, "bias", (out_features,), MATRIX_AXES[linear.spec.split][:1])


def _weight(
    linear: ShardedLinear, field: str, shape_on_device: tuple[int, ...], axes: Axes, dtype: str | None = None
) -> WeightSpec:
    shape = list(shape_on_device)
    axis = split_axis(axes)
    if axis is not None:
        shape[axis] *= len(linear.shards)
    shards = []
    for parts in linear.shards:
        shards.append([ShardPart(f"{part.name}.{field}", part.span, part.offset) for part in parts])
    return WeightSpec(tuple(shape), axes, shards, linear, field, dtype)


def _replicated_vector(tensor: str, size: int, tp: int) -> WeightSpec:
    return WeightSpec((size,), (None,), [[ShardPart(tensor, Span(0, size, size))]] * tp)
