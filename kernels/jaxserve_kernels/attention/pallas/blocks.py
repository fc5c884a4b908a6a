"""What both kernels do with one block of context: fetch its pages, unpack them, and mask its scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels import mosaic
from jaxserve_kernels.attention import fp8
from jaxserve_kernels.attention.paged import KEYS, VALUES, AttentionShape, ceil_div
from jaxserve_kernels.attention.pallas.work import WorkItem
from jaxserve_kernels.mosaic import Layout, Ref
from jaxserve_kernels.quantised.unpacking import widen_floats

PageSlices = list[tuple[jax.Array, Any]]  # For each copy of a block, its page and its slice of that page's tokens.

_ZEROING_TILE = 64  # Values are zeroed in squares of up to this size, which fit in a few registers.


class PagedContext(NamedTuple):
    """The keys and values that queries attend to. Fields are arrays outside a kernel, and references inside one."""

    pool: Any
    page_table: Any
    kv_scales: Any  # Only an fp8 pool has them.


@dataclass(frozen=True)
class ContextBlocks:
    """The operations on a block. `step` counts the blocks of a work item from 0."""

    size: int  # The number of tokens in a block.
    shape: AttentionShape
    window: int | None
    scale: float

    def score_scale(self, context: PagedContext) -> Any:
        """Returns the factor that turns a dot product with the pool's keys into a score in base 2."""
        key_scale = context.kv_scales[KEYS] if self.shape.fp8 else 1.0
        return self.scale * math.log2(math.e) * key_scale

    def value_scale(self, context: PagedContext) -> Any:
        return context.kv_scales[VALUES] if self.shape.fp8 else 1.0

    @property
    def num_copies(self) -> int:
        """The number of copies that bring one block of keys, or of values, into shared memory."""
        return ceil_div(self.size, self.shape.page_size)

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
            if tokens_per_copy < self.shape.page_size:
                start_in_page = lax.div(lax.rem(position, self.shape.page_size), tokens_per_copy) * tokens_per_copy
            page = page_table[item.slot, lax.div(position, self.shape.page_size)]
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
        height = min(self.size, _ZEROING_TILE)
        width = math.gcd(self.shape.dim, _ZEROING_TILE)
        layout = plgpu.Layout.WGMMA
        if height < _ZEROING_TILE:
            layout = mosaic.mma_layouts(values.dtype, m_warps=height // 16).accumulator
        token = plgpu.broadcasted_iota(jnp.int32, (height, width), 0, layout=layout)
        for row in range(0, self.size, height):
            start = self.start(item, step) + row
            for column in range(0, self.shape.dim, width):
                square = values.at[pl.ds(row, height), pl.ds(column, width)]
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
        first_distance = sequence_index - self.start(item, step) * self.shape.group
        is_all_visible = first_distance >= (self.size - 1) * self.shape.group
        if self.window is not None:
            is_all_visible &= first_distance + len(scores) <= self.window * self.shape.group

        def apply_mask() -> jax.Array:
            query = plgpu.broadcasted_iota(jnp.int32, scores.shape, 0, layout=layout)
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=layout)
            distance = first_distance + query - key * self.shape.group
            masked = jnp.where(distance >= 0, scores, -jnp.inf)
            if self.window is not None:
                masked = jnp.where(distance < self.window * self.shape.group, masked, -jnp.inf)
            return masked

        return lax.cond(is_all_visible, lambda: scores, apply_mask)

    def unpack_halves(self, words: jax.Array, layout: Layout, *, interpreted: bool) -> tuple[jax.Array, jax.Array]:
        """Returns the two halves of the vectors that these words of an fp8 pool hold."""
        dtype = jnp.dtype(self.shape.dtype)
        if interpreted:
            return fp8.unpack_halves(words, dtype)
        return widen_floats(words, 8, 0, dtype, layout), widen_floats(words, 8, 8, dtype, layout)
