"""Models with recurrent layers through the whole engine, in float32, against transformers."""

import jax
import jax.numpy as jnp
import pytest

from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, RECURRENT, expected

slow, release = pytest.mark.slow, pytest.mark.release
DENSE, MOE, NEXT = RECURRENT
PAGE = 4


def fill_states_with_nan(engine):
    for runner in engine.pipeline.runners:
        states = jax.tree.map(lambda array: jnp.full_like(array, jnp.nan), runner._buffers.states)
        runner._buffers = runner._buffers._replace(states=states)


def draft_from(cases, monkeypatch):
    """A tiny model copies nothing, so drafts are taken from the known replies, with every fifth token spoilt."""
    known = [case["prompt_token_ids"] + case["token_ids"] for case in cases]

    def propose(_, tokens, num_in_flight, max_drafts):
        [whole] = [each for each in known if each[: len(tokens)] == tokens]
        start = len(tokens) + num_in_flight
        return [token ^ (at % 5 == 0) for at, token in enumerate(whole)][start : start + min(max_drafts, 3)]

    monkeypatch.setattr(NgramProposer, "propose", propose)
    accepted = set()
    monkeypatch.setattr(NgramProposer, "wants_result", False)
    monkeypatch.setattr(NgramProposer, "record_acceptance", lambda _, drafted, right, **__: accepted.add(right))
    return accepted


# The heads of none of them divide among three devices. Four devices have more than their two key heads.
@pytest.mark.parametrize(
    ("name", "devices", "stages", "budget", "backend"),
    [
        (DENSE, 1, 1, 16, "native"),
        pytest.param(MOE, 3, 1, 7, "xla", marks=slow),
        pytest.param(DENSE, 4, 2, 16, "native", marks=slow),
        pytest.param(DENSE, 1, 1, 256, "xla", marks=release),
        pytest.param(DENSE, 3, 1, 70, "native", marks=release),
        pytest.param(DENSE, 4, 1, 33, "xla", marks=release),
        pytest.param(DENSE, 1, 4, 9, "native", marks=release),
        pytest.param(MOE, 1, 1, 256, "native", marks=release),
        pytest.param(MOE, 4, 1, 16, "native", marks=release),
        pytest.param(MOE, 1, 2, 100, "xla", marks=release),
        pytest.param(NEXT, 4, 1, 48, "native", marks=release),
        pytest.param("qwen3.5-fp8-blocks", 3, 1, 16, "native", marks=release),
    ],
)
def test_chunks_batches_snapshots_preemption_and_drafts_give_the_reference(
    name, devices, stages, budget, backend, monkeypatch
):
    engine = engines.start(
        CHECKPOINTS / name,
        tensor_parallel_size=devices,
        pipeline_parallel_size=stages,
        max_num_batched_tokens=budget,
        max_num_seqs=4,
        block_size=PAGE,
        num_gpu_blocks_override=56,
        attention_backend=backend,
        speculative_config=engines.prompt_lookup(3, 1, 1),
    )
    cases = expected(name)["cases"]
    monkeypatch.setattr(NgramProposer, "propose", lambda *_: [])
    fill_states_with_nan(engine)  # Whatever a state's last user left would show.
    assert engines.largest_logprob_error(engine, cases * 3) < 1e-3
    assert engine.scheduler.stats.preemptions

    for case in cases:
        prompt, reply = case["prompt_token_ids"], case["token_ids"]
        assert engines.run(engine, [engines.make_request(case)])[0] == [reply]
        next_turn = {"prompt_token_ids": prompt + reply[:-1], "token_ids": reply[-1:]}
        tokens, [cached] = engines.run(engine, [engines.make_request(next_turn)])
        assert tokens == [reply[-1:]] and cached >= len(prompt) + len(reply) - 2 - 2 * PAGE
        assert engines.run(engine, [engines.make_request(case)])[1] >= [len(prompt) - 16 - PAGE]
        assert engines.largest_logprob_error(engine, [case]) < 1e-3

    accepted = draft_from(cases, monkeypatch)
    for some in (cases[:1], cases[1:2], cases * 2):
        assert engines.largest_logprob_error(engine, some) < 1e-3
    assert accepted == {0, 1, 2, 3}


@pytest.mark.parametrize("native", [True, pytest.param(False, marks=slow)])
def test_a_step_on_a_cpu_makes_no_copy_of_the_states(native):
    programs = engines.programs(CHECKPOINTS / MOE, "bfloat16", devices=2, states=100_000, native=native)
    memory = programs.lower_forward(64).compile().memory_analysis()
    [pool] = programs.state_shapes.buffers.states.values()
    matrices, tails = (array.size * 4 // 2 for array in pool)
    assert memory.alias_size_in_bytes > matrices + tails
    assert memory.temp_size_in_bytes < tails / 20
