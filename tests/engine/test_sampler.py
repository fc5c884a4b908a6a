"""The sampler against a plain NumPy version that sorts, as vLLM does."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from jaxserve.engine import sampler
from jaxserve.messages import NOT_A_NUMBER
from jaxserve_sharding.mesh import make_mesh, sharding

sample, kept = jax.jit(sampler.sample), jax.jit(sampler.kept)


def options(rows, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0, seed=0):
    floats = (np.full(rows, value, np.float32) for value in (temperature, top_p, min_p))
    return sampler.Options(
        *floats, np.full(rows, top_k, np.int32), np.full(rows, seed, np.int64).view(np.uint32).reshape(-1, 2)
    )


def probabilities(logits, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    p = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    p[p < min_p] = 0
    if top_k:
        p[p < np.sort(p)[-top_k]] = 0
    p /= p.sum()
    if top_p < 1:
        falling = np.sort(p)[::-1]
        p[p < falling[np.searchsorted(np.cumsum(falling), top_p)]] = 0
    return p / p.sum()


@given(
    seed=st.integers(0, 1000),
    top_k=st.sampled_from([0, 1, 2, 10, 99]),
    top_p=st.sampled_from([1e-9, 1.0]) | st.floats(0.05, 0.99),
    min_p=st.sampled_from([0.0, 0.001, 0.3, 1.0]),
    ties=st.booleans(),
)
def test_the_filters_keep_the_same_tokens_as_a_sort(seed, top_k, top_p, min_p, ties):
    logits = np.random.default_rng(seed).normal(0, 2, 100).astype(np.float32)
    logits = logits.round() if ties else logits
    near = [probabilities(logits, 1.0, top_p * nudge, min_p, top_k) > 0 for nudge in (1 - 1e-5, 1, 1 + 1e-5)]
    assume(top_p == 1 or (near[0] == near[2]).all())  # On the very edge, float32 may round either way.
    ours = kept(np.exp(logits - logits.max())[None], options(1, 1.0, top_p, min_p, top_k))
    assert np.asarray(ours[0]).tolist() == near[1].tolist()


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    "asked",
    [{}, {"temperature": 0.5}, {"temperature": 3.0, "top_k": 5}, {"top_p": 0.8}, {"temperature": 2.0, "min_p": 0.3}],
    ids=str,
)
def test_draws_follow_the_distribution(asked, vary):
    draws, logits = 20000, np.random.default_rng(1).normal(0, 1, 16).astype(np.float32)
    seeds, positions = (np.arange(draws), np.zeros(draws)) if vary == "seed" else (7, np.arange(draws))
    tokens = sample(np.tile(logits, (draws, 1)), options(draws, seed=seeds, **asked), positions.astype(np.int32))
    counts, p = np.bincount(tokens, minlength=16), probabilities(logits, **asked)
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], draws * p[p > 0]).pvalue > 1e-3


def test_each_row_of_a_batch_gets_its_own_options_and_greedy_takes_the_first_best():
    logits = np.tile(np.array([0, 1, 1, 0.5], np.float32), (400, 1))
    mixed = options(400, temperature=[0, 5, 5, 5] * 100, top_k=[0, 0, 3, 0] * 100, top_p=[1, 1, 1, 1e-9] * 100)
    tokens = np.asarray(sample(logits, mixed, np.arange(400))).reshape(-1, 4)
    assert [set(column) for column in tokens.T.tolist()] == [{1}, {0, 1, 2, 3}, {1, 2, 3}, {1, 2}]


def test_a_draw_depends_on_neither_the_mesh_nor_the_padding():
    logits = np.random.default_rng(2).normal(0, 1, (32, 100)).astype(np.float32)
    asked, positions = options(32, top_k=60, top_p=0.95, seed=np.arange(32) - 16), np.arange(32)
    padded = np.pad(logits, ((0, 0), (0, 20)), constant_values=-np.inf)
    split = jax.device_put(padded, sharding(make_mesh(jax.devices()[:3]), None, "vocab"))
    assert sample(split, asked, positions).tolist() == sample(logits, asked, positions).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_fail_their_row_alone(temperature):
    logits = np.tile(np.array([0, 50, 0, 0], np.float32), (4, 1))
    logits[0, 3], logits[1, 2], logits[2] = np.nan, np.inf, np.nan
    split = jax.device_put(logits, sharding(make_mesh(jax.devices()[:2]), None, "vocab"))
    tokens = sample(split, options(4, temperature, top_p=0.9), np.arange(4))
    assert tokens.tolist() == [NOT_A_NUMBER] * 3 + [1]
