"""Ragged paged attention in plain XLA: the reference, and the backend for GPUs before Ampere and CPUs with no compiler.

There are two loops. The decode loop takes single tokens, each against one block of its context at a time. The prefill
loop takes tiles of a row's tokens. Both run as often as the step's own tokens require, whatever the pool's size and the
length limit, and a long row does not make its neighbours pay for its length.

Index arithmetic stays in `plan`, because `attend` is compiled and run once for every layer. Only the plan grows with
the length limit, and it is made once a step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels.attention import fp8, paged, rotary
from jaxserve_kernels.attention.paged import (
    KEYS,
    MASK_VALUE,
    VALUES,
    AttentionInputs,
    AttentionShape,
    RaggedBatch,
    SoftmaxState,
    ceil_div,
    first_visible,
    segment_ids,
    set_rows,
    take,
)


class _DecodePairs(NamedTuple):
    """The work of the decode loop: pairs of one token and one block of its context. Fields are [iterations, pairs]."""

    decode_index: jax.Array  # An index into `XlaPlan.decode_tokens`, which is out of range for padding.
    token: jax.Array  # That token's index in the batch.
    position: jax.Array  # Its position, counted from the block's start.
    pages: jax.Array  # The block's pages, along a third axis.


class _QueryTiles(NamedTuple):
    """The work of the prefill loop: runs of one row's tokens, each against all its context. Fields are [tiles]."""

    slice_start: jax.Array  # This is `begin`, but at the batch's end a tile starts earlier so that it fits.
    begin: jax.Array  # The tile's own tokens are begin:end in the batch.
    end: jax.Array
    position_shift: jax.Array  # Adding this to a token's index in the batch gives its position.
    first_block: jax.Array
    end_block: jax.Array
    slot: jax.Array


class XlaPlan(NamedTuple):
    """The work of one step."""

    decode_tokens: jax.Array  # The tokens that the decode loop takes. Padding is out of range.
    decode_pairs: _DecodePairs
    num_decode_iterations: jax.Array
    tiles: _QueryTiles
    num_tiles: jax.Array
    block_table: jax.Array  # The page table in blocks for the prefill loop: [slots, blocks, pages of a block].


