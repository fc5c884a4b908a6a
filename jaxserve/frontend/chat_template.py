"""Renders chat messages with a model's Jinja template, in a sandbox, as transformers does."""

import json
import os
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
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.requests import Chat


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


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(named_tokens, raise_exception=_raise_exception)
        sandbox.globals.update(strftime_now=lambda pattern: datetime.now().strftime(pattern))
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            problem = f"the chat template has a mistake on line {error.lineno}: {error.message}"
            raise StartupError(problem, "a corrected one, with --chat-template") from None

    def render(self, chat: Chat) -> str:
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # A template is a program, and may fail in any way on these messages.
            raise InvalidRequestError(f"the chat template refused the messages: {error}") from None


def template_source(given: str) -> str:
    """The value of --chat-template is a file, or the template itself."""
    if not os.path.isfile(os.path.expanduser(given)) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        problem = f"--chat-template {given} cannot be read: {error}"
        raise StartupError(problem, "a Jinja file in UTF-8, or the template itself") from None
