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
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import Message
from jaxserve_client.tools import parsed_arguments


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's turns for training. Its body renders as it stands."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _as_dict(turn: Message, *, reasoning_as_part: bool) -> dict[str, Any]:
    """Templates ask whether a key is there, and take a call's arguments as an object."""
    message: dict[str, Any] = {key: value for key, value in vars(turn).items() if value or key == "content"}
    if turn.reasoning and reasoning_as_part:
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.content}]
    elif turn.reasoning:
        message |= {"reasoning_content": turn.reasoning, "thinking": turn.reasoning}
    if turn.tool_calls:
        message["tool_calls"] = [call.as_dict() for call in turn.tool_calls]
        for call in message["tool_calls"]:
            if (arguments := parsed_arguments(call["function"]["arguments"])) is not None:
                call["function"]["arguments"] = arguments
    return message


def _variables(options: PromptOptions) -> dict[str, Any]:
    variables: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": True}
    if options.reasoning_effort:
        variables["reasoning_effort"] = options.reasoning_effort
        variables["enable_thinking"] = options.reasoning_effort != "none"
    variables |= options.chat_template_kwargs or {}
    if options.tools:
        variables["tools"] = [tool.described for tool in options.tools]
    if options.add_generation_prompt is not None or options.continue_final_message:
        variables["add_generation_prompt"] = bool(options.add_generation_prompt)
    return variables


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], for_tools: str | None = None) -> None:
        """A model may have a second template, for requests that offer tools."""
        self.source = for_tools or source
        self.sources = f"{source}\n{for_tools or ''}"
        self.names_developer = re.search(r"""["']developer["']""", self.sources) is not None
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(named_tokens, raise_exception=_raise_exception)
        sandbox.globals.update(strftime_now=lambda pattern: datetime.now().strftime(pattern))
        try:
            self._plain = sandbox.from_string(source)
            self._for_tools = sandbox.from_string(for_tools) if for_tools else self._plain
        except jinja2.TemplateSyntaxError as error:
            problem = f"the chat template has a mistake on line {error.lineno}: {error.message}"
            raise StartupError(problem, "a corrected one, with --chat-template") from None
        self._reasoning_as_part = not self._shows_reasoning(as_part=False) and self._shows_reasoning(as_part=True)

    def render(self, turns: Sequence[Message], options: PromptOptions, deadline: float = math.inf) -> str:
        """Gives the messages to the template as they are. Raises TimeoutError past a deadline in thread time."""
        if not options.continue_final_message:
            return self._render(turns, options, deadline, self._reasoning_as_part)
        # The mark shows where the message ends, and its space shows whether the template trims it.
        mark = uuid.uuid4().hex
        last = replace(turns[-1], content=f"{turns[-1].content}{mark} ")
        text = self._render([*turns[:-1], last], options, deadline, self._reasoning_as_part)
        before, found, after = text.rpartition(mark)
        if not found:
            raise invalid("continue_final_message", "cannot work, because the chat template drops the last message")
        return before if after.startswith(" ") else before.rstrip()

    def _render(
        self, turns: Sequence[Message], options: PromptOptions, deadline: float, reasoning_as_part: bool
    ) -> str:
        messages = [_as_dict(turn, reasoning_as_part=reasoning_as_part) for turn in turns]
        template = self._for_tools if options.tools else self._plain
        pieces = []
        try:
            for piece in template.generate(_variables(options), messages=messages):
                pieces.append(piece)
                if time.thread_time() > deadline:
                    break
            else:
                return "".join(pieces)
        except Exception as error:  # A template is a program, and may fail in any way on these messages.
            raise invalid("messages", f"were refused by the chat template: {error}".replace(ESCAPE, "")) from None
        raise TimeoutError

    def _shows_reasoning(self, *, as_part: bool) -> bool:
        """Most templates read reasoning from a key of the message, and some from a part of its content."""
        question = Message("user", "probe_question")
        answer = Message("assistant", "probe_answer", reasoning="probe_reasoning")
        call = Message("assistant", "", tool_calls=[ToolCall("a1b2c3d4e", "probe", "{}")], reasoning="probe_reasoning")
        for turn in (answer, call):
            with contextlib.suppress(InvalidRequestError):
                text = self._render([question, turn], PromptOptions(), math.inf, as_part)
                printed_the_list = re.search(r"""thinking["']:""", text)
                if "probe_reasoning" in text and not (as_part and printed_the_list):
                    return True
        return False


def template_source(given: str) -> str:
    """The value of --chat-template is a file, or the template itself."""
    if not os.path.isfile(os.path.expanduser(given)) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(os.path.expanduser(given)).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = f"--chat-template {given} cannot be read: {error}"
        raise StartupError(problem, "a Jinja file in UTF-8, or the template itself") from None
