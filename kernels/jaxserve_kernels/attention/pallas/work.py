"""Cuts a step's attention into items of work, one for each thread block. This runs once a step, in plain XLA.

For one KV head, the queries of the batch form a matrix with a line for each (token, head of its group). An item is a
tile of those lines, which belong to one request, against a run of blocks of that request's context. So all the heads of
a group share each read of their keys and values. A tile's other lines get results that nobody reads.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxserve_kernels.attention.paged import Rows, ceil_div, first_visible, segment_ids

ALIGNMENT = 8  # A swizzled copy starts on a multiple of this many lines.
LEAST_BLOCKS = 2  # In a part of a split context: fewer would not overlap a load with a product.
MERGE_WORK = 2048  # Parts that one merge may read, over its rows and KV heads, unless that is under four a row.
LONG_ROWS = 8  # In a large batch, this many of the longest rows have a merge of their own, and so may have many parts.


class Item(NamedTuple):
    """Fields are [items] in a plan, and scalars in a kernel. An item past the step's work has no blocks."""

    line: jax.Array  # Where its tile starts.
    origin: jax.Array  # That line's own number in its sequence: position * group + head.
    first_block: jax.Array
    blocks: jax.Array
    first_key: jax.Array  # The first position in the window of its first real line.
    length: jax.Array  # Of its request's whole context.
    slot: jax.Array


class Merge(NamedTuple):
    """Fields are [rows, most parts]."""

    parts: jax.Array  # The items of each row.
    used: jax.Array  # Which of those are real.


class Splits(NamedTuple):
    """Work for tokens that attend alone. A long context is cut into parts, whose results are merged."""

    items: jax.Array  # [items, fields]
    merges: list[Merge]
    places: jax.Array  # [rows], each one's place among the merges' rows laid end to end


class Tiles(NamedTuple):
    """Work for chunks of prompts, longest contexts first."""

    items: jax.Array  # [items, fields]
    total: jax.Array  # How many are real.
    places: jax.Array  # [tokens, group], each line's place among the items' tiles laid end to end


def split_contexts(
    positions: jax.Array,
    slots: jax.Array,
    tokens: jax.Array,
    alone: jax.Array,
    *,
    group: int,
    window: int | None,
    block: int,
    wanted: int,
    kv_heads: int,
    longest: int,
) -> Splits:
    """Makes about `wanted` items of equal size, or one for each row if there are more rows than that."""

    def most_parts(rows: int) -> int:
        return min(max(MERGE_WORK // (rows * kv_heads), 4), ceil_div(longest, block * LEAST_BLOCKS), wanted)

    first = first_visible(positions, window) // block
    blocks = jnp.where(alone, positions // block + 1 - first, 0)
    even = jnp.maximum(ceil_div(blocks.sum(), wanted), LEAST_BLOCKS)
    rows, few, many = jnp.arange(len(blocks)), most_parts(len(blocks)), most_parts(LONG_ROWS)
    tiers, most, places = [(rows, few)], jnp.full_like(rows, few), rows
    if many > 2 * few:
        rank = ((blocks > blocks[:, None]) | ((blocks == blocks[:, None]) & (rows < rows[:, None]))).sum(1)
        tiers.append((jnp.where(rank == rows[:LONG_ROWS, None], rows, 0).sum(1), many))
        most, places = jnp.where(rank < LONG_ROWS, many, few), jnp.where(rank < LONG_ROWS, len(rows) + rank, rows)
    counts = jnp.minimum(ceil_div(blocks, even), most)
    row, number, real = segment_ids(
        counts, jnp.arange(min(wanted + len(rows), sum(len(own) * parts for own, parts in tiers)))
    )
    begin, end = (blocks[row] * edge // jnp.maximum(counts[row], 1) for edge in (number, number + 1))
    items = Item(
        line=tokens[row] * group,
        origin=positions[row] * group,
        first_block=first[row] + begin,
        blocks=jnp.where(real, end - begin, 0),
        first_key=first_visible(positions[row], window),
        length=positions[row] + 1,
        slot=slots[row],
    )
    merges = []
    for own, parts in tiers:
        used = jnp.arange(parts) < counts[own, None]
        merges.append(Merge(jnp.where(used, (jnp.cumsum(counts) - counts)[own, None] + jnp.arange(parts), 0), used))
    return Splits(jnp.stack(items, axis=1), merges, places)


def tile_prompts(rows: Rows, *, tokens: int, group: int, window: int | None, tile: int, block: int) -> Tiles:
    """Only a request's last tile is partly empty, and no tile meets a block that the mask would hide whole."""
    begin, end = rows.offsets[:-1] * group, rows.offsets[1:] * group
    start = begin // ALIGNMENT * ALIGNMENT
    counts = jnp.where(rows.counts > 1, ceil_div(end - start, tile), 0)
    most_rows = min(len(counts), tokens // 2)
    row, number, real = segment_ids(counts, jnp.arange((tokens * group + most_rows * (ALIGNMENT + tile - 2)) // tile))
    line = (
        start[row] + (counts[row] - 1 - number) * tile
    )  # From the last, so that short items fill the gaps at the end.
    shift = (rows.lengths - rows.offsets[1:])[row] * group  # From a line's place in the batch to its own number.
    first_key = first_visible((jnp.maximum(line, begin[row]) + shift) // group, window)
    first = first_key // block
    last = (jnp.minimum(line + tile, end[row]) - 1 + shift) // group // block
    items = Item(
        line, line + shift, first, jnp.where(real, last + 1 - first, 0), first_key, rows.lengths[row], rows.slots[row]
    )

    row, _, _ = segment_ids(rows.counts, jnp.arange(tokens))
    own = jnp.arange(tokens * group).reshape(tokens, group) - start[row, None]
    places = (jnp.cumsum(counts)[row, None] - 1 - own // tile) * tile + own % tile
    return Tiles(jnp.stack(items, axis=1), counts.sum(), places)
