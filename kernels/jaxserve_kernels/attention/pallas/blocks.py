"""What both kernels do with one block of context: fetch its pages, mask its scores, and update the online softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels.attention.paged import MASK_VALUE, SoftmaxState, ceil_div
from jaxserve_kernels.attention.pallas.work import WorkItem
from jaxserve_kernels.mosaic import Ref, broadcast_column

Layout = Any  # How Mosaic spreads an array over the registers of a warpgroup.
PageSlices = list[tuple[jax.Array, Any]]  # For each copy of a block, its page and its slice of that page's tokens.

_ZEROING_TILE = 64  # Values are zeroed in squares of this size, which fit in a few registers.


def read_item(items: Ref, index: jax.Array) -> WorkItem:
    return WorkItem._make(items[index, field] for field in range(len(WorkItem._fields)))


@dataclass(frozen=True)
class ContextBlocks:
    """The operations on a block. `step` counts the blocks of a work item from 0, and scores are kept in base 2."""

    size: int  # The number of tokens in a block.
    page_size: int
    dim: int
    group: int
    window: int | None

    @property
    def num_copies(self) -> int:
        """The number of copies that bring one block of keys, or of values, into shared memory."""
        return ceil_div(self.size, self.page_size)

    def start(self, item: WorkItem, step: jax.Array | int) -> jax.Array:
        """Returns the position of the block's first token."""
        return (item.first_block + step) * self.size

    def page_slices(self, page_table: Ref, item: WorkItem, step: jax.Array | int) -> PageSlices:
        """Looks up the block's pages.

        Past the context's end, its last tokens are read again, because the page table may be stale there, or may end.
        """
        tokens_per_copy = self.size // self.num_copies
        slices = []
        for offset in range(0, self.size, tokens_per_copy):
            position = jnp.minimum(self.start(item, step) + offset, item.length - 1)
            start_in_page: jax.Array | int = 0
            if tokens_per_copy < self.page_size:
                start_in_page = lax.div(lax.rem(position, self.page_size), tokens_per_copy) * tokens_per_copy
            page = page_table[item.slot, lax.div(position, self.page_size)]
            slices.append((page, pl.ds(start_in_page, tokens_per_copy)))
        return slices

    def fetch(
        self,
        pool: Ref,
        page_slices: PageSlices,
        kv_head: jax.Array,
        keys_or_values: int,
        destination: Ref,
        copy: Callable[[Ref, Ref], None],
    ) -> None:
        """Starts the copies of one KV head's KEYS or VALUES into shared memory."""
        tokens_per_copy = self.size // self.num_copies
        for index, (page, tokens) in enumerate(page_slices):
            source = pool.at[page, kv_head, keys_or_values, tokens]
            copy(source, destination.at[pl.ds(index * tokens_per_copy, tokens_per_copy)])

    def has_stray_values(self, item: WorkItem, step: jax.Array | int) -> jax.Array:
        """Returns whether the block reaches past the context's end, or begins before the window."""
        start = self.start(item, step)
        has_strays = start + self.size > item.length
        if self.window is not None:
            has_strays |= start < item.first_key
        return has_strays

    def zero_stray_values(self, values: Ref, item: WorkItem, step: jax.Array | int) -> None:
        """Zeroes the values outside the context and the window. They may be NaN, which a weight of zero would keep."""
        token = plgpu.broadcasted_iota(jnp.int32, (_ZEROING_TILE, _ZEROING_TILE), 0, layout=plgpu.Layout.WGMMA)
        for row in range(0, self.size, _ZEROING_TILE):
            start = self.start(item, step) + row
            for column in range(0, self.dim, _ZEROING_TILE):
                square = values.at[pl.ds(row, _ZEROING_TILE), pl.ds(column, _ZEROING_TILE)]
                kept = jnp.where(token < item.length - start, square[...], 0)
                if self.window is not None:
                    kept = jnp.where(token >= item.first_key - start, kept, 0)
                square[...] = kept

    def mask(
        self, scores: jax.Array, sequence_index: jax.Array, item: WorkItem, step: jax.Array, layout: Layout
    ) -> jax.Array:
        """Applies the causal mask and the window to scores of [queries, keys], unless every query sees every key.

        `sequence_index` is that of the first query, as in `WorkItem`.
        """
        # A distance is how far a query lies past the first query of the key's token. It counts queries and not tokens,
        # which saves a division by the group size.
        first_distance = sequence_index - self.start(item, step) * self.group
        is_all_visible = first_distance >= (self.size - 1) * self.group
        if self.window is not None:
            is_all_visible &= first_distance + len(scores) <= self.window * self.group

        def apply_mask() -> jax.Array:
            query = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=layout)
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=layout)
            distance = first_distance + query - key * self.group
            masked = jnp.where(distance >= 0, scores, -jnp.inf)
            if self.window is not None:
                masked = jnp.where(distance < self.window * self.group, masked, -jnp.inf)
            return masked

        return lax.cond(is_all_visible, lambda: scores, apply_mask)

    def initial_state(self, num_queries: int, layout: Layout) -> SoftmaxState:
        return SoftmaxState(
            max_score=plgpu.layout_cast(jnp.full((num_queries,), MASK_VALUE, jnp.float32), layout.reduce(1)),
            weight_sum=plgpu.layout_cast(jnp.zeros((num_queries,), jnp.float32), layout.reduce(1)),
            weighted_values=plgpu.layout_cast(jnp.zeros((num_queries, self.dim), jnp.float32), layout),
        )

    def update_softmax(self, scores: jax.Array, state: SoftmaxState) -> tuple[jax.Array, SoftmaxState]:
        """Returns the block's weights and the new state. The caller must add `weights @ values` to that state."""
        scale = math.log2(math.e) / math.sqrt(self.dim)
        max_score = jnp.maximum(state.max_score, scores.max(1) * scale)
        state_scale = jnp.exp2(state.max_score - max_score)
        weights = jnp.exp2(scores * scale - broadcast_column(max_score, self.size))
        weight_sum = state.weight_sum * state_scale + weights.sum(1)
        weighted_values = state.weighted_values * broadcast_column(state_scale, self.dim)
        return weights, SoftmaxState(max_score, weight_sum, weighted_values)

    def normalize(self, state: SoftmaxState, dtype: Any) -> jax.Array:
        """Returns the output of attention, once the state has seen all blocks."""
        return (state.weighted_values * broadcast_column(1 / state.weight_sum, self.dim)).astype(dtype)
