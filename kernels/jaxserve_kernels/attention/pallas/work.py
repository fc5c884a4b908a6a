"""Cuts a step's attention into work items for the kernels' thread blocks. This runs once a step, in plain XLA.

Here a query is one head of one token. For one KV head, the batch's queries form a matrix of [tokens * group, dim]. A
work item is a tile of that matrix, for one request, against a run of blocks of that request's context. So all the heads
of a group share each read of their keys and values. Where a tile reaches into another request's queries, nobody reads
its results for those.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxserve_kernels.attention.paged import RaggedBatch, ceil_div, first_visible, segment_ids

ALIGNMENT = 8  # A swizzled copy starts at a multiple of this many queries.
MIN_BLOCKS_PER_SPLIT = 2  # With fewer, no load would overlap with a matmul.
MAX_SPLITS_PER_MERGE = 2048  # This counts over all its rows and KV heads. Each row may have four in any case.
NUM_LONG_ROWS = 8  # In a large batch, this many of the longest rows get a second merge, and so can have many splits.


class WorkItem(NamedTuple):
    """Fields are [items] in a plan, and scalars in a kernel. An item that is only padding has no blocks."""

    first_query: jax.Array  # Where its tile starts in the matrix of queries.
    sequence_index: jax.Array  # That query's index in its own sequence: position * group + head.
    first_block: jax.Array
    num_blocks: jax.Array
    first_key: jax.Array  # The first position in the window of its first real query.
    length: jax.Array  # The length of its request's whole context.
    slot: jax.Array


class SplitMerge(NamedTuple):
    """Says which splits one reduction merges. Fields are [rows, max splits]."""

    items: jax.Array  # The work items of each row.
    is_real: jax.Array


class DecodeWork(NamedTuple):
    """The work for single tokens. As in FlashDecoding, a long context is split, and the splits' results are merged."""

    items: jax.Array  # [items, fields of WorkItem]
    merges: list[SplitMerge]
    result_index: jax.Array  # [rows], where each row's result is among those of all the merges, end to end.


class PrefillWork(NamedTuple):
    """The work for chunks of prompts. Of each row's tiles, the one with the longest context comes first."""

    items: jax.Array  # [items, fields of WorkItem]
    num_items: jax.Array  # Without padding.
    result_index: jax.Array  # [tokens, group], where each query's result is among all the items' tiles, end to end.


