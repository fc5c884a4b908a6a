"""The sampler against a plain NumPy version that sorts, as vLLM does."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import special, stats

from jaxserve.engine.runner import packing
from jaxserve.engine.runner.programs import sampler
from jaxserve.engine.scheduler.step import NewRequest
from jaxserve.ipc.messages import NOT_A_NUMBER, EngineRequest, SamplingOptions
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits
from jaxserve_sharding.mesh import make_mesh, sharding
from tests.support.sampling import adjusted

sample = jax.jit(functools.partial(sampler.sample, search=sampler.ThresholdSearch(3, 1)), static_argnames="search")
kept = jax.jit(sampler.kept_tokens, static_argnums=2)


def options(rows, seed=0, **asked):
    floats = dict(temperature=1, top_p=1, min_p=0, repetition_penalty=1, frequency_penalty=0, presence_penalty=0)
    fields = {
        name: np.full(rows, asked.get(name, floats.get(name, 0)), np.float32 if name in floats else np.int32)
        for name in sampler.RowOptions._fields
    }
    return sampler.RowOptions(**fields | {"seed": np.full(rows, seed, np.int64).view(np.uint32).reshape(-1, 2)})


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
    search=st.sampled_from([sampler.ThresholdSearch(bits, shards) for bits in (1, 3) for shards in (1, 4)]),
)
def test_the_filters_keep_the_same_tokens_as_a_sort(seed, top_k, top_p, min_p, ties, search):
    logits = np.random.default_rng(seed).normal(0, 2, 100).astype(np.float32)
    logits = logits.round() if ties else logits
    near = [probabilities(logits, 1.0, top_p * nudge, min_p, top_k) > 0 for nudge in (1 - 1e-5, 1, 1 + 1e-5)]
    assume(top_p == 1 or (near[0] == near[2]).all())  # On the very edge, float32 may round either way.
    ours = kept(np.exp(logits - logits.max())[None], options(1, top_p=top_p, min_p=min_p, top_k=top_k), search)
    assert np.asarray(ours[0]).tolist() == near[1].tolist()


@pytest.mark.parametrize("bits_per_pass", [1, 3])
def test_a_drafters_rough_search_also_keeps_the_tokens_up_to_a_fifth_below_the_threshold(bits_per_pass):
    probs = np.geomspace(1, 0.01, 100, dtype=np.float32)
    search = sampler.ThresholdSearch(bits_per_pass, 1, num_bits=9)
    for top_k in (2, 10, 33, 70):
        is_kept = np.asarray(kept(probs[None], options(1, top_k=top_k), search)[0])
        assert is_kept[:top_k].all() and probs[is_kept].min() >= 0.8 * probs[top_k - 1]


@pytest.mark.parametrize("vary", ["seed", "choice", "position"])
@pytest.mark.parametrize(
    "asked",
    [{}, {"temperature": 0.5}, {"temperature": 3.0, "top_k": 5}, {"top_p": 0.8}, {"temperature": 2.0, "min_p": 0.3}],
    ids=str,
)
def test_samples_follow_the_distribution(asked, vary):
    rows = 20000
    logits = np.random.default_rng(1).normal(0, 1, 16).astype(np.float32)
    keys = {"seed": 7, "choice": 0, "position": np.zeros(rows, np.int32), vary: np.arange(rows, dtype=np.int32)}
    tokens = sample(
        np.tile(logits, (rows, 1)), options(rows, keys["seed"], choice=keys["choice"], **asked), keys["position"]
    )
    counts, p = np.bincount(tokens, minlength=16), probabilities(logits, **asked)
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], rows * p[p > 0]).pvalue > 1e-3


def test_each_row_of_a_batch_gets_its_own_options_and_greedy_takes_the_first_best():
    logits = np.tile(np.array([0, 1, 1, 0.5], np.float32), (400, 1))
    mixed = options(400, temperature=[0, 5, 5, 5] * 100, top_k=[0, 0, 3, 0] * 100, top_p=[1, 1, 1, 1e-9] * 100)
    tokens = np.asarray(sample(logits, mixed, np.arange(400))).reshape(-1, 4)
    assert [set(column) for column in tokens.T.tolist()] == [{1}, {0, 1, 2, 3}, {1, 2, 3}, {1, 2}]


def test_a_seed_gives_the_same_tokens_however_many_bits_a_pass_finds():
    logits = np.random.default_rng(4).normal(0, 3, (256, 5000)).astype(np.float32)
    asked = options(256, top_k=[0, 50] * 128, top_p=np.linspace(0.05, 0.99, 256), seed=np.arange(256))
    one_bit = sampler.sample(logits, asked, np.arange(256), search=sampler.ThresholdSearch(1, 1))
    assert sample(logits, asked, np.arange(256)).tolist() == one_bit.tolist()


def test_a_sampled_token_depends_on_neither_the_mesh_nor_the_padding():
    logits = np.random.default_rng(2).normal(0, 1, (32, 100)).astype(np.float32)
    asked, positions = options(32, top_k=60, top_p=0.95, seed=np.arange(32) - 16), np.arange(32)
    padded = np.pad(logits, ((0, 0), (0, 20)), constant_values=-np.inf)
    split = jax.device_put(padded, sharding(make_mesh(jax.devices()[:3]), None, "vocab"))
    on_three_devices = sample(split, asked, positions, search=sampler.ThresholdSearch(3, 3))
    assert on_three_devices.tolist() == sample(logits, asked, positions).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_fail_their_row_alone(temperature):
    logits = np.tile(np.array([0, 50, 0, 0], np.float32), (4, 1))
    logits[0, 3], logits[1, 2], logits[2] = np.nan, np.inf, np.nan
    split = jax.device_put(logits, sharding(make_mesh(jax.devices()[:2]), None, "vocab"))
    tokens = sample(split, options(4, temperature=temperature, top_p=0.9), np.arange(4))
    assert tokens.tolist() == [NOT_A_NUMBER] * 3 + [1]


ids = st.lists(st.integers(0, 19), max_size=12)


@given(
    prompt=ids.filter(bool),
    output=ids,
    sampling=st.builds(
        SamplingOptions,
        repetition_penalty=st.sampled_from([1.0, 0.5, 1.3]),
        frequency_penalty=st.sampled_from([0.0, -2.0, 0.2]),
        presence_penalty=st.sampled_from([0.0, -0.5, 2.0]),
        logit_bias=st.dictionaries(st.integers(0, 19), st.sampled_from([-100.0, -3.0, 3.0]), max_size=3),
        min_tokens=st.integers(0, 13),
        min_tokens_banned_ids=ids.map(frozenset),
    ),
)
def test_penalties_bias_and_min_tokens_change_the_logits_as_vllm_does(prompt, output, sampling):
    logits = np.random.default_rng(len(output)).normal(0, 2, 20).astype(np.float32)
    new_request = NewRequest(0, [], EngineRequest(0, prompt, [], 99, frozenset(), sampling), output)
    limits = Limits(2, 1, 1, 1, CacheLayout(1))
    _, words, _ = packing.unpack_new_requests(packing.pack_new_requests([new_request], limits), limits)
    history, bias = packing.pack_penalty_state(new_request, 20)
    asked = sampler.RowOptions(**packing.unpack_options(jax.numpy.asarray(words[:2])))
    # The second row asks for nothing, and has the first one's history left over in its slot.
    ours = jax.jit(sampler.apply_penalties)(
        *(np.tile(each, (2, 1)) for each in (logits, history, bias)), asked, np.full(2, len(prompt + output))
    )
    names = (
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
        "logit_bias",
        "min_tokens",
        "min_tokens_banned_ids",
    )
    wanted = adjusted(logits, prompt, output, **{name: getattr(sampling, name) for name in names})
    np.testing.assert_allclose(ours, [wanted, logits], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("devices", [1, 3])
def test_logprobs_are_those_of_a_sort_ties_and_padding_included(devices):
    logits = np.pad(np.random.default_rng(3).normal(0, 2, (6, 40)).round(), ((0, 0), (0, 8)), constant_values=-np.inf)
    split = jax.device_put(logits.astype(np.float32), sharding(make_mesh(jax.devices()[:devices]), None, "vocab"))
    words = np.array(jax.jit(sampler.compute_logprobs, static_argnums=3)(split, np.arange(6), 9, 9))
    for token, (row, line) in enumerate(zip(special.log_softmax(logits, axis=1), words, strict=True)):
        best = np.argsort(-row, kind="stable")[:9]
        assert (line[0], line[2:11].tolist()) == (1 + (row > row[token]).sum(), best.tolist())
        np.testing.assert_allclose(line.view(np.float32)[[1, *range(11, 20)]], row[[token, *best]], atol=1e-5)


def test_the_zeros_of_a_padding_row_ask_for_no_filter():
    odds = np.array([[1, 0.5, 0.25]], np.float32)
    assert kept(odds, options(1, temperature=0, top_p=0), sampler.ThresholdSearch(1, 1)).all()


@pytest.mark.parametrize("asked", [{"temperature": 0.7, "top_k": 5}, {"top_p": 0.8, "min_p": 0.05}], ids=str)
def test_the_kept_logits_are_those_that_the_same_tokens_are_sampled_from(asked):
    logits = np.random.default_rng(5).normal(0, 2, (16, 40)).astype(np.float32)
    arguments = logits, options(16, **asked), np.arange(16)
    tokens, processed = jax.jit(sampler.sample_and_keep_logits, static_argnums=3)(
        *arguments, sampler.ThresholdSearch(3, 1)
    )
    assert tokens.tolist() == sample(*arguments).tolist()
    wanted = [probabilities(row, **asked) for row in logits]
    np.testing.assert_allclose(special.softmax(processed, axis=1), wanted, atol=1e-6)
