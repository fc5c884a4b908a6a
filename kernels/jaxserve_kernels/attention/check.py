"""Compares an attention backend with NumPy, on a batch that is made to find faults. This is the start-up self-test."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxserve_kernels.attention.paged import (
    KEYS,
    NULL_PAGE,
    VALUES,
    AttentionBackend,
    AttentionShape,
    RaggedBatch,
    ceil_div,
)

# Outputs are averages of unit normals, so they reach about 4, where bfloat16 steps by 1/32. A wrong mask or page moves
# the output of a short row by ten times this.
TOLERANCE = 0.04

# A kernel under test is told that there are only this many cores, so that each gets several items of a small batch.
CORES = 2


def random_batch(
    shape: AttentionShape,
    spans: Sequence[tuple[int, int]],
    *,
    tokens: int,
    rows: int,
    seed: int = 0,
    shared: int = 0,
    window: int | None = None,
) -> tuple[jax.Array, jax.Array, RaggedBatch]:
    """Returns queries, a pool and a batch, padded to `tokens` and `rows`. A span is a row's (new tokens, length).

    Pages are shuffled, and all unused space is NaN. Rows that have computed at least `shared` pages begin with the same
    ones. With a window, the pages before it are NaN too, as if they had been released.
    """
    rng = np.random.default_rng(seed)
    page_size = shape.page_size
    query_lengths, lengths = np.pad(np.array(spans), ((0, rows - len(spans)), (0, 0))).T
    pages_per_row = [ceil_div(int(length), page_size) for length in lengths]
    free_pages = list(1 + rng.permutation(sum(pages_per_row)))
    pool = np.full((1 + len(free_pages), shape.kv_heads, 2, page_size, shape.dim), np.nan, np.float32)
    slots = rng.permutation(rows)
    page_table = np.zeros((rows, max(pages_per_row)), np.int32)
    for slot, length, num_pages in zip(slots, lengths, pages_per_row, strict=True):
        for column in range(num_pages):
            page = free_pages.pop()
            page_table[slot, column] = page
            used = pool[page, :, :, : length - column * page_size]
            used[:] = rng.standard_normal(used.shape)

    sharing_slots = slots[lengths - query_lengths >= shared * page_size]
    page_table[sharing_slots, :shared] = page_table[sharing_slots[:1], :shared]
    if window:
        for slot, num_computed in zip(slots, lengths - query_lengths, strict=True):
            num_released = max(num_computed - window + 1, 0) // page_size
            page_table[slot, :num_released] = NULL_PAGE

    queries = rng.standard_normal((tokens, shape.kv_heads, shape.group, shape.dim))
    offsets = np.cumsum([0, *query_lengths])
    batch: Any = RaggedBatch._make(np.asarray(field, np.int32) for field in (offsets, lengths, slots, page_table))
    return jax.device_put((queries.astype(shape.dtype), pool.astype(shape.dtype), batch))


@partial(jax.jit, static_argnames=("attention", "window"))
def run(
    attention: AttentionBackend, queries: jax.Array, pool: jax.Array, batch: RaggedBatch, window: int | None
) -> jax.Array:
    """Plans and attends, as one layer of a step would."""
    num_tokens, kv_heads, group, dim = queries.shape
    shape = AttentionShape(kv_heads, group, dim, pool.shape[3], queries.dtype.name)
    plan = attention.plan(batch, tokens=num_tokens, shapes=shape, window=window)
    return attention.attend(queries, pool, plan, window=window)


def dense(queries: jax.Array, pool: jax.Array, batch: RaggedBatch, window: int | None) -> np.ndarray:
    """Computes attention in NumPy, one request at a time, so that a fault of the device cannot affect it."""
    host_queries = np.asarray(queries, np.float32)
    host_pool = np.asarray(pool, np.float32)
    offsets, lengths, slots, page_table = map(np.asarray, batch)
    output = np.zeros_like(host_queries)
    for start, end, length, slot in zip(offsets[:-1], offsets[1:], lengths, slots, strict=True):
        if end == start:
            continue
        first_query = length - (end - start)
        first_key = max(first_query - window + 1, 0) if window else 0
        context = np.concatenate(host_pool[page_table[slot]], axis=2)  # [kv_heads, 2, tokens, dim]
        keys = context[:, KEYS, first_key:length]
        values = context[:, VALUES, first_key:length]
        distance = np.arange(first_query, length)[:, None, None, None] - np.arange(first_key, length)
        scores = np.einsum("thgd,hsd->thgs", host_queries[start:end], keys) / np.sqrt(queries.shape[-1])
        weights = np.exp(scores) * (distance >= 0) * (distance < (window or length))
        output[start:end] = np.einsum("thgs,hsd->thgd", weights / weights.sum(-1, keepdims=True), values)
    return output


def disagreement(candidate: AttentionBackend, shape: AttentionShape, window: int | None) -> str | None:
    """Returns how `candidate` differs from NumPy on the default device, or None if they agree."""
    page_size = shape.page_size
    # Decode rows end on both sides of a page's edge, and the last is long enough to be split.
    decode_spans = [(1, 1), (1, page_size), (1, page_size + 1), (1, (window or 0) + 900)]
    # One prefill row is a whole prompt, and the others are later chunks.
    prefill_spans = [(35, 35), (21, 2 * page_size + 400), (3, 130)]
    spans = decode_spans + prefill_spans
    inputs = random_batch(shape, spans, tokens=64, rows=8, shared=ceil_div(64, page_size), window=window)
    actual = np.asarray(run(candidate, *inputs, window), np.float32)
    expected = dense(*inputs, window)
    error = float(np.abs(actual - expected).max())
    return None if error <= TOLERANCE else f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
