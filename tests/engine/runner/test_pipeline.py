"""Four real stages, and their schedule replayed on a clock in which each has a device to itself."""

import jax
import pytest

from jaxserve.engine.runner.model_runner import ModelRunner
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, expected

CASES = expected("llama3-tiny")["cases"]


@pytest.fixture(scope="module")
def engine():
    return engines.start(CHECKPOINTS / "llama3-tiny", pipeline_parallel_size=4, max_num_batched_tokens=16)


def test_four_stages_give_the_reference_tokens_and_compile_nothing_while_they_serve(engine):
    compiles = []

    def listen(event, seconds, **_):
        compiles.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        outputs, _ = engines.run(engine, [engines.make_request(case) for case in CASES * 3])
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert outputs == [case["token_ids"] for case in CASES * 3] and compiles == []
    assert len({device for runner in engine.pipeline.runners for device in runner.mesh.local_devices}) == 4


def busy_share(engine, requests, monkeypatch):
    """A stage takes one tick for a step, once the host has launched it, the stage is free, and the one before is done.

    The host takes no time, except when it waits for tokens.
    """
    free = dict.fromkeys(engine.pipeline.runners, 0)  # The tick at which each stage is free.
    done = {}  # The tick at which each step leaves the last stage that has it.
    host = [0]
    work = []

    def forward(runner, step, *arguments, real=ModelRunner.forward):
        work.append(step)  # This also keeps its id from being used again.
        free[runner] = done[id(step)] = max(host[0], free[runner], done.get(id(step), 0)) + 1
        return real(runner, step, *arguments)

    def sample(runner, step, masks, real=ModelRunner.sample):
        collect = real(runner, step, masks)

        def wait():
            host[0] = max(host[0], done[id(step)])
            return collect()

        return wait

    monkeypatch.setattr(ModelRunner, "forward", forward)
    monkeypatch.setattr(ModelRunner, "sample", sample)
    engines.run(engine, requests)
    return len(work) / len(free) / host[0]


@pytest.mark.parametrize(
    ("streams", "prompt", "reply", "least", "most"),
    [(8, 2, 60, 0.95, 1), (4, 2, 60, 0.95, 1), (1, 500, 1, 0.9, 1), (1, 2, 20, 0.25, 0.25)],
    ids=["eight-streams", "four-streams", "the-chunks-of-one-prompt", "one-stream-cannot"],
)
def test_the_stages_work_at_the_same_time(engine, monkeypatch, streams, prompt, reply, least, most):
    requests = [
        EngineRequest(-2 - index, [index + 3] * prompt, [], reply, frozenset(), SamplingOptions())
        for index in range(streams)
    ]
    share = busy_share(engine, requests, monkeypatch)
    print(f"each stage is busy for {share:.1%} of the time")
    assert least <= share <= most
