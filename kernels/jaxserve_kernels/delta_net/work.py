"""Divides a step's rows between the one-step form and the chunked form of the delta rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxserve_kernels.attention.paged import ceil_div, segment_ids, take
from jaxserve_kernels.delta_net.interface import NO_STATE, Segments

CHUNK_SIZE = 64


class StepRow(NamedTuple):
    first_token: jax.Array
    size: jax.Array  # It is 0 for a row that takes the chunked form.
    source: jax.Array


class Steps(NamedTuple):
    """The rows that store a state after every token, which are those of decoding requests and their drafts."""

    table: jax.Array  # [rows, fields of StepRow]
    destinations: jax.Array  # [tokens]. It is NO_STATE where nothing is stored.


class Chunk(NamedTuple):
    """Tokens within one segment. A segment's state may pass from one chunk to the next through its destination."""

    first_token: jax.Array
    size: jax.Array
    source: jax.Array
    destination: jax.Array
    ends_segment: jax.Array


class Chunks(NamedTuple):
    """The other rows, which are those of prompts."""

    table: jax.Array  # [chunks, fields of Chunk]. The chunks that are not in use come last, and have no tokens.
    prompt_starts: jax.Array  # [rows + 1]. Prompt p has the chunks prompt_starts[p]:prompt_starts[p + 1].
    num_prompts: jax.Array  # [1]


class DeltaNetPlan(NamedTuple):
    rows: jax.Array  # [tokens], each token's row.
    offsets: jax.Array  # [tokens], each token's place in its row.
    is_real: jax.Array  # [tokens]
    row_sources: jax.Array  # [rows]
    segment_ends: jax.Array  # [segments], each one's last token.
    segment_destinations: jax.Array  # [segments]
    steps: Steps
    chunks: Chunks | None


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
    row_sources = jnp.where(row_sizes > 0, take(segments.sources, first_segments), NO_STATE)
    steps = Steps(
        table=jnp.column_stack(StepRow(row_starts, jnp.where(takes_steps, row_sizes, 0), row_sources)),
        destinations=jnp.where(ends_segment, take(destinations, segment_of_token), NO_STATE),
    )
    chunks = None
    if not steps_only:
        is_chunked = ~take(takes_steps, take(rows, segment_ends))
        chunks_per_segment = jnp.where(is_chunked, ceil_div(segments.sizes, CHUNK_SIZE), 0)
        chunk_ends = jnp.cumsum(chunks_per_segment)
        is_prompt = ~takes_steps & (row_sizes > 0)
        [prompts] = jnp.nonzero(is_prompt, size=len(row_sizes))
        chunks = Chunks(
            table=_list_chunks(segments, chunks_per_segment, num_tokens),
            prompt_starts=jnp.pad(take(chunk_ends, take(last_segments, prompts)), (1, 0)),
            num_prompts=is_prompt.sum(keepdims=True),
        )
    return DeltaNetPlan(rows, offsets, is_real, row_sources, segment_ends, destinations, steps, chunks)


def _list_chunks(segments: Segments, chunks_per_segment: jax.Array, num_tokens: int) -> jax.Array:
    max_chunks = num_tokens // CHUNK_SIZE + len(segments.sizes)
    segment, index, is_used = segment_ids(chunks_per_segment, jnp.arange(max_chunks))
    segment_starts = jnp.cumsum(segments.sizes) - segments.sizes
    tokens_left = take(segments.sizes, segment) - index * CHUNK_SIZE
    destination = take(segments.destinations, segment)
    chunks = Chunk(
        first_token=take(segment_starts, segment) + index * CHUNK_SIZE,
        size=jnp.where(is_used, jnp.minimum(tokens_left, CHUNK_SIZE), 0),
        source=jnp.where(index == 0, take(segments.sources, segment), destination),
        destination=destination,
        ends_segment=tokens_left <= CHUNK_SIZE,
    )
    return jnp.column_stack(chunks)
