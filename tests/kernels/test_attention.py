"""XLA's attention against dense attention in float64 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_kernels.attention import check, paged, xla
from jaxserve_kernels.attention.paged import AttentionShape
from tests.support.attention import TOLERANCES, batches, dense, error


@pytest.mark.parametrize(
    ("attention", "shapes", "window", "tokens"),
    [
        (xla.FOR_CPU, AttentionShape(2, 3, 16, 16, "float32"), None, 200),
        (xla.FOR_CPU, AttentionShape(2, 3, 16, 16, "float32", sinks=True), 30, 100),
        (xla.FOR_CPU, AttentionShape(1, 4, 16, 5, "float32"), 50, 200),
        (xla.FOR_CPU, AttentionShape(2, 1, 32, 128, "bfloat16"), 70, 16),
        (xla.FOR_CPU, AttentionShape(2, 2, 16, 16, "float32", fp8=True), None, 40),
        (xla.FOR_GPU, AttentionShape(2, 2, 16, 16, "float32"), 300, 600),
        (xla.FOR_GPU, AttentionShape(1, 2, 16, 32, "float16", fp8=True), None, 8),
    ],
)
@settings(max_examples=25)
@given(data=st.data())
def test_xla_attention_matches_dense_attention_on_any_batch(attention, shapes, window, tokens, data):
    spans, width = data.draw(batches(tokens)), (tokens + 300) // shapes.page_size + 1
    assert error(attention, shapes, spans, window, tokens, table_width=width) < TOLERANCES[shapes.dtype]


@pytest.mark.parametrize("tokens", [32, 64])
def test_nan_in_one_row_reaches_no_other(tokens):
    spans = [(1, 70), (1, 20), (9, 40), (12, 12)]
    shape = AttentionShape(1, 2, 16, 16, "float32")
    queries, pool, rows = check.random_batch(shape, spans, tokens=tokens, rows=4)
    clean = dense(queries, pool, rows, None)
    pool[rows.page_table[rows.slots[[0, 2]], 0]] = np.nan
    result = check.run(xla.FOR_CPU, queries, pool, rows, shape, None)
    assert np.isnan(result[0]).all() and np.isnan(result[2:11]).all()
    others = [1, *range(11, tokens)]
    np.testing.assert_allclose(result[others], clean[others], atol=1e-5)


def test_the_work_planned_follows_the_tokens_in_use_and_not_the_limits():
    def iterations(lengths, table_width):
        rows = paged.RaggedBatch(
            jnp.arange(17), jnp.array(lengths), jnp.arange(16), jnp.zeros((16, table_width), jnp.int32)
        )
        return int(
            xla.FOR_CPU.plan(
                rows, tokens=16, shapes=AttentionShape(1, 1, 16, 16, "float32"), window=None
            ).num_decode_iterations
        )

    assert iterations([256] * 16, 32) == iterations([256] * 16, 512)
    assert iterations([128 * 17] + [128] * 15, 512) == iterations(
        [256] * 16, 512
    )  # The same 4096 tokens, nearly all in one row.
