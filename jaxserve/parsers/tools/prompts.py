"""Adapts a chat with tools to its template, and writes into the messages whatever that would leave out."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.parsers.tools import hermes
from jaxserve.parsers.tools.call_format import CallFormat, ToolCallSettings
from jaxserve.parsers.tools.plain_schemas import with_plain_schema
from jaxserve.parsers.tools.registry import FALLBACK_FORMAT
from jaxserve.parsers.tools.template_support import TemplateSupport, probe_template, sample_prompts
from jaxserve.tokenizer.chat_template import ChatTemplate
from jaxserve.tokenizer.roles import fold_into_user_messages
from jaxserve_client.checks import invalid
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import CheckedRequest, Message
from jaxserve_client.tools import Tool, parsed_arguments


class CallLayout(NamedTuple):
    """The changes to a chat's earlier tool calls that a template may need before it shows them."""

    separate_text: bool = False  # What the assistant says beside its calls gets a message of its own.
    one_call_per_message: bool = False
    wrap_arguments: bool = False  # Arguments that are not a JSON object are put into one.
    as_text: bool = False  # Calls and results are written as ordinary text.


# These go from the least change to the most.
CALL_LAYOUTS = (
    CallLayout(),
    CallLayout(wrap_arguments=True),
    CallLayout(wrap_arguments=True, one_call_per_message=True),
    CallLayout(wrap_arguments=True, separate_text=True),
    CallLayout(wrap_arguments=True, one_call_per_message=True, separate_text=True),
    CallLayout(as_text=True),
)


class ToolPrompts:
    """Adapts chats with tools to one chat template."""

    def __init__(self, template: ChatTemplate, tool_call_parser: str | None) -> None:
        self._template = template
        self._tool_call_parser = tool_call_parser
        # This is keyed by whether tools are offered, because a model may have a second template for that case.
        self._support: dict[bool, TemplateSupport] = {}

    def call_settings(self, request: CheckedRequest) -> ToolCallSettings | None:
        """Returns which tool calls the reply may or must make, or None if it makes none."""
        tool_choice = request.tool_choice
        tools = request.options.tools
        if not tools or tool_choice.mode == "none":
            return None
        support = self._template_support(with_tools=True)
        forced = tool_choice.mode == "required"
        if support.format is None and not forced:
            fix = "send required or a tool's name, or start the server with --tool-call-parser"
            raise invalid("tool_choice", f"cannot be auto: the chat template's format of calls is not known; {fix}")

        parallel = tool_choice.parallel and not tool_choice.name
        if forced and not support.shows_calls:
            parallel = False  # A model that was never trained on calls does not know when to stop making them.
        names = set(tool_choice.names)
        allowed = {index: tool for index, tool in enumerate(tools) if tool.name in names or not names}
        return ToolCallSettings(
            format=support.format or FALLBACK_FORMAT,
            tools=allowed,
            forced=forced,
            parallel=parallel,
            restricted=len(allowed) < len(tools),
        )

    @property
    def format(self) -> CallFormat | None:
        """The format of the model's calls, if it is known."""
        return self._template_support(with_tools=True).format

    def adapt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Tool]]:
        """Makes the changes that the template needs in any layout."""
        if not tools and not has_calls_or_results(messages):
            return list(messages), []
        support = self._template_support(with_tools=bool(tools))
        if support.text_is_reasoning:
            messages = list(map(_text_as_reasoning, messages))
        if support.shows_tools and not support.shows_references:
            tools = list(map(with_plain_schema, tools))
        return list(messages), list(tools)

    def arrange(self, messages: Sequence[Message], tools: Sequence[Tool], layout: CallLayout) -> list[Message]:
        """Returns messages from which the template shows the tools, the calls and their results."""
        if not tools and not has_calls_or_results(messages):
            return list(messages)
        support = self._template_support(with_tools=bool(tools))
        if layout.as_text:
            support = support._replace(shows_calls=False, shows_results=False)
        call_format = support.format or FALLBACK_FORMAT
        if support.misplaces_text:
            layout = layout._replace(separate_text=True)
        allows_parallel_calls = call_format.parallel_calls or layout.as_text
        if layout.one_call_per_message or not allows_parallel_calls:
            messages = list(_split_parallel_calls(messages))

        arranged: list[Message] = []
        tool_names: dict[str, str] = {}  # By call id.
        for message in messages:
            tool_names.update((call.id, call.name) for call in message.tool_calls)
            if message.tool_calls and not support.shows_calls:
                content = f"{message.content}\n{call_format.write(message.tool_calls)}".lstrip()
                arranged.append(replace(message, content=content, tool_calls=()))
            elif message.role == "tool" and not support.shows_results:
                text = f"Result of the call:\n{message.content}"
                if support.shows_tools and call_format is hermes.HERMES:
                    text = hermes.write_result(tool_names.get(message.tool_call_id, message.name), message.content)
                arranged.append(Message("tool", text))
            else:
                arranged += _adapt_message(message, call_format, layout)

        if not support.shows_results:
            arranged = fold_into_user_messages(arranged, "tool", "\n")
            if messages[-1].role == "tool" and not tools:  # Without this, the model repeats its own call.
                arranged[-1] = replace(arranged[-1], content=f"{arranged[-1].content}\nNow answer in words.")
        if tools and not support.shows_tools:
            instructions = _describe_tools(tools, call_format)
            arranged[0] = replace(arranged[0], content=f"{instructions}\n\n{arranged[0].content}")
        return arranged

    def describe(self) -> str:
        """Says, for the log, how tools reach the model."""
        support = self._template_support(with_tools=True)
        how = "by the chat template" if support.shows_tools else "in the first message, since the template has none"
        family = support.format.family if support.format else "unknown"
        return f"tools are offered {how}; the format of calls is {family}"

    def sample_prompts(self) -> str:
        """Returns a text with the tokens that a prompt with tools may have."""
        support = self._template_support(with_tools=True)
        has_tagged_results = support.shows_tools and not support.shows_results
        return sample_prompts(self._template) + (hermes.write_result("", "") if has_tagged_results else "")

    def _template_support(self, *, with_tools: bool) -> TemplateSupport:
        if with_tools not in self._support:
            self._support[with_tools] = probe_template(self._template, self._tool_call_parser, with_tools=with_tools)
        return self._support[with_tools]


