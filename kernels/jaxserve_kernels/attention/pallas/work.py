"""Cuts a step's attention into work items for the kernels' thread blocks. This runs once a step, in plain XLA.

Here a query is one head of one token. A work item is a tile of queries, for one request and one KV head, against a run
of blocks of that request's context. So all the heads of a group share each read of their keys and values. Where a tile
reaches past its request's queries, nobody reads its results for those rows.

As in FlashDecoding, a long context is split among several items, so that a few queries can keep all SMs busy. Each item
writes a tile of partial results, and the merge kernel joins them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxserve_kernels.attention.paged import AttentionShape, RaggedBatch, ceil_div, first_visible, segment_ids

ALIGNMENT = 8  # A swizzled copy starts at a multiple of this many queries.
MIN_BLOCKS_PER_SPLIT = 2  # With fewer, no load would overlap with a matmul.
MAX_SPLITS = 256  # The merge kernel reads a query's splits a few at a time, so more would cost more than they save.


class WorkSizes(NamedTuple):
    """How one kernel wants its work cut."""

    tile_size: int  # The number of queries in a tile.
    block_size: int  # The number of context tokens in a block.
    target_items: int  # With fewer items than about this many, contexts are split.
    alignment: int = 1  # A tile starts at a multiple of this many queries.


class WorkItem(NamedTuple):
    """Fields are [items] in a plan, and scalars in a kernel. An item that is only padding has no blocks."""

    first_query: jax.Array  # The row of the matrix of queries at which the first KV head's tile starts.
    sequence_index: jax.Array  # That row's index in its own sequence: position * group + head.
    first_block: jax.Array
    num_blocks: jax.Array
    first_key: jax.Array  # The first position in the window of its first real query.
    length: jax.Array  # The length of its request's whole context.
    slot: jax.Array
    token: jax.Array  # The index in the batch of its first real query's token.
    result_tile: jax.Array  # Which tile of the kernel's results it writes.


class TokenResults(NamedTuple):
    """Says which rows of a KV head's partial results belong to a token. Fields are [tokens], or scalars in a kernel."""

    first_row: jax.Array  # That of its first query in its first split. The group's other queries follow it.
    split_stride: jax.Array
    num_splits: jax.Array  # This is 0 if the kernel does not compute the token.


class Work(NamedTuple):
    """The work of one kernel."""

    items: jax.Array  # [items, fields of WorkItem]
    num_items: jax.Array  # Without padding.
    results: jax.Array  # [tokens, fields of TokenResults]


def min_decode_rows(shape: AttentionShape, tile_size: int) -> int:
    """Returns the rows that the decode kernel's matrix must have, so that the last KV head's tile fits in it."""
    return (shape.kv_heads - 1) * (shape.group + 2) + tile_size


