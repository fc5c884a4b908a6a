"""Grammars that are long, slow or too costly, through the real scheduler and loop, over a device that obeys masks."""

import itertools
import json
import random
import string
import threading
import time
from collections import defaultdict, deque

import numpy as np
import pytest
from llguidance import LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark

from jaxserve.engine.core import EngineCore
from jaxserve.engine.scheduler import grammar_masks
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import StepOutput
from jaxserve.grammars import matching
from jaxserve.ipc.messages import Abort, EngineRequest, SamplingOptions, Vocabulary
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits
from tests.support.schemas import record, validate

END = 0
QUOTE = 1 + ord('"')
FIRST_WORD = 129


def vocabulary(size):
    """The end, each ASCII character, and made-up words."""
    rng = random.Random(0)
    words = {" " + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))): None for _ in range(size)}
    return Vocabulary([b"<end>", *(bytes([byte]) for byte in range(128)), *map(str.encode, words)], [END], [END])


SMALL = vocabulary(300)
AMBIGUOUS = "start: e\ne: e e | W\nW: /[a-z ]/"
BY_CHARACTER = gbnf_to_lark('root ::= "\\"" [^"\\\\]* "\\""')


def of_schema(schema):
    return f"start: %json {json.dumps(schema)}"


class Device:
    """It samples the allowed token that a request's seed and position pick, and a word wherever it can."""

    def __init__(self):
        self.steps = deque()
        self.seeds = {}

    def launch(self, step):
        self.steps.append(step)
        self.seeds |= {new.request.id: new.request.sampling.seed for new in step.new_requests}

    def finish(self, masks):
        step = self.steps.popleft()
        bits = dict(zip(masks.rows, masks.bits, strict=True)) if masks else {}
        tokens = [self.sample(row, bits.get(index)) for index, row in enumerate(step.sample_rows)]
        return lambda: StepOutput(tokens, [None] * len(tokens), [])

    def sample(self, row, mask):
        if mask is None:
            return QUOTE
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
        words = allowed[allowed >= FIRST_WORD]
        rng = random.Random(self.seeds[row.request_id] * 100_000 + row.position)
        return int(rng.choice(words if len(words) else allowed))


class Harness:
    def __init__(self, pieces=SMALL):
        scheduler = Scheduler(Limits(4096, 8, 8192, 2**16, CacheLayout(16)), prefix_caching=True)
        self.engine = EngineCore(scheduler, Device(), lambda command: None)
        self.engine.handle(pieces)
        self.ids = itertools.count()
        self.outputs = defaultdict(list)
        self.grammar_errors = {}

    def add(self, grammar, max_tokens, output=(), seed=0):
        request = EngineRequest(
            next(self.ids), [1], [*output], max_tokens, frozenset([END]), SamplingOptions(seed=seed), grammar=grammar
        )
        self.outputs[request.id] += output
        self.engine.handle(request)
        return request.id

    def run_step(self):
        output = self.engine.step()
        self.grammar_errors |= output.grammar_errors
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            self.outputs[request_id].append(token)
        return output

    def finish(self):
        while not self.engine.idle:
            self.run_step()
        assert self.engine.scheduler.stats.used_pages == 0


def undisturbed(grammar, max_tokens, seed=0):
    harness = Harness()
    request = harness.add(grammar, max_tokens, seed=seed)
    harness.finish()
    assert not harness.grammar_errors
    return harness.outputs[request]


def hold_masks_on_threads(monkeypatch):
    """Returns two events: one is set when a thread begins a mask, and the other lets it go on."""
    begun, go = threading.Event(), threading.Event()

    def mask(*arguments, real=grammar_masks.GrammarState._mask):
        if threading.current_thread() is not threading.main_thread():
            begun.set()
            assert go.wait(60)
        return real(*arguments)

    monkeypatch.setattr(grammar_masks.GrammarState, "_mask", mask)
    return begun, go


def slow_down(monkeypatch, times):
    monkeypatch.setattr(grammar_masks, "thread_time", lambda: times * time.thread_time())


@pytest.mark.parametrize(("most", "made"), [(50_000, 23_000), (50_000, 49_900), (150_000, 149_000)])
def test_a_new_engine_finishes_a_long_string_as_the_old_one_would_have(most, made):
    schema = {"type": "string", "maxLength": most}
    whole = undisturbed(of_schema(schema), 2**15)
    lengths = itertools.accumulate(len(SMALL.pieces[token]) for token in whole)
    count = next(count for count, length in enumerate(lengths) if length >= made)
    harness = Harness()
    resumed = harness.add(of_schema(schema), 2**15, whole[:count])
    harness.finish()
    assert harness.outputs[resumed] == whole and whole[-1] == END
    validate(b"".join(SMALL.pieces[token] for token in whole[:-1]), schema)


def test_other_streams_get_a_token_in_every_step_of_a_replay(monkeypatch):
    grammar = of_schema({"type": "string"})
    whole = undisturbed(grammar, 500)
    begun, go = hold_masks_on_threads(monkeypatch)
    harness = Harness()
    resumed = harness.add(grammar, 500, whole[:400])
    while not begun.is_set() and not harness.engine.idle:
        harness.run_step()
    beside = harness.add(grammar, 50)
    assert [request for _ in range(51) for request in harness.run_step().ids] == [beside] * 50
    go.set()
    harness.finish()
    assert harness.outputs[resumed] == whole