def has_calls_or_results(messages: Sequence[Message]) -> bool:
    return any(message.tool_calls or message.role == "tool" for message in messages)


def _text_as_reasoning(message: Message) -> Message:
    if not (message.tool_calls and message.content):
        return message
    return replace(message, content="", reasoning=f"{message.reasoning}\n{message.content}".lstrip("\n"))


def _describe_tools(tools: Sequence[Tool], call_format: CallFormat) -> str:
    """Returns instructions that offer the tools, for a template that does not."""
    definitions = "\n".join(json.dumps(tool.as_dict()["function"], ensure_ascii=False) for tool in tools)
    example = call_format.write([ToolCall("", "NAME", "ARGUMENTS")])
    return f"You can call these tools:\n{definitions}\nTo call one, write:\n{example}"


def _adapt_message(message: Message, call_format: CallFormat, layout: CallLayout) -> Iterator[Message]:
    """Yields the message, or two in its place, with ids and arguments that the template accepts."""
    if message.role == "tool":
        message = replace(message, tool_call_id=call_format.convert_id(message.tool_call_id))
    calls = []
    for call in message.tool_calls:
        arguments = call.arguments
        if layout.wrap_arguments and parsed_arguments(arguments) is None:
            arguments = json.dumps({"arguments": arguments}, ensure_ascii=False)
        calls.append(replace(call, id=call_format.convert_id(call.id), arguments=arguments))
    if layout.separate_text and calls and message.content.strip():
        yield Message(message.role, message.content, message.name)
        message = replace(message, content="")
    yield replace(message, tool_calls=calls)


def _split_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Yields messages with one call each. Every call after a message's first is moved to just before its result."""
    deferred: dict[str, list[ToolCall]] = {}  # By call id.

    def release(call_ids: list[str]) -> Iterator[Message]:
        for call_id in call_ids:
            for call in deferred.pop(call_id, ()):
                yield Message("assistant", "", tool_calls=[call])

    for message in messages:
        if message.role == "tool":
            yield from release([message.tool_call_id])
        else:  # The calls that are still deferred got no result.
            yield from release(list(deferred))
        for call in message.tool_calls[1:]:
            deferred.setdefault(call.id, []).append(call)
        yield replace(message, tool_calls=message.tool_calls[:1])
    yield from release(list(deferred))