@dataclass(frozen=True)
class XlaAttention:
    decode_block: int  # The number of context tokens in a block of the decode loop.
    # An iteration of the decode loop has as many pairs as there are decode tokens, within these bounds.
    min_pairs: int
    max_pairs: int
    prefill_tile: int  # The number of tokens in a tile.
    prefill_block: int  # The number of context tokens that a tile attends to at once.
    small_batch: int  # Up to this many tokens, the decode loop takes all, and the prefill loop is not compiled.
    in_float32: bool  # Whether the matmuls' operands are converted to float32.

    def pool_dtype(self, dtype: str) -> str:
        # To scatter into 16-bit floats, XLA's CPU compiler converts the whole pool. It leaves integers alone.
        return "uint16" if self.in_float32 and dtype != "float32" else dtype

    def plan(self, batch: RaggedBatch, *, tokens: int, shapes: AttentionShape, window: int | None) -> XlaPlan:
        # The candidates for the decode loop are all tokens of a small batch, or else the first token of each row.
        if tokens <= self.small_batch:
            token = jnp.arange(tokens)
            row, _, is_decode = segment_ids(batch.query_lengths, token)
        else:
            token = batch.offsets[:-1]
            row = jnp.arange(len(batch.lengths))
            is_decode = batch.query_lengths == 1
        position_shift = batch.lengths - batch.offsets[1:]

        block_table, block_size = _split_into_blocks(batch.page_table, self.decode_block, shapes.page_size)
        position = token + position_shift[row]
        first_block = first_visible(position, window) // block_size
        num_blocks = jnp.where(is_decode, position // block_size + 1 - first_block, 0)
        num_pairs = min(max(len(token), self.min_pairs), self.max_pairs)
        max_iterations = ceil_div(len(token) * block_table.shape[1], num_pairs)
        decode_index, block_offset, is_real = segment_ids(num_blocks, jnp.arange(max_iterations * num_pairs))
        block = jnp.where(is_real, first_block[decode_index] + block_offset, 0)
        pairs = _DecodePairs(
            decode_index=jnp.where(is_real, decode_index, len(token)),
            token=token[decode_index],
            position=position[decode_index] - block * block_size,
            pages=block_table[batch.slots[row[decode_index]], block],
        )
        pairs = jax.tree.map(lambda field: field.reshape(-1, num_pairs, *field.shape[1:]), pairs)

        block_table, block_size = _split_into_blocks(batch.page_table, self.prefill_block, shapes.page_size)
        tiles, tiles_per_row = self._plan_tiles(batch, tokens, position_shift, block_size, window)
        return XlaPlan(
            decode_tokens=jnp.where(is_decode, token, tokens),
            decode_pairs=pairs,
            num_decode_iterations=ceil_div(num_blocks.sum(), num_pairs),
            tiles=tiles,
            num_tiles=tiles_per_row.sum(),
            block_table=block_table,
        )

    def _plan_tiles(
        self, batch: RaggedBatch, num_tokens: int, position_shift: jax.Array, block_size: int, window: int | None
    ) -> tuple[_QueryTiles, jax.Array]:
        """Returns the tiles, and how many of them each row has."""
        tile_size = min(self.prefill_tile, num_tokens)
        tiles_per_row = jnp.where(batch.query_lengths > 1, ceil_div(batch.query_lengths, tile_size), 0)
        max_tiles = num_tokens // tile_size + len(batch.lengths)
        row, tile_in_row, _ = segment_ids(tiles_per_row, jnp.arange(max_tiles))
        begin = batch.offsets[row] + tile_in_row * tile_size
        end = jnp.minimum(begin + tile_size, batch.offsets[row + 1])
        tiles = _QueryTiles(
            slice_start=jnp.minimum(begin, num_tokens - tile_size),
            begin=begin,
            end=end,
            position_shift=position_shift[row],
            first_block=first_visible(begin + position_shift[row], window) // block_size,
            end_block=ceil_div(end + position_shift[row], block_size),
            slot=batch.slots[row],
        )
        return tiles, tiles_per_row

    def attend(
        self,
        qkv: jax.Array,
        cache: jax.Array,
        inputs: AttentionInputs,
        *,
        shapes: AttentionShape,
        window: int | None,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]:
        num_tokens = len(qkv)
        dtype = qkv.dtype
        plan: XlaPlan = inputs.plan
        pool = paged.write(paged.as_pool(cache, shapes), qkv, inputs)
        context = _PagedContext(pool, dtype, inputs.kv_scales, inputs.sinks, window, scale)
        queries = rotary.rotate(qkv[:, :, :-2], inputs.rotation)
        queries = queries.astype(jnp.float32 if self.in_float32 else dtype)
        output = _decode(queries, context, plan)
        if num_tokens > self.small_batch:
            output = set_rows(jnp.zeros_like(queries), plan.decode_tokens, output, plan.decode_tokens < num_tokens)
            output = _prefill(queries, context, plan, min(self.prefill_tile, num_tokens), output)
        return output.astype(dtype), pool.reshape(cache.shape)


# A CPU wants work that stays in its cache.
FOR_CPU = XlaAttention(
    decode_block=128, min_pairs=2, max_pairs=16, prefill_tile=64, prefill_block=128, small_batch=32, in_float32=True
)
# On a GPU each iteration of a loop waits for the host, so the iterations are few and large.
FOR_GPU = XlaAttention(
    decode_block=256, min_pairs=32, max_pairs=128, prefill_tile=512, prefill_block=1024, small_batch=8, in_float32=False
)


@dataclass(frozen=True)
class _PagedContext:
    """The keys and values that queries attend to."""

    pool: jax.Array
    dtype: jnp.dtype  # What the pool's bits mean, unless it holds fp8.
    kv_scales: jax.Array | None
    sinks: jax.Array | None
    window: int | None
    scale: float

    def attend_block(
        self, queries: jax.Array, positions: jax.Array, first: jax.Array, last: jax.Array, pages: jax.Array
    ) -> SoftmaxState:
        """Lets each queries[p], [kv_heads, n, dim], attend to the block in pages[p].

        `positions` is [p, n]. `first` and `last` are [p], the positions of the first and the last real query. All count
        from the block's start.
        """
        _, kv_heads, _, page_size, width = self.pool.shape
        key_scale, value_scale = (1.0, 1.0) if self.kv_scales is None else self.kv_scales
        block_size = pages.shape[1] * page_size
        # This is the flat index of the keys in the pool's first three axes. The values follow them.
        outer_index = (pages[:, None, :] * kv_heads + jnp.arange(kv_heads)[:, None]) * 2

        def read(keys_or_values: int) -> jax.Array:
            bits = take(self.pool.reshape(-1, page_size, width), outer_index + keys_or_values)
            bits = bits.reshape(-1, kv_heads, block_size, width)
            if self.kv_scales is None:
                return lax.bitcast_convert_type(bits, self.dtype).astype(queries.dtype)
            return jnp.concatenate(fp8.unpack_halves(bits, queries.dtype), axis=-1)

        distance = positions[:, None, :, None] - jnp.arange(block_size)
        is_visible = distance >= 0
        if self.window is not None:
            is_visible &= distance < self.window
        scores = _matmul("phnd,phsd->phns", queries, read(KEYS)) * (self.scale * key_scale)
        scores = jnp.where(is_visible, scores, MASK_VALUE)
        max_score = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - max_score)

        # Values past the context's end or before the window may be NaN, which a weight of zero would not remove.
        key_positions = jnp.arange(block_size)[:, None]
        is_readable = key_positions <= last[:, None, None, None]
        if self.window is not None:
            is_readable &= key_positions > first[:, None, None, None] - self.window
        values = jnp.where(is_readable, read(VALUES), 0)
        weighted_values = _matmul("phns,phsd->phnd", weights, values) * value_scale
        return SoftmaxState(max_score, weights.sum(-1, keepdims=True), weighted_values)


