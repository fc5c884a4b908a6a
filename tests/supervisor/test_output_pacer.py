"""How much of the front end's time the engines' outputs get. The clock is simulated."""

import heapq

import pytest

from jaxserve.supervisor.output_pacer import MAX_SHARE, OutputPacer


def busy_share(num_replicas, step_seconds, output_seconds):
    """Returns the share of ten seconds that one event loop spends on the outputs of replicas with such steps."""
    pacer = OutputPacer()
    readers = [(0.0, 0) for _ in range(num_replicas)]  # When each may read next, and how many outputs it has read.
    now = busy = 0.0
    while now < 10:
        due, num_read = heapq.heappop(readers)
        start = max(now, due)
        now = start + output_seconds
        busy += output_seconds
        next_output = (num_read + 1) * step_seconds
        heapq.heappush(readers, (max(now + pacer.pause_after(start, now), next_output), num_read + 1))
    return busy / now


@pytest.mark.parametrize("num_replicas", [1, 8])
def test_engines_that_outrun_the_front_end_leave_it_time_for_its_clients(num_replicas):
    assert busy_share(num_replicas, 0.001, 0.002) == pytest.approx(MAX_SHARE, abs=0.01)


@pytest.mark.parametrize("num_replicas", [1, 8])
def test_engines_that_need_less_than_their_share_are_not_slowed(num_replicas):
    assert busy_share(num_replicas, 0.01, 0.007 / num_replicas) == pytest.approx(0.7, abs=0.01)


def test_a_front_end_that_was_frozen_reads_on_at_once():
    assert OutputPacer().pause_after(100, 160) == 0
