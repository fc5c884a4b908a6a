"""Prompt lookup changes how many steps a reply takes, and nothing in it."""

import re
import threading

import pytest

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.scheduler import grammar_masks
from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from jaxserve.ipc.messages import Abort, EngineOutput, EngineRequest, SamplingOptions
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.grammars import opened

CASES = expected("llama3-tiny")["cases"]
PENALISED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "logprobs": 2}
PATTERN = "[a-z]{3} [0-9]{2};"
SAMPLINGS = [
    SamplingOptions(temperature=1.0, top_p=0.9, seed=5),
    SamplingOptions(**PENALISED),
    SamplingOptions(
        temperature=0.7, seed=9, min_tokens=9, min_tokens_banned_ids=frozenset(CASES[0]["token_ids"]), **PENALISED
    ),
]


def test_a_draft_goes_on_from_the_longest_match_once_that_has_foretold_some_tokens():
    drafter, tokens = NgramProposer(SpeculativeConfig(4, 1, 3)), [*range(10, 30), 7, 12, 8, 10, 11, 12]
    drafts = []
    for token in (13, 14, 15, 16):
        drafts.append(drafter.propose(tokens, 0, 9))
        tokens.append(token)
    assert drafts == [[], [], [], [16, 17, 18]]
    drafter.record_acceptance(3, 3)
    assert drafter.propose(tokens, 1, 9) == [18, 19, 20, 21] and drafter.propose(tokens, 0, 2) == [17, 18]
    assert drafter.propose([*tokens, 99], 0, 9) == []
    assert drafter.propose([*tokens, 99, 5, 6, 5], 0, 9) == [6, 5, 6, 5]


def test_drafts_that_miss_become_rare():
    drafter, tokens, missed = NgramProposer(SpeculativeConfig(5, 1, 2)), [], 0
    for token in [each for end in range(100, 300) for each in (1, 2, 3, 4, 5, end)]:
        if draft := drafter.propose(tokens, 0, 5):
            missed += draft[0] != token
            drafter.record_acceptance(len(draft), draft[0] == token)
        tokens.append(token)
    assert 0 < missed < 20


def replies(engine, orders):
    tokens, scores, drafts = {each.id: [] for each in orders}, {each.id: [] for each in orders}, []
    for each in orders:
        engine.handle(each)
    while not engine.idle:
        report: EngineOutput = engine.step()
        drafts += report.drafts
        for place, (key, token) in enumerate(zip(report.ids, report.tokens, strict=True)):
            tokens[key].append(token)
            scores[key] += [report.logprobs[place].logprob] if place in report.logprobs else []
    assert engine.scheduler.stats.used_pages == 0
    return [*tokens.values()], [each for own in scores.values() for each in own], drafts


@pytest.mark.parametrize(
    "layout", [{"tensor_parallel_size": 2}, pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow)]
)
def test_right_and_wrong_drafts_change_no_token_and_no_score(monkeypatch, layout):
    """A tiny model copies nothing, so drafts are taken from the known reply, with every fifth token of it spoilt."""
    settings = {"max_num_batched_tokens": 16, "block_size": 4, "num_gpu_blocks_override": 53, **layout}
    engine = engines.start(CHECKPOINTS / "llama3-tiny", speculative_config=SpeculativeConfig(3, 1, 1), **settings)
    engine.handle(vocabulary := opened("llama3-tiny").vocabulary)
    for sampling, pattern in [*((each, "") for each in (SamplingOptions(), *SAMPLINGS)), (SAMPLINGS[2], PATTERN)]:
        more = {"stop_ids": frozenset(), "sampling": sampling, "grammar": pattern and f"start: /({pattern}){{99}}/"}
        orders = [EngineRequest(at, case["prompt_token_ids"], [], 24, **more) for at, case in enumerate(CASES)]
        monkeypatch.setattr(NgramProposer, "propose", lambda *_: [])
        wanted, wanted_scores, _ = replies(engine, orders)
        assert sampling != SamplingOptions() or wanted == [case["token_ids"] for case in CASES]
        for reply in wanted if pattern else ():
            assert re.fullmatch(f"({pattern})+[^;]*", b"".join(vocabulary.pieces[token] for token in reply).decode())
        known = [order.prompt + reply for order, reply in zip(orders, wanted, strict=True)]

        def propose(_, tokens, pending, most, known=known):
            [whole] = [each for each in known if each[: len(tokens)] == tokens]
            return [token ^ (at % 5 == 0) for at, token in enumerate(whole)][len(tokens) + pending :][: min(most, 3)]

        monkeypatch.setattr(NgramProposer, "propose", propose)
        tokens, scores, drafts = replies(engine, orders)
        assert tokens == wanted and scores == pytest.approx(wanted_scores, abs=1e-3)
        assert {right for _, right in drafts} == {0, 1, 2, 3}


@pytest.mark.slow
def test_a_grammar_that_compiles_slowly_holds_up_nobody_and_holds_under_pre_emption(monkeypatch):
    settings = {"max_num_batched_tokens": 16, "block_size": 4, "num_gpu_blocks_override": 53, "tensor_parallel_size": 2}
    engine = engines.start(CHECKPOINTS / "llama3-tiny", speculative_config=SpeculativeConfig(3, 1, 1), **settings)
    engine.handle(opened("llama3-tiny").vocabulary)
    go, real, grammar = threading.Event(), grammar_masks.start_matching, f"start: /({PATTERN}){{99}}/"
    monkeypatch.setattr(grammar_masks, "start_matching", lambda *given: go.wait(60) and real(*given))
    orders = [
        EngineRequest(at, [5 + at] * 9, [], 90, frozenset(), SamplingOptions(1.0, seed=at), grammar=grammar)
        for at in range(4)
    ]
    engine.handle(orders[0])
    engine.handle(EngineRequest(9, CASES[0]["prompt_token_ids"], [], 24, frozenset(), SamplingOptions()))
    assert [token for _ in range(40) for token in engine.step().tokens] == CASES[0]["token_ids"]
    engine.handle(Abort(0))
    go.set()
    alone = [replies(engine, [order])[0][0] for order in orders]
    assert replies(engine, orders)[0] == alone and engine.scheduler.stats.preemptions
