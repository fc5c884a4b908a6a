"""Divides a step's rows between the one-step form and the chunked form of the delta rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxserve_kernels.attention.paged import ceil_div, segment_ids, take
from jaxserve_kernels.delta_net.interface import NO_STATE, Segments

MAX_CHUNK_SIZE = 64
MAX_CHUNKS_AT_ONCE = 16


class Steps(NamedTuple):
    """The rows that store a state after every token, which are those of decoding requests and their drafts."""

    first_tokens: jax.Array  # [rows]
    counts: jax.Array  # [rows], the number of tokens. It is 0 for the other rows.
    sources: jax.Array  # [rows]
    destinations: jax.Array  # [tokens]. It is NO_STATE where nothing is stored.


class Chunks(NamedTuple):
    """The other rows, in pieces that lie within one segment each. The arrays are [batches, chunks at once]."""

    first_tokens: jax.Array
    counts: jax.Array  # The chunks that are not in use come last, and have no tokens.
    sources: jax.Array
    destinations: jax.Array


class DeltaNetPlan(NamedTuple):
    rows: jax.Array  # [tokens], each token's row.
    offsets: jax.Array  # [tokens], each token's place in its row.
    is_real: jax.Array  # [tokens]
    segment_ends: jax.Array  # [segments], each one's last token.
    segment_destinations: jax.Array  # [segments]
    steps: Steps
    chunks: Chunks | None


def chunk_size(num_tokens: int) -> int:
    """Returns a power of two."""
    return min(1 << (num_tokens - 1).bit_length(), MAX_CHUNK_SIZE)


def make_plan(segments: Segments, num_tokens: int, *, steps_only: bool) -> DeltaNetPlan:
    """With `steps_only`, every row takes the one-step form."""
    tokens = jnp.arange(num_tokens)
    row_starts = segments.row_offsets[:-1]
    row_sizes = segments.row_offsets[1:] - row_starts
    rows, offsets, is_real = segment_ids(row_sizes, tokens)
    segment_of_token, _, _ = segment_ids(segments.sizes, tokens)
    segment_ends = jnp.cumsum(segments.sizes) - 1
    destinations = jnp.where(segments.sizes > 0, segments.destinations, NO_STATE)

    first_segments = take(segment_of_token, row_starts)
    last_segments = take(segment_of_token, row_starts + row_sizes - 1)
    takes_steps = steps_only | (last_segments - first_segments + 1 == row_sizes)
    ends_segment = is_real & (take(segment_ends, segment_of_token) == tokens)
    steps = Steps(
        first_tokens=row_starts,
        counts=jnp.where(takes_steps, row_sizes, 0),
        sources=jnp.where(row_sizes > 0, take(segments.sources, first_segments), NO_STATE),
        destinations=jnp.where(ends_segment, take(destinations, segment_of_token), NO_STATE),
    )
    chunks = None
    if not steps_only:
        is_chunked = ~take(takes_steps, take(rows, segment_ends))
        chunks = _cut_into_chunks(segments, is_chunked, num_tokens)
    return DeltaNetPlan(rows, offsets, is_real, segment_ends, destinations, steps, chunks)


def _cut_into_chunks(segments: Segments, is_chunked: jax.Array, num_tokens: int) -> Chunks:
    """A segment's state passes from one of its chunks to the next through its destination."""
    size = chunk_size(num_tokens)
    at_once = min(ceil_div(num_tokens, size), MAX_CHUNKS_AT_ONCE)
    num_batches = ceil_div(num_tokens // size + len(segments.sizes), at_once)
    chunks_per_segment = jnp.where(is_chunked, ceil_div(segments.sizes, size), 0)
    segment, index, is_used = segment_ids(chunks_per_segment, jnp.arange(num_batches * at_once))

    segment_starts = jnp.cumsum(segments.sizes) - segments.sizes
    tokens_left = take(segments.sizes, segment) - index * size
    destinations = take(segments.destinations, segment)
    chunks = Chunks(
        first_tokens=take(segment_starts, segment) + index * size,
        counts=jnp.where(is_used, jnp.minimum(tokens_left, size), 0),
        sources=jnp.where(index == 0, take(segments.sources, segment), destinations),
        destinations=destinations,
    )
    return Chunks._make(array.reshape(num_batches, at_once) for array in chunks)
