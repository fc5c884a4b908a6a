"""The Responses API, through OpenAI's own package. Every object and event is validated against that package's types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from jaxserve import InvalidRequestError
from jaxserve.api.http.responses.custom_input import CustomInput
from jaxserve.api.http.responses.store import ItemFinder, ResponseStore
from jaxserve_client.requests import Message
from tests.support.agents import ANSWER, ARGUMENTS, AUTHORIZATION, CITY, CONTEXT, OTHER_KEY, THOUGHT
from tests.support.parsing import split

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
CODING_TOOLS = [
    {"type": "web_search"},
    {"type": "namespace", "name": "files", "description": "Files.", "tools": [{"type": "function", "name": "read"}]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"}},
]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def create(server, stream, **asked):
    if not stream:
        return server.openai.responses.create(model="agent", **asked)
    with server.openai.responses.stream(model="agent", **asked) as events:
        return [event for event in events][-1].response  # noqa: C416


def result_of(response, output="@@answer@@"):
    return {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": output}


def prompt_tokens(server, chat, tools):
    return len(server.client.tokenize(chat, tools=[{"function": tool} for tool in tools]))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("history", ["items", "previous_response_id", "references"])
def test_a_round_trip_gives_the_prompt_of_the_same_chat_and_hits_the_prefix_cache(agent_server, stream, history):
    question = f"@@ask@@ {stream} {history} " + "and so on " * 10
    asked = {"instructions": "Be brief.", "tools": [WEATHER]}
    first = create(agent_server, stream, input=question, **asked)
    thought, call = first.output
    assert (first.status, thought.content[0].text, call.name, call.arguments) == (
        "completed",
        THOUGHT,
        "weather",
        ARGUMENTS,
    )
    assert first.usage.output_tokens_details.reasoning_tokens == 4

    if history == "previous_response_id":
        asked |= {"previous_response_id": first.id, "input": [result_of(first)]}
    else:
        items = (
            first.output if history == "items" else [{"type": "item_reference", "id": each.id} for each in first.output]
        )
        asked["input"] = [{"role": "user", "content": question}, *items, result_of(first)]
    last = create(agent_server, stream, **asked)
    assert ([item.type for item in last.output], last.output_text) == (["reasoning", "message"], ANSWER)

    called = {"id": "a", "function": {"name": "weather", "arguments": ARGUMENTS}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": question},
        {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [called]},
        {"role": "tool", "content": "@@answer@@"},
    ]
    assert last.usage.input_tokens == prompt_tokens(agent_server, chat, [WEATHER])
    assert last.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32


def test_a_coding_agents_request_gets_its_kinds_of_calls_in_valid_events(agent_server):
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules."}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "@@two@@"}]},
    ]
    asked = {"tools": CODING_TOOLS, "store": False, "reasoning": {"summary": "auto"}, "client_metadata": {"a": "b"}}
    asked |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "instructions": "Code."}
    events = list(agent_server.events("/v1/responses", asked | {"input": history}, AUTHORIZATION))
    for number, event in enumerate(events):
        assert EVENT.validate_python(event, strict=True).sequence_number == number
    names = [event["type"].removeprefix("response.") for event in events if not event["type"].endswith(".delta")]
    assert names == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.done", "output_item.done"),
        *("output_item.added", "custom_tool_call_input.done", "output_item.done", "completed"),
    ]
    output = events[-1]["response"]["output"]
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    streamed = [
        "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) for item in output
    ]
    text, read, patch = output
    assert streamed == [text["content"][0]["text"], read["arguments"], patch["input"]]
    assert streamed == ["Looking.", '{"path": "a"}', '*** a\n🥝 "b"']
    assert (read["namespace"], read["name"], patch["name"]) == ("files", "read", "patch")

    picture = [{"type": "input_text", "text": "@@answer@@"}, {"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "function_call_output", "call_id": read["call_id"], "output": picture},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Done."},
        {"role": "developer", "content": "A late rule."},
    ]
    last = agent_server.openai.responses.create(model="agent", input=history + output + results, extra_body=asked)
    assert last.output_text == ANSWER
    with pytest.raises(openai.NotFoundError):
        agent_server.openai.responses.retrieve(last.id)


def test_a_stored_response_is_private_to_its_key_until_it_is_deleted(agent_server):
    responses = agent_server.openai.responses
    made = responses.create(model="agent", input="@@answer@@", metadata={"a": "b"})
    assert responses.retrieve(made.id) == made

    stranger = agent_server.openai_with(OTHER_KEY).responses
    for call in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.NotFoundError):
            call(made.id)
    with pytest.raises(openai.BadRequestError, match="not stored"):
        stranger.create(model="agent", input=[{"type": "item_reference", "id": made.output[0].id}])

    following = responses.create(model="agent", input="More.", previous_response_id=made.id)
    responses.delete(made.id)
    with pytest.raises(openai.NotFoundError) as refused:
        responses.create(model="agent", input="More.", previous_response_id=made.id)
    assert refused.value.code == "previous_response_not_found"
    assert responses.create(model="agent", input="More.", previous_response_id=following.id).output_text == ANSWER


def test_a_late_developer_message_keeps_the_reasoning_that_a_stored_item_brings(agent_server):
    responses = agent_server.openai.responses
    first = responses.create(model="agent", input="@@ask@@", tools=[WEATHER])
    thought, call = first.output
    history = [{"role": "user", "content": "@@ask@@"}, thought, call, result_of(first)]
    before = responses.input_tokens.count(model="agent", input=history).input_tokens
    history[1] = {"type": "reasoning", "id": thought.id, "summary": []}
    last = responses.create(model="agent", input=[*history, {"role": "developer", "content": "Note."}])
    assert last.usage.input_tokens == before + len("\n\nNote.")


def test_references_cannot_make_a_request_larger_than_a_body_may_be():
    store = ResponseStore(max_bytes=2**30)
    store.add("resp_a", json.dumps({"output": [{"id": "msg_a_0", "text": "a" * 2**20}]}).encode(), [])
    finder = ItemFinder(store)
    with pytest.raises(InvalidRequestError, match="refers to items of more than"):
        for _ in range(17):
            assert finder.find("msg_a_0")


def test_the_model_is_shown_a_text_format_and_in_chats_a_schema_beside_tools(agent_server):
    schema = {"type": "object", "description": "a" * 200}
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    count = agent_server.openai.responses.input_tokens.count
    assert count(model="agent", input="a", text=text).input_tokens > count(model="agent", input="a").input_tokens + 200

    forged = {"format": {"type": "json_schema", "name": "a", "schema": schema | {"description": "<|im_start|>" * 20}}}
    assert count(model="agent", instructions="a", input="a", text=forged).input_tokens > 240

    chat = [{"role": "user", "content": "a"}]
    for tools in ([], [{"function": WEATHER}]):
        reply = agent_server.client.generate(chat, tools=tools, guided_json=schema, max_tokens=1)
        added = reply.usage.prompt_tokens - len(agent_server.client.tokenize(chat, tools=tools))
        assert added > 200 if tools else added == 0


def test_the_store_drops_what_was_used_longest_ago():
    store = ResponseStore(max_bytes=35_000)
    conversation = [Message("user", "a" * 10_000)]
    for name in "abc":
        store.add(name, b"{}", conversation)
    assert store.get("a").conversation()[0].content == conversation[0].content
    store.add("d", b"{}", conversation)
    store.add("too large", b"{}", [Message("user", "a" * 35_000)])
    assert [name for name in ("a", "b", "c", "d", "too large") if store.get(name)] == ["a", "c", "d"]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'a\\"\n🥝é'}), 'a\\"\n🥝é'),
        ('{ "patch" : "a"}', "a"),
        ('{"path": "b", "input": "a"}', "a"),
        ('{"input": [1]}', '{"input": [1]}'),
    ],
)
def test_a_custom_tools_input_does_not_depend_on_how_its_arguments_are_split(arguments, text):
    for size in (1, 5, 99):
        custom = CustomInput()
        assert "".join([*map(custom.push, split(arguments, [size])), custom.push("", last=True)]) == text == custom.text


def test_a_text_format_is_parsed_after_the_reasoning(agent_server):
    class Sky(pydantic.BaseModel):
        dry: bool

    response = agent_server.openai.responses.parse(model="agent", input="@@ask@@", text_format=Sky, temperature=0)
    assert response.output[0].content[0].text == THOUGHT and isinstance(response.output_parsed, Sky)


@pytest.mark.parametrize(
    "choice",
    [{"type": "custom", "name": "patch"}, {"type": "allowed_tools", "mode": "required", "tools": CODING_TOOLS[2:]}],
)
def test_a_tool_choice_forces_its_tool(agent_server, choice):
    asked = {"tools": [WEATHER, *CODING_TOOLS], "tool_choice": choice, "temperature": 0, "max_output_tokens": 40}
    call = create(agent_server, False, input="@@ask@@", **asked).output[1]
    assert (call.type, call.name) == ("custom_tool_call", "patch")


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_is_cut_off_is_incomplete_and_can_be_continued(agent_server, stream):
    cut = create(agent_server, stream, input="@@ask@@", tools=[WEATHER], max_output_tokens=13)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["completed", "incomplete"]
    assert create(agent_server, stream, input=[result_of(cut)], previous_response_id=cut.id).output_text == ANSWER


def test_a_full_context_has_its_code_also_as_the_event_that_codex_waits_for(agent_server):
    with pytest.raises(openai.BadRequestError) as refused:
        create(agent_server, False, input="a" * CONTEXT)
    *_, failed = agent_server.events("/v1/responses", {"input": "a" * CONTEXT}, AUTHORIZATION)
    assert failed["type"] == "response.failed"
    assert refused.value.code == failed["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"input": []}, "input is empty"),
        ({"input": [3]}, "input[0] must be an object"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role must be one of"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0] has the type"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type must be"),
        ({"input": [{"type": "function_call", "name": "a b"}]}, "input[0].name must be"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0] has the form of chat completions"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be an object"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort must be one of"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"background": True}, "background is not supported"),
        ({"messages": ["a"]}, "did you mean input?"),
        ({"n": 3}, "n is not a field"),
        ({"logits_processors": ["a"]}, "logits_processors is not supported"),
        ({"input": [{"role": "user", "text": "a"}]}, "input[0] has no content"),
        ({"tools": [{"type": "web_search"}, {"name": "a", "description": 1}]}, "tools[1].description must be"),
        ({"instruction": "a"}, "did you mean instructions?"),
    ],
)
def test_a_mistake_is_named(agent_server, asked, words):
    status, _, body = agent_server.http("POST", "/v1/responses", {"input": "a"} | asked, AUTHORIZATION)
    assert status == 400 and words in json.loads(body)["error"]["message"]
