"""The search for a request that crashes engines, against simulated engines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.frontend.crash_isolation import CrashIsolation
from tests.support.replicas import Replicas, is_whole

SLOTS, LENGTH = 4, 30


def serve(count, kills):
    """Each step gives a token to the oldest streams that the engine has. Returns who was blamed, and the crashes."""
    tokens, blamed, crashes = dict.fromkeys(range(count), 0), [], 0
    isolation, given, steps = CrashIsolation(tokens.get), set(tokens), 0
    while tokens:
        given |= {isolation.next_suspect()}
        given |= set() if isolation.is_active else set(tokens)
        running = {key: tokens[key] for key in [key for key in tokens if key in given][:SLOTS]}
        if kills(running, steps):
            crashes, given, steps = crashes + 1, set(), 0
            assert crashes < 100
            if culprit := isolation.on_crash(list(tokens)[:SLOTS]):
                blamed.append(culprit.id)
                del tokens[culprit.id]
            continue
        steps += 1
        for key in running:
            tokens[key] += 1
            if tokens[key] == LENGTH:
                del tokens[key]
    return sorted(blamed), crashes


@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, 11), st.integers(0, LENGTH - 1), max_size=4))
def test_exactly_the_requests_that_kill_at_some_token_are_blamed(fatal):
    blamed, crashes = serve(12, lambda running, _: any(fatal.get(key) == made for key, made in running.items()))
    assert blamed == sorted(fatal) and crashes <= 5 * len(fatal)


def test_one_that_kills_each_engine_after_its_first_token_is_found_too():
    assert serve(6, lambda running, steps: 0 in running and steps > 0)[0] == [0]


@given(st.integers(1, 12), st.lists(st.integers(0, 40), max_size=3))
def test_three_crashes_of_other_causes_blame_nobody_whenever_they_come(count, gaps):
    assert serve(count, lambda _, steps: bool(gaps) and steps == gaps[-1] and gaps.pop() >= 0)[0] == []


def test_kills_from_outside_blame_nobody_however_many():
    isolation = CrashIsolation(lambda key: 0)
    for _ in range(10):
        assert isolation.on_crash([7], from_outside=True) is None
        isolation.next_suspect()


@pytest.mark.parametrize("fatal_token", [0, 7])
@pytest.mark.parametrize("lists", [1, SLOTS + 2])
def test_a_killer_that_starts_before_many_older_streams_is_found_and_they_finish(lists, fatal_token):
    """The engine client and the scheduler are the real ones."""
    server = Replicas(1, slots=SLOTS, pages=100, restart_ticks=1)
    innocent = [server.ask(*([at] * 3 for at in range(60))) for _ in range(lists)]
    killer = server.ask([1, 2], cache_salt=f"poison {fatal_token}")
    server.finish()
    assert server.crashes[0] <= 5 and "this request killed" in str(killer.error)
    assert all(map(is_whole, innocent))
