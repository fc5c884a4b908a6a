"""The search for a request that kills engines, against engines that are simulated."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.frontend.suspects import Suspects

SLOTS, LENGTH = 4, 30


def serve(count, kills):
    """Each step gives a token to the oldest streams that the engine has. Returns who was blamed, and the deaths."""
    tokens, blamed, deaths = dict.fromkeys(range(count), 0), [], 0
    suspects, given, steps = Suspects(tokens.get), set(tokens), 0
    while tokens:
        given |= {suspects.call_next()}
        given |= set() if suspects.in_trial else set(tokens)
        running = {key: tokens[key] for key in [key for key in tokens if key in given][:SLOTS]}
        if kills(running, steps):
            deaths, given, steps = deaths + 1, set(), 0
            assert deaths < 100
            if culprit := suspects.on_death(list(tokens)[:SLOTS]):
                blamed.append(culprit.id)
                del tokens[culprit.id]
            continue
        steps += 1
        for key in running:
            tokens[key] += 1
            if tokens[key] == LENGTH:
                del tokens[key]
    return sorted(blamed), deaths


@settings(max_examples=300)
@given(st.dictionaries(st.integers(0, 11), st.integers(0, LENGTH - 1), max_size=4))
def test_exactly_the_requests_that_kill_at_some_token_are_blamed(fatal):
    blamed, deaths = serve(12, lambda running, _: any(fatal.get(key) == made for key, made in running.items()))
    assert blamed == sorted(fatal) and deaths <= 5 * len(fatal)


def test_one_that_kills_each_engine_after_its_first_token_is_found_too():
    assert serve(6, lambda running, steps: 0 in running and steps > 0)[0] == [0]


@given(st.integers(1, 12), st.lists(st.integers(0, 40), max_size=3))
def test_three_deaths_of_other_causes_blame_nobody_whenever_they_come(count, gaps):
    assert serve(count, lambda _, steps: bool(gaps) and steps == gaps[-1] and gaps.pop() >= 0)[0] == []


def test_kills_from_outside_blame_nobody_however_many():
    suspects = Suspects(lambda key: 0)
    for _ in range(10):
        assert suspects.on_death([7], from_outside=True) is None
        suspects.call_next()
