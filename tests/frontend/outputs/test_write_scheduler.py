"""The order and the pace at which readers are woken."""

import asyncio

from jaxserve.frontend.outputs.write_scheduler import WriteScheduler


def passes_until_woken(scheduler, urgent, idle):
    async def count():
        events, woken = [asyncio.Event() for _ in range(idle + urgent)], {}
        for at, event in enumerate(events):
            scheduler.wake(event, urgent=at >= idle)
        for passes in range(10_000):
            await asyncio.sleep(0)
            woken = {at: passes for at, event in enumerate(events) if event.is_set()} | woken
            if len(woken) == len(events):
                return [woken[at] for at in range(len(events))]

    return asyncio.run(count())


def test_a_few_readers_are_woken_at_once_and_many_in_turn():
    assert passes_until_woken(WriteScheduler(), 16, 0) == [0] * 16
    passes = passes_until_woken(WriteScheduler(pause_per_write=1), 100, 0)
    assert passes == sorted(passes) and 100 - 24 <= passes[-1] <= 100


def test_the_keep_alives_of_a_long_queue_hold_up_no_token_and_all_come():
    passes = passes_until_woken(WriteScheduler(), 36, 1000)
    assert max(passes[1000:]) == 1 and passes[0] == 0
