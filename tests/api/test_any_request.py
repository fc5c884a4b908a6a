"""Generated requests, sensible and not, on both APIs: none is the server's fault, and none disturbs another."""

import json

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import expected

CASE = expected("llama3-tiny")["cases"][0]

numbers = st.sampled_from([0, 1, -1, 0.5, 2, -2, 1e-45, 1e-300, 1e29, 1e38, 1e300]) | st.floats(0, 1) | st.floats()
counts = st.integers(0, 4) | st.sampled_from([-1, 20, 640, 2**31 - 1])
token = st.integers(0, 639)
text = st.text(max_size=20) | st.sampled_from(["<|eot_id|>", "{{ 1 }}", "\x00", ""])
SAMPLING = {
    **dict.fromkeys(
        ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"], numbers
    ),
    **dict.fromkeys(
        ["max_tokens", "min_tokens", "top_k", "logprobs", "prompt_logprobs", "truncate_prompt_tokens", "best_of"],
        counts,
    ),
    **dict.fromkeys(["ignore_eos", "skip_special_tokens", "include_stop_str_in_output"], st.booleans()),
    "n": st.integers(0, 3),
    "seed": st.integers(-(2**63), 2**63 - 1),
    "stop": st.lists(text, max_size=3),
    "stop_token_ids": st.lists(token | counts, max_size=3),
    "logit_bias": st.dictionaries(token, numbers, max_size=3),
    "cache_salt": text,
}
messages = st.lists(st.fixed_dictionaries({"role": st.just("user") | text, "content": text}), max_size=2)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | numbers | text,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            text | st.sampled_from(["role", "content", "type", "json", "choice", "function"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
HTTP_ONLY = ["prompt", "messages", "tokens", "model", "stream", "stream_options", "echo", "top_logprobs", "request_id"]
HTTP_ONLY += [
    "chat_template_kwargs",
    "continue_final_message",
    "max_completion_tokens",
    "tool_choice",
    "length_penalty",
]
HTTP_ONLY += ["tools", "response_format", "structured_outputs", "guided_json", "guided_regex", "guided_grammar"] * 2


@st.composite
def keywords(draw):
    return {"max_tokens": 4} | {
        name: draw(SAMPLING[name]) for name in draw(st.lists(st.sampled_from(list(SAMPLING)), max_size=4))
    }


def beside_a_stream(server, send):
    stream = server.client.stream(CASE["prompt"], temperature=0, max_tokens=24)
    tokens = list(next(stream).token_ids)
    send()
    assert tokens + [token for chunk in stream for token in chunk.token_ids] == CASE["token_ids"]


@pytest.mark.slow
@settings(max_examples=300)
@given(
    route=st.sampled_from(["/v1/completions", "/v1/chat/completions"] * 3 + ["/tokenize", "/detokenize"]),
    body=st.fixed_dictionaries(
        {
            "prompt": text | st.lists(token, max_size=4),
            "messages": messages,
            "stream": st.booleans(),
            "echo": st.booleans(),
        }
    ),
    asked=keywords(),
    garbage=st.dictionaries(st.sampled_from([*SAMPLING, *HTTP_ONLY]), anything, max_size=1),
)
def test_no_http_request_gets_a_5xx(server, route, body, asked, garbage):
    def send():
        status, headers, data = server.http("POST", route, body | asked | garbage)
        assert status in (200, 400, 404), data
        if "event-stream" in headers["Content-Type"]:
            *events, done, _ = data.decode().split("\n\n")
            assert done == "data: [DONE]" and not any("error" in json.loads(event[6:]) for event in events)
        else:
            assert ("error" in json.loads(data)) == (status != 200)

    beside_a_stream(server, send)


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield InferenceServiceStub(channel)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    prompt=st.one_of(
        text.map(lambda each: {"text": each}),
        st.lists(token | counts, max_size=4).map(lambda ids: {"token_ids": {"ids": ids}}),
        messages.map(lambda each: {"chat": {"messages": each}}),
    ),
    asked=keywords(),
    variables=st.none() | st.none() | text | anything.map(json.dumps),
)
def test_no_grpc_request_is_the_servers_fault(server, stub, prompt, asked, variables):
    def send():
        request = pb.GenerateRequest(**prompt, sampling=asked, prompt_options={"chat_template_kwargs": variables})
        try:
            assert list(stub.Generate(request))[-1].finish_reason
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()

    beside_a_stream(server, send)
