"""Ragged paged attention for Hopper GPUs (H100, H200, H20), in Pallas on Mosaic GPU.

For one KV head, the queries of the batch form a matrix with a line for each (token, head of the group). That matrix is
cut into tiles of 64 lines, the height of one wgmma. A thread block takes one tile, one request with lines in it, and
one KV head: it streams the request's pages through shared memory by TMA, and stores that request's lines alone. So
prefill chunks and decode rows are the same kind of work, and a group of heads shares each read of its keys and values.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels.attention.paged import HIDDEN, KEYS, VALUES, Rows, ceil_div, deal, first_visible

TILE = 64
BLOCK = 64  # Context tokens that a tile meets at once. With 128, registers spill at a head size of 128.
STAGES = 2  # Blocks of context in shared memory at once: one is multiplied while the next arrives.

Ref = Any


class Work(NamedTuple):
    """What each thread block does. Fields are [items]; an item past the step's work has no lines."""

    tile: jax.Array
    begin: jax.Array  # The request's lines in the tile, counted from the tile's start.
    end: jax.Array
    shift: jax.Array  # From a token's place in the batch to its position.
    first_block: jax.Array
    blocks: jax.Array
    length: jax.Array  # Of the context that the item's last token sees.
    slot: jax.Array


class Plan(NamedTuple):
    work: Work
    page_table: jax.Array
    tokens: jax.Array  # How many are not padding.


