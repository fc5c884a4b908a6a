"""The Messages API, through Anthropic's own package. Every object and event is validated against its types."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent

from jaxserve.api.http.anthropic.conversation import read_conversation
from tests.support.agents import ANSWER, ARGUMENTS, CITY, CONTEXT, KEY, THOUGHT

WEATHER = {"name": "weather", "input_schema": CITY}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
API_KEY = {"x-api-key": KEY}


def user(content):
    return {"role": "user", "content": content}


def create(server, stream, messages, max_tokens=200, **asked):
    if not stream:
        return server.anthropic.messages.create(model="agent", max_tokens=max_tokens, messages=messages, **asked)
    with server.anthropic.messages.stream(model="agent", max_tokens=max_tokens, messages=messages, **asked) as events:
        return events.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_trip_gives_the_prompt_of_the_same_chat(agent_server, stream):
    first = create(agent_server, stream, [user("@@ask@@")], system="Be brief.", tools=[WEATHER])
    thought, call = first.content
    assert (thought.thinking, call.name, call.input) == (THOUGHT, "weather", json.loads(ARGUMENTS))
    assert thought.signature and first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "@@answer@@"}]}
    messages = [user("@@ask@@"), {"role": "assistant", "content": first.content}, user([result])]
    last = create(agent_server, stream, messages, system="Be brief.", tools=[WEATHER])
    assert (last.content[0].thinking, last.content[1].text, last.stop_reason) == ("It is dry.", ANSWER, "end_turn")

    called = {"id": call.id, "function": {"name": "weather", "arguments": ARGUMENTS}}
    chat = [
        {"role": "system", "content": "Be brief."},
        user("@@ask@@"),
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [called]},
        {"role": "tool", "content": "@@answer@@"},
    ]
    tokens = agent_server.client.tokenize(chat, tools=[{"function": {"name": "weather", "parameters": CITY}}])
    count = agent_server.anthropic.messages.count_tokens(
        model="agent", messages=messages, system="Be brief.", tools=[WEATHER]
    )
    assert prompt_tokens(last.usage) == count.input_tokens == len(tokens)


def test_a_coding_agents_growing_conversation_gets_valid_events_and_keeps_its_cache(agent_server):
    asked = {
        "model": "agent",
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
    }
    asked |= {"context_management": {"edits": []}, "metadata": {"user_id": "u"}}
    asked["tools"] = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    messages = [user([{"type": "text", "text": "@@ask@@ Go.", "cache_control": {"type": "ephemeral"}}])]
    previous_length = 0
    for turn in range(4):
        if turn != 2:
            messages.append({"role": "system", "content": f"Reminder {turn}."})
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn}", "You code.")]
        body = asked | {"system": system, "messages": messages}
        events = list(agent_server.events("/v1/messages?beta=true", body, API_KEY))
        start, *_, end, _ = [EVENT.validate_python(event, strict=True) for event in events]
        names = [event["type"] for event in events if event["type"] != "content_block_delta"]
        assert names == [
            "message_start",
            *["content_block_start", "content_block_stop"] * 2,
            "message_delta",
            "message_stop",
        ]
        assert start.message.usage.cache_read_input_tokens == end.usage.cache_read_input_tokens > previous_length - 48
        previous_length = prompt_tokens(end.usage)

        call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "weather", "input": json.loads(ARGUMENTS)}
        blocks = [
            {"type": "redacted_thinking", "data": "x"},
            {"type": "thinking", "thinking": THOUGHT, "signature": ""},
        ]
        messages.append({"role": "assistant", "content": [*blocks, call]})
        messages.append(
            user([{"type": "tool_result", "tool_use_id": call["id"], "content": "Failed.", "is_error": True}])
        )


def test_the_tool_runner_is_told_to_send_whole_conversations(agent_server):
    """By default it asks for a thread on the server, and then sends only each turn's new messages."""

    @anthropic.beta_tool
    def weather(city: str) -> str:
        return "@@answer@@"

    messages = [user("@@ask@@")]
    runner = agent_server.anthropic.beta.messages.tool_runner(
        model="agent", max_tokens=99, tools=[weather], messages=messages
    )
    first, last = runner
    assert last.content[-1].text == ANSWER
    assert prompt_tokens(last.usage) > prompt_tokens(first.usage) + len(THOUGHT)