def plan_decode(
    batch: RaggedBatch, num_tokens: int, shape: AttentionShape, window: int | None, sizes: WorkSizes, all_tokens: bool
) -> Work:
    """Plans the rows of one token, or else `all_tokens`, with each token as a tile. The items are about equal in size.

    The matrix of queries is the output of the QKV projection, as [tokens * kv_heads * (group + 2), dim].
    """
    row_of_token, _, is_real_token = segment_ids(batch.query_lengths, jnp.arange(num_tokens))
    # A candidate is a token that the kernel may take.
    if all_tokens:
        token = candidate_of_token = jnp.arange(num_tokens)
        row = row_of_token
        is_taken = is_real_token
    else:
        token = batch.offsets[:-1]
        candidate_of_token = row_of_token
        row = jnp.arange(len(token))
        is_taken = batch.query_lengths == 1
    position = token + (batch.lengths - batch.offsets[1:])[row]
    first_key = first_visible(position, window)
    first_block = first_key // sizes.block_size
    num_blocks = jnp.where(is_taken, position // sizes.block_size + 1 - first_block, 0)

    max_length = batch.page_table.shape[1] * shape.page_size
    max_splits = min(MAX_SPLITS, ceil_div(max_length, sizes.block_size * MIN_BLOCKS_PER_SPLIT))
    blocks_per_split = jnp.maximum(ceil_div(num_blocks.sum(), sizes.target_items), MIN_BLOCKS_PER_SPLIT)
    num_splits = jnp.minimum(ceil_div(num_blocks, blocks_per_split), max_splits)

    # Near the matrix's end, a tile starts before its queries, so that it fits.
    rows_per_token = shape.kv_heads * (shape.group + 2)
    last_start = max(num_tokens * rows_per_token - min_decode_rows(shape, sizes.tile_size), 0)
    rows_before = jnp.maximum(token * rows_per_token - last_start, 0)

    item_index = jnp.arange(min(sizes.target_items + len(token), max_splits * len(token)))
    candidate, split, is_real = segment_ids(num_splits, item_index)
    begin, end = _split_range(num_blocks[candidate], split, num_splits[candidate])
    items = WorkItem(
        first_query=(token * rows_per_token - rows_before)[candidate],
        sequence_index=(position * shape.group - rows_before)[candidate],
        first_block=first_block[candidate] + begin,
        num_blocks=jnp.where(is_real, end - begin, 0),
        first_key=first_key[candidate],
        length=position[candidate] + 1,
        slot=batch.slots[row[candidate]],
        token=token[candidate],
        result_tile=item_index,
    )
    first_item = jnp.cumsum(num_splits) - num_splits
    results = TokenResults(
        first_row=(first_item * sizes.tile_size + rows_before)[candidate_of_token],
        split_stride=jnp.full(num_tokens, sizes.tile_size),
        num_splits=jnp.where(is_real_token, num_splits[candidate_of_token], 0),
    )
    return Work(jnp.stack(items, axis=1), num_splits.sum(), jnp.stack(results, axis=1))


def plan_tiles(
    batch: RaggedBatch, num_tokens: int, group: int, window: int | None, sizes: WorkSizes, row_sizes: range
) -> Work:
    """Cuts the rows whose number of tokens is in `row_sizes` into tiles. No tile reads a block that the mask hides.

    For each KV head, the matrix of queries is [tokens * group, dim].
    """
    tile_size, block_size, target_items, alignment = sizes
    begin = batch.offsets[:-1] * group  # Each row's queries are begin:end.
    end = batch.offsets[1:] * group
    aligned_begin = begin // alignment * alignment
    is_taken = (batch.query_lengths >= row_sizes.start) & (batch.query_lengths < row_sizes.stop)
    num_tiles = jnp.where(is_taken, ceil_div(end - aligned_begin, tile_size), 0)
    num_splits = _count_tile_splits(batch, num_tiles, window, sizes)
    items_per_row = num_tiles * num_splits
    first_item = jnp.cumsum(items_per_row) - items_per_row

    max_rows = min(len(num_tiles), num_tokens // row_sizes.start)
    max_tokens = min(num_tokens, max_rows * (row_sizes.stop - 1))
    max_tiles = (max_tokens * group + max_rows * (alignment + tile_size - 2)) // tile_size
    row, item_in_row, is_real = segment_ids(items_per_row, jnp.arange(max_tiles + target_items))
    # A row's last tile comes first, so that the short items fill the gaps at the end.
    tile = num_tiles[row] - 1 - item_in_row // num_splits[row]
    split = item_in_row % num_splits[row]
    first_query = aligned_begin[row] + tile * tile_size
    position_shift = (batch.lengths - batch.offsets[1:])[row]  # From a token's index in the batch to its position.
    first_token = jnp.maximum(first_query, begin[row]) // group
    last_token = (jnp.minimum(first_query + tile_size, end[row]) - 1) // group
    first_key = first_visible(first_token + position_shift, window)
    first_block = first_key // block_size
    num_blocks = (last_token + position_shift) // block_size + 1 - first_block
    split_begin, split_end = _split_range(num_blocks, split, num_splits[row])
    items = WorkItem(
        first_query=first_query,
        sequence_index=first_query + position_shift * group,
        first_block=first_block + split_begin,
        num_blocks=jnp.where(is_real, split_end - split_begin, 0),
        first_key=first_key,
        length=batch.lengths[row],
        slot=batch.slots[row],
        token=first_token,
        # The tiles of one split lie end to end, so a token's queries are neighbours even across two tiles.
        result_tile=first_item[row] + split * num_tiles[row] + tile,
    )

    token = jnp.arange(num_tokens)
    token_row, _, is_real_token = segment_ids(batch.query_lengths, token)
    results = TokenResults(
        first_row=(first_item * tile_size - aligned_begin)[token_row] + token * group,
        split_stride=num_tiles[token_row] * tile_size,
        num_splits=jnp.where(is_real_token & (num_tiles[token_row] > 0), num_splits[token_row], 0),
    )
    return Work(jnp.stack(items, axis=1), items_per_row.sum(), jnp.stack(results, axis=1))


def _count_tile_splits(batch: RaggedBatch, num_tiles: jax.Array, window: int | None, sizes: WorkSizes) -> jax.Array:
    """Returns how many splits each of a row's tiles gets. The rows that are split have at most `target_items` items.

    Only the context that a row's first token sees is counted, so a new prompt is not split, and no split is empty.
    """

    def blocks_seen(position: jax.Array) -> jax.Array:
        return position // sizes.block_size + 1 - first_visible(position, window) // sizes.block_size

    first_blocks = blocks_seen(batch.lengths - batch.query_lengths)
    mean_blocks = jnp.maximum((first_blocks + blocks_seen(batch.lengths - 1)) // 2, first_blocks)
    total_blocks = jnp.maximum((num_tiles * mean_blocks).sum(), 1)
    max_splits = jnp.minimum(first_blocks // MIN_BLOCKS_PER_SPLIT, MAX_SPLITS)
    return jnp.maximum(jnp.minimum(first_blocks * sizes.target_items // total_blocks, max_splits), 1)


def _split_range(num_blocks: jax.Array, split: jax.Array, num_splits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the first block of one of several equal splits, and the block after its last."""
    num_splits = jnp.maximum(num_splits, 1)
    return num_blocks * split // num_splits, num_blocks * (split + 1) // num_splits
