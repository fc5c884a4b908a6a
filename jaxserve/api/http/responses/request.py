"""Translates the body of a Responses request into the front end's request."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxserve.api.http.agent_fields import SHARED_KEYWORDS, field_rules
from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.responses.tools import ResponseTools
from jaxserve.api.http.turns import as_object
from jaxserve_client import checks
from jaxserve_client.keywords import REASONING_EFFORTS
from jaxserve_client.requests import Chat, CheckedRequest, Message, checked_request

_OWN_FIELDS = (
    "include",
    "input",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "stream",
    "text",
    "tool_choice",
    "tools",
)
FIELDS = frozenset([*SHARED_KEYWORDS, *_OWN_FIELDS])

# These change nothing in a reply, so they are ignored.
_HARMLESS = (
    "client_metadata",
    "context_management",
    "max_tool_calls",  # It limits only hosted tools.
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "stream_options",
    "truncation",
    "user",
)
_REFUSED = {
    "background": "is not supported; send stream: true, and keep the connection open",
    "conversation": "is not supported; send previous_response_id, or the whole history",
    "prompt": "is not supported, since this server stores no prompts; send instructions and input",
    "top_logprobs": "is not supported here; /v1/chat/completions has logprobs",
}
_OWN_NAMES = {
    "max_completion_tokens": "max_output_tokens",
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "stop_sequences": "stop",
    "system": "instructions",
}
FIELD_RULES = field_rules(_HARMLESS, _REFUSED, _OWN_NAMES)


def translate_request(
    body: JsonObject, conversation: Sequence[Message], tools: ResponseTools, request_id: str
) -> CheckedRequest:
    """`conversation` holds the messages of any previous response, and those of this request's input."""
    messages = list(conversation)
    if instructions := checks.text("instructions", body.get("instructions", "")):
        messages.insert(0, Message("system", instructions))
    if not messages:
        raise checks.invalid("input", "is empty")
    if "message.output_text.logprobs" in checks.as_list("include", body.get("include", ()), "a list of names"):
        raise checks.invalid("include", "asks for logprobs, which only /v1/chat/completions has")
    as_object("metadata", body.get("metadata", {}))

    keywords = {name: body[name] for name in (*SHARED_KEYWORDS, "parallel_tool_calls") if name in body}
    keywords["request_id"] = request_id
    keywords["tools"] = tools.functions
    keywords["tool_choice"] = tools.chat_choice(body.get("tool_choice", "auto"))
    keywords["response_format"] = _response_format(body.get("text", {}))
    if "max_output_tokens" in body:
        keywords["max_tokens"] = checks.integer(1)("max_output_tokens", body["max_output_tokens"])
    effort = as_object("reasoning", body.get("reasoning", {})).get("effort")
    if effort is not None:
        keywords["reasoning_effort"] = checks.one_of(*REASONING_EFFORTS)("reasoning.effort", effort)
    return replace(checked_request([Chat(messages)], keywords), shows_schema=True, prompt_field="input")


def _response_format(text: Any) -> JsonObject:
    text_format = as_object("text.format", as_object("text", text).get("format") or {"type": "text"})
    format_type = checks.one_of("text", "json_object", "json_schema")("text.format.type", text_format.get("type"))
    if format_type != "json_schema":
        return {"type": format_type}
    as_object("text.format.schema", text_format.get("schema"))
    checks.boolean("text.format.strict", text_format.get("strict") or False)
    return {"type": format_type, "json_schema": text_format}
