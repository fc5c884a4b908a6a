"""What every kernel does with one block of context: fetch its pages, mask it, and fold it into a running softmax."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels.attention.paged import HIDDEN, ceil_div
from jaxserve_kernels.attention.pallas.work import Item
from jaxserve_kernels.mosaic import Ref, spread

Layout = Any

_WIPE = 64  # Tokens and columns that are cleaned at once, which is what fits in a few registers.


def read_item(items: Ref, index: jax.Array) -> Item:
    return Item(*(items[index, field] for field in range(len(Item._fields))))


class Softmax(NamedTuple):
    """Of the blocks so far, for each line. Scores are kept in base 2."""

    peak: jax.Array  # Finite from the start, so that a block which a line cannot see gives it no NaN.
    total: jax.Array
    mixed: jax.Array  # [lines, dim]


@dataclass(frozen=True)
class Blocks:
    size: int  # Tokens.
    page_size: int
    dim: int
    group: int
    window: int | None

    @property
    def copies(self) -> int:
        """That bring one block of keys, or of values."""
        return ceil_div(self.size, self.page_size)

    def start(self, item: Item, step: jax.Array | int) -> jax.Array:
        return (item.first_block + step) * self.size

    def pages(self, page_table: Ref, item: Item, step: jax.Array | int) -> list[tuple[jax.Array, Any]]:
        """For each copy, its page and its tokens there.

        Past the context's end, its last ones are read again: the table there may be stale, or end.
        """
        run, found = self.size // self.copies, []
        for offset in range(0, self.size, run):
            token = jnp.minimum(self.start(item, step) + offset, item.length - 1)
            first = lax.div(lax.rem(token, self.page_size), run) * run if run < self.page_size else 0
            found.append((page_table[item.slot, lax.div(token, self.page_size)], pl.ds(first, run)))
        return found

    def fetch(
        self,
        pool: Ref,
        pages: list[tuple[jax.Array, Any]],
        sheet: tuple[Any, int],
        into: Ref,
        copy: Callable[[Ref, Ref], None],
    ) -> None:
        """`sheet` is a KV head, and KEYS or VALUES."""
        run = self.size // self.copies
        for index, (page, tokens) in enumerate(pages):
            copy(pool.at[page, *sheet, tokens], into.at[pl.ds(index * run, run)])

    def has_stray_values(self, item: Item, step: jax.Array | int) -> jax.Array:
        """Returns whether the block reaches past the context's end, or begins before the window."""
        start = self.start(item, step)
        has_strays = start + self.size > item.length
        if self.window is not None:
            has_strays |= start < item.first_key
        return has_strays

    def zero_stray_values(self, values: Ref, item: Item, step: jax.Array | int) -> None:
        """Those values may be anything, and a weight of zero would not silence a NaN."""
        token = plgpu.broadcasted_iota(jnp.int32, (_WIPE, _WIPE), 0, layout=plgpu.Layout.WGMMA)
        for row in range(0, self.size, _WIPE):
            start = self.start(item, step) + row
            for column in range(0, self.dim, _WIPE):
                part = values.at[pl.ds(row, _WIPE), pl.ds(column, _WIPE)]
                kept = jnp.where(token < item.length - start, part[...], 0)
                if self.window is not None:
                    kept = jnp.where(token >= item.first_key - start, kept, 0)
                part[...] = kept

    def mask(self, scores: jax.Array, origin: jax.Array, item: Item, step: jax.Array, layout: Layout) -> jax.Array:
        """`origin` is the own number of the first line. A block that every line sees whole is left alone."""
        # How far a line lies past the first line of the key's own token. Counting in lines spares a division.
        corner = origin - self.start(item, step) * self.group
        clear = corner >= (self.size - 1) * self.group
        if self.window is not None:
            clear &= corner + len(scores) <= self.window * self.group

        def hide() -> jax.Array:
            line, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=layout) for axis in (0, 1))
            distance = corner + line - key * self.group
            causal = jnp.where(distance >= 0, scores, -jnp.inf)
            return causal if self.window is None else jnp.where(distance < self.window * self.group, causal, -jnp.inf)

        return lax.cond(clear, lambda: scores, hide)

    def empty(self, lines: int, layout: Layout) -> Softmax:
        return Softmax(
            plgpu.layout_cast(jnp.full((lines,), HIDDEN, jnp.float32), layout.reduce(1)),
            plgpu.layout_cast(jnp.zeros((lines,), jnp.float32), layout.reduce(1)),
            plgpu.layout_cast(jnp.zeros((lines, self.dim), jnp.float32), layout),
        )

    def weigh(self, scores: jax.Array, state: Softmax) -> tuple[jax.Array, Softmax]:
        """The block's weights, and the state that their product with its values is to be added to."""
        scale = math.log2(math.e) / math.sqrt(self.dim)
        peak = jnp.maximum(state.peak, scores.max(1) * scale)
        old, weights = jnp.exp2(state.peak - peak), jnp.exp2(scores * scale - spread(peak, self.size))
        return weights, Softmax(peak, state.total * old + weights.sum(1), state.mixed * spread(old, self.dim))

    def finish(self, state: Softmax, dtype: Any) -> jax.Array:
        return (state.mixed * spread(1 / state.total, self.dim)).astype(dtype)
