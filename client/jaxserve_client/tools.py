"""Checks a request's tools, its `tool_choice`, and the tool calls in its earlier messages."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve_client import checks
from jaxserve_client.checks import invalid, wrong_value
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.replies import ToolCall
from jaxserve_client.structured_outputs import checked_schema

MAX_TOOLS = 1024
NAME_CHARACTER = r"[\w./:-]"
NAME_PATTERN = re.compile(NAME_CHARACTER + "{1,128}")
TOOL_CHOICE_KEYWORDS = ["tool_choice", "parallel_tool_calls"]

_MODES = ("none", "auto", "required")
_NO_ARGUMENTS = '{"type": "object", "properties": {}}'
_FUNCTION_EXAMPLE = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    # These three are None if the client left them out, and a chat template then does not get them either.
    description: str | None = None
    parameters: str | None = None  # The text of a JSON schema.
    strict: bool | None = None  # The schema is enforced even when no call is required.

    @property
    def schema(self) -> str:
        """The schema of its arguments. A tool with no `parameters` takes none."""
        return self.parameters or _NO_ARGUMENTS

    def as_dict(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's format, which chat templates expect."""
        function = {key: value for key, value in vars(self).items() if value is not None}
        if self.parameters:
            function["parameters"] = json.loads(self.parameters)
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    """Says whether the model may or must call a tool, which ones, and whether it may make several calls."""

    mode: str = "auto"  # One of _MODES.
    name: str = ""  # With "required", the one tool to call.
    parallel: bool = True
    allowed: Sequence[str] = ()  # The names of the tools that may be called. If it is empty, any may.

    @property
    def names(self) -> Sequence[str]:
        """The tools that the choice is limited to, if it is."""
        return [self.name] if self.name else self.allowed

    def check(self, tools: Sequence[Tool]) -> None:
        """Refuses a choice that these tools cannot satisfy."""
        if self.mode == "required" and not tools:
            raise invalid("tool_choice", "asks for a call, but there are no tools that the model can call")
        offered_names = {tool.name for tool in tools}
        for name in self.names:
            if name not in offered_names:
                raise invalid("tool_choice", f"names {name}, which is not among the tools")


def checked_tools(name: str, value: Any) -> tuple[Tool, ...]:
    items = checks.as_list(name, value, "a list of tools")
    if len(items) > MAX_TOOLS:
        raise invalid(name, f"may hold {MAX_TOOLS} tools, not {len(items)}")
    tools: dict[str, Tool] = {}
    for index, item in enumerate(items):
        tool = _checked_tool(f"{name}[{index}]", item)
        if tool.name in tools:
            raise invalid(f"{name}[{index}].function.name", f"is {tool.name}, as is that of an earlier tool")
        tools[tool.name] = tool
    return tuple(tools.values())


def _checked_tool(name: str, value: Any) -> Tool:
    function = _checked_function(name, value)
    description = function.get("description")
    if description is not None:
        description = checks.text(f"{name}.function.description", description)
    strict = function.get("strict")
    if strict is not None:
        strict = checks.boolean(f"{name}.function.strict", strict)
    parameters = None
    if function.get("parameters"):
        parameters = checked_parameters(f"{name}.function.parameters", function["parameters"])
    return Tool(function["name"], description, parameters, strict)


def checked_parameters(name: str, value: Any) -> str:
    """Returns the text of the schema of a tool's arguments."""
    schema = checked_schema(name, value)
    schema_type = json.loads(schema).get("type", "object")
    if schema_type != "object":
        raise wrong_value(f"{name}.type", "'object'", schema_type)
    return schema


def checked_tool_choice(keywords: Mapping[str, Any]) -> ToolChoice:
    parallel = True
    if keywords.get("parallel_tool_calls") is not None:
        parallel = checks.boolean("parallel_tool_calls", keywords["parallel_tool_calls"])
    choice = keywords.get("tool_choice")
    if choice in (None, ""):
        return ToolChoice(mode="auto", parallel=parallel)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        return _checked_allowed_tools(choice.get("allowed_tools"), parallel=parallel)
    if isinstance(choice, Mapping):
        function = _checked_function("tool_choice", choice)
        return ToolChoice(mode="required", name=function["name"], parallel=parallel)
    if choice not in _MODES:
        raise wrong_value("tool_choice", f"none, auto, required or {_FUNCTION_EXAMPLE}", choice)
    return ToolChoice(mode=choice, parallel=parallel)


def _checked_allowed_tools(value: Any, *, parallel: bool) -> ToolChoice:
    name = "tool_choice.allowed_tools"
    if not isinstance(value, Mapping):
        raise wrong_value(name, "an object with mode and tools", value)
    mode = checks.one_of("auto", "required")(f"{name}.mode", value.get("mode") or "auto")
    items = checks.as_list(f"{name}.tools", value.get("tools"), "a list of tools")
    names = [_checked_function(f"{name}.tools[{index}]", item)["name"] for index, item in enumerate(items)]
    if names:
        return ToolChoice(mode=mode, parallel=parallel, allowed=names)
    if mode == "required":
        raise invalid(f"{name}.tools", "is empty, but the mode asks for a call")
    return ToolChoice(mode="none")


def checked_tool_calls(name: str, value: Any) -> tuple[ToolCall, ...]:
    items = checks.as_list(name, value, "a list of calls")
    return tuple(_checked_tool_call(f"{name}[{index}]", item, index) for index, item in enumerate(items))


def _checked_tool_call(name: str, value: Any, index: int) -> ToolCall:
    function = _checked_function(name, value)
    call_id = checks.text(f"{name}.id", value.get("id") or "")
    arguments = checked_arguments(f"{name}.function.arguments", function.get("arguments") or {})
    return ToolCall(call_id, function["name"], arguments, index)


def checked_arguments(name: str, value: Any) -> str:
    """Returns a call's arguments as text.

    Text that is not a JSON object is kept as it is, because a reply that reached max_tokens has truncated arguments.
    """
    if not isinstance(value, str):
        return json.dumps(checks.json_object(name, value), ensure_ascii=False)
    text = checks.text(name, value)
    if text.strip() in ("", "null", "[]"):
        return "{}"
    parsed = parsed_arguments(text)
    if parsed is None:
        return text
    return json.dumps(parsed, ensure_ascii=False)


def parsed_arguments(text: str) -> dict[str, Any] | None:
    """Parses a call's arguments, or returns None if they are not a JSON object."""
    try:
        parsed = checks.parsed_json("arguments", text)
        return checks.json_object("arguments", parsed)
    except InvalidRequestError:
        return None


def _checked_function(name: str, value: Any) -> Mapping[str, Any]:
    """Returns the `function` object of a tool, a tool call or a named `tool_choice`."""
    function = value.get("function") if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping):
        raise wrong_value(name, _FUNCTION_EXAMPLE, value)
    if value.get("type") not in (None, "function"):
        raise wrong_value(f"{name}.type", "'function'", value["type"])
    checked_name(f"{name}.function.name", function.get("name"))
    return function


def checked_name(name: str, value: Any) -> str:
    """Accepts a tool's name. Its characters are limited because it appears unescaped in prompts and in replies."""
    if not isinstance(value, str) or not NAME_PATTERN.fullmatch(value):
        raise wrong_value(name, "1 to 128 letters, digits or any of _-./:", value)
    return value
