"""Ragged paged attention in plain XLA: the reference, and the path for GPUs before Ampere and CPUs with no compiler.

Both loops turn as often as the step's own tokens require, whatever the pool's size and the length limit, and a long row
does not make its neighbours pay for its length. Index arithmetic stays in the plan, because what stands in `attend` is
compiled and run once for every layer. Only the plan grows with the length limit, and it is made once a step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels.attention.paged import (
    HIDDEN,
    KEYS,
    VALUES,
    Rows,
    Shapes,
    ceil_div,
    first_visible,
    segment_ids,
    set_rows,
    take,
)

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # Highest score, sum of weights, weighted sum of values.


class Pieces(NamedTuple):
    """Work for queries that attend alone: each piece is one query against one block of its context."""

    query: jax.Array  # [turns, width], an index into `Plan.singles`; out of range for padding
    token: jax.Array  # [turns, width], that query's place in the batch
    position: jax.Array  # [turns, width], its position, counted from the block's start
    pages: jax.Array  # [turns, width, pages of a block]


class Tiles(NamedTuple):
    """Work for long rows: each tile is a run of one row's queries against all their context. Fields are [tiles]."""

    start: jax.Array  # A tile at the batch's end starts early, on tokens that are not its own.
    begin: jax.Array
    end: jax.Array
    shift: jax.Array  # From a token's place in the batch to its position.
    first_block: jax.Array
    end_block: jax.Array
    slot: jax.Array


class Plan(NamedTuple):
    singles: jax.Array  # The tokens that attend alone; out of range for padding.
    pieces: Pieces
    turns: jax.Array
    tiles: Tiles
    tile_count: jax.Array
    page_table: jax.Array  # [slots, blocks, pages of a block]


