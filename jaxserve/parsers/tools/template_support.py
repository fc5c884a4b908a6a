"""Probes what a chat template does with tools, calls and results, by having it render some."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxserve.parsers.tools.call_format import CallFormat
from jaxserve.parsers.tools.registry import FALLBACK_FORMAT, detect_format
from jaxserve.tokenizer.chat_template import ChatTemplate
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import Message
from jaxserve_client.tools import Tool

# The probe is a chat with one tool call. Each of its parts has a word that no template writes by itself.
_PROBE_SCHEMA = '{"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}'
_PROBE_TOOL = Tool("probe_tool", "Looks a word up.", _PROBE_SCHEMA)
_PROBE_PROPERTY = "probe_property"
_SCHEMA_WITH_REFERENCE = {
    "type": "object",
    "properties": {"more": {"$ref": "#/$defs/more"}},
    "$defs": {"more": {"type": "object", "properties": {_PROBE_PROPERTY: {"type": "string"}}}},
}
_TOOL_WITH_REFERENCE = replace(_PROBE_TOOL, parameters=json.dumps(_SCHEMA_WITH_REFERENCE))
_PROBE_ASIDE = "probe_aside"
_PROBE_ARGUMENT = "probe_argument"
_PROBE_CALL = ToolCall("a1b2c3d4e", _PROBE_TOOL.name, json.dumps({"word": _PROBE_ARGUMENT}))
_PROBE_QUESTION = Message("user", "probe_question")
_PROBE_RESULT = Message("tool", "probe_result", tool_call_id=_PROBE_CALL.id)
_PROBE_CHAT = (_PROBE_QUESTION, Message("assistant", "", tool_calls=[_PROBE_CALL]), _PROBE_RESULT)
_PROBE_WORDY_CHAT = (_PROBE_QUESTION, replace(_PROBE_CHAT[1], content=_PROBE_ASIDE, reasoning="Hm."), _PROBE_RESULT)


class TemplateSupport(NamedTuple):
    """What a chat template showed of the probe."""

    shows_tools: bool
    shows_calls: bool
    shows_results: bool
    shows_references: bool  # It shows what a `$ref` in a tool's schema leads to.
    text_is_reasoning: bool  # It writes the text beside a call as reasoning, and refuses a call that has both.
    misplaces_text: bool  # It writes the text beside a call after the call's result.
    format: CallFormat | None  # None if the template writes calls in an unknown format.


def probe_template(template: ChatTemplate, tool_call_parser: str | None, *, with_tools: bool) -> TemplateSupport:
    tools = [_PROBE_TOOL] if with_tools else []
    question_text = _render(template, [_PROBE_QUESTION], tools)
    chat_text = _render(template, _PROBE_CHAT, tools)
    wordy_text = _render(template, _PROBE_WORDY_CHAT, tools)
    shows_tools = _PROBE_TOOL.name in question_text
    shows_calls = _PROBE_ARGUMENT in chat_text
    if shows_calls:
        _, _, after_question = chat_text.partition(_PROBE_QUESTION.content)
        start_of_call, _, _ = after_question.partition(_PROBE_ARGUMENT)
        call_format = detect_format(start_of_call, tool_call_parser)
    else:
        call_format = detect_format(template.source_for_tools, tool_call_parser) or FALLBACK_FORMAT
    # A template that knows no tools may still print a message of any role, which its model has never seen.
    as_user = [*_PROBE_CHAT[:-1], Message("user", _PROBE_RESULT.content)]
    marks_results = shows_calls or (shows_tools and chat_text != _render(template, as_user, [_PROBE_TOOL]))
    return TemplateSupport(
        shows_tools=shows_tools,
        shows_calls=shows_calls,
        shows_results=marks_results and _PROBE_RESULT.content in chat_text,
        shows_references=_PROBE_PROPERTY in _render(template, [_PROBE_QUESTION], [_TOOL_WITH_REFERENCE]),
        text_is_reasoning=shows_calls and not wordy_text,
        misplaces_text=_PROBE_ASIDE in wordy_text.partition(_PROBE_RESULT.content)[2],
        format=call_format,
    )


def sample_prompts(template: ChatTemplate) -> str:
    """Returns what the template writes for a chat with a call, without tools on offer and with them."""
    return _render(template, _PROBE_CHAT, []) + _render(template, _PROBE_CHAT, [_PROBE_TOOL])


def _render(template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
    """Returns the template's text for these messages, or an empty string if it refuses them."""
    try:
        return template.render(messages, PromptOptions(tools=tools))
    except InvalidRequestError:
        return ""
