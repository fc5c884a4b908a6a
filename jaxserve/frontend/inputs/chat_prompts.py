"""Renders a chat as a prompt from which no message is missing.

Chat templates drop or refuse what their authors did not foresee, such as a second system message. So each chat is first
rendered with a sentinel at the end of every message and in every tool call. If a sentinel is missing from the result,
the messages are rearranged, as little as possible, until all of them appear.
"""

import itertools
import json
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.parsers.reasoning import HARMONY, detect_format
from jaxserve.parsers.tools.plain_schemas import filled_tool
from jaxserve.parsers.tools.prompts import CALL_LAYOUTS, CallLayout, ToolPrompts, has_calls_or_results
from jaxserve.tokenizer.chat_template import ChatTemplate, by_distance
from jaxserve.tokenizer.escaping import ESCAPE, Escaper
from jaxserve.tokenizer.roles import SYSTEM_LAYOUTS, SystemLayout, developer_as_system
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.requests import Chat, Message
from jaxserve_client.tools import Tool, parsed_arguments

RENDER_CPU_SECONDS = 10  # The limit for one chat. Some templates take time quadratic in the number of messages.

_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
_TRUSTED_ROLES = ("system", "developer", "assistant")  # In all other roles, special tokens stay text by default.

# A sentinel is these random digits, and then a serial number of seven digits. No template changes digits.
_SENTINEL_PREFIX = str(10**15 + secrets.randbelow(9 * 10**15))
_SENTINEL_PATTERN = re.compile(rf"{_SENTINEL_PREFIX}\d{{7}}")


class _ChatLayout(NamedTuple):
    """One way to rearrange a chat's messages for a template."""

    calls: CallLayout
    system: SystemLayout
    fills_empty_replies: bool
    fills_tools: bool  # Tools get what they were sent without, if the template needs it.


class ChatPrompts:
    """Renders chats with one model's chat template."""

    def __init__(
        self, template: ChatTemplate, tool_call_parser: str | None, reasoning_parser: str | None = None
    ) -> None:
        self._template = template
        self.reasoning = detect_format(template.all_sources, reasoning_parser)
        # Harmony's calls and its reasoning can only be read together.
        self.tools = ToolPrompts(template, "openai" if self.reasoning is HARMONY else tool_call_parser)

    @property
    def stop_tokens(self) -> Sequence[str]:
        """The special tokens with which the model ends its calls."""
        return self.tools.format.stop_tokens if self.tools.format else ()

    def describe(self) -> str:
        """Says, for the log, what was detected."""
        if self.reasoning is None:
            return self.tools.describe()
        return f"{self.tools.describe()}; reasoning starts with {self.reasoning.start}"

    def template_text(self) -> str:
        """Returns a text that holds every token that the template writes."""
        return self._template.all_sources + self.tools.sample_prompts()

    def render(self, chat: Chat, options: PromptOptions, escaper: Escaper) -> str:
        """Returns the prompt's text, with the control tokens in untrusted text escaped."""
        deadline = time.thread_time() + RENDER_CPU_SECONDS
        messages = list(chat.messages)
        if options.split_special_tokens is not False:
            every_role = bool(options.split_special_tokens)
            messages = [_escape_message(message, escaper, every_role=every_role) for message in messages]
            options = replace(options, tools=[_escape_tool(tool, escaper) for tool in options.tools])
        if not self._template.knows_developer_role:
            messages = developer_as_system(messages)
        messages, tools = self.tools.adapt(messages, options.tools)
        options = replace(options, tools=tools)
        if self.reasoning and self.reasoning.efforts and options.reasoning_effort:
            nearest = by_distance(options.reasoning_effort, self.reasoning.efforts)[0]
            options = replace(options, reasoning_effort=nearest)
        try:
            layout = self._choose_layout(messages, options, deadline)
            text = self._template.render(*self._arrange(messages, options, layout), deadline)
        except TimeoutError:
            limit = f"more than {RENDER_CPU_SECONDS} s for these {len(messages)}"
            raise invalid("messages", f"are too many: the chat template takes {limit}") from None
        if self.tools.format and self.tools.format.extra_turn_end:
            return self.tools.format.extra_turn_end.sub("", text)
        return text

    def _choose_layout(self, messages: Sequence[Message], options: PromptOptions, deadline: float) -> _ChatLayout:
        """Returns the first layout with which the template shows everything, or raises InvalidRequestError."""
        marked_messages, options, field_by_sentinel = _add_sentinels(messages, options)
        unusual_roles = {
            f"messages[{index}]": message.role
            for index, message in enumerate(messages)
            if message.role not in _STANDARD_ROLES
        }
        tried = []
        template_errors = []
        fewest_missing: list[str] = []
        for layout in _candidate_layouts(messages, options.tools):
            arranged = self._arrange(marked_messages, options, layout)
            if arranged in tried:
                continue
            tried.append(arranged)
            try:
                text = self._template.render(*arranged, deadline)
            except InvalidRequestError as error:
                without_sentinels = _SENTINEL_PATTERN.sub("", str(error))
                template_errors.append(InvalidRequestError(without_sentinels, error.param))
                if time.thread_time() > deadline:
                    break
                continue

            shown = set(_SENTINEL_PATTERN.findall(text))
            missing = [field for sentinel, field in field_by_sentinel.items() if sentinel not in shown]
            if not missing:
                return layout
            for field in missing:
                if field in unusual_roles:  # No layout changes such a message.
                    raise _role_error(field, unusual_roles[field], "the chat template leaves it out")
            if not fewest_missing or len(missing) < len(fewest_missing):
                fewest_missing = missing

        if fewest_missing:
            problem = "would be missing from the prompt, because the chat template leaves it out"
            raise invalid(fewest_missing[0], problem)
        if unusual_roles:
            field = next(iter(unusual_roles))
            raise _role_error(field, unusual_roles[field], f"the {template_errors[0]}")
        raise template_errors[0]

    def _arrange(
        self, messages: Sequence[Message], options: PromptOptions, layout: _ChatLayout
    ) -> tuple[list[Message], PromptOptions]:
        messages = layout.system(messages)
        if layout.fills_empty_replies:
            messages = [_fill_if_empty_reply(message) for message in messages]
        if layout.fills_tools:
            options = replace(options, tools=list(map(filled_tool, options.tools)))
        return self.tools.arrange(messages, options.tools, layout.calls), options