@dataclass(frozen=True)
class HopperAttention:
    interpret: bool = False  # Run in Mosaic's interpreter on the CPU, with its race detector on.

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def plan(self, rows: Rows, *, tokens: int, group: int, page_size: int, window: int | None) -> Plan:
        lines = rows.offsets * group
        first_tile = lines[:-1] // TILE
        tiles = jnp.where(rows.counts > 0, ceil_div(lines[1:], TILE) - first_tile, 0)
        # Each boundary between two rows splits at most one tile.
        row, number, real = deal(tiles, jnp.arange(ceil_div(tokens * group, TILE) + len(tiles) - 1))
        tile = first_tile[row] + number
        begin, end = jnp.maximum(lines[row], tile * TILE), jnp.minimum(lines[row + 1], (tile + 1) * TILE)
        shift = (rows.lengths - rows.offsets[1:])[row]
        first_block = first_visible(begin // group + shift, window) // BLOCK
        length = ceil_div(end, group) + shift
        blocks = jnp.where(real, ceil_div(length, BLOCK) - first_block, 0)
        work = Work(tile, begin - tile * TILE, end - tile * TILE, shift, first_block, blocks, length, rows.slots[row])
        return Plan(work, rows.page_table, rows.offsets[-1])

    def attend(self, queries: jax.Array, pool: jax.Array, plan: Plan, *, window: int | None) -> jax.Array:
        tokens, kv_heads, group, dim = queries.shape
        page_size, dtype = pool.shape[3], queries.dtype
        lines = queries.swapaxes(0, 1).reshape(kv_heads, tokens * group, dim)
        lines = jnp.pad(lines, ((0, 0), (0, -tokens * group % TILE), (0, 0)))
        swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
        arrivals = plgpu.Barrier(num_arrivals=ceil_div(BLOCK, page_size), num_barriers=STAGES)
        attended = plgpu.kernel(
            partial(_kernel, group=group, window=window),
            out_type=jax.ShapeDtypeStruct(lines.shape, dtype),
            scratch_types=[
                _Shared(
                    queries=plgpu.SMEM((TILE, dim), dtype, transforms=swizzled),
                    keys=plgpu.SMEM((STAGES, BLOCK, dim), dtype, transforms=swizzled),
                    values=plgpu.SMEM((STAGES, BLOCK, dim), dtype, transforms=swizzled),
                    attended=plgpu.SMEM((TILE, dim), dtype),
                    queries_arrived=plgpu.Barrier(),
                    keys_arrived=arrivals,
                    values_arrived=arrivals,
                )
            ],
            grid=(len(plan.work.tile), kv_heads),
            grid_names=("item", "head"),
            interpret=_interpreter() if self.interpret else None,
        )(lines, pool, plan.page_table, jnp.stack(plan.work, axis=1))
        attended = attended[:, : tokens * group].reshape(kv_heads, tokens, group, dim).swapaxes(0, 1)
        return jnp.where(jnp.arange(tokens)[:, None, None, None] < plan.tokens, attended, 0)


def _interpreter() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # Public only from jax 0.12.

    return InterpretGPUParams(detect_races=True)


class _Shared(NamedTuple):
    """A thread block's shared memory."""

    queries: Ref
    keys: Ref
    values: Ref
    attended: Ref
    queries_arrived: Ref
    keys_arrived: Ref
    values_arrived: Ref


def _kernel(
    queries: Ref, pool: Ref, page_table: Ref, items: Ref, out: Ref, shared: _Shared, *, group: int, window: int | None
) -> None:
    item, head = lax.axis_index("item"), lax.axis_index("head")
    work = Work(*(items[item, field] for field in range(len(Work._fields))))
    page_size, dim, dtype = pool.shape[3], pool.shape[4], queries.dtype
    run = min(page_size, BLOCK)  # Tokens that one copy brings.
    layout = plgpu.Layout.WGMMA

    def fetch(step: jax.Array | int, stage: jax.Array | int) -> None:
        @pl.when(step < work.blocks)
        def _() -> None:
            for part in range(0, BLOCK, run):
                # Past the context's end its last run is read again: the table there may be stale, or end.
                token = jnp.minimum((work.first_block + step) * BLOCK + part, work.length - 1)
                page = pool.at[page_table[work.slot, lax.div(token, page_size)], head]
                source = pl.ds(lax.div(lax.rem(token, page_size), run) * run if run < page_size else 0, run)
                for which, into, arrived in (
                    (KEYS, shared.keys, shared.keys_arrived),
                    (VALUES, shared.values, shared.values_arrived),
                ):
                    plgpu.copy_gmem_to_smem(page.at[which, source], into.at[stage, pl.ds(part, run)], arrived.at[stage])

    def iota(shape: tuple[int, int], axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)

    def spread(column: jax.Array, width: int) -> jax.Array:
        return lax.broadcast_in_dim(column, (TILE, width), [0])

    def one_block(step: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, mixed = state
        stage, start = lax.rem(step, STAGES), (work.first_block + step) * BLOCK
        keys, values = shared.keys.at[stage], shared.values.at[stage]

        def score(into: Ref) -> jax.Array:
            plgpu.wgmma(into, shared.queries, keys.transpose((1, 0)))
            return into[...]

        plgpu.barrier_wait(shared.keys_arrived.at[stage])
        scores = pl.run_scoped(score, plgpu.ACC((TILE, BLOCK), jnp.float32)) * (math.log2(math.e) / math.sqrt(dim))
        # How far each line lies past the first line of the key's own token; counting in lines spares a division.
        distance = iota((TILE, BLOCK), 0) + (work.tile * TILE + (work.shift - start) * group)
        distance -= iota((TILE, BLOCK), 1) * group
        scores = jnp.where(distance >= 0, scores, HIDDEN)
        if window is not None:
            scores = jnp.where(distance < window * group, scores, HIDDEN)
        new_peak = jnp.maximum(peak, scores.max(1))
        old, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores - spread(new_peak, BLOCK))

        plgpu.barrier_wait(shared.values_arrived.at[stage])

        @pl.when(start + BLOCK > work.length)
        def _() -> None:  # A weight of zero would not silence a NaN in the unused part of a page.
            values[...] = jnp.where(iota((BLOCK, dim), 0) < work.length - start, values[...], 0)
            plgpu.commit_smem()  # wgmma would not see the store without this fence. The interpreter does not check it.

        mix = pl.run_state(lambda into: plgpu.wgmma(into, weights.astype(dtype), values))
        mixed = mix(plgpu.ACC.init(mixed * spread(old, dim)))
        fetch(step + STAGES, stage)
        return new_peak, total * old + weights.sum(1), mixed

    @pl.when(work.blocks > 0)
    def _() -> None:
        lines = pl.ds(work.tile * TILE, TILE)
        plgpu.copy_gmem_to_smem(queries.at[head, lines], shared.queries, shared.queries_arrived)
        for stage in range(STAGES):
            fetch(stage, stage)
        empty = (
            plgpu.layout_cast(jnp.full((TILE,), HIDDEN, jnp.float32), layout.reduce(1)),
            plgpu.layout_cast(jnp.zeros((TILE,), jnp.float32), layout.reduce(1)),
            plgpu.layout_cast(jnp.zeros((TILE, dim), jnp.float32), layout),
        )
        plgpu.barrier_wait(shared.queries_arrived)
        _, total, mixed = lax.fori_loop(0, work.blocks, one_block, empty)
        shared.attended[...] = (mixed / spread(total, dim)).astype(dtype)
        plgpu.commit_smem()
        _store_lines(shared.attended, out.at[head], work)


def _store_lines(attended: Ref, out: Ref, work: Work) -> None:
    """Stores the request's lines of the tile. A copy's size is fixed, so there is one for each bit of their count."""
    count = work.end - work.begin
    for run in (1 << bit for bit in range(TILE.bit_length())):
        line = work.begin + (count & (run - 1))

        @pl.when(count & run != 0)
        def _(line: jax.Array = line, run: int = run) -> None:
            plgpu.copy_smem_to_gmem(attended.at[pl.ds(line, run)], out.at[pl.ds(work.tile * TILE + line, run)])

    plgpu.wait_smem_to_gmem(0)
