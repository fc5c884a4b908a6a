"""Gated delta-net in XLA and in native code, against the formulas in NumPy, one token at a time in float64."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_kernels.delta_net import check
from jaxserve_kernels.delta_net.check import TOLERANCES, Row
from jaxserve_kernels.delta_net.interface import NO_STATE, StatePool
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.delta_net.xla import XlaDeltaNet
from jaxserve_kernels.native import library
from jaxserve_kernels.native.calls import NativeDeltaNet

BACKENDS = {"xla": XlaDeltaNet(), "native": NativeDeltaNet()}
SMALL = DeltaNetShape(key_heads=2, group=2, key_dim=16, value_dim=32, conv_size=4)
ROWS, TOKENS = 4, 300
LAST_STATE = 40


@pytest.fixture(autouse=True, scope="module")
def built():
    assert library.unsupported_reason() is None


@st.composite
def steps(draw):
    """Rows go on from any state that an earlier step stored. Those that nobody else reads may be updated in place."""
    fresh = itertools.count(1)
    stored = [NO_STATE]
    all_steps = []
    for _ in range(3):
        sources = draw(st.lists(st.sampled_from(stored), min_size=1, max_size=ROWS - 1))
        rows = []
        for source in sources:
            is_decoding = draw(st.booleans())
            sizes = st.just(1) if is_decoding else st.sampled_from([1, 2, 3, 15, 16, 17, 63, 64, 65])
            row_sizes = draw(st.lists(sizes, min_size=1, max_size=3).filter(lambda sizes: sum(sizes) < TOKENS // 3))
            destinations = [next(fresh) for _ in row_sizes]
            if source != NO_STATE and sources.count(source) == 1 and draw(st.booleans()):
                destinations[draw(st.integers(0, len(row_sizes) - 1))] = source
            rows.append(Row(source, list(zip(row_sizes, destinations, strict=True))))
        stored = sorted({*stored, *(destination for row in rows for _, destination in row.segments)})
        all_steps.append(rows)
    # A last step of a fixed size reads what is left, and gives all examples one program.
    readers = [Row(draw(st.sampled_from(stored)), [(1, LAST_STATE - index)]) for index in range(ROWS)]
    return [*all_steps, readers]


@pytest.mark.parametrize(
    ("backend", "shape", "dtype"),
    [
        ("xla", DeltaNetShape(2, 3, 12, 20, 3), "float32"),
        ("native", SMALL, "float32"),
        ("native", DeltaNetShape(1, 3, 48, 64, 2), "bfloat16"),
    ],
)
@settings(max_examples=25)
@given(steps=steps())
def test_any_rows_and_snapshots_match_numpy(backend, shape, dtype, steps):
    assert check.largest_error(BACKENDS[backend], shape, dtype, steps, TOKENS) < TOLERANCES[dtype]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_prompt_of_one_repeated_token_that_forgets_nothing_matches_numpy(backend, monkeypatch):
    """All keys are the same, which is the worst case for the triangular system."""
    random_inputs = check.random_inputs

    def repeated(*arguments):
        inputs = random_inputs(*arguments)
        ba = np.full_like(inputs.ba, 6)
        return inputs._replace(qkvz=inputs.qkvz[:1].repeat(len(ba), 0), ba=ba, log_rates=inputs.log_rates - 12)

    monkeypatch.setattr(check, "random_inputs", repeated)
    rows = [[Row(NO_STATE, [(1100, 1)])], [Row(1, [(1, 1)])]]
    assert check.largest_error(BACKENDS[backend], SMALL, "float32", rows, 1100) < TOLERANCES["float32"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_in_one_row_reaches_no_other_row_and_no_other_state(backend):
    sizes = [70, 1, 5, 1, 9]
    segments = check.make_segments([Row(NO_STATE, [(size, row)]) for row, size in enumerate(sizes, 1)], 6, 6)

    def run(inputs):
        pool = StatePool(jnp.zeros((6, *SMALL.matrix_shape)), jnp.zeros((6, SMALL.tail_size)))
        outputs, pool = check.run_layer(BACKENDS[backend], SMALL, inputs, pool, segments)
        return np.asarray(outputs), np.asarray(pool.matrices), np.asarray(pool.tails)

    inputs = check.random_inputs(SMALL, "float32", 96, seed=0)
    clean_outputs, *clean_pool = run(inputs)
    spoilt = np.r_[70:76, 86:96]  # The second row, the third, and the padding.
    inputs.qkvz[spoilt] = inputs.ba[spoilt] = np.nan
    outputs, *pool = run(inputs)
    assert np.isnan(outputs[70:76]).all() and not outputs[86:].any()
    np.testing.assert_array_equal(np.delete(outputs, spoilt, 0), np.delete(clean_outputs, spoilt, 0))
    for states, clean_states in zip(pool, clean_pool, strict=True):
        np.testing.assert_array_equal(states[[0, 1, 4, 5]], clean_states[[0, 1, 4, 5]])