def test_blocks_become_the_messages_that_templates_expect():
    picture = {"type": "image", "source": {"type": "base64", "data": ""}}
    document = {"type": "document", "source": {"type": "text", "data": "Paper."}}
    found = {"type": "search_result", "title": "A", "source": "b", "content": [{"type": "text", "text": "No."}]}
    calls = [{"type": "tool_use", "id": name, "name": "f", "input": {}} for name in "ab"]
    results = [
        {"type": "text", "text": "And?"},
        {"type": "tool_result", "tool_use_id": "a", "content": [found], "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": [picture]},
    ]
    sent = [user("Read."), user([document]), {"role": "assistant", "content": calls}, user(results)]
    messages = read_conversation(
        "x-anthropic-billing-header: 1\nRules.", [*sent, {"role": "system", "content": "Late."}]
    )
    assert [(message.role, message.tool_call_id, message.content[:26]) for message in messages] == [
        ("system", "", "Rules."),
        ("user", "", "Read.\nPaper."),
        ("assistant", "", ""),
        ("tool", "a", "Error: A\nb\nNo."),
        ("tool", "b", "[The tool returned an imag"),
        ("user", "", "And?\nLate."),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_end_has_its_stop_reason(agent_server, stream):
    stopped = create(agent_server, stream, [user("@@answer@@")], stop_sequences=["dry", " STOP"])
    assert (stopped.content[1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "No rain",
        "stop_sequence",
        " STOP",
    )
    cut = create(agent_server, stream, [user("@@ask@@")], tools=[WEATHER], max_tokens=13)
    assert (cut.content[1].name, cut.stop_reason, cut.usage.output_tokens) == ("weather", "max_tokens", 13)
    assert "city" not in cut.content[1].input


def test_thinking_has_a_budget_or_is_switched_off(agent_server):
    asked = {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}
    short = create(agent_server, False, [user("@@ask@@")], thinking={"type": "enabled", "budget_tokens": 1}, **asked)
    assert (short.content[0].thinking, short.content[1].input) == ("I need", json.loads(ARGUMENTS))
    plain = create(agent_server, False, [user("@@answer@@")], thinking={"type": "disabled"})
    assert [block.type for block in plain.content] == ["text"]
    closed = agent_server.client.tokenize([user("@@answer@@")], chat_template_kwargs={"enable_thinking": False})
    assert prompt_tokens(plain.usage) == len(closed)


def test_the_tool_choice_limits_the_calls(agent_server):
    def kinds(choice):
        message = create(agent_server, True, [user("@@two@@")], tools=[WEATHER], tool_choice=choice)
        return [block.type for block in message.content]

    assert kinds({"type": "auto"}) == ["text", "tool_use", "tool_use"]
    assert kinds({"type": "auto", "disable_parallel_tool_use": True}) == ["text", "tool_use"]
    assert kinds({"type": "none"}) == ["text"]


def test_an_output_format_is_enforced_and_a_last_assistant_message_is_continued(agent_server):
    shape = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    messages = [user("@@ask@@"), {"role": "assistant", "content": "It is"}]
    message = create(agent_server, False, messages, output_config=shape)
    [block] = message.content
    assert json.loads(block.text) == [1]
    count = agent_server.anthropic.messages.count_tokens
    assert prompt_tokens(message.usage) == count(model="agent", messages=messages, output_config=shape).input_tokens
    continued = agent_server.client.tokenize(messages, continue_final_message=True)
    assert count(model="agent", messages=messages).input_tokens == len(continued)


def test_the_key_may_come_in_either_header(agent_server):
    body = {"messages": [user("a")]}
    for headers, status in [
        ({"Authorization": f"Bearer {KEY}", "x-api-key": "unused"}, 200),
        ({"Authorization": "Bearer unused", "x-api-key": KEY}, 200),
        ({"x-api-key": "wrong"}, 401),
        ({}, 401),
    ]:
        assert agent_server.http("POST", "/v1/messages/count_tokens", body, headers)[0] == status
    with pytest.raises(anthropic.AuthenticationError) as refused:
        agent_server.anthropic.with_options(api_key="wrong").messages.count_tokens(model="agent", **body)
    assert refused.value.body["error"]["type"] == "authentication_error" and refused.value.request_id


@pytest.mark.parametrize(
    ("asked", "status", "words"),
    [
        ({"model": "claude"}, 404, "this server has agent"),
        ({"messages": [user("a" * CONTEXT)]}, 400, "prompt is too long"),
        ({"messages": []}, 400, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages[0].role must be one of"),
        ({"messages": [user([{"type": "image"}])]}, 400, "messages[0].content[0] has the type 'image'"),
        ({"messages": [user([{"type": "tool_use"}])]}, 400, "only the role assistant"),
        ({"system": 3}, 400, "system must be"),
        ({"tools": [{"type": "function", "function": {}}]}, 400, "tools[0] has the form of OpenAI's API"),
        ({"tool_choice": {"type": "any"}}, 400, "there are no tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, 400, "thinking.budget_tokens must be"),
        ({"stop_sequences": [""]}, 400, "stop_sequences may hold"),
        ({"instructions": "a"}, 400, "did you mean system?"),
        ({"tools": [{"name": "a", "input_schema": {"type": "array"}}]}, 400, "tools[0].input_schema.type must be"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers is not supported"),
    ],
)
def test_a_mistake_is_named_in_anthropics_form(agent_server, asked, status, words):
    answer = agent_server.http("POST", "/v1/messages", {"messages": [user("a")], "stream": True} | asked, API_KEY)
    error = ErrorResponse.model_validate_json(answer[2]).error
    assert (answer[0], error.type) == (status, "not_found_error" if status == 404 else "invalid_request_error")
    assert words in error.message
