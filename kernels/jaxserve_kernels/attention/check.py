"""Compares an attention backend with NumPy, on a batch that is made to find faults. This is the start-up self-test."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve_kernels.attention import fp8
from jaxserve_kernels.attention.paged import (
    KEYS,
    NULL_PAGE,
    VALUES,
    AttentionBackend,
    AttentionInputs,
    AttentionShape,
    RaggedBatch,
    ceil_div,
    locate,
)
from jaxserve_kernels.attention.rotary import Rotation

# Outputs are averages of unit normals, so they reach about 4, where bfloat16 steps by 1/32. A wrong mask or page moves
# the output of a short row by ten times this.
TOLERANCE = 0.04

# A kernel under test is told that there are only this many cores, so that each gets several items of a small batch.
CORES = 2

# For the keys and the values of an fp8 pool. They are powers of two, so that scaling loses nothing. The keys get large
# codes. A third of the values get subnormal ones, which a device might take for zero.
_KV_SCALES = np.array([2.0**-5, 2.0**5], np.float32)


class LayerArrays(NamedTuple):
    """What a layer gives to its backend."""

    qkv: Any
    pool: Any
    batch: RaggedBatch
    rotation: Rotation
    kv_scales: Any
    sinks: Any


def random_batch(
    shape: AttentionShape,
    spans: Sequence[tuple[int, int]],
    *,
    tokens: int,
    rows: int,
    seed: int = 0,
    shared: int = 0,
    window: int | None = None,
) -> tuple[np.ndarray, np.ndarray, RaggedBatch]:
    """Returns queries, a pool and a batch, padded to `tokens` and `rows`. A span is a row's (new tokens, length).

    Pages are shuffled, and all unused space is NaN. Rows that have computed at least `shared` pages begin with the same
    ones. With a window, the pages before it are NaN too, as if they had been released.

    The queries are rotated already, and the pool has plain numbers, with those of the new tokens among them.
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
    if shape.fp8:
        pool = _to_fp8(pool).astype(np.float32) * _KV_SCALES[:, None, None]

    sharing_slots = slots[lengths - query_lengths >= shared * page_size]
    page_table[sharing_slots, :shared] = page_table[sharing_slots[:1], :shared]
    if window:
        for slot, num_computed in zip(slots, lengths - query_lengths, strict=True):
            num_released = max(num_computed - window + 1, 0) // page_size
            page_table[slot, :num_released] = NULL_PAGE

    queries = rng.standard_normal((tokens, shape.kv_heads, shape.group, shape.dim))
    offsets = np.cumsum([0, *query_lengths])
    batch: Any = RaggedBatch._make(np.asarray(field, np.int32) for field in (offsets, lengths, slots, page_table))
    return queries.astype(shape.dtype), pool.astype(shape.dtype), batch


def example_sinks(shape: AttentionShape) -> np.ndarray | None:
    """Returns a different sink for each head. The first take little from a short row, and the last much from a long."""
    if not shape.sinks:
        return None
    return np.linspace(-1, 6, shape.kv_heads * shape.group, dtype=np.float32).reshape(shape.kv_heads, shape.group)


def _to_fp8(pool: np.ndarray) -> np.ndarray:
    return (pool.astype(np.float32) / _KV_SCALES[:, None, None]).astype("float8_e4m3fn")


