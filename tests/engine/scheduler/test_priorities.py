"""How requests of different priorities share the engine, counted in steps.

`test_scheduler.py` shows that the tokens are right whatever is preempted.
"""

import pytest

from tests.support.counted_steps import BUDGET, FEW, SLOTS, Harness


def test_waiting_requests_start_by_priority_and_then_by_arrival():
    harness = Harness(slots=1)
    priorities = [2, 0, 1, 0, -5, 2]
    ids = [harness.add([20], 5, priority=priority)[0] for priority in priorities]
    harness.finish()
    started = sorted(ids, key=lambda request_id: harness.token_steps[request_id][0])
    assert started == [ids[index] for index in (4, 1, 3, 2, 0, 5)]
    assert harness.scheduler.stats.preemptions == 0


@pytest.mark.parametrize("stages", [1, 2])
def test_urgent_requests_take_as_many_slots_as_they_need_from_the_least_urgent(stages):
    harness = Harness(stages=stages)
    least = harness.add([20] * 10, 200, priority=2)
    middle = harness.add([20] * (SLOTS - 10), 200, priority=1)
    harness.wait_for(least + middle)
    urgent = [harness.add([20], 20)[0] for _ in range(10)]
    assert harness.wait_for(urgent) <= FEW * stages
    before = harness.made.copy()
    harness.run_step(10)
    assert all(harness.made[request_id] == before[request_id] for request_id in least)
    assert all(harness.made[request_id] > before[request_id] for request_id in middle)
    harness.finish()
    assert harness.scheduler.stats.preemptions == 10
    assert {harness.made[request_id] for request_id in least + middle} == {200}


def test_an_equal_or_lower_priority_preempts_nothing():
    harness = Harness()
    running = harness.add([20] * SLOTS, 50)
    harness.wait_for(running)
    assert harness.wait_for(harness.add([20], 5) + harness.add([20], 5, priority=1)) > 40
    assert harness.scheduler.stats.preemptions == 0


def test_an_urgent_request_takes_pages_and_then_keeps_them():
    harness = Harness(pages=100)
    batch = [harness.add([200], 150, priority=1)[0] for _ in range(6)]
    harness.wait_for(batch)
    [urgent] = harness.add([600], 600)
    assert harness.wait_for([urgent]) <= FEW + 2
    harness.finish()
    steps = harness.token_steps[urgent]
    assert steps == list(range(steps[0], steps[0] + 600))
    assert {harness.made[request_id] for request_id in batch} == {150}


def test_an_urgent_prompt_gets_whole_steps_while_a_less_urgent_one_has_begun():
    harness = Harness()
    [begun] = harness.add([12 * BUDGET], 1, priority=1)
    harness.run_step(2)
    assert harness.wait_for(harness.add([8 * BUDGET], 1)) <= 8 + 1
    assert not harness.made[begun]


def test_an_urgent_request_takes_a_lora_slot():
    harness = Harness(adapter_slots=2)
    kept = harness.add([20], 300, adapter="a", priority=0) + harness.add([20], 300, adapter="a", priority=9)
    evicted = harness.add([20, 20], 300, adapter="b", priority=1)
    harness.wait_for(kept + evicted)
    assert harness.wait_for(harness.add([20], 5, adapter="c")) <= FEW + 1
    harness.finish()
    assert harness.scheduler.stats.preemptions == len(evicted)
    assert {harness.made[request_id] for request_id in kept + evicted} == {300}