def plan_decode(
    positions: jax.Array,
    slots: jax.Array,
    tokens: jax.Array,
    is_decode: jax.Array,
    *,
    group: int,
    window: int | None,
    block_size: int,
    target_items: int,
    kv_heads: int,
    max_length: int,
) -> DecodeWork:
    """Makes about `target_items` items of equal size, or one for each row if there are more rows than that.

    Each array has one entry, here called a row, for each token that the decode kernel may take.
    """

    def max_splits(num_rows: int) -> int:
        merge_limit = max(MAX_SPLITS_PER_MERGE // (num_rows * kv_heads), 4)
        return min(merge_limit, ceil_div(max_length, block_size * MIN_BLOCKS_PER_SPLIT), target_items)

    first_block = first_visible(positions, window) // block_size
    num_blocks = jnp.where(is_decode, positions // block_size + 1 - first_block, 0)
    blocks_per_split = jnp.maximum(ceil_div(num_blocks.sum(), target_items), MIN_BLOCKS_PER_SPLIT)

    # One merge covers all rows. If that leaves each row only few splits, a second one covers the longest rows.
    rows = jnp.arange(len(num_blocks))
    usual_limit = max_splits(len(rows))
    long_limit = max_splits(NUM_LONG_ROWS)
    merge_rows_and_limits = [(rows, usual_limit)]
    split_limits = jnp.full_like(rows, usual_limit)
    result_index = rows
    if long_limit > 2 * usual_limit:
        is_longer = num_blocks > num_blocks[:, None]
        wins_tie = (num_blocks == num_blocks[:, None]) & (rows < rows[:, None])
        rank = (is_longer | wins_tie).sum(1)  # The longest row has rank 0.
        long_rows = jnp.where(rank == rows[:NUM_LONG_ROWS, None], rows, 0).sum(1)
        merge_rows_and_limits.append((long_rows, long_limit))
        split_limits = jnp.where(rank < NUM_LONG_ROWS, long_limit, usual_limit)
        result_index = jnp.where(rank < NUM_LONG_ROWS, len(rows) + rank, rows)

    num_splits = jnp.minimum(ceil_div(num_blocks, blocks_per_split), split_limits)
    merge_capacity = sum(len(merge_rows) * limit for merge_rows, limit in merge_rows_and_limits)
    max_items = min(target_items + len(rows), merge_capacity)
    row, split, is_real = segment_ids(num_splits, jnp.arange(max_items))
    next_split = split + 1
    begin = num_blocks[row] * split // jnp.maximum(num_splits[row], 1)
    end = num_blocks[row] * next_split // jnp.maximum(num_splits[row], 1)
    items = WorkItem(
        first_query=tokens[row] * group,
        sequence_index=positions[row] * group,
        first_block=first_block[row] + begin,
        num_blocks=jnp.where(is_real, end - begin, 0),
        first_key=first_visible(positions[row], window),
        length=positions[row] + 1,
        slot=slots[row],
    )
    merges = [_plan_merge(merge_rows, limit, num_splits) for merge_rows, limit in merge_rows_and_limits]
    return DecodeWork(jnp.stack(items, axis=1), merges, result_index)


def _plan_merge(rows: jax.Array, max_splits: int, num_splits: jax.Array) -> SplitMerge:
    is_real = jnp.arange(max_splits) < num_splits[rows, None]
    first_item = jnp.cumsum(num_splits) - num_splits
    items = first_item[rows, None] + jnp.arange(max_splits)
    return SplitMerge(jnp.where(is_real, items, 0), is_real)


def plan_prefill(
    batch: RaggedBatch, *, num_tokens: int, group: int, window: int | None, tile_size: int, block_size: int
) -> PrefillWork:
    """Cuts the rows of several tokens into tiles. No tile reads a block that the mask would hide completely."""
    begin = batch.offsets[:-1] * group  # Each row's queries are begin:end.
    end = batch.offsets[1:] * group
    aligned_begin = begin // ALIGNMENT * ALIGNMENT
    num_tiles = jnp.where(batch.query_lengths > 1, ceil_div(end - aligned_begin, tile_size), 0)
    max_rows = min(len(num_tiles), num_tokens // 2)
    max_items = (num_tokens * group + max_rows * (ALIGNMENT + tile_size - 2)) // tile_size
    row, item_in_row, is_real = segment_ids(num_tiles, jnp.arange(max_items))

    # A row's last tile comes first, so that the short items fill the gaps at the end.
    first_query = aligned_begin[row] + (num_tiles[row] - 1 - item_in_row) * tile_size
    # Adding this to a query's index in the batch gives its index in its sequence.
    shift = (batch.lengths - batch.offsets[1:])[row] * group
    first_position = (jnp.maximum(first_query, begin[row]) + shift) // group
    first_key = first_visible(first_position, window)
    first_block = first_key // block_size
    last_position = (jnp.minimum(first_query + tile_size, end[row]) - 1 + shift) // group
    last_block = last_position // block_size
    items = WorkItem(
        first_query=first_query,
        sequence_index=first_query + shift,
        first_block=first_block,
        num_blocks=jnp.where(is_real, last_block + 1 - first_block, 0),
        first_key=first_key,
        length=batch.lengths[row],
        slot=batch.slots[row],
    )

    token_row, _, _ = segment_ids(batch.query_lengths, jnp.arange(num_tokens))
    query_in_row = jnp.arange(num_tokens * group).reshape(num_tokens, group) - aligned_begin[token_row, None]
    item_of_query = jnp.cumsum(num_tiles)[token_row, None] - 1 - query_in_row // tile_size
    result_index = item_of_query * tile_size + query_in_row % tile_size
    return PrefillWork(jnp.stack(items, axis=1), num_tiles.sum(), result_index)
