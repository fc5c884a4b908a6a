"""Tool calls through each API, on a model with a SentencePiece tokenizer."""

import json

import openai
import pytest

from tests.support.grammars import opened
from tests.support.schemas import validate
from tests.support.servers import Server
from tests.support.tools import TEMPLATES, TOOLS, WEATHER

ASKED = [{"role": "user", "content": "Rain?"}]
NAMED = {"type": "function", "function": {"name": "weather"}}
TWO_CALLS = 'Hm. [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Å"}}, {"name": "weather.alerts"}]'

# A tiny model makes no call by itself, so a request's salt may dictate its reply.
DICTATED = """
    import json
    from jaxserve.engine.scheduler.scheduler import Scheduler
    def update_from_output(self, step, sampled, output, real=Scheduler.update_from_output):
        for at, row in enumerate(step.sample_rows):
            if (request := self._running.get(row.request_id)) and request.params.cache_salt:
                sampled.tokens[at] = json.loads(request.params.cache_salt)[row.position - len(request.params.prompt)]
        real(self, step, sampled, output)
    Scheduler.update_from_output = update_from_output
"""


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    flags = ["--chat-template", TEMPLATES["mistral"], "--enable-auto-tool-choice", "--tool-call-parser", "mistral"]
    folder = tmp_path_factory.mktemp("caller") / "server"
    with Server(folder, "mistral-tiny", *flags, engine_code=DICTATED) as started:
        yield started.ready()


def saying(text):
    model = opened("mistral-tiny")
    return {"cache_salt": json.dumps([*model.tokenizer.encode(text, False), *model.eos_ids])}


def on_each_api(caller, **asked):
    """The text, the calls and the reason, on which gRPC, HTTP and streamed HTTP must agree."""
    reply = caller.client.generate(ASKED, tools=TOOLS, seed=1, **asked)
    gist = reply.text, [(call.name, call.arguments) for call in reply.tool_calls or ()], reply.finish_reason
    chat, given = caller.openai.chat.completions, {"model": "", "messages": ASKED, "tools": TOOLS, "seed": 1}
    with chat.stream(**given, extra_body=asked) as events:
        list(events)
    for [choice] in (chat.create(**given, extra_body=asked).choices, events.current_completion_snapshot.choices):
        calls = choice.message.tool_calls or ()
        made = [(call.function.name, call.function.arguments) for call in calls]
        assert (choice.message.content or "", made, choice.finish_reason) == gist
        assert all(len(call.id) == 9 and call.type == "function" for call in calls)
    return gist


def test_calls_that_the_model_chooses_to_make_are_parsed_unless_it_is_told_none(caller):
    calls = [("weather", '{"city": "Å"}'), ("weather.alerts", "{}")]
    assert on_each_api(caller, **saying(TWO_CALLS)) == (" Hm.", calls, "tool_calls")
    assert on_each_api(caller, **saying(TWO_CALLS), parallel_tool_calls=False) == (" Hm.", calls[:1], "tool_calls")
    assert on_each_api(caller, **saying(TWO_CALLS), tool_choice="none") == (f" {TWO_CALLS}", [], "stop")
    text, calls, reason = on_each_api(caller, **saying(TWO_CALLS), max_tokens=30)
    assert (text.strip(), calls, reason) == ("Hm.", [], "length")


def test_a_forced_call_keeps_to_its_schema_and_is_streamed_in_parts(caller):
    text, [(name, arguments)], reason = on_each_api(caller, tool_choice=NAMED)
    assert (text, name, reason) == ("", "weather", "tool_calls")
    validate(arguments, WEATHER)
    chunks = [*caller.client.stream(ASKED, tools=TOOLS, tool_choice=NAMED, seed=1)]
    first, *rest = (call for chunk in chunks for call in chunk.tool_calls or ())
    assert first.id and rest and not any(part.id or part.name for part in rest)
    most = chunks[-1].usage.completion_tokens - 9
    _, [(_, cut)], reason = on_each_api(caller, tool_choice=NAMED, max_tokens=most)
    assert reason == "length" and arguments.startswith(cut) and cut != arguments


def test_a_round_trip_gives_the_same_prompt_on_each_api(caller):
    reply = caller.client.generate(ASKED, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=1)
    [call] = reply.tool_calls
    chat = [*ASKED, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Dry."}]
    ids = caller.client.tokenize(chat, tools=TOOLS)
    assert json.loads(caller.http("POST", "/tokenize", {"messages": chat, "tools": TOOLS})[2])["tokens"] == ids
    assert caller.client.detokenize(ids).endswith(f'"id": "{call.id}"}}]<tool {call.id}>Dry.<assistant>')
    last = caller.client.generate(chat, tools=TOOLS, tool_choice="none", guided_choice=["No."])
    assert (last.text, last.usage.prompt_tokens) == ("No.", len(ids))


def test_a_tool_whose_schema_cannot_be_enforced_is_named_if_it_would_have_to_be(caller):
    tools = [*TOOLS, {"type": "function", "function": {"name": "a", "parameters": {"properties": {"b": {"not": {}}}}}}]
    asked = {"model": "", "messages": ASKED, "tools": tools, "max_tokens": 1}
    assert caller.openai.chat.completions.create(**asked).choices
    with pytest.raises(openai.BadRequestError, match=r"tools\[2\].function.parameters .* at #/properties/b"):
        caller.openai.chat.completions.create(**asked, tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="tools need chat messages"):
        caller.openai.completions.create(model="", prompt="a", extra_body={"tools": TOOLS})
