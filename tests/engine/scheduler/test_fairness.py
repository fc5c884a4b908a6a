"""How requests share the engine, counted in steps of the real scheduler and loop over a device that computes nothing.

`test_scheduler.py` shows that the tokens are right whatever the order.
"""

import itertools
import random
import sys
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.engine.scheduler.fairness import LORA_PATIENCE, PAGE_PATIENCE
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from tests.support.counted_steps import BUDGET, FEW, SLOTS, Harness


@pytest.mark.parametrize("stages", [1, 4])
@pytest.mark.parametrize(
    "neighbours",
    [
        [([20_000], 1)],
        [([20_000], 1)] * 40,
        [([20_000], 1), ([5000], 1)],
        [([BUDGET], 1)] * 200,
        [([10] * 2000, 1)],
        [([3000] * 100, 1)],
        [([20_000], 1, 64)],
    ],
    ids=["long", "40-long", "long-and-medium", "200-of-a-step", "list", "list-of-long", "choices-of-long"],
)
@pytest.mark.parametrize("pages", [20_000, 1700], ids=["ample", "cramped"])
def test_a_short_request_starts_within_a_few_steps_of_any_prompts(neighbours, pages, stages):
    harness = Harness(pages, stages=stages)
    for neighbour in neighbours:
        harness.add(*neighbour)
    for _ in range(3):
        harness.run_step(3)
        assert harness.wait_for(harness.add([5], 1)) <= FEW + stages - 1
    assert not harness.engine.idle


def test_a_prompt_of_several_steps_has_half_of_each_beside_a_much_longer_one():
    harness = Harness()
    harness.add([20_000], 1)
    harness.run_step(3)
    assert harness.wait_for(harness.add([4 * BUDGET], 1)) <= 8 + FEW


def test_a_long_prompt_has_half_of_each_step_however_many_short_ones_come():
    harness = Harness()
    long = harness.add([20 * BUDGET], 1)
    assert harness.wait_for(long, each_step=lambda: harness.add([50] * 20, 1, grouped=False)) <= 40 + FEW


def test_prompts_of_like_length_go_one_after_the_other():
    harness = Harness()
    ids = harness.add([10 * BUDGET] * 4, 1, grouped=False)
    harness.finish()
    assert [harness.token_steps[each] for each in ids] == [[11], [21], [31], [41]]


def test_a_conversation_that_is_in_the_prefix_cache_counts_as_short():
    harness = Harness()
    history = [-1] * 20_000
    harness.engine.handle(EngineRequest(-1, history, [], 1, frozenset(), SamplingOptions()))
    harness.finish()
    harness.add([20_000] * 3, 1, grouped=False)
    harness.run_step(3)
    harness.engine.handle(EngineRequest(-2, [*history, 1, 2, 3], [], 1, frozenset(), SamplingOptions()))
    assert harness.wait_for([-2]) <= FEW


def test_a_stream_gets_a_token_in_every_step_of_an_older_long_prompt():
    harness = Harness()
    harness.add([20_000], 1)
    harness.run_step()
    [stream] = harness.add([5], 20)
    harness.finish()
    assert harness.token_steps[stream] == list(range(3, 23))


@pytest.mark.parametrize("neighbours", [[([100], 50, 128)], [([10] * 2000, 50)], [([10] * 500, 50)] * 4])
def test_a_short_request_takes_the_next_slot_that_frees(neighbours):
    harness = Harness()
    for neighbour in neighbours:
        harness.add(*neighbour)
    harness.run_step(10)
    assert harness.scheduler.stats.running == SLOTS
    short = harness.add([5], 1)
    while max(harness.made.values()) < 50:
        harness.run_step()
    assert harness.wait_for(short) <= FEW


def test_more_lists_than_slots_alternate_with_a_short_request():
    harness = Harness(slots=4)
    for _ in range(6):
        harness.add([10] * 200, 10)
    harness.run_step(3)
    assert harness.wait_for(harness.add([5], 1)) <= 2 * (10 + FEW)


def test_two_large_requests_come_to_hold_half_of_the_slots_each():
    harness = Harness()
    early = harness.add([10] * 500, 20)
    harness.run_step(5)
    late = harness.add([10], 20, n=128)
    harness.run_step(25)
    for ids in (early, late):
        assert sum(harness.token_steps[each][-1:] == [harness.num_steps] for each in ids) == SLOTS // 2


def test_requests_that_are_alike_start_in_their_order_of_arrival():
    harness = Harness(slots=2)
    ids = harness.add([10] * 20, 3, grouped=False)
    harness.finish()
    firsts = [harness.token_steps[each][0] for each in ids]
    assert firsts == sorted(firsts)


def test_the_choices_of_a_prompt_compute_it_once():
    harness = Harness()
    harness.add([16 * 200 + 1], 1, n=64)
    harness.finish()
    assert harness.device.tokens == 16 * 200 + 64


def test_choices_that_hold_all_pages_make_room_for_a_newcomer_and_are_the_ones_preempted():
    harness = Harness(pages=200)
    choices = harness.add([16], 1500, n=8)
    while not harness.scheduler.stats.preemptions:
        harness.run_step()
    harness.run_step(150)
    [late] = harness.add([400], 600)
    assert harness.wait_for([late]) <= PAGE_PATIENCE + FEW
    harness.finish()
    first = harness.token_steps[late][0]
    assert harness.token_steps[late] == list(range(first, first + 600))
    assert [harness.made[each] for each in choices] == [1500] * 8


