"""Every sampling keyword through a real server, on two devices."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

from jaxserve import InvalidRequestError
from tests.support.checkpoints import REPETITION, expected
from tests.support.sampling import adjusted
from tests.support.servers import SLOW_STEPS, until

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


def likeliest_allowed(server, prompt, is_allowed, count):
    """Decodes greedily on the host, from the raw logprobs of one token at a time."""
    output = []
    for _ in range(count):
        [step] = server.client.generate(prompt + output, max_tokens=1, logprobs=20, temperature=0).logprobs
        output.append(next(each.token_id for each in step.top if is_allowed([*output, each.token_id])))
    return output


def test_a_bad_word_is_cut_off_at_its_last_token_and_not_before(server):
    prompt = CASES[0]["prompt_token_ids"]
    usual = CASES[0]["token_ids"]

    def spelling(text):
        return server.client.tokenize(text, add_special_tokens=False)

    pairs = [usual[index : index + 2] for index in range(len(usual) - 1)]
    pair = next(pair for pair in pairs if spelling(server.client.detokenize(pair)) == pair)
    word = server.client.detokenize(pair).strip()
    banned = [spelling(word), spelling(f" {word}")]
    wanted = likeliest_allowed(server, prompt, lambda output: all(output[-len(each) :] != each for each in banned), 24)
    assert wanted != usual and wanted[: pairs.index(pair) + 1] == usual[: pairs.index(pair) + 1]
    assert server.client.generate(prompt, bad_words=[word], **GREEDY).token_ids == wanted
    extras = {"bad_words": [word], "return_token_ids": True}
    [choice] = server.openai.completions.create(model="tiny", prompt=prompt, extra_body=extras, **GREEDY).choices
    assert choice.token_ids == wanted


def test_labels_are_the_only_tokens_sampled_and_get_the_references_logprobs(server):
    prompt = CASES[0]["prompt_token_ids"]
    labels = [600, prompt[-1], 17]
    asked = {"allowed_token_ids": labels, "logprob_token_ids": labels, "max_tokens": 1, "temperature": 0}
    [step] = server.client.generate(prompt[:-1], **asked).logprobs
    assert [each.token_id for each in step.top] == labels
    assert step.top[1].logprob == pytest.approx(CASES[0]["prompt_logprobs"][-1], abs=1e-3)
    assert step.token_id == max(step.top, key=lambda each: each.logprob).token_id
    sampled = server.client.generate(prompt, allowed_token_ids=labels, temperature=5, seed=0, max_tokens=40)
    assert set(sampled.token_ids) == set(labels)

    body = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "return_tokens_as_token_ids": True}
    [choice] = json.loads(server.http("POST", "/v1/chat/completions", body | asked)[2])["choices"]
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    assert [each["token"] for each in top] == [f"token_id:{label}" for label in labels]


def test_filters_narrow_a_grammar_and_a_dead_end_fails_only_its_own_request(server):
    digits = {"structured_outputs": {"regex": "[12]{12}"}, "seed": 0}
    assert set(server.client.generate("a", **digits).text) == {"1", "2"}
    ones = server.client.tokenize("1", add_special_tokens=False)
    assert server.client.generate("a", allowed_token_ids=ones + EOS, **digits).text == "1" * 12
    neighbour = server.client.stream(CASES[0]["prompt"], **GREEDY)
    first = next(neighbour)
    for dead_end, count in [
        ({"allowed_token_ids": ones, "bad_words": ["111"]}, 2),
        ({"allowed_token_ids": EOS, "min_tokens": 1}, 0),
        ({"allowed_token_ids": ones, **digits}, 12),
    ]:
        with pytest.raises(
            InvalidRequestError, match=f"after {count} tokens: allowed_token_ids and bad_words leave no"
        ):
            server.client.generate("a", **dead_end)
    assert first.token_ids + [token for chunk in neighbour for token in chunk.token_ids] == CASES[0]["token_ids"]


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("allowed_token_ids", [640], "ids end at 639"),
        ("allowed_token_ids", [], "is empty"),
        ("logprob_token_ids", [640], "ids end at 639"),
        ("logprob_token_ids", list(range(21)), "--max-logprobs"),
        ("bad_words", ["x" * 1000] * 9, "8192 characters"),
        ("bad_words", [""], "1 to 1024 characters"),
        ("priority", 1, "--scheduling-policy priority"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_filters_and_priorities_that_cannot_be_served_are_refused_by_name(server, name, value, complaint):
    with pytest.raises(InvalidRequestError, match=complaint) as refusal:
        server.client.generate("a", **{name: value})
    assert refusal.value.param == name


@pytest.mark.slow
def test_an_urgent_request_preempts_and_logprobs_can_be_those_that_were_sampled_from(serve, server):
    flags = "-tp=2", "--scheduling-policy=priority", "--logprobs-mode=processed_logprobs"
    other = serve("llama3-tiny", *flags, engine_code=SLOW_STEPS).ready()
    long = {"max_tokens": 200, "ignore_eos": True, "seed": 1, "n": 8}
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(other.client.generate, "a", priority=3, **long)
        until(lambda: other.metrics()["vllm:num_requests_running"] == 8)
        assert other.client.generate(CASES[0]["prompt"], priority=-1, **GREEDY).token_ids == CASES[0]["token_ids"]
        status, _, _ = other.http("POST", "/v1/completions", {"prompt": "a", "priority": 9}, {"X-Vllm-Priority": "0"})
        assert status == 200 and not batch.done()
    assert other.metrics()["vllm:num_preemptions_total"] >= 1
    undisturbed = server.client.generate("a", **long)
    assert [each.token_ids for each in batch.result().choices] == [each.token_ids for each in undisturbed.choices]

    asked = {"temperature": 0.5, "top_k": 3, "seed": 2, "max_tokens": 10, "logprobs": 5, "prompt_logprobs": 0}
    raw = server.client.generate(CASES[0]["prompt"], **asked)
    processed = other.client.generate(CASES[0]["prompt"], **asked)
    assert processed.token_ids == raw.token_ids
    assert values(processed.prompt_logprobs) == pytest.approx(CASES[0]["prompt_logprobs"], abs=1e-3)
    for ours, model in zip(processed.logprobs, raw.logprobs, strict=True):
        assert values(ours.top) == pytest.approx(special.log_softmax(np.array(values(model.top[:3])) / 0.5), abs=1e-4)
        assert ours.logprob == pytest.approx(ours.top[ours.rank - 1].logprob, abs=1e-6)
    body = {"prompt": "a", "allowed_token_ids": [5], "logprob_token_ids": [6], "return_tokens_as_token_ids": True}
    [choice] = json.loads(other.http("POST", "/v1/completions", body)[2])["choices"]
    assert choice["logprobs"]["top_logprobs"][0] == {"token_id:5": 0, "token_id:6": -9999}
