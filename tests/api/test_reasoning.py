"""Reasoning and streamed calls through a whole server: in the SDK, in chat completions and in `jaxserve chat`."""

import json
import os
import pty
import subprocess
from dataclasses import replace

import grpc
import openai
import pytest

from jaxserve import InvalidRequestError
from jaxserve_client import wire
from jaxserve_client.replies import join, join_calls
from jaxserve_client.requests import checked_chat, checked_request
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.agents import ANSWER, ARGUMENTS, CITY, KEY, THOUGHT
from tests.support.servers import JAXSERVE

TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "other")]


def user(text):
    return [{"role": "user", "content": text}]


def on_each_api(server, messages, **asked):
    """Returns the SDK's reply, with which chat completions must agree, streamed and not."""
    reply = server.client.generate(messages, **asked)
    calls = [(call.name, call.arguments) for call in reply.tool_calls or ()]
    chat = server.openai.chat.completions
    with chat.stream(
        model="agent", messages=messages, stream_options={"include_usage": True}, extra_body=asked
    ) as events:
        list(events)
    for completion in (
        chat.create(model="agent", messages=messages, extra_body=asked),
        events.current_completion_snapshot,
    ):
        [choice] = completion.choices
        message = choice.message.model_dump()
        assert (message.get("reasoning") or "") == (message.get("reasoning_content") or "") == reply.reasoning
        assert (message["content"] or "", choice.finish_reason) == (reply.text, reply.finish_reason)
        assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()] == calls
        assert completion.usage.completion_tokens_details.reasoning_tokens == reply.usage.reasoning_tokens
    return reply


def test_a_round_trip_has_its_reasoning_apart_and_gives_it_back_to_the_template(agent_server):
    reply = on_each_api(agent_server, user("@@ask@@"), tools=TOOLS)
    [call] = reply.tool_calls
    assert (reply.reasoning, reply.text, call.name, call.arguments) == (THOUGHT, "", "weather", ARGUMENTS)
    assert (reply.finish_reason, reply.usage.reasoning_tokens) == ("tool_calls", 4)

    message = agent_server.openai.chat.completions.create(model="agent", messages=user("@@ask@@"), tools=TOOLS)
    result = {"role": "tool", "tool_call_id": call.id, "content": "@@answer@@"}
    for sent_back in (reply.message, message.choices[0].message.model_dump()):
        chat = [*user("@@ask@@"), sent_back, result]
        prompt = agent_server.client.detokenize(agent_server.client.tokenize(chat, tools=TOOLS))
        assert f"<think>{THOUGHT}</think><tool_call>" in prompt
        last = on_each_api(agent_server, chat, tools=TOOLS)
        assert (last.reasoning, last.text, last.finish_reason) == ("It is dry.", ANSWER, "stop")


@pytest.mark.parametrize("num_received", [2, 11])
def test_a_stream_is_resumed_in_its_reasoning_or_in_a_call(agent_server, num_received):
    whole = agent_server.client.generate(user("@@ask@@"), tools=TOOLS, thinking_token_budget=3)
    before = agent_server.client.generate(
        user("@@ask@@"), tools=TOOLS, thinking_token_budget=3, max_tokens=num_received
    )
    request = checked_request([checked_chat(user("@@ask@@"))], {"tools": TOOLS, "thinking_token_budget": 3})
    with grpc.insecure_channel(agent_server.address) as channel:
        message = wire.encode_request(replace(request, resume=[before.token_ids]))
        responses = InferenceServiceStub(channel).Generate(message, metadata=[("authorization", f"Bearer {KEY}")])
        after = join([wire.decode_chunk(response) for response in responses])
    [call] = join_calls([*(before.tool_calls or ()), *after.tool_calls])
    assert (before.reasoning + after.reasoning, call.arguments) == (whole.reasoning, ARGUMENTS)
    assert after.usage.reasoning_tokens == 3