@dataclass(frozen=True)
class XlaAttention:
    piece_block: int  # Context tokens in one piece.
    piece_widths: tuple[int, int]  # The fewest and the most pieces in a turn; between them, one for each query.
    tile: int  # Queries in one tile.
    tile_block: int  # Context tokens that a tile meets at once.
    small_batch: int  # Up to this many tokens, all attend alone, and the loop over tiles is not compiled.
    widen: bool  # Whether to multiply in float32.

    def pool_dtype(self, dtype: str) -> str:
        # To scatter into 16-bit floats, XLA's CPU compiler widens the whole pool. Integers it leaves alone.
        return "uint16" if self.widen and dtype != "float32" else dtype

    def plan(self, rows: Rows, *, tokens: int, shapes: Shapes, window: int | None) -> Plan:
        page_size = shapes.page_size
        if tokens <= self.small_batch:
            token = jnp.arange(tokens)
            row, _, alone = segment_ids(rows.counts, token)
        else:
            token, row, alone = rows.offsets[:-1], jnp.arange(len(rows.lengths)), rows.counts == 1
        shift = rows.lengths - rows.offsets[1:]

        table, size = _in_blocks(rows.page_table, self.piece_block, page_size)
        position = token + shift[row]
        first = first_visible(position, window) // size
        counts = jnp.where(alone, position // size + 1 - first, 0)
        width = min(max(len(token), self.piece_widths[0]), self.piece_widths[1])
        query, number, real = segment_ids(counts, jnp.arange(ceil_div(len(token) * table.shape[1], width) * width))
        block = jnp.where(real, first[query] + number, 0)
        pieces = Pieces(
            query=jnp.where(real, query, len(token)),
            token=token[query],
            position=position[query] - block * size,
            pages=table[rows.slots[row[query]], block],
        )
        pieces = jax.tree.map(lambda field: field.reshape(-1, width, *field.shape[1:]), pieces)

        table, size = _in_blocks(rows.page_table, self.tile_block, page_size)
        tile = min(self.tile, tokens)
        tile_counts = jnp.where(rows.counts > 1, ceil_div(rows.counts, tile), 0)
        row, number, _ = segment_ids(tile_counts, jnp.arange(tokens // tile + len(rows.lengths)))
        begin = rows.offsets[row] + number * tile
        end = jnp.minimum(begin + tile, rows.offsets[row + 1])
        tiles = Tiles(
            start=jnp.minimum(begin, tokens - tile),
            begin=begin,
            end=end,
            shift=shift[row],
            first_block=first_visible(begin + shift[row], window) // size,
            end_block=ceil_div(end + shift[row], size),
            slot=rows.slots[row],
        )
        singles = jnp.where(alone, token, tokens)
        return Plan(singles, pieces, ceil_div(counts.sum(), width), tiles, tile_counts.sum(), table)

    def attend(self, queries: jax.Array, pool: jax.Array, plan: Plan, *, window: int | None) -> jax.Array:
        context = _Context(pool, queries.dtype, window)
        wide = queries.astype(jnp.float32 if self.widen else queries.dtype)
        attended = _attend_alone(wide, context, plan)
        if len(queries) > self.small_batch:
            attended = set_rows(jnp.zeros_like(wide), plan.singles, attended, plan.singles < len(queries))
            attended = _attend_in_tiles(wide, context, plan, min(self.tile, len(queries)), attended)
        return attended.astype(queries.dtype)


# A CPU wants work that stays in its cache. On a GPU each turn of a loop waits for the host, so turns are few and big.
FOR_CPU = XlaAttention(piece_block=128, piece_widths=(2, 16), tile=64, tile_block=128, small_batch=32, widen=True)
FOR_GPU = XlaAttention(piece_block=256, piece_widths=(32, 128), tile=512, tile_block=1024, small_batch=8, widen=False)


@dataclass(frozen=True)
class _Context:
    """The keys and values that queries attend to."""

    pool: jax.Array
    dtype: jnp.dtype  # What the pool's bits mean.
    window: int | None

    def attend_block(
        self, queries: jax.Array, positions: jax.Array, first: jax.Array, last: jax.Array, pages: jax.Array
    ) -> Softmax:
        """Lets queries[p], [kv_heads, n, dim], attend to the block in pages[p].

        `positions` is [p, n]. `first` and `last` are [p], the positions of the first and the last real query. All count
        from the block's start.
        """
        _, kv_heads, _, page_size, dim = self.pool.shape
        size = pages.shape[1] * page_size
        sheets = (pages[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]) * 2

        def read(which: int) -> jax.Array:
            stored = take(self.pool.reshape(-1, page_size, dim), sheets + which)
            return lax.bitcast_convert_type(stored, self.dtype).astype(queries.dtype).reshape(-1, kv_heads, size, dim)

        def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.einsum(spec, a.astype(b.dtype), b, precision="highest", preferred_element_type=jnp.float32)

        distance = positions[:, None, :, None] - jnp.arange(size)
        visible = distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)
        scores = jnp.where(visible, product("phnd,phsd->phns", queries, read(KEYS)) * dim**-0.5, HIDDEN)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        key_positions = jnp.arange(size)[:, None]
        is_readable = key_positions <= last[:, None, None, None]
        if self.window is not None:
            is_readable &= key_positions > first[:, None, None, None] - self.window
        values = jnp.where(is_readable, read(VALUES), 0)  # A weight of zero would not silence a NaN.
        return peak, weights.sum(-1, keepdims=True), product("phns,phsd->phnd", weights, values)


def _attend_alone(queries: jax.Array, context: _Context, plan: Plan) -> jax.Array:
    """Returns [singles, kv_heads, group, dim]. Pieces of any queries share a turn, and are merged by scatters."""

    def turn(index: jax.Array, state: Softmax) -> Softmax:
        query, token, position, pages = (_at(field, index) for field in plan.pieces)
        peak, total, mixed = context.attend_block(take(queries, token), position[:, None], position, position, pages)
        new_peak = state[0].at[query].max(peak, wrap_negative_indices=False)
        old, new = jnp.exp(state[0] - new_peak), jnp.exp(peak - take(new_peak, query))
        return (
            new_peak,
            (state[1] * old).at[query].add(total * new, wrap_negative_indices=False),
            (state[2] * old).at[query].add(mixed * new, wrap_negative_indices=False),
        )

    _, total, mixed = lax.fori_loop(0, plan.turns, turn, _empty((len(plan.singles), *queries.shape[1:])))
    return (mixed / jnp.maximum(total, 1)).astype(queries.dtype)  # The total is 0 for padding, else at least 1.


def _attend_in_tiles(queries: jax.Array, context: _Context, plan: Plan, tile: int, attended: jax.Array) -> jax.Array:
    _, kv_heads, group, dim = queries.shape
    size = plan.page_table.shape[2] * context.pool.shape[3]

    def one_tile(index: jax.Array, attended: jax.Array) -> jax.Array:
        start, begin, end, shift, first_block, end_block, slot = (_at(field, index) for field in plan.tiles)

        def cut(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, start, tile, allow_negative_indices=False)

        token = start + jnp.arange(tile)
        folded = cut(queries).swapaxes(0, 1).reshape(1, kv_heads, tile * group, dim)
        positions = jnp.repeat(token + shift, group)[None]

        def one_block(block: jax.Array, state: Softmax) -> Softmax:
            pages, last = _at(_at(plan.page_table, slot), block), end - 1 + shift - block * size
            first = begin + shift - block * size
            peak, total, mixed = context.attend_block(
                folded, positions - block * size, first[None], last[None], pages[None]
            )
            new_peak = jnp.maximum(state[0], peak)
            old, new = jnp.exp(state[0] - new_peak), jnp.exp(peak - new_peak)
            return new_peak, state[1] * old + total * new, state[2] * old + mixed * new

        _, total, mixed = lax.fori_loop(first_block, end_block, one_block, _empty(folded.shape))
        result = (mixed / total).reshape(kv_heads, tile, group, dim).swapaxes(0, 1).astype(attended.dtype)
        result = jnp.where(((token >= begin) & (token < end))[:, None, None, None], result, cut(attended))
        return lax.dynamic_update_slice_in_dim(attended, result, start, 0, allow_negative_indices=False)

    return lax.fori_loop(0, plan.tile_count, one_tile, attended)


def _in_blocks(page_table: jax.Array, tokens: int, page_size: int) -> tuple[jax.Array, int]:
    """The table as [slots, blocks, pages of a block], for blocks of about `tokens`, and their true size."""
    pages = ceil_div(tokens, page_size)
    padded = jnp.pad(page_table, ((0, 0), (0, -page_table.shape[1] % pages)))
    return padded.reshape(len(page_table), -1, pages), pages * page_size


def _empty(shape: tuple[int, ...]) -> Softmax:
    column = jnp.zeros((*shape[:-1], 1), jnp.float32)
    return column + HIDDEN, column, jnp.zeros(shape, jnp.float32)


def _at(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
