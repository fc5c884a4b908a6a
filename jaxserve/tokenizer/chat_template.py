"""Renders chat messages with a model's Jinja template, in a sandbox, as transformers does."""

import contextlib
import json
import math
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from jaxserve.errors import StartupError
from jaxserve.tokenizer.escaping import ESCAPE
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import REASONING_EFFORTS, PromptOptions
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import Message
from jaxserve_client.tools import parsed_arguments


class ChatTemplate:
    """A model's compiled chat template."""

    def __init__(
        self,
        source: str,
        named_tokens: Mapping[str, str],
        tool_use_source: str | None = None,
        default_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`tool_use_source` is a second template that some models have, for requests that offer tools.

        `default_kwargs` are variables for the template, which a request's own override.
        """
        self._default_kwargs = default_kwargs or {}
        self._efforts: dict[str, str] = {}  # For each `reasoning_effort` that has come, the one that the template gets.
        self.source_for_tools = tool_use_source or source
        self.all_sources = f"{source}\n{tool_use_source or ''}"
        self.knows_developer_role = re.search(r"""["']developer["']""", self.all_sources) is not None

        sandbox = _make_sandbox(named_tokens)
        try:
            self._default = sandbox.from_string(source)
            self._for_tools = sandbox.from_string(tool_use_source) if tool_use_source else self._default
        except jinja2.TemplateSyntaxError as error:
            problem = f"the chat template has a mistake on line {error.lineno}: {error.message}"
            raise StartupError(problem, "a corrected one, with --chat-template") from None

        # Most templates read a message's reasoning from one of its keys, and some from a part of its content.
        self._reasoning_as_part = not self._shows_reasoning(as_part=False) and self._shows_reasoning(as_part=True)

    def render(self, messages: Sequence[Message], options: PromptOptions, deadline: float = math.inf) -> str:
        """Renders the messages as they are. Raises TimeoutError once `time.thread_time()` passes the deadline."""
        if options.reasoning_effort:
            options = self._with_effort(options, options.reasoning_effort)
        if not options.continue_final_message:
            return self._render(messages, options, deadline, self._reasoning_as_part)

        # The sentinel shows where the last message ends, and the space after it shows whether the template trims it.
        sentinel = uuid.uuid4().hex
        last = replace(messages[-1], content=f"{messages[-1].content}{sentinel} ")
        text = self._render([*messages[:-1], last], options, deadline, self._reasoning_as_part)
        if sentinel not in text:
            raise invalid("continue_final_message", "cannot work, because the chat template drops the last message")
        before, _, after = text.rpartition(sentinel)
        return before if after.startswith(" ") else before.rstrip()

    def _render(
        self, messages: Sequence[Message], options: PromptOptions, deadline: float, reasoning_as_part: bool
    ) -> str:
        message_dicts = [_message_dict(message, reasoning_as_part=reasoning_as_part) for message in messages]
        template = self._for_tools if options.tools else self._default
        pieces = []
        timed_out = False
        try:
            for piece in template.generate(_template_variables(options, self._default_kwargs), messages=message_dicts):
                pieces.append(piece)
                timed_out = time.thread_time() > deadline
                if timed_out:
                    break
        except Exception as error:  # A template is a program, and may fail in any way on these messages.
            reason = str(error).replace(ESCAPE, "")
            raise invalid("messages", f"were refused by the chat template: {reason}") from None
        if timed_out:
            raise TimeoutError
        return "".join(pieces)

    def _with_effort(self, options: PromptOptions, effort: str) -> PromptOptions:
        """Adds the variables that a `reasoning_effort` stands for, unless the request gives them itself."""
        if effort not in self._efforts:
            self._efforts[effort] = self._nearest_accepted_effort(effort)
        variables = {"reasoning_effort": self._efforts[effort], "enable_thinking": effort != "none"}
        return replace(options, chat_template_kwargs=variables | dict(options.chat_template_kwargs or {}))

    def _nearest_accepted_effort(self, effort: str) -> str:
        """Some templates refuse all but a few efforts, and an agent sends its own to every model."""
        for candidate in (effort, *by_distance(effort, REASONING_EFFORTS[1:])):
            variables = {"reasoning_effort": candidate, "enable_thinking": effort != "none"}
            probe = PromptOptions(chat_template_kwargs=variables)
            with contextlib.suppress(InvalidRequestError):
                self._render([Message("user", "probe_question")], probe, math.inf, reasoning_as_part=False)
                return candidate
        return effort

    def _shows_reasoning(self, *, as_part: bool) -> bool:
        """Probes whether the template shows reasoning that is passed in this way, beside an answer or a tool call."""
        question = Message("user", "probe_question")
        answer = Message("assistant", "probe_answer", reasoning="probe_reasoning")
        call = Message("assistant", "", tool_calls=[ToolCall("a1b2c3d4e", "probe", "{}")], reasoning="probe_reasoning")
        for reply in (answer, call):
            try:
                text = self._render([question, reply], PromptOptions(), math.inf, as_part)
            except InvalidRequestError:
                continue
            # A template that expects a string prints the list of parts as it is, which does not count.
            printed_raw_parts = as_part and re.search(r"""thinking["']:""", text)
            if "probe_reasoning" in text and not printed_raw_parts:
                return True
        return False


def by_distance(effort: str, levels: Sequence[str]) -> list[str]:
    """Sorts levels of `reasoning_effort` by how far they are from this one."""
    return sorted(levels, key=lambda level: abs(REASONING_EFFORTS.index(level) - REASONING_EFFORTS.index(effort)))


def read_template_source(value: str) -> str:
    """Returns the template that --chat-template gives. The value is a file's path, or the template itself."""
    path = os.path.expanduser(value)
    looks_like_jinja = "{{" in value or "{%" in value
    if looks_like_jinja and not os.path.isfile(path):
        return value
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = f"--chat-template {value} cannot be read: {error}"
        raise StartupError(problem, "a Jinja file in UTF-8, or the template itself") from None


def _message_dict(message: Message, *, reasoning_as_part: bool) -> dict[str, Any]:
    """Returns a message as templates expect it: with no empty keys, and with each call's arguments as an object."""
    fields: dict[str, Any] = {key: value for key, value in vars(message).items() if value or key == "content"}
    if message.reasoning and reasoning_as_part:
        fields["content"] = [
            {"type": "thinking", "thinking": message.reasoning},
            {"type": "text", "text": message.content},
        ]
    elif message.reasoning:
        fields["reasoning_content"] = message.reasoning
        fields["thinking"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [call.as_dict() for call in message.tool_calls]
        for call in fields["tool_calls"]:
            arguments = parsed_arguments(call["function"]["arguments"])
            if arguments is not None:
                call["function"]["arguments"] = arguments
    return fields


def _template_variables(options: PromptOptions, default_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    variables: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": True}
    variables |= default_kwargs
    variables |= options.chat_template_kwargs or {}
    if options.tools:
        variables["tools"] = [tool.as_dict() for tool in options.tools]
    if options.add_generation_prompt is not None or options.continue_final_message:
        variables["add_generation_prompt"] = bool(options.add_generation_prompt)
    return variables


def _make_sandbox(named_tokens: Mapping[str, str]) -> jinja2.Environment:
    """Returns a Jinja environment with the tags, filters and globals that transformers gives a template."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(named_tokens)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = _strftime_now
    return sandbox


class _GenerationTag(jinja2.ext.Extension):
    """Renders the body of `{% generation %}` unchanged. That tag marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys. Models were not trained on either."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
