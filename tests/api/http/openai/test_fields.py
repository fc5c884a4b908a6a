"""What real clients send and read over HTTP, beyond the plain case."""

import asyncio
import json
import logging

import pytest

from jaxserve import AuthenticationError, Client
from jaxserve.frontend.reporting import logs
from jaxserve.frontend.reporting.request_record import RequestRecord
from tests.support import reciter
from tests.support.checkpoints import expected
from tests.support.servers import Server

CHAT = [{"role": "user", "content": "Hello"}]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
SCRIPTS = {"fruit": ["one ", "🥝", "<|im_start|>", " two", " three", " four"]}
KEYS = ["first-key", "second-key"]


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    model = reciter.write(folder / "model", SCRIPTS, TEMPLATE, special=["<|im_start|>"])
    with Server(folder / "server", model, "--max-model-len=512", "--api-key", *KEYS) as started:
        yield started.ready()


def post(server, route, body, key=KEYS[0], **headers):
    status, _, data = server.http("POST", route, body, {"Authorization": f"Bearer {key}", **headers})
    assert status == 200, data
    if not (isinstance(body, dict) and body.get("stream")):
        return json.loads(data)
    return [json.loads(line[6:]) for line in data.decode().splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize(("stream", "ids_as_text"), [(False, False), (True, True)])
def test_text_offsets_point_into_the_text(reciting, stream, ids_as_text):
    asked = {"prompt": "é🥝a@@fruit@@", "temperature": 0, "logprobs": 0, "echo": True, "stream": stream}
    answer = post(reciting, "/v1/completions", asked | {"return_tokens_as_token_ids": ids_as_text})
    choices = [each["choices"][0] for each in (answer if stream else [answer])]
    assert "".join(choice["text"] for choice in choices) == "é🥝a@@fruit@@one 🥝 two three four"
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert offsets == [0, 0, 1, 1, 1, 1, 2, 3, 12, 16, 17, 17, 21, 27, 32]


def test_the_offsets_of_a_stop_strings_tokens_stay_within_the_text(reciting):
    asked = {"prompt": "@@fruit@@", "temperature": 0, "logprobs": 0, "stop": "two three"}
    [choice] = post(reciting, "/v1/completions", asked)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("one 🥝 ", [0, 4, 5, 5, 6])


def test_api_keys_share_no_prefix_on_either_port(reciting):
    def over_http(key, prompt, **more):
        usage = post(reciting, "/v1/completions", {"prompt": prompt, "max_tokens": 1, **more}, key)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def over_grpc(key, prompt):
        with Client(reciting.address, api_key=key) as client:
            return client.generate(prompt, max_tokens=1).usage.cached_tokens

    for ask, prompt in [(over_http, "s" * 40), (over_grpc, "t" * 40)]:
        assert [ask(key, prompt) for key in KEYS * 2] == [0, 0, 32, 32]
    assert over_http(KEYS[0], "t" * 40) == 32
    assert over_http(KEYS[0], "u" * 40) == over_http(KEYS[1], "u" * 40, cache_salt="1:") == 0


def test_a_refusal_has_an_id_and_a_log_line_without_the_requests_text(reciting):
    key = {"Authorization": f"Bearer {KEYS[0]}"}
    secret = {"prompt": "a", "max_tokens": "private words"}
    for route, headers, wanted in [("/v1/completions", key, 400), ("/v1/completions", {}, 401), ("/a%0Ab", key, 404)]:
        status, answer, _ = reciting.http("POST", route, secret, headers)
        assert status == wanted and f"request {answer['X-Request-Id']}: {wanted} for 'POST /" in reciting.log
    with pytest.raises(AuthenticationError):
        reciting.client.generate("a")
    assert "because of 'max_tokens'" in reciting.log and "UNAUTHENTICATED for '/jaxserve.v1" in reciting.log
    assert "private" not in reciting.log and r"'POST /a\nb'" in reciting.log


def test_a_flood_of_refusals_is_summed_up(caplog, monkeypatch):
    async def flood():
        lines = logs.RequestLog()
        for number in range(1000):
            lines.add(RequestRecord(str(number), "POST /", status="401", error=AuthenticationError()), None, None)
        await asyncio.sleep(0.01)
        lines.add(RequestRecord("later", "POST /", status="401", error=AuthenticationError()), None, None)

    monkeypatch.setattr(logs, "REFUSAL_WINDOW_SECONDS", 0)
    with caplog.at_level(logging.INFO, "jaxserve"):
        asyncio.run(flood())
    assert caplog.messages[20:] == [
        "980 more requests were refused: 980 with 401",
        "request later: 401 for 'POST /', AuthenticationError, total 0.000 s",
    ]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ("respone_format", "response_format"),
        ("maxTokens", "max_tokens"),
        ("temprature", "temperature"),
        ("sotp", "stop"),
        ("max_new_tokens", "max_tokens"),
    ],
)
def test_a_misspelt_field_is_refused_with_the_likely_name(server, sent, meant):
    status, _, data = server.http("POST", "/v1/chat/completions", {"messages": CHAT, sent: 1})
    assert status == 400 and json.loads(data)["error"]["message"].endswith(f"did you mean {meant}?")


