"""Structured output through each API of a real server."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pydantic
import pytest

from jaxserve import InvalidRequestError
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import copy, edit_json, expected
from tests.support.grammars import opened
from tests.support.schemas import SCHEMAS, record, validate

CASE = expected("llama3-tiny")["cases"][0]
HELLO = [{"role": "user", "content": "Hello"}]


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=6)
    tame: bool


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


@pytest.mark.parametrize(
    "asked", [{"temperature": 0}, {"temperature": 1.3, "seed": 1, "top_k": 9, "presence_penalty": 1}]
)
def test_a_grammar_gives_the_tokens_that_banning_all_others_gives(server, asked):
    pieces = opened("llama3-tiny").vocabulary.pieces
    others = {token: -100 for token, piece in enumerate(pieces) if not re.fullmatch(b"[a-m ]+", piece)}
    shapes = [{"guided_regex": "[a-m ]{999}"}, {"logit_bias": others}, {}]
    with ThreadPoolExecutor() as threads:
        guided, biased, free = threads.map(
            lambda shape: server.client.generate(CASE["prompt"], max_tokens=24, **asked | shape), shapes
        )
    assert guided.token_ids == biased.token_ids != free.token_ids and guided.finish_reason == "length"
    assert asked["temperature"] or free.token_ids == CASE["token_ids"]


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"regex": "[0-9]{3}", "json": None}}, "[0-9]{3}"),
        ({"guided_grammar": 'root ::= "a" [bc]'}, "a[bc]"),
        ({"structured_outputs": {"json": '{"const": [1, 2]}', "disable_any_whitespace": True}}, r"\[1,2\]"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {92: 100}}, r"\{.*\}"),
    ],
)
def test_each_spelling_works_on_each_api(server, asked, pattern):
    own = {"max_tokens": 30, "seed": 2, "n": 2}
    replies = [
        [(each.text, each.finish_reason) for each in server.client.generate(HELLO, **own | asked).choices],
        [
            (each.message.content, each.finish_reason)
            for each in server.openai.chat.completions.create(model="", messages=HELLO, extra_body=asked, **own).choices
        ],
        [
            (each.text, each.finish_reason)
            for each in server.openai.completions.create(model="", prompt="a", extra_body=asked, **own).choices
        ],
    ]
    assert replies[0] == replies[1]
    assert all(re.fullmatch(pattern, text, re.DOTALL) and end == "stop" for each in replies for text, end in each)


def test_openais_parse_and_the_sdk_give_a_pydantic_model(server):
    parsed = server.openai.chat.completions.parse(model="", messages=HELLO, response_format=Home, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Home)
    assert server.client.generate(HELLO, response_format=Home, max_tokens=1).text.startswith("{")
    shape = {"json": Home, "disable_additional_properties": True}
    assert Home.model_validate_json(server.client.generate(HELLO, structured_outputs=shape, seed=1).text)


def test_a_stream_resumes_within_its_grammar_and_not_outside_it(server):
    whole = server.client.generate("a", guided_json=SCHEMAS["record"], seed=5)
    validate(whole.text, SCHEMAS["record"])
    asked = {"text": "a", "sampling": {"seed": 5}, "structured_outputs": {"json": json.dumps(SCHEMAS["record"])}}
    with grpc.insecure_channel(server.address) as channel:
        generate = InferenceServiceStub(channel).Generate
        rest = generate(pb.GenerateRequest(**asked, resume=[{"ids": whole.token_ids[:9]}]))
        assert [token for message in rest for token in message.token_ids] == whole.token_ids[9:]
        with pytest.raises(grpc.RpcError, match="the tokens so far do not follow it"):
            list(generate(pb.GenerateRequest(**asked, resume=[{"ids": whole.token_ids[1:9]}])))


@pytest.mark.slow
def test_a_stream_outlives_its_engine_and_resumes_23000_characters_into_a_bounded_string(serve, tmp_path):
    folder = copy("llama3-tiny", tmp_path)
    edit_json(folder / "config.json", {"max_position_embeddings": 4608})
    server = serve(folder).ready()
    schema = {"type": "string", "maxLength": 50_000}
    phrase = "，我们在河边的小店里喝茶"
    pieces = opened("llama3-tiny").vocabulary.pieces
    bias = {pieces.index(phrase.encode()): 100, pieces.index(b'"'): 50}
    sampling = {"temperature": 0, "logit_bias": bias}

    text, tokens, made = "", [], []
    for chunk in server.client.stream("a", guided_json=schema, **sampling):
        text += chunk.text
        tokens += chunk.token_ids
        if len(text) >= 23_000 and not made:
            made = list(tokens)
            os.kill(server.engine_pid, signal.SIGKILL)
    assert json.loads(text) == phrase * (50_000 // len(phrase)) and chunk.finish_reason == "stop"
    assert server.metrics()["jaxserve:engine_deaths_total"] == 1

    shape = {"json": json.dumps(schema)}
    request = pb.GenerateRequest(text="a", sampling=sampling, structured_outputs=shape, resume=[{"ids": made}])
    with grpc.insecure_channel(server.address) as channel:
        rest = InferenceServiceStub(channel).Generate(request)
        assert made + [token for message in rest for token in message.token_ids] == tokens


def test_an_ambiguous_grammar_fails_its_own_request_while_another_goes_on(server):
    grammar = "start: e\ne: e e | W\nW: /(?s:.)/"
    longest = opened("llama3-tiny").vocabulary.pieces.index("，我们在河边的小店里喝茶".encode())
    with ThreadPoolExecutor() as threads:
        costly = threads.submit(server.client.generate, "a", guided_grammar=grammar, n=4, logit_bias={longest: 100})
        while not costly.done():
            assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
    with pytest.raises(InvalidRequestError, match=r"after \d+ tokens: it costs too much .* ambiguous"):
        costly.result()


def test_a_bad_schema_is_a_400_that_says_where_also_for_a_stream(server):
    bad = {"type": "json_schema", "json_schema": {"name": "a", "schema": record(a={"type": "strng"})}}
    with pytest.raises(openai.BadRequestError, match=r"json_schema\.schema cannot be used, at #/properties/a") as error:
        server.openai.chat.completions.create(model="", messages=HELLO, response_format=bad, stream=True)
    assert error.value.param == "response_format"
    with pytest.raises(InvalidRequestError, match="ignore_eos"):
        server.client.generate("a", guided_regex="a", ignore_eos=True)


def test_a_grammar_that_runs_into_a_dead_end_fails_and_does_not_just_stop(server):
    with pytest.raises(InvalidRequestError, match=r"after \d tokens: no token can come next"):
        server.client.generate("a", guided_grammar='start: "#" never\nnever: never "b"')


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("start: a0\n" + "".join(f"a{at}: a{at + 1} a{at + 1}\n" for at in range(40000)) + 'a40000: "x"', "too deeply"),
        pytest.param(
            "root ::= a0\n" + "".join(f'a{at} ::= a{at + 1} "a"\n' for at in range(30000)) + 'a30000 ::= "x"',
            "more than 5 s",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["deep", "slow"],
)
def test_a_grammar_that_ends_its_compiler_harms_no_other_request(server, grammar, words):
    beside = server.client.stream(CASE["prompt"], temperature=0, max_tokens=24)
    tokens = list(next(beside).token_ids)
    with pytest.raises(InvalidRequestError, match=words):
        server.client.generate("a", guided_grammar=grammar)
    assert tokens + [token for chunk in beside for token in chunk.token_ids] == CASE["token_ids"]
    assert server.client.generate("a", guided_choice=[words]).text == words