def layer_arrays(queries: np.ndarray, pool: np.ndarray, batch: RaggedBatch, shape: AttentionShape) -> LayerArrays:
    """Undoes what a backend does before it attends: takes the new tokens out of the pool, and rotates them back.

    Each angle is a random number of quarter turns, for which RoPE is exact.
    """
    num_tokens, kv_heads, group, dim = queries.shape
    page_size = pool.shape[3]
    pool = np.array(pool)
    qkv = np.zeros((num_tokens, kv_heads, group + 2, dim), np.float32)
    qkv[:, :, :group] = queries
    offsets, lengths, slots, page_table = map(np.asarray, batch)
    for start, end, length, slot in zip(offsets[:-1], offsets[1:], lengths, slots, strict=True):
        positions = np.arange(length - (end - start), length)
        place = page_table[slot, positions // page_size], slice(None), slice(None), positions % page_size
        qkv[start:end, :, group:] = pool[place]
        pool[place] = np.nan

    angles = np.random.default_rng(0).integers(4, size=(num_tokens, 1, 1, dim // 2)) * np.pi / 2
    cos = np.cos(angles).round().astype(np.float32)
    sin = np.sin(angles).round().astype(np.float32)
    first, second = np.split(qkv[:, :, :-1], 2, axis=-1)
    qkv[:, :, :-1] = np.concatenate([first * cos + second * sin, second * cos - first * sin], axis=-1)
    rotation: Any = Rotation._make(table[:, 0, 0] for table in (cos, sin))

    if shape.fp8:
        low, high = np.split(_to_fp8(pool).view(np.uint8).astype(fp8.POOL_DTYPE), 2, axis=-1)
        pool = low | high << 8
    kv_scales = _KV_SCALES if shape.fp8 else None
    return LayerArrays(qkv.astype(queries.dtype), pool, batch, rotation, kv_scales, example_sinks(shape))


@partial(jax.jit, static_argnames=("attention", "window"))
def run_layer(attention: AttentionBackend, arrays: LayerArrays, window: int | None) -> tuple[jax.Array, jax.Array]:
    """Plans and attends, as one layer of a step would. Returns the output and the pool."""
    qkv, pool, batch, rotation, kv_scales, sinks = arrays
    num_tokens, kv_heads, vectors_per_head, dim = qkv.shape
    shape = AttentionShape(kv_heads, vectors_per_head - 2, dim, pool.shape[3], qkv.dtype.name)
    shape = shape._replace(fp8=kv_scales is not None, sinks=sinks is not None)
    positions, pages = locate(batch, num_tokens, shape.page_size)
    plan = attention.plan(batch, tokens=num_tokens, shapes=shape, window=window)
    inputs = AttentionInputs(positions, pages, plan, rotation, kv_scales, sinks)
    if not shape.fp8:
        pool = pool.view(attention.pool_dtype(shape.dtype))
    return attention.attend(qkv, pool, inputs, shapes=shape, window=window, scale=dim**-0.5)


def run(
    attention: AttentionBackend,
    queries: np.ndarray,
    pool: np.ndarray,
    batch: RaggedBatch,
    shape: AttentionShape,
    window: int | None,
) -> np.ndarray:
    """Returns a backend's output for what `random_batch` has made."""
    output, _ = run_layer(attention, layer_arrays(queries, pool, batch, shape), window)
    return np.asarray(output, np.float32)


def dense(
    queries: np.ndarray, pool: np.ndarray, batch: RaggedBatch, shape: AttentionShape, window: int | None
) -> np.ndarray:
    """Computes attention in NumPy, one request at a time, so that a fault of the device cannot affect it."""
    host_queries = np.asarray(queries, np.float32)
    host_pool = np.asarray(pool, np.float32)
    offsets, lengths, slots, page_table = map(np.asarray, batch)
    output = np.zeros_like(host_queries)
    sinks = example_sinks(shape)
    sink_weights = 0 if sinks is None else np.exp(sinks)[..., None]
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
        weights /= weights.sum(-1, keepdims=True) + sink_weights
        output[start:end] = np.einsum("thgs,hsd->thgd", weights, values)
    return output


def disagreement(candidate: AttentionBackend, shape: AttentionShape, window: int | None) -> str | None:
    """Returns how `candidate` differs from NumPy on the default device, or None if they agree."""
    page_size = shape.page_size
    # Decode rows end on both sides of a page's edge, and the last has more splits than the merge takes at once.
    decode_spans = [(1, 1), (1, page_size), (1, page_size + 1), (1, (window or 0) + 1300)]
    # One prefill row is a whole prompt, and the others are later chunks, of which the first is split.
    # The last is as short as a token with its drafts.
    prefill_spans = [(35, 35), (21, 2 * page_size + 900), (3, 130)]
    spans = decode_spans + prefill_spans
    inputs = random_batch(shape, spans, tokens=64, rows=8, shared=ceil_div(64, page_size), window=window)
    actual = run(candidate, *inputs, shape, window)
    expected = dense(*inputs, shape, window)
    error = float(np.abs(actual - expected).max())
    return None if error <= TOLERANCE else f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
