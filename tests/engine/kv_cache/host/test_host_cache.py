"""What comes back from the host cache, and what must not, over the simulated device with pages of 16 tokens."""

import random

import pytest

from jaxserve.engine.kv_cache.host import host_cache
from jaxserve.engine.kv_cache.host.copier import GPU_STEPS_TO_TRUST
from jaxserve.ipc.messages import NOT_A_NUMBER
from tests.support.simulated_copies import SimulatedHosts
from tests.support.simulated_device import VOCAB, Harness, alone

PAGE = 16
MODELS = {
    "full attention": {},
    "windows": {"windows": (None, 40, 40), "pages": 90},
    "windows alone": {"windows": (40,)},
    "recurrent": {"states": 8},
    "three stages": {"stages": 3},
    "an EAGLE head": {"drafts": 3, "method": "eagle3"},
    "a draft model": {"drafts": 3, "method": "draft_model"},
    "two hosts": {"num_hosts": 2},
}


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


def start(num_hosts=1, num_bytes=2**20, **settings):
    hosts = SimulatedHosts(num_bytes, num_hosts)
    return Harness(**{"tokens": 64, "pages": 40, "page_size": PAGE, "hosts": hosts} | settings)


def check(harness):
    limits = harness.limits
    assert harness.outputs == [alone(each, limits.cache.windows, limits.num_states > 0) for each in harness.requests]
    assert harness.scheduler.stats.used_pages == 0


def run(harness, prompt, max_tokens=1, **more):
    """Returns how many of the prompt's tokens came from the host cache."""
    request = harness.add(prompt, max_tokens, **more)
    harness.finish()
    check(harness)
    return harness.loaded.get(request, 0)


def run_until(harness, condition):
    for _ in range(10_000):
        if condition():
            return
        harness.run_step()
    raise AssertionError("it never happened")


@pytest.mark.parametrize("model", MODELS)
def test_the_next_turn_comes_back_after_other_conversations_have_evicted_it(model):
    harness = start(**MODELS[model])
    run(harness, text(200, 0), 50)
    for seed in range(1, 9):
        assert run(harness, text(200, seed), 50) == 0
    assert run(harness, text(200, 0) + harness.outputs[0] + text(20, 9), 20) == 240


@pytest.mark.parametrize("model", MODELS)
def test_after_a_crash_a_stream_computes_only_its_last_pages(model):
    harness = start(**MODELS[model] | {"pages": 200})
    for seed in range(3):
        harness.add(text(250, seed), 150, seed=seed)
    run_until(harness, lambda: min(map(len, harness.outputs)) >= 25)
    harness.crash()
    before = [250 + len(output) for output in harness.outputs]
    harness.finish()
    check(harness)
    most_recomputed = 4 * PAGE if model == "recurrent" else 3 * PAGE  # Only its snapshot at 256 has been stored.
    assert all(length - harness.loaded[request] <= most_recomputed for request, length in enumerate(before))


def test_preempted_requests_come_back_by_a_copy():
    computed = []
    for hosts in (SimulatedHosts(), None):
        harness = start(pages=30, hosts=hosts)
        for seed in range(4):
            harness.add(text(90, seed), 200, seed=seed)
        harness.finish()
        check(harness)
        assert harness.scheduler.stats.preemptions >= 2
        computed.append(harness.device.computed - 4 * 289)
    assert computed[0] <= 2 * PAGE * harness.scheduler.stats.preemptions < computed[1]


@pytest.mark.parametrize("other", [{"cache_salt": "b"}, {"lora_key": "b"}, {"cache_salt": "", "lora_key": ""}])
def test_another_salt_or_adapter_gets_nothing(other):
    harness = start()
    own = {"cache_salt": "a", "lora_key": "a"}
    run(harness, text(100, 0), **own)
    harness.crash()
    assert [run(harness, text(100, 0), **own | other), run(harness, text(100, 0), **own)] == [0, 96]


@pytest.mark.parametrize("model", ["full attention", "recurrent", "three stages"])
def test_pages_of_a_step_that_was_not_finite_never_enter(model):
    harness = start(**MODELS[model])
    harness.device.spoil = True
    harness.add(text(200, 0), 5)
    harness.finish()
    assert harness.outputs == [[NOT_A_NUMBER]] and harness.scheduler.stats.host_cache.stored_bytes == 0


