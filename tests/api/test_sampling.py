"""Every sampling keyword through a real server, on two devices."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxserve import InvalidRequestError
from tests.support.checkpoints import REPETITION, expected
from tests.support.sampling import adjusted

CASES = expected("llama3-tiny")["cases"]
GREEDY = {"temperature": 0, "max_tokens": 24}
EOS = [635, 638, 639]


def values(logprobs):
    return [each.logprob for each in logprobs]


@pytest.mark.parametrize("case", CASES, ids=["short", "chinese", "long"])
def test_logprobs_match_the_reference_also_when_the_prefix_is_cached(server, case):
    server.client.generate(case["prompt"], max_tokens=1)
    reply = server.client.generate(case["prompt"], logprobs=2, prompt_logprobs=1, **GREEDY)
    assert values(reply.logprobs) == pytest.approx(case["logprobs"], abs=1e-3)
    assert values(reply.prompt_logprobs) == pytest.approx(case["prompt_logprobs"], abs=1e-3)
    assert [each.token_id for each in reply.prompt_logprobs] == case["prompt_token_ids"]
    assert [each.top[0].logprob - each.top[1].logprob for each in reply.logprobs] == pytest.approx(
        case["margins"], abs=1e-3
    )
    assert {(each.rank, each.top[0].token_id == each.token_id) for each in reply.logprobs} == {(1, True)}
    assert b"".join(each.piece for each in reply.logprobs).decode(errors="replace") == reply.text
    scored = server.client.generate(case["prompt"], prompt_logprobs=0, max_tokens=0)
    assert (scored.token_ids, scored.finish_reason) == ([], "length")
    assert values(scored.prompt_logprobs) == pytest.approx(case["prompt_logprobs"], abs=1e-3)


ADJUSTMENTS = [
    {"repetition_penalty": 0.5},
    {"repetition_penalty": 1.8, "logit_bias": {7: 3.0}},
    {"frequency_penalty": -2.0},
    {"presence_penalty": -2.0, "frequency_penalty": 0.5},
    {"logit_bias": {CASES[2]["token_ids"][0]: -100.0, 600: 6.0}, "presence_penalty": 2.0},
    {"min_tokens": 9, "logit_bias": {638: 100.0}},
]


@pytest.mark.slow
def test_adjusted_requests_in_one_cramped_batch_choose_as_numpy_does_from_the_raw_logprobs(serve):
    """The pool is so small that histories are rebuilt after pre-emption, in slots that others have used."""
    server = serve(
        "llama3-tiny", "-tp=3", "--max-logprobs=640", "--block-size=4", "--num-gpu-blocks-override=52"
    ).ready()
    prompt, asked = CASES[2]["prompt_token_ids"], [*ADJUSTMENTS, {}]
    with ThreadPoolExecutor(len(asked)) as threads:
        replies = list(threads.map(lambda more: server.client.generate(prompt, logprobs=640, **GREEDY, **more), asked))
    assert server.metrics()["vllm:num_preemptions_total"] > 0
    assert [reply.token_ids == CASES[2]["token_ids"] for reply in replies] == [False] * len(ADJUSTMENTS) + [True]
    assert (len(replies[-2].token_ids), replies[-2].finish_reason) == (10, "stop")
    # Repetition needs each logit's sign, which logprobs lack. So the first two are held to a reference of their own.
    for reply, more in zip(replies[2:], asked[2:], strict=True):
        for step, sampled in enumerate(reply.logprobs):
            raw = [each.logprob for each in sorted(sampled.top, key=lambda each: each.token_id)]
            assert (
                np.argmax(adjusted(raw, prompt, reply.token_ids[:step], min_tokens_banned_ids=EOS, **more))
                == sampled.token_id
            )
    assert [reply.token_ids for reply in replies[:2]] == [case["token_ids"] for case in REPETITION]


def test_n_choices_differ_repeat_with_a_seed_and_share_the_prompts_pages(server):
    asked = {"seed": 4, "max_tokens": 8, "ignore_eos": True, "temperature": 2}
    before = server.metrics()["vllm:prefix_cache_hits_total"]
    reply = server.client.generate(CASES[2]["prompt"], n=4, prompt_logprobs=0, cache_salt="n", **asked)
    assert server.metrics()["vllm:prefix_cache_hits_total"] - before == 3 * 144
    tokens = [choice.token_ids for choice in reply.choices]
    assert len(set(map(tuple, tokens))) == 4 and [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cached_tokens) == (151, 32, 0)
    for choice in reply.choices:
        assert values(choice.prompt_logprobs) == pytest.approx(CASES[2]["prompt_logprobs"], abs=1e-3)
    assert [choice.token_ids for choice in server.client.generate(CASES[2]["prompt"], n=2, **asked).choices] == tokens[
        :2
    ]


def test_best_of_returns_the_likeliest_choices(server):
    asked = {"seed": 9, "max_tokens": 6, "ignore_eos": True}
    every = server.client.generate("a", n=5, logprobs=0, **asked).choices
    best = server.client.generate("a", n=2, best_of=5, **asked)
    wanted = sorted(every, key=lambda choice: -sum(values(choice.logprobs)))[:2]
    assert [choice.token_ids for choice in best.choices] == [choice.token_ids for choice in wanted]
    assert (best.usage.completion_tokens, best.logprobs) == (30, None)


def test_a_bias_is_clamped_and_min_tokens_holds_back_stop_ids(server):
    assert (
        server.client.generate("a", logit_bias={"5": 1e30, 6: 100, 7: -1e30}, seed=0, max_tokens=60).token_ids.count(6)
        > 0
    )
    first = CASES[0]["token_ids"][0]
    reply = server.client.generate(CASES[0]["prompt"], stop_token_ids=[first], min_tokens=3, **GREEDY)
    assert first not in reply.token_ids[:3] and len(reply.token_ids) > 3


def test_truncation_keeps_the_prompts_end(server):
    ids = CASES[0]["prompt_token_ids"]
    reply = server.client.generate([9] * 900 + ids, truncate_prompt_tokens=len(ids), **GREEDY)
    assert (reply.token_ids, reply.usage.prompt_tokens) == (CASES[0]["token_ids"], len(ids))
    assert server.client.generate([9] * 900, truncate_prompt_tokens=-1, max_tokens=2).usage.prompt_tokens == 510


def test_beam_searchs_defaults_are_accepted_and_other_values_refused_by_name(server):
    defaults = {"use_beam_search": False, "length_penalty": 1.0, "early_stopping": False}
    assert server.client.generate(CASES[0]["prompt"], **defaults, **GREEDY).token_ids == CASES[0]["token_ids"]
    for name, value in {"use_beam_search": True, "length_penalty": 0.5, "early_stopping": "never"}.items():
        with pytest.raises(InvalidRequestError) as refusal:
            server.client.generate("a", **{name: value})
        status, _, body = server.http("POST", "/v1/completions", {"prompt": "a", **defaults, name: value})
        assert (status, json.loads(body)["error"]["param"], refusal.value.param) == (400, name, name)


def test_an_error_that_only_the_server_can_see_names_its_field_too(server):
    with pytest.raises(InvalidRequestError) as refusal:
        server.client.generate("a", logit_bias={640: 1})
    assert refusal.value.param == "logit_bias"
