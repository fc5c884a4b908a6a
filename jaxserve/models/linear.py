"""Describes a linear layer: where the checkpoint stores it, and which of its rows or columns each device holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import msgspec

from jaxserve.models.tensor_names import for_expert
from jaxserve.models.weight_format import QuantScheme
from jaxserve_kernels.grouped.shapes import WORD_ALIGNMENT, StackShape
from jaxserve_kernels.quantised.weight_layout import COLUMN_BLOCK, MMA_DEPTH, PackedShape
from jaxserve_sharding.padding import Span, ceil_div

# Tensor parallelism splits a layer by its outputs (column parallel), by its inputs (row parallel, which ends with an
# all-reduce), or not at all.
Split = Literal["output", "input", "none"]


class ModuleRows(msgspec.Struct, frozen=True):
    """Rows of one linear module in the checkpoint, whose tensors are `NAME.weight` and perhaps `NAME.bias`."""

    name: str
    num_rows: int
    first_row: int = 0  # Some checkpoints store several projections in one module, such as Q, K and V.


class LinearSpec(msgspec.Struct, frozen=True):
    """One matmul. Its weight is [out_features, in_features], and consists of the rows of `modules`."""

    modules: tuple[ModuleRows, ...]
    in_features: int
    split: Split
    bias: bool = False

    @property
    def out_features(self) -> int:
        return sum(module.num_rows for module in self.modules)


class ShardPart(NamedTuple):
    """What a device takes of one module or tensor in the checkpoint, along the axis that is split."""

    name: str
    span: Span
    offset: int = 0  # The span counts from this row.


Shards = Sequence[Sequence[ShardPart]]  # For each device, its parts, end to end.


def shards_for_expert(shards: Shards, expert: int) -> Shards:
    return [[ShardPart(for_expert(name, expert), span, offset) for name, span, offset in parts] for parts in shards]


class Packing(NamedTuple):
    """The columns of a quantised matrix on one device."""

    columns: int  # With padding.
    group_size: int
    gathers: bool = False  # The columns are sorted by group, and an index brings the inputs into that order.


@dataclass(frozen=True)
class ShardedLinear:
    """A linear layer on a mesh. All of its modules have the same quantisation scheme."""

    spec: LinearSpec
    shards: Shards
    scheme: QuantScheme | None = None
    # The split axis is not in the checkpoint's order, but is sorted by the quantisation groups of this module.
    ordered_by: str | None = None

    @property
    def splits_inputs(self) -> bool:
        return self.spec.split == "input"

    def for_expert(self, expert: int) -> "ShardedLinear":
        """Takes a layer that stands for all experts, and returns it with the names of this expert's modules."""
        ordered_by = self.ordered_by and for_expert(self.ordered_by, expert)
        return replace(self, shards=shards_for_expert(self.shards, expert), ordered_by=ordered_by)

    @cached_property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self.shards[0]))

    @cached_property
    def shard_shape(self) -> tuple[int, int]:
        """The [out, in] of one device's matrix, before any packing."""
        size = sum(part.span.size for part in self.shards[0])
        if self.splits_inputs:
            return self.spec.out_features, size
        return size, self.spec.in_features

    @cached_property
    def packing(self) -> Packing:
        scheme = self.scheme
        columns = self.shard_shape[1]
        if not scheme or not scheme.packed:
            return Packing(columns, columns)

        group_size = scheme.device_group_size
        is_sorted = self.splits_inputs and self.ordered_by is not None
        gathers = bool(scheme.act_order_id) and not is_sorted
        if self.splits_inputs and gathers and len(self.shards) > 1:
            # Each shard has some columns of every group. Each such run is padded to a multiple of a small group size.
            group_size = math.gcd(group_size, MMA_DEPTH)
            num_groups = ceil_div(self.spec.in_features, scheme.group_size)
            columns += (group_size - 1) * num_groups
        elif self.splits_inputs and not gathers:
            for parts in self.shards:
                group_size = math.gcd(group_size, *_edges(parts))

        if scheme.of_experts:
            multiple = math.lcm(group_size, WORD_ALIGNMENT * 16 // scheme.bits)
        elif columns >= 2 * COLUMN_BLOCK:
            multiple = COLUMN_BLOCK
        else:
            multiple = math.lcm(group_size, 4 * MMA_DEPTH)
        return Packing(ceil_div(columns, multiple) * multiple, group_size, gathers)

    @property
    def packed_shape(self) -> PackedShape | None:
        """The matrix as the kernel for packed weights sees it, or None if it is not packed."""
        scheme = self.scheme
        if not scheme or not scheme.packed:
            return None
        columns, group_size, _ = self.packing
        return PackedShape(self.shard_shape[0], columns, scheme.bits, group_size, not scheme.symmetric, scheme.floating)

    @property
    def stack_shape(self) -> StackShape:
        """An expert's matrix as the grouped matmul sees it."""
        return StackShape(self.shard_shape[0], self.packing.columns, self.packed_shape)


def _edges(parts: Sequence[ShardPart]) -> list[int]:
    """Lists what a shard's group size must divide, so that no group covers two of the checkpoint's, or padding too."""
    edges = []
    start_in_shard = 0
    for part in parts:
        span = part.span
        num_real = span.stop - span.start
        if num_real:
            edges += [start_in_shard, span.start]
        if 0 < num_real < span.size:
            edges.append(span.stop)
        start_in_shard += span.size
    return edges
