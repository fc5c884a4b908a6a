"""Dense attention in float64 NumPy, and how far an attention backend is from it."""

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from scipy.special import softmax

from jaxserve_kernels.attention import check

# Rounding a result of up to 4, and its weights, to the type; float32 has only the order of sums to differ by.
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


@st.composite
def batches(draw, tokens):
    spans = []
    while (
        len(spans) < 8
        and (left := tokens - sum(count for count, _ in spans))
        and (not spans or draw(st.integers(0, 6)))
    ):
        count = draw(st.just(1) | st.integers(1, left))
        spans.append((count, count + draw(st.sampled_from([0, 15, 16, 63, 64, 127, 128]) | st.integers(0, 300))))
    return spans


def dense(queries, pool, rows, window, sinks=None):
    queries, pool = np.asarray(queries, np.float64), np.asarray(pool, np.float64)
    offsets, lengths, slots, table = map(np.asarray, rows)
    out = np.zeros_like(queries)
    for begin, end, length, slot in zip(offsets, offsets[1:], lengths, slots, strict=False):
        keys, values = np.concatenate(list(pool[table[slot]]), axis=2).swapaxes(0, 1)
        for token in range(begin, end):
            position = length - (end - token)
            seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
            scores = np.einsum("hgd,hsd->hgs", queries[token], keys[:, seen]) / np.sqrt(queries.shape[-1])
            if sinks is not None:
                scores = np.concatenate([scores, sinks[..., None]], -1)
            weights = softmax(scores, -1)[..., : seen.stop - seen.start]
            out[token] = np.einsum("hgs,hsd->hgd", weights, values[:, seen])
    return out


def error(attention, shapes, spans, window, tokens, rows=8, table_width=None, runs=1, shared=0):
    queries, pool, batch = check.random_batch(shapes, spans, tokens=tokens, rows=rows, shared=shared, window=window)
    if table_width:  # One shape for all of a property test's examples, so that it compiles once.
        table = batch.page_table
        batch = batch._replace(page_table=jnp.asarray(np.pad(table, ((0, 0), (0, table_width - table.shape[1])))))
        pool = np.asarray(pool)
        pool = np.concatenate(
            [pool, np.full((rows * table_width + 1 - len(pool), *pool.shape[1:]), np.nan, pool.dtype)]
        )
    wanted = dense(queries, pool, batch, window, check.example_sinks(shapes))
    results = (check.run(attention, queries, pool, batch, shapes, window) for _ in range(runs))
    return np.max([np.abs(result - wanted).max() for result in results])
