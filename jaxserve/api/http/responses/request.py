"""Translates the body of a Responses request into the front end's request."""

from collections.abc import Collection, Sequence
from typing import Any

from jaxserve.api.http.body import FieldRules, JsonObject
from jaxserve.api.http.responses.tools import ResponseTools
from jaxserve.api.http.turns import SHARED_KEYWORDS, as_object
from jaxserve_client import checks
from jaxserve_client.keywords import REASONING_EFFORTS
from jaxserve_client.requests import Chat, CheckedRequest, Message, checked_request

_OWN_FIELDS = (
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
    "include",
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
_NO_LOGPROBS = "is not supported here; /v1/chat/completions has logprobs"
# Ignoring one of these would change the reply.
_REFUSED = {
    "background": "is not supported; send stream: true, and keep the connection open",
    "conversation": "is not supported; send previous_response_id, or the whole history",
    "prompt": "is not supported, since this server stores no prompts; send instructions and input",
    "top_logprobs": _NO_LOGPROBS,
    "messages": "is not a field of this API; did you mean input?",
    "system": "is not a field of this API; did you mean instructions?",
    "response_format": "is not a field of this API; did you mean text.format?",
    "reasoning_effort": "is not a field of this API; did you mean reasoning.effort?",
}


def _refuse_unsupported(body: JsonObject, _: Collection[str]) -> None:
    for name, problem in _REFUSED.items():
        if body.get(name):
            raise checks.invalid(name, problem)
    if isinstance(body.get("include"), list) and "message.output_text.logprobs" in body["include"]:
        raise checks.invalid("include", f"asks for message.output_text.logprobs, which {_NO_LOGPROBS}")


FIELD_RULES = FieldRules(_refuse_unsupported, frozenset([*_HARMLESS, *_REFUSED]))


def translate_request(
    body: JsonObject, conversation: Sequence[Message], tools: ResponseTools, request_id: str
) -> CheckedRequest:
    """`conversation` holds the messages of any previous response, and those of this request's input."""
    messages = list(conversation)
    if instructions := checks.text("instructions", body.get("instructions", "")):
        messages.insert(0, Message("system", instructions))
    if not messages:
        raise checks.invalid("input", "is empty")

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
    return checked_request([Chat(messages)], keywords)


def _response_format(text: Any) -> JsonObject:
    text_format = as_object("text.format", as_object("text", text).get("format") or {"type": "text"})
    format_type = checks.one_of("text", "json_object", "json_schema")("text.format.type", text_format.get("type"))
    if format_type != "json_schema":
        return {"type": format_type}
    as_object("text.format.schema", text_format.get("schema"))
    return {"type": format_type, "json_schema": text_format}