def _candidate_layouts(messages: Sequence[Message], tools: Sequence[Tool]) -> list[_ChatLayout]:
    """Returns the layouts that could make a difference to this chat, from the least change to the most."""
    call_layouts = CALL_LAYOUTS if has_calls_or_results(messages) else CALL_LAYOUTS[:1]
    fill_options = [False]
    if any(map(_is_empty_reply, messages)):
        fill_options.append(True)
    tool_options = [False]
    if tools:
        tool_options.append(True)
    combinations = itertools.product(call_layouts, SYSTEM_LAYOUTS, fill_options, tool_options)
    return [_ChatLayout(*combination) for combination in combinations]


def _is_empty_reply(message: Message) -> bool:
    return message.role == "assistant" and not (message.content or message.tool_calls)


def _fill_if_empty_reply(message: Message) -> Message:
    return replace(message, content=" ") if _is_empty_reply(message) else message


def _escape_message(message: Message, escaper: Escaper, *, every_role: bool) -> Message:
    """Escapes an untrusted message. Tool calls are escaped in any role, since a model copies users' text into them."""
    calls = []
    for call in message.tool_calls:
        parsed = parsed_arguments(call.arguments)
        arguments = escaper.escape(call.arguments) if parsed is None else escaper.escape_json(parsed)
        calls.append(replace(call, id=escaper.escape(call.id), arguments=arguments))
    if message.role in _TRUSTED_ROLES and not every_role:
        return replace(message, tool_calls=calls)
    texts = {field: escaper.escape(value) for field, value in vars(message).items() if isinstance(value, str)}
    return Message(**texts, tool_calls=calls)


def _escape_tool(tool: Tool, escaper: Escaper) -> Tool:
    description = tool.description and escaper.escape(tool.description)
    parameters = tool.parameters and escaper.escape_json(json.loads(tool.parameters))
    return replace(tool, description=description, parameters=parameters)


def _add_sentinels(
    messages: Sequence[Message], options: PromptOptions
) -> tuple[list[Message], PromptOptions, dict[str, str]]:
    """Returns the messages and options with sentinels, and the request field that each sentinel stands for."""
    field_by_sentinel: dict[str, str] = {}

    def new_sentinel(field: str) -> str:
        sentinel = f"{_SENTINEL_PREFIX}{len(field_by_sentinel):07}"
        field_by_sentinel[sentinel] = field
        return sentinel

    marked_messages = []
    for index, message in enumerate(messages):
        content = message.content
        if content.strip():
            content += new_sentinel(f"messages[{index}]")
        calls = []
        for call_index, call in enumerate(message.tool_calls):
            sentinel = new_sentinel(f"messages[{index}].tool_calls[{call_index}]")
            parsed = parsed_arguments(call.arguments)
            arguments = call.arguments + sentinel if parsed is None else json.dumps(parsed | {"mark": sentinel})
            calls.append(replace(call, arguments=arguments))
        marked_messages.append(replace(message, content=content, tool_calls=calls))
    if options.tools:
        extra_tool = replace(options.tools[-1], name="tool" + new_sentinel("tools"))
        options = replace(options, tools=[*options.tools, extra_tool])
    return marked_messages, options, field_by_sentinel


def _role_error(field: str, role: str, cause: str) -> InvalidRequestError:
    role = role.replace(ESCAPE, "")[:64]
    usual_roles = ", ".join(_STANDARD_ROLES)
    return invalid(field, f"has the role {role!r}, and {cause}; the usual roles are {usual_roles}")
