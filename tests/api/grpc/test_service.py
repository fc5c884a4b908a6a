"""A real server, through the SDK and through plain gRPC."""

import asyncio
import json
import math
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from jaxserve import AsyncClient, Client, InvalidRequestError, ModelNotFoundError, UnavailableError
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import SMOLLM2, expected

REFERENCE = expected("llama3-tiny")
CASES = REFERENCE["cases"]
GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


def test_many_threads_on_one_client_get_the_reference_tokens(server):
    with ThreadPoolExecutor(24) as threads:
        replies = list(threads.map(lambda case: server.client.generate(case["prompt"], **GREEDY), CASES * 8))
    for reply, case in zip(replies, CASES * 8, strict=True):
        assert (reply.token_ids, reply.finish_reason) == (case["token_ids"], "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(case["prompt_token_ids"]), 24)
    assert replies[-1].usage.cached_tokens == 144


def test_the_async_client_streams_only_what_is_new(server):
    client = AsyncClient(server.address)  # Outside any loop.

    async def use():
        async with client:
            chunks = [chunk async for chunk in client.stream(np.array(CASES[1]["prompt_token_ids"]), **GREEDY)]
            assert [token for chunk in chunks for token in chunk.token_ids] == CASES[1]["token_ids"]
            assert "".join(chunk.text for chunk in chunks) == await client.detokenize(CASES[1]["token_ids"])
            assert [bool(chunk.finish_reason) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
            assert await client.tokenize(CASES[0]["prompt"]) == CASES[0]["prompt_token_ids"]
            with pytest.raises(ModelNotFoundError):
                await client.generate("a", model="other")
            return await client.model_info()

    info = asyncio.run(use())
    assert (info.names, info.tensor_parallel_size, info.dtype, info.vocab_size) == (
        ["tiny", "alias"],
        2,
        "float32",
        640,
    )


def test_a_chat_is_the_same_request_as_its_reference_ids(server):
    chat = REFERENCE["tokenizer"]["chat"]
    assert server.client.tokenize(chat["messages"]) == chat["token_ids"]
    replies = [server.client.generate(chat[key], model="alias", **GREEDY) for key in ("messages", "token_ids")]
    assert replies[0].token_ids == replies[1].token_ids


def test_stops_end_the_reply_where_they_first_appear(server):
    case = CASES[2]
    whole = server.client.generate(case["prompt"], **GREEDY).text
    stop = whole[len(whole) // 2 :][:4]
    reply = server.client.generate(case["prompt"], stop=stop, **GREEDY)
    assert (reply.text, reply.finish_reason, reply.stop_reason) == (whole[: whole.index(stop)], "stop", stop)
    token = case["token_ids"][9]
    reply = server.client.generate(case["prompt"], stop_token_ids=[token], **GREEDY)
    assert (reply.token_ids, reply.stop_reason) == (case["token_ids"][: case["token_ids"].index(token) + 1], token)


def test_max_tokens_is_cut_to_the_room_that_is_left(server):
    reply = server.client.generate([7] * 500, max_tokens=32000, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (12, "length")
    for prompt, asked in [([7] * 512, {}), ([7] * 500, {"min_tokens": 13})]:
        with pytest.raises(InvalidRequestError, match="maximum context length is 512"):
            server.client.generate(prompt, max_tokens=32000, **asked)


def test_with_no_max_tokens_a_reply_fills_the_context(server):
    reply = server.client.generate([7] * 500, ignore_eos=True)
    assert (reply.usage.total_tokens, reply.finish_reason) == (512, "length")


@pytest.mark.parametrize(
    "asked", [{"top_k": 1}, {"top_p": 1e-9}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-8}], ids=str
)
def test_sampling_that_leaves_one_choice_gives_the_greedy_tokens(server, asked):
    assert server.client.generate(CASES[0]["prompt"], max_tokens=24, seed=1, **asked).token_ids == CASES[0]["token_ids"]


def test_a_seed_repeats_a_reply_and_no_seed_does_not(server):
    def tokens(**asked):
        return tuple(server.client.generate("a", max_tokens=16, temperature=2, ignore_eos=True, **asked).token_ids)

    assert len({tokens(seed=3, top_k=off) for off in (None, -1, 0, 640, 10**9)}) == 1
    assert len({tokens(seed=seed) for seed in (3, 2**32 + 3, -3, -1, -1, None, None)}) == 7


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *(
            ({"text": "a", "sampling": {name: value}}, name)
            for name, values in {
                "temperature": [math.nan, -1, math.inf, 1e300],
                "top_p": [math.nan, 0, 1.5],
                "min_p": [-0.1, 2],
                "top_k": [-2],
                "n": [0, 129],
                "min_tokens": [-1],
                "presence_penalty": [2.5],
                "frequency_penalty": [math.nan],
                "repetition_penalty": [0, math.inf],
                "logit_bias": [{640: 1}, {-1: 1}, {3: math.nan}],
                "logprobs": [-1, 21],
                "prompt_logprobs": [21],
                "truncate_prompt_tokens": [0, -2],
                "max_tokens": [0, -1],
                "stop": [[""], ["x"] * 257, ["x" * 1025]],
                "stop_token_ids": [[640], [-1], [1] * 4097],
            }.items()
            for value in values
        ),
        ({}, "prompt is missing"),
        ({"token_ids": {"ids": []}}, "prompt is empty"),
        ({"token_ids": {"ids": [1, 640]}}, "640"),
        ({"token_ids": {"ids": [1, -1]}}, "prompt[1]"),
        ({"token_ids": {"ids": [1] * 512}}, "512 tokens"),
        ({"chat": {"messages": [{"content": "a"}]}}, "role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name_and_the_stream_beside_it_never_notices(server, channel, fields, words):
    beside = server.client.stream(CASES[0]["prompt"], **GREEDY)
    tokens = list(next(beside).token_ids)
    with pytest.raises(grpc.RpcError) as refusal:
        list(InferenceServiceStub(channel).Generate(pb.GenerateRequest(**fields)))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT and words in refusal.value.details()
    assert tokens + [token for chunk in beside for token in chunk.token_ids] == CASES[0]["token_ids"]


@pytest.mark.parametrize(
    ("prompt", "asked", "words"),
    [
        ("a", {"temprature": 1}, "did you mean temperature"),
        ("a", {"max_tokens": 2.5}, "max_tokens"),
        ("a", {"max_tokens": True}, "max_tokens"),
        ("a", {"seed": 10**5000}, "seed"),
        ("a", {"ignore_eos": "no"}, "ignore_eos"),
        ("a", {"stop": [3]}, "stop"),
        ("\ud800", {}, "surrogate"),
        (None, {}, "prompt must be"),
        ([["one", "two"]], {}, "list of prompts"),
        ([{"role": "user", "content": "a", "tool_calls": [{}]}], {}, "tool_calls"),
        ("a" * 17 * 2**20, {}, "too large"),
    ],
    ids=range(11),
)
def test_the_sdk_names_what_it_cannot_send(server, prompt, asked, words):
    with pytest.raises(InvalidRequestError, match=words):
        server.client.generate(prompt, **asked)


def test_a_field_from_a_newer_client_is_refused_and_not_dropped(channel):
    sampling = pb.SamplingParams.FromString(b"\xc0\x3e\x01")  # Field 1000 is 1.
    with pytest.raises(grpc.RpcError, match="field 1000 of SamplingParams"):
        list(InferenceServiceStub(channel).Generate(pb.GenerateRequest(text="a", sampling=sampling)))


def test_health_says_ready_on_both_ports_and_the_models_are_listed(server, channel):
    for service in ("", "jaxserve.v1.InferenceService"):
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == answer.SERVING
    assert server.get("/ready") == server.get("/health") == server.get("/live") == (200, {"state": "ready"})
    status, body = server.get("/v1/models")
    assert (status, body["object"]) == (200, "list")
    assert [(m["id"], m["object"], m["max_model_len"]) for m in body["data"]] == [
        ("tiny", "model", 512),
        ("alias", "model", 512),
    ]


def test_a_client_of_the_wrong_port_says_which_address_it_tried(server):
    with Client(server.http_address) as client, pytest.raises(UnavailableError, match=server.http_address):
        client.generate("a")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_streams_an_answer_by_reflection_alone(server):
    request = json.dumps({"text": CASES[0]["prompt"], "sampling": GREEDY})
    command = ["grpcurl", "-plaintext", "-d", request, server.address, "jaxserve.v1.InferenceService/Generate"]
    messages = json.loads("[" + subprocess.check_output(command, text=True).replace("}\n{", "},{") + "]")
    assert [token for message in messages for token in message["token_ids"]] == CASES[0]["token_ids"]
    assert messages[-1]["finish_reason"] == "FINISH_REASON_LENGTH"


@pytest.mark.slow
def test_smollm2_on_two_devices_streams_the_twelve_reference_chats_at_once(serve):
    flags = ["--revision", SMOLLM2["revision"], "-tp=2", "--max-num-seqs=16", "--max-num-batched-tokens=64"]
    client = serve(SMOLLM2["model"], *flags, "--num-gpu-blocks-override=400").ready().client
    with ThreadPoolExecutor(12) as threads:
        replies = threads.map(
            lambda case: client.generate(case["messages"], temperature=0, max_tokens=48), SMOLLM2["cases"]
        )
    for reply, case in zip(replies, SMOLLM2["cases"], strict=True):
        assert (reply.token_ids, reply.text, reply.finish_reason) == (
            case["token_ids"],
            case["text"],
            case["finish_reason"],
        )
        assert reply.usage.prompt_tokens == len(case["prompt_token_ids"])
