"""The search for a request that kills engines, against engines that are simulated."""

from collections import deque
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.config.settings import Config
from jaxserve.engine.core import EngineCore
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import StepOutput
from jaxserve.frontend.crash_isolation import CrashIsolation
from jaxserve.frontend.engine_client import EngineClient
from jaxserve.frontend.inputs.processor import InputProcessor
from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.planning.limits import Limits
from jaxserve_client.requests import checked_request
from tests.support.grammars import opened

SLOTS, LENGTH = 4, 30


def serve(count, kills):
    """Each step gives a token to the oldest streams that the engine has. Returns who was blamed, and the deaths."""
    tokens, blamed, deaths = dict.fromkeys(range(count), 0), [], 0
    suspects, given, steps = CrashIsolation(tokens.get), set(tokens), 0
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
    suspects = CrashIsolation(lambda key: 0)
    for _ in range(10):
        assert suspects.on_death([7], from_outside=True) is None
        suspects.call_next()


class Killed(Exception):
    pass


class FrailDevice:
    """It dies in the step that would give this token to a request with the salt "poison"."""

    most_tokens = 64

    def __init__(self, fatal_token):
        self.fatal_token = fatal_token
        self.fatal_positions = {}
        self.steps = deque()

    def launch(self, step):
        for order in (admission.order for admission in step.admissions):
            if order.cache_salt == "poison":
                self.fatal_positions[order.id] = len(order.prompt) + self.fatal_token
        if any(self.fatal_positions.get(draw.request_id) == draw.position for draw in step.draws):
            raise Killed
        self.steps.append(step)

    def finish(self, masks):
        count = len(self.steps.popleft().draws)
        return lambda: StepOutput([5] * count, [None] * count, [])


@pytest.mark.parametrize("fatal_token", [0, 7])
@pytest.mark.parametrize("lists", [1, SLOTS + 2])
def test_a_killer_that_starts_before_many_older_streams_is_found_and_they_finish(lists, fatal_token):
    """The front end's traffic and the scheduler are the real ones."""
    model = opened("llama3-tiny")
    orders, sent = InputProcessor(model, 400, 20, 0), deque()
    metrics = Metrics(Config(model="tiny"))
    traffic = EngineClient(sent.append, metrics)

    def ask(prompts, **asked):
        request = checked_request(prompts, {"max_tokens": 12, **asked})
        made = orders.make(request, prompts)
        streams = [[ChoiceStream(order, request.sampling, model.tokenizer) for order in group] for group in made]
        generation = RequestStream("", streams, request.sampling, model.tokenizer, SimpleNamespace(wake=lambda _: None))
        traffic.add(generation, 0)
        return generation

    innocent = [ask([[at] * 3 for at in range(60)]) for _ in range(lists)]
    killer = ask([[1, 2]], cache_salt="poison")
    deaths = 0
    while traffic.live:
        scheduler = Scheduler(Limits(64, SLOTS, 100, 16, 400), prefix_caching=True)
        engine = EngineCore(scheduler, FrailDevice(fatal_token), lambda order: None)
        engine.announce = traffic.on_report
        traffic.on_new_engine(SimpleNamespace(max_length=400))
        try:
            while traffic.live:
                while sent:
                    engine.take(sent.popleft())
                traffic.on_report(engine.step())
        except Killed:
            deaths += 1
            assert deaths <= 5
            traffic.on_death(SimpleNamespace(from_outside=False, cause="it aborted"), SLOTS)
            sent.clear()
    assert "this request killed" in str(killer.error)
    assert all(len(stream.tokens) == 12 for generation in innocent for stream in generation.streams)
