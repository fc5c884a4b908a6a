"""Finds out what a chat template does with tools, and writes into the messages whatever it would leave out."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.parsers.tools import registry
from jaxserve.parsers.tools.grammar import Calling
from jaxserve.tokenizer.chat_template import ChatTemplate
from jaxserve.tokenizer.roles import fold_into_user_turns
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import Message, Request
from jaxserve_client.tools import Tool, parsed_arguments

log = logging.getLogger("jaxserve")

# A round trip with a word in each place that no template has by itself.
_SCHEMA = '{"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}'
_TOOL = Tool("probe_tool", "Looks a word up.", _SCHEMA)
_ASKED = Message("user", "probe_question")
_CALLED = Message("assistant", "", tool_calls=[ToolCall("a1b2c3d4e", _TOOL.name, '{"word": "probe_argument"}')])
_ANSWERED = Message("tool", "probe_result", tool_call_id="a1b2c3d4e")


class CallLayout(NamedTuple):
    """The changes to past calls that a template may need before it shows them."""

    text_apart: bool = False  # What an assistant says beside its calls gets a turn of its own.
    one_a_turn: bool = False
    only_objects: bool = False  # Arguments that are no JSON object are put into one.
    as_text: bool = False


# From the least change to the most.
CALL_LAYOUTS = (
    CallLayout(),
    CallLayout(only_objects=True),
    CallLayout(only_objects=True, one_a_turn=True),
    CallLayout(only_objects=True, text_apart=True),
    CallLayout(only_objects=True, one_a_turn=True, text_apart=True),
    CallLayout(as_text=True),
)


class _Shown(NamedTuple):
    tools: bool
    calls: bool
    results: bool
    format: registry.CallFormat | None  # None if the template writes calls in one that is not known.


class ToolPrompts:
    def __init__(self, template: ChatTemplate, family: str | None) -> None:
        self._template, self._family = template, family
        self._shown: dict[bool, _Shown] = {}  # With tools on offer a model may have another template.

    def calling(self, request: Request, *, thinking: bool = False) -> Calling | None:
        choice, tools = request.tool_choice, request.options.tools
        if not tools or choice.mode == "none":
            return None
        shown, forced = self._probe(offering=True), choice.mode == "required"
        if not (shown.format or forced):
            fix = "send required or a tool's name, or start the server with --tool-call-parser"
            raise invalid("tool_choice", f"cannot be auto: the chat template's format of calls is not known; {fix}")
        offered = {index: tool for index, tool in enumerate(tools) if choice.name in ("", tool.name)}
        # A model that was never taught calls does not know when to stop making them.
        several = choice.parallel and not choice.name and (shown.calls or not forced)
        return Calling(shown.format or registry.HERMES, offered, forced, several, bool(request.structure), thinking)

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool], layout: CallLayout) -> list[Message]:
        """Returns messages from which the template shows the tools, the calls and their results."""
        if not (tools or any(turn.tool_calls or turn.role == "tool" for turn in messages)):
            return list(messages)
        shown = self._probe(offering=bool(tools))
        if layout.as_text:
            shown = shown._replace(calls=False, results=False)
        form = shown.format or registry.HERMES
        if layout.one_a_turn or not (form.several or layout.as_text):
            messages = list(_one_call_a_turn(messages))
        turns: list[Message] = []
        for turn in messages:
            if turn.tool_calls and not shown.calls:
                written = f"{turn.content}\n{form.write(turn.tool_calls)}".lstrip()
                turns.append(replace(turn, content=written, tool_calls=()))
            elif turn.role == "tool" and not shown.results:
                turns.append(Message("tool", f"Result of the call:\n{turn.content}"))
            else:
                turns += _as_the_template_takes_it(turn, form, layout)
        if not shown.results:
            turns = fold_into_user_turns(turns, "tool", "\n")
            if messages[-1].role == "tool" and not tools:  # Or the model copies its own call.
                turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\nNow answer in words.")
        if tools and not shown.tools:
            listed = "\n".join(json.dumps(tool.described["function"], ensure_ascii=False) for tool in tools)
            example = form.write([ToolCall("", "NAME", "ARGUMENTS")])
            offer = f"You can call these tools:\n{listed}\nTo call one, write:\n{example}"
            turns[0] = replace(turns[0], content=f"{offer}\n\n{turns[0].content}")
        return turns

    def samples(self) -> str:
        """Returns what the template writes for a chat with a call, with tools on offer and without."""
        return "".join(self._try(_ASKED, _CALLED, _ANSWERED, offering=offering) for offering in (False, True))

    def _try(self, *turns: Message, offering: bool) -> str:
        with contextlib.suppress(InvalidRequestError):
            return self._template.render(turns, PromptOptions(tools=[_TOOL] * offering))
        return ""

    def _probe(self, *, offering: bool) -> _Shown:
        if offering not in self._shown:
            offer = self._try(_ASKED, offering=offering)
            round_trip = self._try(_ASKED, _CALLED, _ANSWERED, offering=offering)
            calls = "probe_argument" in round_trip
            call = round_trip.partition(_ASKED.content)[2].partition("probe_argument")[0]
            form = registry.recognise(call if calls else self._template.source, self._family)
            # A template that knows no calls may still print a turn of any role, which its model has never seen.
            shown = _Shown(_TOOL.name in offer, calls, calls and _ANSWERED.content in round_trip, form)
            self._shown[offering] = shown = shown if form or calls else shown._replace(format=registry.HERMES)
            if offering:
                how = "by the chat template" if shown.tools else "in the first message, since the template has none"
                log.info(
                    "tools are offered %s; the format of calls is %s", how, getattr(shown.format, "family", "unknown")
                )
        return self._shown[offering]


def _as_the_template_takes_it(turn: Message, form: registry.CallFormat, layout: CallLayout) -> Iterator[Message]:
    if turn.role == "tool":
        turn = replace(turn, tool_call_id=form.fitted_id(turn.tool_call_id))
    calls = []
    for call in turn.tool_calls:
        arguments = call.arguments
        if layout.only_objects and parsed_arguments(arguments) is None:
            arguments = json.dumps({"arguments": arguments}, ensure_ascii=False)
        calls.append(replace(call, id=form.fitted_id(call.id), arguments=arguments))
    if layout.text_apart and calls and turn.content.strip():
        yield Message(turn.role, turn.content, turn.name)
        turn = replace(turn, content="")
    yield replace(turn, tool_calls=calls)


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each further call is put before the result that answers it."""
    waiting: dict[str, list[ToolCall]] = {}  # By their ids.
    for turn in messages:
        for call_id in [turn.tool_call_id] if turn.role == "tool" else list(waiting):
            yield from (Message("assistant", "", tool_calls=[call]) for call in waiting.pop(call_id, ()))
        for call in turn.tool_calls[1:]:
            waiting.setdefault(call.id, []).append(call)
        yield replace(turn, tool_calls=turn.tool_calls[:1])
    yield from (Message("assistant", "", tool_calls=[call]) for calls in waiting.values() for call in calls)
