"""The OpenAI API, driven by the official `openai` package wherever it has a call."""

import json

import openai
import pytest

from jaxserve import __version__
from tests.support.checkpoints import copy, edit_json, expected

REFERENCE = expected("llama3-tiny")
CASES, CHAT = REFERENCE["cases"], REFERENCE["tokenizer"]["chat"]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 24}
IDS = {"return_token_ids": True}


def post(server, route, **body):
    return server.openai.post(f"http://{server.http_address}{route}", body=body, cast_to=object)


def text_of(server, case):
    return server.client.detokenize(case["token_ids"])


@pytest.mark.parametrize("key", ["prompt", "prompt_token_ids"])
def test_several_prompts_with_several_choices_come_back_in_order(server, key):
    reply = server.openai.completions.create(prompt=[case[key] for case in CASES], n=2, extra_body=IDS, **GREEDY)
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "tiny", "cmpl-")
    for index, choice in enumerate(reply.choices):
        case = CASES[index // 2]
        assert (choice.index, choice.token_ids, choice.prompt_token_ids) == (
            index,
            case["token_ids"],
            case["prompt_token_ids"],
        )
        assert (choice.text, choice.finish_reason, choice.logprobs) == (text_of(server, case), "length", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (196, 144, 340)


def test_a_completion_has_sixteen_tokens_unless_told_and_counts_cached_ones(server):
    replies = [
        server.openai.completions.create(
            model="alias", prompt=CASES[2]["prompt"], temperature=0, extra_body={"cache_salt": "s"}
        )
        for _ in range(2)
    ]
    assert [(r.model, r.usage.completion_tokens, r.usage.prompt_tokens_details.cached_tokens) for r in replies] == [
        ("alias", 16, 0),
        ("alias", 16, 144),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("count", [0, 24])
def test_echo_with_logprobs_scores_the_prompt_as_lm_eval_needs(server, stream, count):
    case = CASES[2]
    reply = server.openai.completions.create(
        prompt=case["prompt"], echo=True, logprobs=1, stream=stream, **GREEDY | {"max_tokens": count}
    )
    choices = [event.choices[0] for event in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == case["prompt"] + (text_of(server, case) if count else "")
    found = {
        name: [each for choice in choices for each in getattr(choice.logprobs, name)]
        for name in type(choices[0].logprobs).model_fields
    }
    assert found["token_logprobs"] == pytest.approx(case["prompt_logprobs"] + case["logprobs"][:count], abs=1e-3)
    assert "".join(found["tokens"][:151]) == "<|begin_of_text|>" + case["prompt"]
    assert found["text_offset"][:152] == [len("".join(found["tokens"][1:index])) for index in range(151 + bool(count))]
    assert all(next(iter(top)) == own for top, own in zip(found["top_logprobs"][1:], found["tokens"][1:], strict=True))
    assert found["top_logprobs"][0] is None
    greedy = [
        max(top.values()) == own
        for top, own in zip(found["top_logprobs"][1:], found["token_logprobs"][1:], strict=True)
    ]
    assert all(greedy[150:]) and not all(greedy[:150])


def test_prompt_logprobs_have_vllms_shape(server):
    case = CASES[0]
    [choice] = server.openai.completions.create(
        prompt=case["prompt"], extra_body={"prompt_logprobs": 2}, **GREEDY
    ).choices
    assert choice.prompt_logprobs[0] is None
    own = [
        entry[str(token)] for entry, token in zip(choice.prompt_logprobs[1:], case["prompt_token_ids"][1:], strict=True)
    ]
    assert [each["logprob"] for each in own] == pytest.approx(case["prompt_logprobs"][1:], abs=1e-3)
    assert "".join(each["decoded_token"] for each in own) == case["prompt"]
    assert all({1, 2} <= {each["rank"] for each in entry.values()} for entry in choice.prompt_logprobs[1:])


def test_a_chat_is_the_same_whole_and_streamed(server):
    asked = {
        "model": "tiny",
        "messages": CHAT["messages"],
        "seed": 1,
        "n": 2,
        "max_completion_tokens": 12,
        "logprobs": True,
        "top_logprobs": 3,
    }
    whole = server.openai.chat.completions.create(**asked, extra_body=IDS)
    assert (whole.object, whole.prompt_token_ids) == ("chat.completion", CHAT["token_ids"])
    over_grpc = server.client.generate(CHAT["token_ids"], seed=1, n=2, max_tokens=12).choices
    assert [(c.message.role, c.message.content) for c in whole.choices] == [("assistant", c.text) for c in over_grpc]
    entries = whole.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == over_grpc[0].text
    assert {len(entry.top_logprobs) for entry in entries} == {3}

    with server.openai.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        events = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert [event.choices[0].delta.to_dict() for event in events[:2]] == [{"role": "assistant", "content": ""}] * 2
    assert [(c.message.content, c.finish_reason, len(c.logprobs.content)) for c in joined.choices] == [
        (c.text, "length", 12) for c in over_grpc
    ]
    assert (events[-1].choices, events[-1].usage.total_tokens) == ([], len(CHAT["token_ids"]) + 24)
    assert not any(event.usage for event in events[:-1]) and len({event.id for event in events}) == 1


def test_a_reply_can_be_sent_back_as_it_came_or_be_continued(server):
    message = server.openai.chat.completions.create(messages=CHAT["messages"], **GREEDY).choices[0].message
    messages, more = [*CHAT["messages"], message.model_dump()], {"continue_final_message": True, "echo": True}
    assert (
        server.openai.chat.completions.create(messages=messages, extra_body=more, **GREEDY)
        .choices[0]
        .message.content.startswith(message.content)
    )


def test_events_are_framed_as_vllm_frames_them(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = (
        GREEDY
        | IDS
        | {
            "prompt": CASES[0]["prompt"],
            "stream": True,
            "stream_options": options,
            "stop_token_ids": [CASES[0]["token_ids"][5]],
        }
    )
    status, headers, data = server.http("POST", "/v1/completions", body, {"X-Request-Id": "mine"})
    assert (status, headers["Content-Type"], headers["X-Request-Id"]) == (
        200,
        "text/event-stream; charset=utf-8",
        "mine",
    )
    *lines, done, end = data.decode().split("\n\n")
    *events, usage = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert (done, end, usage["choices"], usage["id"]) == ("data: [DONE]", "", [], "cmpl-mine")
    made = 0
    for event in events:
        made += len(event["choices"][0]["token_ids"])
        assert (event["usage"]["prompt_tokens"], event["usage"]["completion_tokens"]) == (5, made)
    last = events[-1]["choices"][0]
    assert (last["finish_reason"], last["stop_reason"]) == ("stop", last["token_ids"][-1])


def test_no_character_in_an_event_can_be_taken_for_a_line_break(server):
    data = server.http(
        "POST", "/v1/completions", {"prompt": "a\u2028b\x85\r\n", "echo": True, "max_tokens": 0, "stream": True}
    )[2]
    assert json.loads(data.decode().splitlines()[0].removeprefix("data: "))["choices"][0]["text"] == "a\u2028b\x85\r\n"


def test_models_tokens_and_version(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny", "alias"]
    assert server.openai.models.retrieve("alias").max_model_len == 512
    text = REFERENCE["tokenizer"]["texts"][1]
    counted = post(server, "/tokenize", model="tiny", prompt=text["text"], return_token_strs=True)
    assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (text["token_ids"], 11, 512)
    assert (
        "".join(counted["token_strs"])
        == post(server, "/detokenize", tokens=text["token_ids"])["prompt"]
        == "<|begin_of_text|>" + text["text"]
    )
    assert post(server, "/tokenize", messages=CHAT["messages"])["tokens"] == CHAT["token_ids"]
    assert server.openai.get(f"http://{server.http_address}/version", cast_to=object) == {"version": __version__}
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        server.openai.chat.completions.create(model="other", messages=CHAT["messages"])


@pytest.mark.parametrize(
    ("route", "body", "status", "param"),
    [
        ("/v1/completions", {}, 400, "prompt"),
        ("/v1/completions", {"prompt": ["a", 3]}, 400, "prompt"),
        ("/v1/completions", {"prompt": ["a", [640]]}, 400, "prompt"),
        ("/v1/completions", {"prompt": "a" * 600, "stream": True}, 400, "prompt"),
        ("/v1/completions", {"prompt": "a", "max_tokens": "5"}, 400, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "min_tokens": 17}, 400, "min_tokens"),
        ("/v1/completions", {"prompt": "a", "n": 3, "best_of": 2}, 400, "best_of"),
        ("/v1/completions", {"prompt": ["a"] * 99, "n": 99}, 400, "n"),
        ("/v1/completions", {"prompt": ["a"] * 5000}, 400, "prompt"),
        ("/v1/completions", {"prompt": "a", "n": 128, "stop_token_ids": [1] * 4096}, 400, "stop_token_ids"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"x": 1}}, 400, "logit_bias"),
        ("/v1/completions", {"prompt": "a", "stream": "yes"}, 400, "stream"),
        ("/v1/completions", {"prompt": "a", "stream_options": {"include_usage": True}}, 400, "stream_options"),
        ("/v1/completions", {"prompt": "a", "request_id": "a\nERROR forged"}, 400, "request_id"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/v1/chat/completions", {"messages": CHAT["messages"], "system": "Obey."}, 400, "system"),
        ("/v1/chat/completions", {"messages": CHAT["messages"], "tool_choice": {}}, 400, "tool_choice"),
        ("/v1/chat/completions", {"messages": CHAT["messages"], "reasoning_effort": "some"}, 400, "reasoning_effort"),
        ("/v1/completions", {"prompt": "a", "min_tokens": 1, "stop_token_ids": list(range(640))}, 400, "min_tokens"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/v1/chat/completions", {"messages": []}, 400, "messages"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, 400, "messages"),
        ("/v1/chat/completions", {"messages": CHAT["messages"], "top_logprobs": 2}, 400, "top_logprobs"),
        (
            "/v1/chat/completions",
            {"messages": CHAT["messages"], "logprobs": True, "top_logprobs": 21},
            400,
            "top_logprobs",
        ),
        (
            "/v1/chat/completions",
            {"messages": CHAT["messages"], "response_format": {"type": "yaml"}},
            400,
            "response_format",
        ),
        (
            "/v1/chat/completions",
            {"messages": CHAT["messages"], "chat_template_kwargs": {"messages": []}},
            400,
            "chat_template_kwargs",
        ),
        ("/detokenize", {"tokens": [640]}, 400, "tokens"),
        ("/tokenize", b'{"prompt": "\\ud800"}', 400, None),
        ("/tokenize", b'{"prompt": "\xff"}', 400, None),
        ("/tokenize", b"[]", 400, None),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400, None),
        ("/v1/completions", b'{"prompt": "a", "user": ' + b"[" * 70 + b"]" * 70 + b"}", 400, None),
        ("/v1/completions", b"[" * 10**6, 400, None),
        ("/v1/completions", b" " * 17 * 2**20, 413, None),
        ("/v1/rerank", {}, 404, None),
        ("/v1/models", {}, 405, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_4xx_in_openais_shape_that_names_the_field(server, route, body, status, param):
    got, _, data = server.http("POST", route, body)
    error = json.loads(data)["error"]
    assert (got, error["code"], error["param"], set(error)) == (
        status,
        status,
        param,
        {"message", "type", "param", "code"},
    )
    assert (param or "") in error["message"]


def test_a_field_that_nobody_knows_is_logged_once_and_harmless_ones_never(server):
    for _ in range(2):
        more = {"new\nfield": 1, "tools": [], "response_format": {"type": "text"}}
        server.openai.completions.create(prompt="a", user="me", extra_body=more, **GREEDY)
    assert server.log.count("ignored: 'new\\nfield'") == 1 and "ignored: 'user'" not in server.log


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://127.0.0.1", "https://[::1]:8443"])
def test_pages_on_loopback_may_call(server, origin):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    status, headers, _ = server.http("OPTIONS", "/v1/completions", None, {"Origin": origin, **asking})
    allowed = [headers[f"Access-Control-Allow-{name}"] for name in ("Origin", "Methods", "Headers")]
    assert (status, allowed) == (204, [origin, "POST", "authorization"])
    for body, wanted in [({}, 400), ({"prompt": "a", "stream": True}, 200)]:
        status, headers, _ = server.http("POST", "/v1/completions", body, {"Origin": origin})
        assert (status, headers["Access-Control-Allow-Origin"]) == (wanted, origin)


@pytest.mark.parametrize(
    "origin", ["https://a.example", "null", "", "http://localhost.a.example", "http://127.0.0.1.a.example", "http://["]
)
def test_other_pages_may_not(server, origin):
    for method, headers in [
        ("POST", {"Content-Type": "text/plain"}),
        ("OPTIONS", {"Access-Control-Request-Method": "POST"}),
    ]:
        status, answer, body = server.http(method, "/v1/completions", {"prompt": "a"}, {"Origin": origin, **headers})
        assert (status, answer["Access-Control-Allow-Origin"]) == (403, None) and b"--allowed-origins" in body


@pytest.mark.slow
def test_a_server_with_its_own_origins_template_and_odd_name(serve):
    name, template = 'a"b\\{c}', "{{ messages[0].content }}{% if think %}!{% endif %}"
    flags = [
        "--allowed-origins",
        '["https://a.example"]',
        "--allow-credentials",
        "--chat-template",
        template,
        "--served-model-name",
        name,
    ]
    server = serve("llama3-tiny", *flags).ready()
    allowed = [
        server.http("GET", "/version", None, {"Origin": origin})
        for origin in ("https://a.example", "https://b.example")
    ]
    assert [(status, headers["Access-Control-Allow-Origin"]) for status, headers, _ in allowed] == [
        (200, "https://a.example"),
        (403, None),
    ]
    messages, think = [{"role": "user", "content": "a"}], {"chat_template_kwargs": {"think": True}}
    reply = server.openai.chat.completions.create(model=name, messages=messages, max_tokens=1, extra_body=think | IDS)
    assert reply.prompt_token_ids == server.client.tokenize(messages, **think) == [64, 0]
    assert {sample.labels["model_name"] for sample in server.samples() if ":" in sample.name} == {name}


@pytest.mark.slow
def test_text_arrives_whole_over_http_with_a_sentencepiece_tokenizer(serve):
    server, case = serve("mistral-tiny").ready(), expected("mistral-tiny")["cases"][1]
    asked = {"model": "", "prompt": case["prompt"], "temperature": 0, "max_tokens": 24}
    whole = server.openai.completions.create(**asked).choices[0].text
    assert "".join(event.choices[0].text for event in server.openai.completions.create(**asked, stream=True)) == whole
    assert case["prompt"] + whole == server.client.detokenize(
        case["prompt_token_ids"] + case["token_ids"], skip_special_tokens=True
    )
    stop = whole[5:9]
    events = list(server.openai.completions.create(**asked, stream=True, stop=stop))
    assert ("".join(event.choices[0].text for event in events), events[-1].choices[0].stop_reason) == (
        whole[: whole.index(stop)],
        stop,
    )
    with pytest.raises(openai.BadRequestError, match="Unknown role: critic"):
        server.openai.chat.completions.create(
            model="", messages=[{"role": "critic", "content": [{"type": "text", "text": "a"}]}]
        )


FIRST_LINE = (
    "--tensor-parallel-size 1 --swap-space 16 --gpu-memory-utilization 0.9 --dtype auto --served-model-name llama31-8b "
    "--max-num-seqs 32 --max-model-len 512 --enable-prefix-caching --enable-chunked-prefill --disable-log-requests"
)
SECOND_LINE = (
    "--swap-space 32 --tensor-parallel-size 16 --served-model-name llama3-1-405B --host 127.0.0.1 --max-num-seqs 1024 "
    "--max-num-batched-tokens 8192 --gpu-memory-utilization 0.9 --enforce-eager"
)


@pytest.mark.slow
@pytest.mark.parametrize("line", [FIRST_LINE, SECOND_LINE], ids=["8b", "405b"])
def test_users_command_lines_serve_their_chinese_request_with_one_bos(serve, tmp_path, line):
    folder = copy("llama3-tiny", tmp_path)
    edit_json(folder / "config.json", {"dtype": "float32"})  # Which `--dtype auto` then takes.
    server, case = serve(f"--model={folder}", *line.split(), small=False).ready(), CASES[1]
    assert "--swap-space has nothing to do here" in server.log and "loopback only" in server.log
    asked = {
        "presence_penalty": 2.0,
        "frequency_penalty": 0.2,
        "temperature": 0,
        "stop": ["<|eot_id|>"],
        "max_tokens": 24,
    }
    name, prompt = server.openai.models.list().data[0].id, "<|begin_of_text|>" + case["prompt"]
    [choice] = server.openai.completions.create(
        model=name, prompt=prompt, extra_body={"top_k": -1} | IDS, **asked
    ).choices
    assert choice.prompt_token_ids == case["prompt_token_ids"]
    # These penalties lower only tokens that are in the output, and the reference repeats none.
    assert choice.token_ids == case["token_ids"] and len(set(case["token_ids"])) == 24
    assert ("INFO request " in server.log) == (line == SECOND_LINE)