def test_an_ambiguous_grammar_fails_its_own_requests_and_no_other():
    harness = Harness()
    choices = [harness.add(AMBIGUOUS, 2000, seed=seed) for seed in range(4)]
    beside = harness.add(of_schema({"type": "string"}), 300)
    harness.finish()
    assert harness.grammar_errors.keys() == {*choices}
    assert all("costs too much" in reason for reason in harness.grammar_errors.values())
    assert harness.outputs[beside] == undisturbed(of_schema({"type": "string"}), 300)


def test_a_reply_that_passes_the_parsers_own_limit_is_told_so_and_not_that_it_breaks_the_grammar():
    harness = Harness()
    request = harness.add("start: rest\nrest: /[a-z ]/ rest?", 2000, [FIRST_WORD] * 1000)
    harness.finish()
    assert "costs too much" in harness.grammar_errors[request]


def test_a_slow_grammar_holds_up_no_step_and_gives_the_same_tokens(monkeypatch):
    wanted = [undisturbed(BY_CHARACTER, 40, seed) for seed in range(6)]
    monkeypatch.setattr(grammar_masks, "thread_time", itertools.count(step=0.09).__next__)
    begun, go = hold_masks_on_threads(monkeypatch)
    harness = Harness()
    choices = [harness.add(BY_CHARACTER, 40, seed=seed) for seed in range(6)]
    while not begun.is_set() and not harness.engine.idle:
        harness.run_step()
    assert sum(len(harness.outputs[choice]) for choice in choices) < 6  # The steps in flight did not wait either.
    harness.run_step()
    beside = harness.add("", 50)
    assert [request for _ in range(51) for request in harness.run_step().ids] == [beside] * 50
    monkeypatch.setattr(grammar_masks, "thread_time", itertools.count(step=0.01).__next__)
    go.set()
    harness.finish()
    assert [harness.outputs[choice] for choice in choices] == wanted


@pytest.fixture(scope="module")
def large():
    return vocabulary(130_000)


def many(item):
    return of_schema({"type": "array", "items": item, "minItems": 99})


@pytest.mark.parametrize(
    "grammar",
    [
        BY_CHARACTER,
        'start: rest\nrest: /[a-z ]/ rest | "."',
        many({"anyOf": [record(**{f"key{at}": {"type": "null"}}) for at in range(600)]}),
        many({"enum": [piece.decode() for piece in vocabulary(10_000).pieces[FIRST_WORD:]]}),
    ],
    ids=["by-character", "right-recursive", "600-alternatives", "10000-strings"],
)
def test_a_large_grammar_is_not_failed_with_a_large_vocabulary_on_a_slow_machine(monkeypatch, large, grammar):
    slow_down(monkeypatch, 4)
    harness = Harness(large)
    request = harness.add(grammar, 12)
    harness.finish()
    assert not harness.grammar_errors and len(harness.outputs[request]) == 12


@pytest.mark.parametrize(("grammar", "fails"), [(BY_CHARACTER, False), (many({}), False), (AMBIGUOUS, True)])
def test_where_every_mask_is_slow_a_count_decides_which_grammar_fails(monkeypatch, grammar, fails):
    tokens = [FIRST_WORD] * 16 if fails else undisturbed(grammar, 16)
    monkeypatch.setattr(grammar_masks, "SUSPECT_MASK_SECONDS", -1)
    monkeypatch.setattr(grammar_masks, "REPLAY_SECONDS", 60)
    harness = Harness()
    request = harness.add(grammar, 20, tokens)
    harness.finish()
    assert (request in harness.grammar_errors) == fails


def test_requests_that_together_fill_a_grammars_lexer_all_finish(monkeypatch):
    """The lexer needs a state for each way in which the last 15 letters fall in a-m, so each reply adds its own."""
    grammar = "start: /[a-z ]*[a-m][a-z ]{14}!/"
    wanted = [undisturbed(grammar, 6, seed) for seed in range(8)]
    monkeypatch.setattr(matching, "_LIMITS", LLParserLimits(max_lexer_states=6000, verbose_errors=False))
    harness = Harness()
    requests = [harness.add(grammar, 6, seed=seed) for seed in range(8)]
    harness.finish()
    assert [harness.outputs[request] for request in requests] == wanted
    assert harness.engine.scheduler.stats.preemptions


def test_an_abort_ends_a_replay(monkeypatch):
    begun, go = hold_masks_on_threads(monkeypatch)
    harness = Harness()
    request = harness.add(of_schema({"type": "string"}), 9000, [QUOTE] + [FIRST_WORD] * 8000)
    while not begun.is_set():
        harness.run_step()
    [job] = harness.engine._grammars._preparing
    harness.engine.handle(Abort(request))
    go.set()
    assert isinstance(job.exception(60), grammar_masks.GrammarError)