def test_a_prefix_on_which_a_request_met_nan_is_forgotten():
    harness = start()
    run(harness, text(100, 0))
    harness.crash()
    harness.device.spoil = True
    harness.add(text(100, 0), 1)
    harness.finish()
    harness.crash()
    again = harness.add(text(100, 0), 1)
    harness.finish()
    assert harness.loaded == {1: 96} and harness.outputs[again] == alone(harness.requests[again])


@pytest.mark.parametrize("steps_survived", range(GPU_STEPS_TO_TRUST + 2))
def test_what_a_gpu_copied_in_its_last_steps_is_lost_with_it(steps_survived):
    harness = start(gpu=True, tokens=256, pages_per_copy=16)
    harness.add(text(257, 0), 30)
    run_until(harness, lambda: harness.scheduler.stats.host_cache.stored_bytes)
    for _ in range(steps_survived):
        harness.run_step()
    harness.crash()
    harness.finish()
    check(harness)
    assert harness.loaded == ({0: 256} if steps_survived >= GPU_STEPS_TO_TRUST else {})


def test_a_hit_needs_every_host_and_a_host_that_lost_its_memory_gets_the_pages_again():
    harness = start(num_hosts=2)
    run(harness, text(200, 0))
    harness.hosts.tables[1].forget_own()
    loaded = []
    for _ in range(2):
        harness.crash()
        loaded.append((run(harness, text(200, 0)), harness.scheduler.stats.host_cache.failed_loads))
    assert loaded == [(0, 1), (192, 0)]


def test_a_prefix_that_never_leaves_the_device_stays_in_the_host_cache_too():
    harness = start(num_bytes=4096 + 60 * (128 + 56))  # 60 pages.
    for seed in range(1, 100):
        run(harness, text(96, 0) + text(33, seed), 12)
    harness.crash()
    assert run(harness, text(96, 0) + text(33, 100)) == 96


def test_no_step_waits_for_a_copy_and_what_cannot_be_stored_in_time_is_dropped():
    steps = []
    for hosts in (SimulatedHosts(speed=0), None):
        harness = start(hosts=hosts)
        for seed in range(40):
            harness.add(text(200, seed), 20)
        steps.append(0)
        while harness.scheduler.has_requests:
            harness.run_step()
            steps[-1] += 1
        if hosts:
            stats = harness.scheduler.stats.host_cache
            assert stats.stored_bytes <= 32 * 3 * 128 and stats.dropped > 300
    assert steps[0] == steps[1]


def test_streams_go_on_during_a_load_and_a_load_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr(host_cache, "MAX_IDLE_WAITS", 5)
    harness = start()
    run(harness, text(200, 0))
    harness.crash()
    harness.hosts.speed = 0
    waiting = harness.add(text(200, 0), 3)
    running = harness.add(text(10, 1), 30)
    run_until(harness, lambda: len(harness.outputs[running]) == 30)
    assert harness.outputs[waiting] == []
    run_until(harness, lambda: not harness.scheduler.has_requests)
    check(harness)


def test_requests_with_one_prefix_load_it_once_even_if_the_first_is_aborted():
    harness = start(pages=100)
    run(harness, text(200, 0))
    harness.crash()
    requests = [harness.add(text(200, 0) + text(9, seed), 3) for seed in range(4)]
    harness.run_step()
    harness.scheduler.remove(requests[0])
    harness.finish()
    assert [harness.cached[request] for request in requests[1:]] == [192] * 3
    assert harness.scheduler.stats.host_cache.loaded_bytes == 12 * 128
    assert all(harness.outputs[request] == alone(harness.requests[request]) for request in requests[1:])


@pytest.mark.parametrize(("gpu", "starts"), [(False, [[0, 1]]), (True, [[0], [1]])])
def test_after_a_crash_a_cpu_starts_its_streams_together_and_a_gpu_each_as_soon_as_it_can(gpu, starts):
    harness = start(gpu=gpu, tokens=256, pages=200, pages_per_copy=1)
    for seed, length in enumerate((130, 1000)):
        harness.add(text(length, seed), 200)
    run_until(harness, lambda: len(harness.outputs[1]) > 30)
    harness.crash()
    started = [sorted(harness.run_step().started) for _ in range(20)]
    assert [ids for ids in started if ids] == starts
