"""The search for a request that crashes engines, against simulated engines."""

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
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits
from jaxserve_client.requests import checked_request
from tests.support.grammars import opened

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


class Killed(Exception):
    pass


class FrailDevice:
    """It crashes in the step that would give this token to a request with the salt "poison"."""

    def __init__(self, fatal_token):
        self.fatal_token = fatal_token
        self.fatal_positions = {}
        self.steps = deque()

    def launch(self, step):
        for order in (new.request for new in step.new_requests):
            if order.cache_salt == "poison":
                self.fatal_positions[order.id] = len(order.prompt) + self.fatal_token
        if any(self.fatal_positions.get(draw.request_id) == draw.position for draw in step.sample_rows):
            raise Killed
        self.steps.append(step)

    def finish(self, masks):
        count = len(self.steps.popleft().sample_rows)
        return lambda: StepOutput([5] * count, [None] * count, [])


@pytest.mark.parametrize("fatal_token", [0, 7])
@pytest.mark.parametrize("lists", [1, SLOTS + 2])
def test_a_killer_that_starts_before_many_older_streams_is_found_and_they_finish(lists, fatal_token):
    """The engine client and the scheduler are the real ones."""
    model = opened("llama3-tiny")
    processor, sent = InputProcessor(model, 400, 20, 0), deque()
    metrics = Metrics(Config(model="tiny"))
    client = EngineClient(sent.append, metrics)

    def ask(prompts, **keywords):
        request = checked_request(prompts, {"max_tokens": 12, **keywords})
        made = processor.make_engine_requests(request, prompts)
        streams = [[ChoiceStream(choice, request.sampling, model.tokenizer) for choice in group] for group in made]
        reply = RequestStream("", streams, request.sampling, model.tokenizer, SimpleNamespace(wake=lambda _: None))
        client.add(reply, 0)
        return reply

    innocent = [ask([[at] * 3 for at in range(60)]) for _ in range(lists)]
    killer = ask([[1, 2]], cache_salt="poison")
    crashes = 0
    while client.live:
        scheduler = Scheduler(Limits(64, SLOTS, 100, 400, CacheLayout(16)), prefix_caching=True)
        engine = EngineCore(scheduler, FrailDevice(fatal_token), lambda command: None)
        engine.announce = client.on_output
        client.on_new_engine(SimpleNamespace(max_model_len=400))
        try:
            while client.live:
                while sent:
                    engine.handle(sent.popleft())
                client.on_output(engine.step())
        except Killed:
            crashes += 1
            assert crashes <= 5
            client.on_crash(SimpleNamespace(from_outside=False, cause="it aborted"), SLOTS)
            sent.clear()
    assert "this request killed" in str(killer.error)
    assert all(len(stream.tokens) == 12 for reply in innocent for stream in reply.choices)