def _decode(queries: jax.Array, context: _PagedContext, plan: XlaPlan) -> jax.Array:
    """Returns [decode tokens, kv_heads, group, dim]. Scatters merge the pairs that belong to one token."""

    def attend_pairs(iteration: jax.Array, state: SoftmaxState) -> SoftmaxState:
        index, token, position, pages = (_at(field, iteration) for field in plan.decode_pairs)
        block = context.attend_block(take(queries, token), position[:, None], position, position, pages)
        max_score = state.max_score.at[index].max(block.max_score, wrap_negative_indices=False)
        state_scale = jnp.exp(state.max_score - max_score)
        block_scale = jnp.exp(block.max_score - take(max_score, index))

        def accumulate(sums: jax.Array, block_sums: jax.Array) -> jax.Array:
            return (sums * state_scale).at[index].add(block_sums * block_scale, wrap_negative_indices=False)

        weight_sum = accumulate(state.weight_sum, block.weight_sum)
        weighted_values = accumulate(state.weighted_values, block.weighted_values)
        return SoftmaxState(max_score, weight_sum, weighted_values)

    state = _initial_state((len(plan.decode_tokens), *queries.shape[1:]), context.sinks)
    state = lax.fori_loop(0, plan.num_decode_iterations, attend_pairs, state)
    weight_sum = jnp.maximum(state.weight_sum, 1)  # The sum is 0 for padding, and otherwise at least 1.
    return (state.weighted_values / weight_sum).astype(queries.dtype)


def _prefill(queries: jax.Array, context: _PagedContext, plan: XlaPlan, tile_size: int, output: jax.Array) -> jax.Array:
    """Returns `output` with the results of all tiles written into it."""
    _, kv_heads, group, dim = queries.shape
    block_size = plan.block_table.shape[2] * context.pool.shape[3]
    tile_sinks = None if context.sinks is None else jnp.tile(context.sinks, (1, tile_size))

    def attend_tile(tile_index: jax.Array, output: jax.Array) -> jax.Array:
        tile = _QueryTiles._make(_at(field, tile_index) for field in plan.tiles)

        def slice_tile(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, tile.slice_start, tile_size, allow_negative_indices=False)

        token = tile.slice_start + jnp.arange(tile_size)
        tile_queries = slice_tile(queries).swapaxes(0, 1).reshape(1, kv_heads, tile_size * group, dim)
        positions = jnp.repeat(token + tile.position_shift, group)[None]

        def attend_block(block_index: jax.Array, state: SoftmaxState) -> SoftmaxState:
            pages = _at(_at(plan.block_table, tile.slot), block_index)
            last = tile.end - 1 + tile.position_shift - block_index * block_size
            first = tile.begin + tile.position_shift - block_index * block_size
            block_positions = positions - block_index * block_size
            block = context.attend_block(tile_queries, block_positions, first[None], last[None], pages[None])
            return _merge_states(state, block)

        state = _initial_state(tile_queries.shape, tile_sinks)
        state = lax.fori_loop(tile.first_block, tile.end_block, attend_block, state)
        result = state.weighted_values / state.weight_sum
        result = result.reshape(kv_heads, tile_size, group, dim).swapaxes(0, 1).astype(output.dtype)
        is_in_tile = (token >= tile.begin) & (token < tile.end)
        result = jnp.where(is_in_tile[:, None, None, None], result, slice_tile(output))
        return lax.dynamic_update_slice_in_dim(output, result, tile.slice_start, 0, allow_negative_indices=False)

    return lax.fori_loop(0, plan.num_tiles, attend_tile, output)


def _initial_state(output_shape: tuple[int, ...], sinks: jax.Array | None) -> SoftmaxState:
    """`output_shape` is [n, kv_heads, queries, dim], and `sinks` is [kv_heads, queries]."""
    zeros = jnp.zeros((*output_shape[:-1], 1), jnp.float32)
    weighted_values = jnp.zeros(output_shape, jnp.float32)
    if sinks is None:
        return SoftmaxState(zeros + MASK_VALUE, zeros, weighted_values)
    return SoftmaxState(zeros + sinks[..., None], zeros + 1, weighted_values)


def _merge_states(state: SoftmaxState, block: SoftmaxState) -> SoftmaxState:
    max_score = jnp.maximum(state.max_score, block.max_score)
    state_scale = jnp.exp(state.max_score - max_score)
    block_scale = jnp.exp(block.max_score - max_score)
    weight_sum = state.weight_sum * state_scale + block.weight_sum * block_scale
    weighted_values = state.weighted_values * state_scale + block.weighted_values * block_scale
    return SoftmaxState(max_score, weight_sum, weighted_values)


def _split_into_blocks(page_table: jax.Array, min_block_size: int, page_size: int) -> tuple[jax.Array, int]:
    """Returns the table as [slots, blocks, pages of a block], and the number of tokens in a block."""
    pages_per_block = ceil_div(min_block_size, page_size)
    padded = jnp.pad(page_table, ((0, 0), (0, -page_table.shape[1] % pages_per_block)))
    return padded.reshape(len(page_table), -1, pages_per_block), pages_per_block * page_size


def _matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a.astype(b.dtype), b, precision="highest", preferred_element_type=jnp.float32)


def _at(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
