"""Every version of attention against dense attention in float64 NumPy."""

import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_kernels.attention import backends, check, paged, xla
from jaxserve_kernels.attention.paged import Shapes

needs_interpreter = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic's interpreter needs jax 0.12")

# Rounding a result of up to 4, and its weights, to the type; float32 has only the order of sums to differ by.
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


def dense(queries, pool, rows, window):
    queries, pool = np.asarray(queries, np.float64), np.asarray(pool, np.float64)
    offsets, lengths, slots, table = map(np.asarray, rows)
    out = np.zeros_like(queries)
    for begin, end, length, slot in zip(offsets, offsets[1:], lengths, slots, strict=False):
        keys, values = np.concatenate(list(pool[table[slot]]), axis=2).swapaxes(0, 1)
        for token in range(begin, end):
            position = length - (end - token)
            seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
            scores = np.einsum("hgd,hsd->hgs", queries[token], keys[:, seen]) / np.sqrt(queries.shape[-1])
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[token] = np.einsum("hgs,hsd->hgd", weights / weights.sum(-1, keepdims=True), values[:, seen])
    return out


def error(attention, shapes, spans, window, tokens, rows=8, table_width=None):
    queries, pool, described = check.random_batch(shapes, spans, tokens=tokens, rows=rows)
    if table_width:  # One shape for all of a property test's examples, so that it compiles once.
        table = described.page_table
        described = described._replace(
            page_table=jnp.asarray(np.pad(table, ((0, 0), (0, table_width - table.shape[1]))))
        )
        pool = np.asarray(pool)
        pool = np.concatenate(
            [pool, np.full((rows * table_width + 1 - len(pool), *pool.shape[1:]), np.nan, pool.dtype)]
        )
    result = np.asarray(check.run(attention, queries, pool, described, window), np.float64)
    return np.abs(result - dense(queries, pool, described, window)).max()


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


@pytest.mark.parametrize(
    ("attention", "shapes", "window", "tokens"),
    [
        (xla.FOR_CPU, Shapes(2, 3, 16, 16, "float32"), None, 200),
        (xla.FOR_CPU, Shapes(1, 4, 16, 5, "float32"), 50, 200),
        (xla.FOR_CPU, Shapes(2, 1, 32, 128, "bfloat16"), 70, 16),
        (xla.FOR_GPU, Shapes(2, 2, 16, 16, "float32"), 300, 600),
        (xla.FOR_GPU, Shapes(1, 2, 16, 32, "float16"), None, 8),
    ],
)
@settings(max_examples=25)
@given(data=st.data())
def test_xla_attention_matches_dense_attention_on_any_batch(attention, shapes, window, tokens, data):
    spans, width = data.draw(batches(tokens)), (tokens + 300) // shapes.page_size + 1
    assert error(attention, shapes, spans, window, tokens, table_width=width) < TOLERANCES[shapes.dtype]


def interpreted(shapes, spans, window, tokens):
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    jax.config.update("jax_platforms", "cpu")
    difference = error(backends.load("pallas-interpret", gpu=False), shapes, spans, window, tokens)
    return difference, gpu_callbacks.get_races().races_found


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, since the interpreter hangs for good on a barrier that never fires."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda *arguments: pool.apply_async(interpreted, arguments).get(timeout=200)


@needs_interpreter
@pytest.mark.parametrize(
    ("shapes", "spans", "window", "tokens"),
    [
        pytest.param(Shapes(2, 4, 128, 16, "bfloat16"), [(1, 200), (30, 94), (1, 1), (9, 9)], None, 48, id="mixed"),
        pytest.param(
            Shapes(1, 8, 64, 16, "float16"),
            [(1, length) for length in (15, 16, 17, 63, 64, 65, 128, 129)],
            None,
            8,
            id="page-edges",
        ),
        pytest.param(
            Shapes(1, 3, 64, 64, "bfloat16"), [(21, 64), (1, 70), (40, 168)], None, 62, id="group-across-tiles"
        ),
        pytest.param(Shapes(1, 1, 128, 128, "float16"), [(1, 300), (70, 260), (1, 129)], 50, 80, id="window-big-pages"),
        pytest.param(Shapes(1, 7, 64, 8, "float16"), [(12, 140), (1, 192), (1, 5)], 128, 16, id="window-small-pages"),
        pytest.param(Shapes(1, 2, 128, 32, "bfloat16"), [(64, 64)], 1, 64, id="full-tiles-window-of-one"),
    ],
)
def test_the_pallas_kernel_matches_dense_attention_without_a_race(interpreter, shapes, spans, window, tokens):
    difference, raced = interpreter(shapes, spans, window, tokens)
    assert difference < TOLERANCES[shapes.dtype]
    assert not raced


@pytest.mark.parametrize("tokens", [32, 64])
def test_nan_in_one_row_reaches_no_other(tokens):
    spans = [(1, 70), (1, 20), (9, 40), (12, 12)]
    queries, pool, rows = check.random_batch(Shapes(1, 2, 16, 16, "float32"), spans, tokens=tokens, rows=4)
    clean = dense(queries, pool, rows, None)
    pool = pool.at[rows.page_table[rows.slots[jnp.array([0, 2])], 0]].set(jnp.nan)
    result = np.asarray(check.run(xla.FOR_CPU, queries, pool, rows, None))
    assert np.isnan(result[0]).all() and np.isnan(result[2:11]).all()
    others = [1, *range(11, tokens)]
    np.testing.assert_allclose(result[others], clean[others], atol=1e-5)


def test_the_work_planned_follows_the_tokens_in_use_and_not_the_limits():
    def turns(lengths, table_width):
        rows = paged.Rows(jnp.arange(17), jnp.array(lengths), jnp.arange(16), jnp.zeros((16, table_width), jnp.int32))
        return int(xla.FOR_CPU.plan(rows, tokens=16, group=1, page_size=16, window=None).turns)

    assert turns([256] * 16, 32) == turns([256] * 16, 512)
    assert turns([128 * 17] + [128] * 15, 512) == turns([256] * 16, 512)  # The same 4096 tokens, nearly all in one row.
