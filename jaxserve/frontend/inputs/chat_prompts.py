"""Turns a chat into a prompt from which no message is missing.

Templates drop or refuse what their authors did not foresee, such as a second system message. So each chat is first
rendered with a mark at the end of every message and in every call. If a mark is missing, the messages are rearranged,
as little as possible, until all are there.
"""

import itertools
import json
import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.parsers.tools.prompts import CALL_LAYOUTS, CallLayout, ToolPrompts
from jaxserve.tokenizer.chat_template import ChatTemplate
from jaxserve.tokenizer.escaping import ESCAPE, Escaper
from jaxserve.tokenizer.roles import SYSTEM_LAYOUTS, developer_as_system
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.requests import Chat, Message
from jaxserve_client.tools import Tool, parsed_arguments

RENDER_CPU_SECONDS = 10  # For one chat. Some templates take a time that grows with the square of its messages.

_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_TRUSTED_ROLES = ("system", "developer", "assistant")  # In all others, special tokens stay text by default.

# A mark is these digits and then seven of its own. No template changes digits.
_MARK = str(10**15 + secrets.randbelow(9 * 10**15))
_MARKS = re.compile(rf"{_MARK}\d{{7}}")


class _Layout(NamedTuple):
    calls: CallLayout
    system: Callable[[Sequence[Message]], list[Message]]
    fills_empty_replies: bool


_LAYOUTS = [_Layout(*each) for each in itertools.product(CALL_LAYOUTS, SYSTEM_LAYOUTS, (False, True))]


class ChatPrompts:
    def __init__(self, template: ChatTemplate, tool_call_parser: str | None) -> None:
        self._template = template
        self.tools = ToolPrompts(template, tool_call_parser)

    def template_text(self) -> str:
        """Returns a text that holds every token that the template writes."""
        return self._template.sources + self.tools.samples()

    def render(self, chat: Chat, options: PromptOptions, escaper: Escaper) -> str:
        deadline = time.thread_time() + RENDER_CPU_SECONDS
        turns = list(chat.messages)
        if options.split_special_tokens is not False:
            turns = [_escaped(turn, escaper, every_role=bool(options.split_special_tokens)) for turn in turns]
            options = replace(options, tools=[_escaped_tool(tool, escaper) for tool in options.tools])
        if not self._template.names_developer:
            turns = developer_as_system(turns)
        try:
            layout = self._choose_layout(turns, options, deadline)
            return self._template.render(self._arrange(turns, options, layout), options, deadline)
        except TimeoutError:
            problem = f"are too many: the chat template takes more than {RENDER_CPU_SECONDS} s for these {len(turns)}"
            raise invalid("messages", problem) from None

    def _choose_layout(self, turns: Sequence[Message], options: PromptOptions, deadline: float) -> _Layout:
        marked, options, places = _with_marks(turns, options)
        odd_roles = {
            f"messages[{index}]": turn.role for index, turn in enumerate(turns) if turn.role not in _STANDARD_ROLES
        }
        tried = []
        refusals = []
        fewest_missing: list[str] = []
        for layout in _layouts_for(turns):
            arranged = self._arrange(marked, options, layout)
            if arranged in tried:
                continue
            tried.append(arranged)
            try:
                shown = set(_MARKS.findall(self._template.render(arranged, options, deadline)))
            except InvalidRequestError as refusal:
                refusals.append(InvalidRequestError(_MARKS.sub("", str(refusal)), refusal.param))
                if time.thread_time() > deadline:
                    break
                continue
            missing = [place for mark, place in places.items() if mark not in shown]
            if not missing:
                return layout
            if place := next((place for place in missing if place in odd_roles), None):  # No layout changes these.
                raise _odd_role(place, odd_roles[place], "the chat template leaves it out")
            fewest_missing = min(fewest_missing or missing, missing, key=len)
        if fewest_missing:
            raise invalid(
                fewest_missing[0], "would be missing from the prompt, because the chat template leaves it out"
            )
        if place := next(iter(odd_roles), None):
            raise _odd_role(place, odd_roles[place], f"the {refusals[0]}")
        raise refusals[0]

    def _arrange(self, turns: Sequence[Message], options: PromptOptions, layout: _Layout) -> list[Message]:
        turns = layout.system(turns)
        if layout.fills_empty_replies:
            turns = [replace(turn, content=" ") if _is_empty_reply(turn) else turn for turn in turns]
        return self.tools.arrange(turns, options.tools, layout.calls)


def _layouts_for(turns: Sequence[Message]) -> list[_Layout]:
    """Leaves out the layouts that could change nothing in this chat."""
    layouts = _LAYOUTS
    if not any(turn.tool_calls or turn.role == "tool" for turn in turns):
        layouts = [layout for layout in layouts if layout.calls == CALL_LAYOUTS[0]]
    if not any(map(_is_empty_reply, turns)):
        layouts = [layout for layout in layouts if not layout.fills_empty_replies]
    return layouts


def _is_empty_reply(turn: Message) -> bool:
    return turn.role == "assistant" and not (turn.content or turn.tool_calls)


def _escaped(turn: Message, escaper: Escaper, *, every_role: bool) -> Message:
    """A call's arguments are escaped in any role, since a model copies users' text into them."""
    calls = []
    for call in turn.tool_calls:
        arguments = parsed_arguments(call.arguments)
        text = escaper.escape(call.arguments) if arguments is None else escaper.escape_json(arguments)
        calls.append(replace(call, id=escaper.escape(call.id), arguments=text))
    if turn.role in _TRUSTED_ROLES and not every_role:
        return replace(turn, tool_calls=calls)
    texts = {field: escaper.escape(text) for field, text in vars(turn).items() if isinstance(text, str)}
    return Message(**texts, tool_calls=calls)


def _escaped_tool(tool: Tool, escaper: Escaper) -> Tool:
    parameters = escaper.escape_json(json.loads(tool.parameters))
    return replace(tool, description=escaper.escape(tool.description), parameters=parameters)


def _with_marks(
    turns: Sequence[Message], options: PromptOptions
) -> tuple[list[Message], PromptOptions, dict[str, str]]:
    """Returns the marked messages and tools, and for each mark the place in the request that it stands for."""
    places: dict[str, str] = {}

    def new_mark(place: str) -> str:
        mark = f"{_MARK}{len(places):07}"
        places[mark] = place
        return mark

    marked = []
    for index, turn in enumerate(turns):
        content = turn.content
        if content.strip():
            content += new_mark(f"messages[{index}]")
        calls = []
        for number, call in enumerate(turn.tool_calls):
            mark = new_mark(f"messages[{index}].tool_calls[{number}]")
            arguments = parsed_arguments(call.arguments)
            text = call.arguments + mark if arguments is None else json.dumps(arguments | {"mark": mark})
            calls.append(replace(call, arguments=text))
        marked.append(replace(turn, content=content, tool_calls=calls))
    if options.tools:
        one_more = replace(options.tools[-1], name=f"tool{new_mark('tools')}")
        options = replace(options, tools=[*options.tools, one_more])
    return marked, options, places


def _odd_role(place: str, role: str, cause: str) -> InvalidRequestError:
    role = role.replace(ESCAPE, "")[:64]
    return invalid(place, f"has the role {role!r}, and {cause}; the usual roles are {', '.join(_STANDARD_ROLES)}")