def test_stop_strings_match_only_in_the_answer(agent_server):
    assert on_each_api(agent_server, user("@@ask@@"), tools=TOOLS, stop=["STOP", "rhus"]).finish_reason == "tool_calls"
    reply = on_each_api(agent_server, user("@@answer@@"), stop=[" STOP", "dry"])
    assert (reply.reasoning, reply.text, reply.stop_reason) == ("It is dry.", "No rain", " STOP")


def test_reasoning_can_be_hidden_and_is_counted_all_the_same(agent_server):
    reply = on_each_api(agent_server, user("@@ask@@"), tools=TOOLS, include_reasoning=False)
    assert (reply.reasoning, reply.text, reply.usage.reasoning_tokens) == ("", "", 4)


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "I need the sky"), (4, THOUGHT), (-1, THOUGHT)])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_budget_closes_the_reasoning_and_the_model_goes_on_to_its_call(agent_server, budget, thought, tool_choice):
    asked = {"tools": TOOLS, "tool_choice": tool_choice, "thinking_token_budget": budget, "temperature": 0}
    reply = on_each_api(agent_server, user("@@ask@@"), **asked)
    assert (reply.reasoning, reply.tool_calls[0].arguments) == (thought, ARGUMENTS)
    assert reply.usage.reasoning_tokens == (4 if budget < 0 else budget)


def test_a_schema_lets_the_model_think_first(agent_server):
    reply = on_each_api(agent_server, user("@@ask@@"), guided_json={"enum": [[1]]}, temperature=0)
    assert (reply.reasoning, json.loads(reply.text)) == (THOUGHT, [1])


def test_a_call_that_is_cut_off_is_incomplete_and_says_so(agent_server):
    reply = on_each_api(agent_server, user("@@ask@@"), tools=TOOLS, max_tokens=13)
    assert (reply.tool_calls[0].arguments, reply.finish_reason) == ('{"city": "Å\\n', "length")


def test_a_tool_that_is_not_allowed_is_not_called(agent_server):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    reply = on_each_api(agent_server, user("@@ask@@"), tools=TOOLS, tool_choice=choice, max_tokens=40, temperature=0)
    assert [call.name for call in reply.tool_calls] == ["other"]
    with pytest.raises(openai.BadRequestError, match="names other, which is not among the tools"):
        agent_server.openai.chat.completions.create(model="", messages=user("a"), tools=TOOLS[:1], tool_choice=choice)


@pytest.mark.parametrize(
    ("asked", "ending"),
    [
        ({}, "assistant plain\n"),
        ({"reasoning_effort": "low"}, "assistant plainlow\n"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"style": "own"}}, "assistant ownnone\n<think></think>"),
    ],
)
def test_the_servers_defaults_and_the_effort_reach_the_template(agent_server, asked, ending):
    assert agent_server.client.detokenize(agent_server.client.tokenize(user("a"), **asked)).endswith(ending)


def test_a_raw_prompts_reply_is_not_split(agent_server):
    reply = agent_server.client.generate("@@answer@@")
    assert (reply.reasoning, reply.text) == ("", f"<think>\nIt is dry.\n</think>\n\n{ANSWER}")
    with pytest.raises(InvalidRequestError, match="thinking_token_budget needs chat messages"):
        agent_server.client.generate("@@answer@@", thinking_token_budget=1)


def test_the_chat_command_dims_reasoning_and_keeps_it_out_of_a_pipe(agent_server):
    terminal, device = pty.openpty()
    command = [*JAXSERVE, "chat", "@@answer@@", "--server", agent_server.address, "--api-key", KEY]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=device, text=True, env=os.environ | {"NO_COLOR": ""})
    os.close(device)
    with open(terminal, "rb", buffering=0) as screen:
        shown = screen.read(4096).decode()
    assert done.stdout == f"{ANSWER}\n"
    assert shown.replace("\x1b[0m\x1b[2m", "").strip() == "\x1b[2mIt is dry.\x1b[0m"
