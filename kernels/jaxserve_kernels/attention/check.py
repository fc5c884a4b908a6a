"""Compares a version of attention with NumPy, on a batch made to find faults."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxserve_kernels.attention.paged import AttentionBackend, Rows, Shapes, ceil_div

# Results are averages of unit normals, so they reach about 4, where bfloat16 steps by 1/32. A wrong mask or page moves
# a short row by ten times this.
TOLERANCE = 0.04

CORES = 2  # A kernel on trial is told of so few, so that each has several items of this small batch.


def random_batch(
    shapes: Shapes,
    spans: Sequence[tuple[int, int]],
    *,
    tokens: int,
    rows: int,
    seed: int = 0,
    shared: int = 0,
    window: int | None = None,
) -> tuple[jax.Array, jax.Array, Rows]:
    """Queries, a pool and rows for spans of (new tokens, length). Pages are shuffled, and all unused space is NaN.

    Rows that have computed that many begin with the same `shared` pages. With a window, the pages before it are NaN
    too, as if they had been released.
    """
    rng = np.random.default_rng(seed)
    counts, lengths = np.pad(np.array(spans), ((0, rows - len(spans)), (0, 0))).T
    needed = [ceil_div(int(length), shapes.page_size) for length in lengths]
    free = list(1 + rng.permutation(sum(needed)))
    pool = np.full((1 + len(free), shapes.kv_heads, 2, shapes.page_size, shapes.dim), np.nan, np.float32)
    slots, table = rng.permutation(rows), np.zeros((rows, max(needed)), np.int32)
    for slot, length, pages in zip(slots, lengths, needed, strict=True):
        for column in range(pages):
            table[slot, column] = free.pop()
            used = pool[table[slot, column], :, :, : length - column * shapes.page_size]
            used[:] = rng.standard_normal(used.shape)
    sharing = slots[lengths - counts >= shared * shapes.page_size]
    table[sharing, :shared] = table[sharing[:1], :shared]
    if window:
        for slot, num_computed in zip(slots, lengths - counts, strict=True):
            table[slot, : max(num_computed - window + 1, 0) // shapes.page_size] = 0
    queries = rng.standard_normal((tokens, shapes.kv_heads, shapes.group, shapes.dim))
    described: Any = Rows._make(
        np.asarray(field, np.int32) for field in (np.cumsum([0, *counts]), lengths, slots, table)
    )
    return jax.device_put((queries.astype(shapes.dtype), pool.astype(shapes.dtype), described))


@partial(jax.jit, static_argnames=("attention", "window"))
def run(attention: AttentionBackend, queries: jax.Array, pool: jax.Array, rows: Rows, window: int | None) -> jax.Array:
    tokens, kv_heads, group, dim = queries.shape
    shapes = Shapes(kv_heads, group, dim, pool.shape[3], queries.dtype.name)
    plan = attention.plan(rows, tokens=tokens, shapes=shapes, window=window)
    return attention.attend(queries, pool, plan, window=window)


def dense(queries: jax.Array, pool: jax.Array, rows: Rows, window: int | None) -> np.ndarray:
    """Attention in NumPy, one request at a time, which owes nothing to the device."""
    q, stored = np.asarray(queries, np.float32), np.asarray(pool, np.float32)
    offsets, lengths, slots, table = map(np.asarray, rows)
    attended = np.zeros_like(q)
    for start, end, length, slot in zip(offsets[:-1], offsets[1:], lengths, slots, strict=True):
        if end > start:
            first_query = length - (end - start)
            first_key = max(first_query - window + 1, 0) if window else 0
            keys, values = np.concatenate(stored[table[slot]], axis=2)[:, :, first_key:length].swapaxes(0, 1)
            distance = np.arange(first_query, length)[:, None, None, None] - np.arange(first_key, length)
            scores = np.einsum("thgd,hsd->thgs", q[start:end], keys) / np.sqrt(q.shape[-1])
            weights = np.exp(scores) * (distance >= 0) * (distance < (window or length))
            attended[start:end] = np.einsum("thgs,hsd->thgd", weights / weights.sum(-1, keepdims=True), values)
    return attended


def disagreement(candidate: AttentionBackend, shapes: Shapes, window: int | None) -> str | None:
    """Returns how `candidate` differs from NumPy on the default device, or None if they agree."""
    page = shapes.page_size
    # Decode rows on both sides of a page's edge, and one that is split; a fresh prompt, and chunks in mid-prompt.
    spans = [(1, 1), (1, page), (1, page + 1), (1, (window or 0) + 900), (35, 35), (21, 2 * page + 400), (3, 130)]
    batch = random_batch(shapes, spans, tokens=64, rows=8, shared=ceil_div(64, page), window=window)
    ours = np.asarray(run(candidate, *batch, window), np.float32)
    theirs = dense(*batch, window)
    error = float(np.abs(ours - theirs).max())
    return None if error <= TOLERANCE else f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
