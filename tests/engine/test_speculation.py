"""Prompt lookup changes how many steps a reply takes, and nothing in it."""

import re
import threading

import pytest

from jaxserve.engine.scheduler import grammar_masks
from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from jaxserve.ipc.messages import Abort, EngineRequest, SamplingOptions, TokenFilter
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.grammars import opened
from tests.support.speculation import PATTERN, SAMPLINGS, replies

CASES = expected("llama3-tiny")["cases"]


def test_a_draft_goes_on_from_the_longest_match_once_that_has_predicted_some_tokens():
    proposer = NgramProposer(engines.prompt_lookup(4, 1, 3))
    tokens = [*range(10, 30), 7, 12, 8, 10, 11, 12]
    drafts = []
    for token in (13, 14, 15, 16):
        drafts.append(proposer.propose(tokens, 0, 9))
        tokens.append(token)
    assert drafts == [[], [], [], [16, 17, 18]]
    proposer.record_acceptance(3, 3, more_in_flight=False)
    assert proposer.propose(tokens, 1, 9) == [18, 19, 20, 21] and proposer.propose(tokens, 0, 2) == [17, 18]
    assert proposer.propose([*tokens, 99], 0, 9) == []
    assert proposer.propose([*tokens, 99, 5, 6, 5], 0, 9) == [6, 5, 6, 5]


def test_after_a_miss_the_drafts_in_flight_are_given_up_and_the_next_ones_are_in_place_again():
    proposer = NgramProposer(engines.prompt_lookup(3, 1, 1))
    tokens = [*range(10, 40), 10]
    for token in (11, 12, 13, 14):
        proposer.propose(tokens, 0, 9)
        tokens.append(token)
    proposer.record_acceptance(3, 3, more_in_flight=False)
    assert proposer.propose(tokens, 4, 9) == [19, 20, 21]
    proposer.record_acceptance(3, 2, more_in_flight=True)
    assert proposer.propose([*tokens, 15, 16, 30], 4, 9) == [32, 33, 34]
    proposer.record_acceptance(3, 0, more_in_flight=True)
    assert proposer.propose([*tokens, 15, 16, 30, 31], 4, 9) == [36, 37, 38]


def test_drafts_that_miss_become_rare():
    proposer = NgramProposer(engines.prompt_lookup(5, 1, 2))
    tokens = []
    missed = 0
    for token in [each for end in range(100, 300) for each in (1, 2, 3, 4, 5, end)]:
        if draft := proposer.propose(tokens, 0, 5):
            missed += draft[0] != token
            proposer.record_acceptance(len(draft), draft[0] == token, more_in_flight=False)
        tokens.append(token)
    assert 0 < missed < 20


@pytest.mark.parametrize(
    "layout", [{"tensor_parallel_size": 2}, pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow)]
)
def test_right_and_wrong_drafts_change_no_token_and_no_logprob(monkeypatch, layout):
    """A tiny model copies nothing, so drafts are taken from the known reply, with every fifth token of it spoilt."""
    settings = {"max_num_batched_tokens": 16, "block_size": 4, "num_gpu_blocks_override": 53, **layout}
    engine = engines.start(CHECKPOINTS / "llama3-tiny", speculative_config=engines.prompt_lookup(3, 1, 1), **settings)
    monkeypatch.setattr(NgramProposer, "wants_result", False)
    engine.handle(vocabulary := opened("llama3-tiny").vocabulary)
    for sampling, pattern in [*((each, "") for each in (SamplingOptions(), *SAMPLINGS)), (SAMPLINGS[2], PATTERN)]:
        more = {"stop_ids": frozenset(), "sampling": sampling, "grammar": pattern and f"start: /({pattern}){{99}}/"}
        requests = [EngineRequest(at, case["prompt_token_ids"], [], 24, **more) for at, case in enumerate(CASES)]
        monkeypatch.setattr(NgramProposer, "propose", lambda *_: [])
        wanted, wanted_logprobs, _ = replies(engine, requests)
        assert sampling != SamplingOptions() or wanted == [case["token_ids"] for case in CASES]
        for reply in wanted if pattern else ():
            assert re.fullmatch(f"({pattern})+[^;]*", b"".join(vocabulary.pieces[token] for token in reply).decode())
        known = [request.prompt + reply for request, reply in zip(requests, wanted, strict=True)]

        def propose(_, tokens, num_in_flight, max_drafts, known=known):
            [whole] = [each for each in known if each[: len(tokens)] == tokens]
            spoilt = [token ^ (at % 5 == 0) for at, token in enumerate(whole)]
            start = len(tokens) + num_in_flight
            return spoilt[start : start + min(max_drafts, 3)]

        monkeypatch.setattr(NgramProposer, "propose", propose)
        tokens, logprobs, drafts = replies(engine, requests)
        assert tokens == wanted and logprobs == pytest.approx(wanted_logprobs, abs=1e-3)
        assert {right for _, right in drafts} == {0, 1, 2, 3}


@pytest.mark.slow
def test_a_grammar_that_compiles_slowly_holds_up_nobody_and_holds_under_preemption(monkeypatch):
    settings = {"max_num_batched_tokens": 16, "block_size": 4, "num_gpu_blocks_override": 53, "tensor_parallel_size": 2}
    engine = engines.start(CHECKPOINTS / "llama3-tiny", speculative_config=engines.prompt_lookup(3, 1, 1), **settings)
    engine.handle(opened("llama3-tiny").vocabulary)
    go = threading.Event()
    real = grammar_masks.start_matching
    grammar = f"start: /({PATTERN}){{99}}/"
    monkeypatch.setattr(grammar_masks, "start_matching", lambda *given: go.wait(60) and real(*given))
    requests = [
        EngineRequest(at, [5 + at] * 9, [], 90, frozenset(), SamplingOptions(1.0, seed=at), grammar=grammar)
        for at in range(4)
    ]
    engine.handle(requests[0])
    engine.handle(EngineRequest(9, CASES[0]["prompt_token_ids"], [], 24, frozenset(), SamplingOptions()))
    assert [token for _ in range(40) for token in engine.step().tokens] == CASES[0]["token_ids"]
    engine.handle(Abort(0))
    go.set()
    alone = [replies(engine, [request])[0][0] for request in requests]
    assert replies(engine, requests)[0] == alone and engine.scheduler.stats.preemptions


def test_token_filters_hold_for_drafts_too():
    """Two allowed tokens make the reply repeat itself, so that prompt lookup drafts bad words."""
    prompt = CASES[0]["prompt_token_ids"]
    bad_words = [[7, 7, 7], [9, 9], [7, 9, 7, 9]]
    filters = [TokenFilter(640, [7, 9], words) for words in ([], bad_words)]

    def run(**settings):
        engine = engines.start(CHECKPOINTS / "llama3-tiny", **settings)
        for index, token_filter in enumerate(filters):
            engine.handle(
                EngineRequest(index, prompt, [], 60, frozenset(), SamplingOptions(), token_filter=token_filter)
            )
        tokens = [[], []]
        num_accepted = 0
        while not engine.idle:
            output = engine.step()
            num_accepted += sum(accepted for _, accepted in output.drafts)
            for index, token in zip(output.ids, output.tokens, strict=True):
                tokens[index].append(token)
        return tokens, num_accepted

    def has_bad_word(tokens):
        return any(tokens[start : start + len(word)] == word for word in bad_words for start in range(len(tokens)))

    (free, filtered), num_accepted = run(speculative_config=engines.prompt_lookup(4, 1, 3))
    assert [free, filtered] == run()[0]
    assert num_accepted > 20 and has_bad_word(free) and not has_bad_word(filtered)