def test_other_servers_fields_are_not_taken_for_misspellings(server):
    names = "top_a typical_p repeat_penalty reasoning_format reasoning n_predict mode models speed max_new_tokens"
    assert post(server, "/v1/chat/completions", {"messages": CHAT, "max_tokens": 1} | dict.fromkeys(names.split(), 1))


def test_a_trailing_slash_a_large_cookie_a_byte_order_mark_and_reasoning_effort_change_nothing(server):
    asked = {"messages": CHAT, "max_tokens": 4, "temperature": 0}
    odd = json.dumps(asked | {"reasoning_effort": "low"}).encode("utf-8-sig")
    plain = post(server, "/v1/chat/completions", asked)
    assert post(server, "/v1/chat/completions/", odd, Cookie="a=" + "b" * 9000)["choices"] == plain["choices"]
    assert [server.get(route)[0] for route in ("/v1/models/", "/v1/models/tiny/", "/ready/")] == [200] * 3


def test_what_is_not_http_gets_an_error_in_openais_shape(server):
    status, headers, data = server.http("GET", "/version", None, {"Cookie": "b" * 70_000})
    assert (status, json.loads(data)["error"]["code"]) == (431, 431) and headers["X-Request-Id"]


def test_fields_that_were_not_asked_for_are_null(server):
    reply = server.openai.completions.create(model="tiny", prompt="a", extra_body={"max_completion_tokens": 3})
    [choice] = reply.choices
    assert (choice.prompt_logprobs, choice.prompt_token_ids, choice.token_ids) == (None, None, None)
    assert reply.usage.completion_tokens == 3
    chat = server.openai.chat.completions.create(model="tiny", messages=CHAT, max_tokens=1)
    assert (chat.prompt_logprobs, chat.prompt_token_ids, chat.choices[0].token_ids) == (None, None, None)


def test_the_choices_of_a_prompt_share_its_logprobs(server):
    case = expected("llama3-tiny")["cases"][0]
    choices = server.client.generate(case["prompt"], n=3, max_tokens=1, prompt_logprobs=2).choices
    assert [each.logprob for each in choices[2].prompt_logprobs] == pytest.approx(case["prompt_logprobs"], abs=1e-3)
    assert choices[0].prompt_logprobs is choices[2].prompt_logprobs
    asked = {"messages": CHAT, "n": 3, "max_tokens": 1, "prompt_logprobs": 2}
    whole = post(server, "/v1/chat/completions", asked)
    events = post(server, "/v1/chat/completions", asked | {"stream": True})
    [streamed] = [event["prompt_logprobs"] for event in events if "prompt_logprobs" in event]
    assert len(whole["prompt_logprobs"]) == len(streamed) == whole["usage"]["prompt_tokens"]


def test_a_forced_call_that_was_cut_off_can_be_sent_back(server):
    tools = [{"type": "function", "function": {"name": "note", "parameters": {"required": ["text"]}}}]
    asked = {"model": "tiny", "tools": tools, "tool_choice": "required", "seed": 0}
    cut_off_calls = 0
    for max_tokens in range(1, 50, 4):
        [choice] = server.openai.chat.completions.create(messages=CHAT, max_tokens=max_tokens, **asked).choices
        cut_off_calls += bool(choice.message.tool_calls and choice.finish_reason == "length")
        assert server.openai.chat.completions.create(messages=[*CHAT, choice.message, *CHAT], max_tokens=1, **asked)
    assert cut_off_calls
