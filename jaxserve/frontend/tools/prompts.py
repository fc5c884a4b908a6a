"""Finds out what a chat template does with tools, and writes into the messages whatever it would leave out."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.frontend.chat_template import ChatTemplate
from jaxserve.frontend.tools import formats
from jaxserve.frontend.tools.calling import Calling
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import Chat, Message, Request
from jaxserve_client.tools import Tool

log = logging.getLogger("jaxserve")

# A round trip with a word in each place that no template has by itself.
_SCHEMA = '{"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}'
_TOOL = Tool("probe_tool", "Looks a word up.", _SCHEMA)
_ASKED = Message("user", "probe_question")
_CALLED = Message("assistant", "", tool_calls=[ToolCall("a1b2c3d4e", _TOOL.name, '{"word": "probe_argument"}')])
_ANSWERED = Message("tool", "probe_result", tool_call_id="a1b2c3d4e")


class _Shown(NamedTuple):
    tools: bool
    calls: bool
    results: bool
    format: formats.CallFormat | None  # None if the template writes calls in one that is not known.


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
        return Calling(shown.format or formats.HERMES, offered, forced, several, bool(request.structure), thinking)

    def render(self, chat: Chat, options: PromptOptions) -> str:
        if not (options.tools or any(turn.tool_calls or turn.role == "tool" for turn in chat.messages)):
            return self._template.render(chat, options)
        shown = self._probe(offering=bool(options.tools))
        form, turns = shown.format or formats.HERMES, list[Message]()
        for turn in chat.messages if form.several else _one_call_a_turn(chat.messages):
            if turn.tool_calls and not shown.calls:
                turns.append(Message(turn.role, f"{turn.content}\n{form.write(turn.tool_calls)}".lstrip(), turn.name))
            elif turn.role == "tool" and not shown.results:  # Results are one turn, since roles may have to alternate.
                earlier = turns.pop().content + "\n" if turns and turns[-1].role == "user" else ""
                turns.append(Message("user", f"{earlier}Result of the call:\n{turn.content}"))
            else:
                calls = [replace(call, id=form.fitted_id(call.id)) for call in turn.tool_calls]
                answered = form.fitted_id(turn.tool_call_id) if turn.role == "tool" else turn.tool_call_id
                turns.append(replace(turn, tool_calls=calls, tool_call_id=answered))
        if chat.messages[-1].role == "tool" and not (shown.results or options.tools):  # Or it copies its own call.
            turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\nNow answer in words.")
        if options.tools and not shown.tools:
            listed = "\n".join(json.dumps(tool.described["function"], ensure_ascii=False) for tool in options.tools)
            example = form.write([ToolCall("", "NAME", "ARGUMENTS")])
            offer = f"You can call these tools:\n{listed}\nTo call one, write:\n{example}"
            turns[0] = replace(turns[0], content=f"{offer}\n\n{turns[0].content}")
        return self._template.render(Chat(turns), options)

    def _probe(self, *, offering: bool) -> _Shown:
        def render(*turns: Message) -> str:
            with contextlib.suppress(InvalidRequestError):
                return self._template.render(Chat(turns), PromptOptions(tools=[_TOOL] * offering))
            return ""

        if offering not in self._shown:
            offer, round_trip = render(_ASKED), render(_ASKED, _CALLED, _ANSWERED)
            calls = "probe_argument" in round_trip
            call = round_trip.partition(_ASKED.content)[2].partition("probe_argument")[0]
            form = formats.recognise(call if calls else self._template.source, self._family)
            # A template that knows no calls may still print a turn of any role, which its model has never seen.
            shown = _Shown(_TOOL.name in offer, calls, calls and _ANSWERED.content in round_trip, form)
            self._shown[offering] = shown = shown if form or calls else shown._replace(format=formats.HERMES)
            if offering:
                how = "by the chat template" if shown.tools else "in the first message, since the template has none"
                log.info(
                    "tools are offered %s; the format of calls is %s", how, getattr(shown.format, "family", "unknown")
                )
        return self._shown[offering]


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each further call is put before the result that answers it."""
    waiting: list[ToolCall] = []
    for turn in messages:
        due = [call for call in waiting if turn.role != "tool" or call.id == turn.tool_call_id]
        waiting = [call for call in waiting if call not in due] + [*turn.tool_calls[1:]]
        yield from (Message("assistant", "", tool_calls=[call]) for call in due)
        yield replace(turn, tool_calls=turn.tool_calls[:1])
    yield from (Message("assistant", "", tool_calls=[call]) for call in waiting)