@pytest.mark.parametrize("length", [1000, 3190])
def test_a_request_that_waits_for_pages_is_passed_but_not_for_ever(length):
    harness = Harness(pages=200)
    harness.add([2500], 100)
    harness.run_step(10)
    large = harness.add([length], 1)
    if length < 3000:
        assert harness.wait_for(harness.add([5], 1)) <= FEW
    assert harness.wait_for(large, each_step=lambda: harness.add([20], 30)) <= 100 + length // (BUDGET // 2) + FEW


@pytest.mark.parametrize("waiting", [1, 1000])
def test_others_pass_requests_that_wait_for_an_adapters_slot(waiting):
    harness = Harness()
    harness.add([5], 1000, adapter="a")
    harness.run_step()
    harness.add([5] * waiting, 1, adapter="b", grouped=False)
    assert harness.wait_for(harness.add([5], 2000, adapter="a")) <= FEW
    harness.run_step(2 * LORA_PATIENCE)
    assert harness.wait_for(harness.add([5], 2000)) <= FEW
    assert harness.wait_for(harness.add([5], 100, adapter="a")) <= FEW  # It ends before the slot could be free.


@pytest.mark.parametrize("busy", ["a", "ab"])
@pytest.mark.parametrize("length", [5, 3000])
def test_an_adapter_gets_a_slot_although_those_in_place_are_always_busy(busy, length):
    harness = Harness(adapter_slots=len(busy))
    names = itertools.cycle(busy)

    def arrive():
        harness.add([200], 20, adapter=next(names))

    for _ in range(10):
        arrive()
        harness.run_step()
    waiter = harness.add([length], 1, adapter="c")
    assert harness.wait_for(waiter, each_step=arrive) <= LORA_PATIENCE + 20 + length // (BUDGET // 2) + 2 * FEW


def any_request(rng, pages):
    longest = rng.choice([20, 200, 8 * pages])
    lengths = [rng.randint(1, longest) for _ in range(rng.choice([1, 1, 1, 6]))]
    return lengths, rng.randint(1, 40), rng.choice([1, 1, 1, 5]), rng.choice(["", "", "a", "b", "c"])


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), pages=st.sampled_from([60, 300, 3000]), stages=st.sampled_from([1, 1, 3]))
def test_nobody_starves_in_a_flood_that_never_ends(seed, pages, stages):
    rng = random.Random(seed)
    harness = Harness(pages, slots=rng.choice([2, 8]), stages=stages, adapter_slots=rng.choice([1, 2]))

    def flood():
        if harness.scheduler.stats.waiting < 150:
            lengths, *rest = any_request(rng, pages)
            harness.add([min(length, rng.choice([5, 100])) for length in lengths], *rest)

    watched = harness.add([16 * pages - 1], 1, adapter="c")
    for _ in range(6):
        flood()
        harness.run_step()
        watched += harness.add(*any_request(rng, pages))[:1]
    watched += harness.add([16 * pages - 1], 1, adapter="b")
    harness.wait_for(watched, each_step=flood)


def steps_in_order_of_arrival(requests):
    """The same load with ample pages, when each step and each slot goes to the oldest. A slot frees a step late."""
    waiting = deque()
    for lengths, max_tokens, n in requests:
        for length in lengths:
            waiting += [[length if choice == 0 else (length - 1) % 16 + 1, max_tokens] for choice in range(n)]
    running = []
    for steps in itertools.count():
        running = [each for each in running if each[1] >= 0]
        if not waiting and not any(each[1] for each in running):
            return steps
        left = BUDGET
        for index in range(SLOTS):
            if index == len(running) and waiting and left:
                running.append(waiting.popleft())
            if index < len(running) and left:
                prompt, outputs = running[index]
                taken = min(prompt, left)
                left -= taken or bool(outputs)
                running[index] = [prompt - taken, outputs - (taken == prompt)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("heavy", [False, True], ids=["ordinary", "heavy"])
def test_sharing_takes_at_most_3_percent_more_steps_than_serving_the_oldest_first(heavy, seed):
    rng = random.Random(seed)
    requests = [([rng.randint(5, 1000)], rng.randint(5, 100), 1) for _ in range(300)]
    if heavy:
        requests += [([20_000], 20, 1), ([500], 50, 64), ([rng.randint(5, 100) for _ in range(500)], 20, 1)] * 2
        rng.shuffle(requests)
    harness = Harness()
    for request in requests:
        harness.add(*request)
    harness.finish()
    assert 0.9 <= harness.device.steps / steps_in_order_of_arrival(requests) <= 1.03


def test_many_requests_with_choices_in_a_cramped_pool_compute_each_prompt_about_once():
    rng = random.Random(0)
    lengths = [16 * rng.randint(12, 56) + 1 for _ in range(30)]
    harness = Harness(pages=500)
    for length in lengths:
        harness.add([length], 100, n=16)
    harness.finish()
    assert harness.device.tokens <= 1.03 * sum(length - 1 + 16 * 100 for length in lengths)
    assert harness.device.steps <= 1.1 * 30 * 16 * 100 / SLOTS


@pytest.mark.parametrize("short_of", ["slots", "pages", "adapters"])
def test_the_work_of_a_step_does_not_grow_with_the_queue(short_of):
    def lines_run(waiting):
        harness = Harness(pages=1200, slots=256 if short_of == "slots" else 300)
        harness.add([20] * 256, 100, adapter="a", grouped=False)
        harness.run_step(30)
        length = 4000 if short_of == "pages" else 20
        harness.add([length] * waiting, 1, adapter="b" if short_of == "adapters" else "", grouped=False)
        lines = itertools.count()

        def trace(*_):
            next(lines)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            harness.run_step(4)
        finally:
            sys.settrace(before)
        assert harness.scheduler.stats.waiting == waiting
        return next(lines)

    assert lines_run(4000) <= 1.01 * lines_run(50)
