"""Renders chat messages with a model's Jinja template, in a sandbox, as transformers does."""

import json
import os
import uuid
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from jaxserve.errors import StartupError
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.requests import Chat, Message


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


def _as_dict(turn: Message) -> dict[str, Any]:
    """Templates ask whether a key is there, and take a call's arguments as an object."""
    message = {key: value for key, value in vars(turn).items() if value or key == "content"}
    if turn.tool_calls:
        message["tool_calls"] = [call.as_dict() for call in turn.tool_calls]
        for call in message["tool_calls"]:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], for_tools: str | None = None) -> None:
        """A model may have a second template, for requests that offer tools."""
        self.source = for_tools or source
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

    def render(self, chat: Chat, options: PromptOptions) -> str:
        messages = [*map(_as_dict, chat.messages)]
        variables: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": True}
        variables |= options.chat_template_kwargs or {}
        if options.tools:
            variables["tools"] = [tool.described for tool in options.tools]
        if options.add_generation_prompt is not None or options.continue_final_message:
            variables["add_generation_prompt"] = bool(options.add_generation_prompt)
        if options.continue_final_message:  # The mark shows where the template ends the message, trimmed or not.
            mark = uuid.uuid4().hex
            messages[-1]["content"] += mark
        try:
            text = (self._for_tools if options.tools else self._plain).render(variables, messages=messages)
        except Exception as error:  # A template is a program, and may fail in any way on these messages.
            raise invalid("messages", f"were refused by the chat template: {error}") from None
        if not options.continue_final_message:
            return text
        if mark not in text:
            raise invalid("continue_final_message", "cannot work, because the chat template drops the last message")
        return text[: text.rindex(mark)]


def template_source(given: str) -> str:
    """The value of --chat-template is a file, or the template itself."""
    if not os.path.isfile(os.path.expanduser(given)) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(os.path.expanduser(given)).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = f"--chat-template {given} cannot be read: {error}"
        raise StartupError(problem, "a Jinja file in UTF-8, or the template itself") from None
