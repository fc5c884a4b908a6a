"""Sends each row of a step to the kernel that suits it, and puts their results together."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels import mosaic
from jaxserve_kernels.attention.paged import HIDDEN, Rows, Shapes, Tuning, ceil_div, segment_ids, take
from jaxserve_kernels.attention.pallas import mma, wgmma, work
from jaxserve_kernels.attention.pallas.blocks import Blocks

SMALL_BATCH = 8  # Up to this many tokens, all attend alone, and no prefill kernel is launched.


class Plan(NamedTuple):
    splits: work.Splits
    tiles: work.Tiles | None
    page_table: jax.Array
    row: jax.Array  # [tokens], each one's place among the merges' rows
    alone: jax.Array  # [tokens]
    real: jax.Array  # [tokens], false for padding


@dataclass(frozen=True)
class PallasAttention:
    hopper: bool
    cores: int
    tuning: Tuning
    interpret: bool = False  # Run in Mosaic's interpreter on the CPU, with its race detector on.

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def plan(self, rows: Rows, *, tokens: int, shapes: Shapes, window: int | None) -> Plan:
        tuning, group, everyone = self.tuning, shapes.group, jnp.arange(tokens)
        owner, _, real = segment_ids(rows.counts, everyone)
        if tokens <= SMALL_BATCH:
            token, row, alone, place, tiles = everyone, owner, real, everyone, None
        else:
            token, row, alone, place = rows.offsets[:-1], jnp.arange(len(rows.lengths)), rows.counts == 1, owner
            sizes = {"tile": self._prefill_tile, "block": tuning.prefill_block}
            tiles = work.tile_prompts(rows, tokens=tokens, group=group, window=window, **sizes)
        splits = work.split_contexts(
            token + (rows.lengths - rows.offsets[1:])[row],
            rows.slots[row],
            token,
            alone,
            group=group,
            window=window,
            block=tuning.decode_block,
            wanted=ceil_div(self.cores * tuning.decode_items_per_core, shapes.kv_heads),
            kv_heads=shapes.kv_heads,
            longest=rows.page_table.shape[1] * shapes.page_size,
        )
        return Plan(splits, tiles, rows.page_table, splits.places[place], alone[place], real)

    def attend(self, queries: jax.Array, pool: jax.Array, plan: Plan, *, window: int | None) -> jax.Array:
        _, kv_heads, group, dim = queries.shape
        given = self.lines(queries), pool, plan, group, window
        parts, weights = self.decode(*given)
        merged = jnp.concatenate([_merge(parts, weights, merge, group) for merge in plan.splits.merges])
        attended = take(merged, plan.row)
        if plan.tiles:
            tiled = self.prefill(*given)
            first = jnp.arange(kv_heads)[:, None] * (tiled.shape[1] * tiled.shape[2])
            chunks = take(tiled.reshape(-1, dim), first + plan.tiles.places[:, None])
            attended = jnp.where(plan.alone[:, None, None, None], attended, chunks)
        return jnp.where(plan.real[:, None, None, None], attended, 0)

    def lines(self, queries: jax.Array) -> jax.Array:
        """[kv_heads, lines, dim], with room for a tile that starts on the last line."""
        tokens, kv_heads, group, dim = queries.shape
        lines = queries.swapaxes(0, 1).reshape(kv_heads, tokens * group, dim)
        return jnp.pad(lines, ((0, 0), (0, self._prefill_tile + -tokens * group % work.ALIGNMENT), (0, 0)))

    def decode(
        self, lines: jax.Array, pool: jax.Array, plan: Plan, group: int, window: int | None
    ) -> tuple[jax.Array, jax.Array]:
        blocks = Blocks(self.tuning.decode_block, pool.shape[3], pool.shape[4], group, window)
        height = next(height for height in mma.HEIGHTS if height >= group)
        kernel = mma.MmaKernel(blocks, height, self.tuning.decode_stages, self.hopper, self._interpreter)
        return kernel(lines, pool, plan.page_table, plan.splits.items)

    def prefill(self, lines: jax.Array, pool: jax.Array, plan: Plan, group: int, window: int | None) -> jax.Array:
        assert plan.tiles
        blocks, stages = (
            Blocks(self.tuning.prefill_block, pool.shape[3], pool.shape[4], group, window),
            self.tuning.prefill_stages,
        )
        given = lines, pool, plan.page_table, plan.tiles.items
        if self.hopper:
            return wgmma.WgmmaKernel(blocks, stages, self.cores, self._interpreter)(*given, plan.tiles.total)
        return mma.MmaKernel(blocks, self._prefill_tile, stages, False, self._interpreter)(*given)[0]

    @property
    def _interpreter(self) -> Any:
        return mosaic.interpreter() if self.interpret else None

    @property
    def _prefill_tile(self) -> int:
        return wgmma.TILE if self.hopper else mma.HEIGHTS[-1]


def _merge(parts: jax.Array, weights: jax.Array, merge: work.Merge, group: int) -> jax.Array:
    """Each row's parts, averaged by their total weights: [rows, kv_heads, group, dim]."""
    kv_heads, items, tile, dim = parts.shape
    # [rows, kv_heads, group, most parts]
    lines = (jnp.arange(kv_heads)[:, None, None] * items + merge.parts[:, None, None]) * tile + jnp.arange(group)[
        :, None
    ]
    used = merge.used[:, None, None]
    results = jnp.where(used[..., None], take(parts.reshape(-1, dim), lines), 0).astype(jnp.float32)
    peaks = jnp.broadcast_to(jnp.where(used, take(weights.ravel(), lines), HIDDEN)[..., None], results.shape)

    def join(one: tuple[jax.Array, ...], other: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak = jnp.maximum(one[0], other[0])
        left, right = jnp.exp2(one[0] - peak), jnp.exp2(other[0] - peak)
        return peak, one[1] * left + other[1] * right, one[2] * left + other[2] * right

    # One reduction is one kernel, where a softmax and a sum would be four in every layer.
    _, total, mixed = lax.reduce((peaks, jnp.ones_like(results), results), (HIDDEN, 0.0, 0.0), join, [3])
    return (mixed / total).astype(parts.dtype)
