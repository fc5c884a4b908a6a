"""Translates the body of a Messages request into the front end's request."""

from dataclasses import replace
from typing import Any

from jaxserve.api.http.agent_fields import SHARED_KEYWORDS, field_rules
from jaxserve.api.http.anthropic.conversation import read_conversation
from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.turns import as_object, function_tool, leave_out_tool, objects_in
from jaxserve_client import checks
from jaxserve_client.keywords import REASONING_EFFORTS
from jaxserve_client.requests import Chat, CheckedRequest, checked_request
from jaxserve_client.tools import checked_name

_OWN_FIELDS = (
    "messages",
    "output_config",
    "output_format",  # The earlier name of `output_config.format`.
    "stop_sequences",
    "stream",
    "system",
    "thinking",
    "tool_choice",
    "tools",
)
FIELDS = frozenset([*SHARED_KEYWORDS, *_OWN_FIELDS])

# These are ignored. All but `context_management` change nothing in a reply, and that one only shortens a history.
_HARMLESS = ("betas", "cache_control", "context_management", "inference_geo", "metadata", "service_tier", "speed")
# Ignoring one of these would change the reply.
_REFUSED = {
    "compaction": "is not supported; ask the model for a summary in a message",
    "thread": "is not supported; send the whole conversation, which the prefix cache makes cheap",
    "container": "is not supported, since this server runs no code",
    "mcp_servers": "is not supported; call those servers from the client, and send their tools",
}
_OWN_NAMES = {
    "instructions": "system",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
}
FIELD_RULES = field_rules(_HARMLESS, _REFUSED, _OWN_NAMES)

_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def translate_request(body: JsonObject, request_id: str) -> CheckedRequest:
    messages = read_conversation(body.get("system"), body.get("messages"))
    keywords = {name: body[name] for name in SHARED_KEYWORDS if name in body}
    keywords["request_id"] = request_id
    keywords["tools"] = _functions(body.get("tools", ()))
    keywords |= _tool_choice_keywords(body.get("tool_choice", {"type": "auto"}))
    keywords |= _output_keywords(body)
    if "thinking" in body:
        keywords |= _thinking_keywords(body)
    if "stop_sequences" in body:
        keywords["stop"] = checks.stop_strings("stop_sequences", body["stop_sequences"])

    # The reply continues a last message of the assistant.
    if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        if messages[-1].content:
            keywords["continue_final_message"] = True
        else:
            messages.pop()
    if not messages:
        raise checks.invalid("messages", "has no content")
    return replace(checked_request([Chat(messages)], keywords), shows_schema=True)


def _functions(tools: Any) -> list[JsonObject]:
    functions = []
    for name, tool in objects_in("tools", tools):
        if tool.get("type") == "function":
            raise checks.invalid(name, "has the form of OpenAI's API; here a tool has name and input_schema")
        if tool.get("type") in (None, "custom") or "input_schema" in tool:
            functions.append(function_tool(name, checked_name(f"{name}.name", tool.get("name")), tool, "input_schema"))
        else:
            leave_out_tool(name, tool)
    return functions


def _tool_choice_keywords(value: Any) -> JsonObject:
    choice = as_object("tool_choice", value)
    choice_type = checks.one_of(*_TOOL_CHOICES, "tool")("tool_choice.type", choice.get("type"))
    is_single = checks.boolean(
        "tool_choice.disable_parallel_tool_use", choice.get("disable_parallel_tool_use") or False
    )
    keywords: JsonObject = {"parallel_tool_calls": not is_single}
    if choice_type == "tool":
        keywords["tool_choice"] = {"function": {"name": checked_name("tool_choice.name", choice.get("name"))}}
    else:
        keywords["tool_choice"] = _TOOL_CHOICES[choice_type]
    return keywords


def _output_keywords(body: JsonObject) -> JsonObject:
    config = as_object("output_config", body.get("output_config", {}))
    keywords: JsonObject = {}
    if config.get("effort") is not None:
        keywords["reasoning_effort"] = checks.one_of(*REASONING_EFFORTS)("output_config.effort", config["effort"])
    if output_format := config.get("format") or body.get("output_format"):
        schema = as_object("output_config.format", output_format).get("schema")
        json_schema = {"schema": as_object("output_config.format.schema", schema)}
        keywords["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return keywords


def _thinking_keywords(body: JsonObject) -> JsonObject:
    thinking = as_object("thinking", body["thinking"])
    check_type = checks.one_of("enabled", "adaptive", "between_tools", "disabled")
    is_enabled = check_type("thinking.type", thinking.get("type")) != "disabled"
    template_kwargs = as_object("chat_template_kwargs", body.get("chat_template_kwargs", {}))
    keywords: JsonObject = {"chat_template_kwargs": {"enable_thinking": is_enabled, **template_kwargs}}
    if not is_enabled:  # Not every template can switch reasoning off.
        keywords["include_reasoning"] = False
    elif thinking.get("budget_tokens") is not None:
        keywords["thinking_token_budget"] = checks.integer(0)("thinking.budget_tokens", thinking["budget_tokens"])
    return keywords
