"""The tools that a request offers, which of them must be called, and the calls of earlier turns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve_client import checks
from jaxserve_client.checks import invalid, refuse
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.replies import ToolCall
from jaxserve_client.structures import checked_schema

MAX_TOOLS = 1024
NAME_CHARACTER = r"[\w./:-]"
CHOICE_KEYWORDS = ["tool_choice", "parallel_tool_calls"]

_MODES = ("none", "auto", "required")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: str  # A JSON schema.
    strict: bool = False  # A call keeps to the schema even where none is forced.

    @property
    def described(self) -> dict[str, Any]:
        """As templates take it."""
        function = {"name": self.name, "description": self.description, "parameters": json.loads(self.parameters)}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # One of _MODES.
    name: str = ""  # With "required", the one tool to call.
    parallel: bool = True

    def check(self, tools: Sequence[Tool]) -> None:
        if self.mode == "required" and not tools:
            raise invalid("tool_choice", "asks for a call, but there are no tools")
        if self.name and all(tool.name != self.name for tool in tools):
            raise invalid("tool_choice", f"names {self.name}, which is not among the tools")


def checked_tools(name: str, value: Any) -> tuple[Tool, ...]:
    if len(items := checks.items(name, value, "a list of tools")) > MAX_TOOLS:
        raise invalid(name, f"may hold {MAX_TOOLS} tools, not {len(items)}")
    tools: dict[str, Tool] = {}
    for index, item in enumerate(items):
        function, where = _function(f"{name}[{index}]", item), f"{name}[{index}].function"
        schema = checked_schema(
            f"{where}.parameters", function.get("parameters") or {"type": "object", "properties": {}}
        )
        if (kind := json.loads(schema).get("type", "object")) != "object":
            raise refuse(f"{where}.parameters.type", "'object'", kind)
        if function["name"] in tools:
            raise invalid(f"{where}.name", f"is {function['name']}, as is that of an earlier tool")
        description = checks.text(f"{where}.description", function.get("description") or "")
        strict = checks.switch(f"{where}.strict", function.get("strict") or False)
        tools[function["name"]] = Tool(function["name"], description, schema, strict)
    return tuple(tools.values())


def checked_choice(keywords: Mapping[str, Any]) -> ToolChoice:
    given = "auto" if keywords.get("tool_choice") in (None, "") else keywords["tool_choice"]
    parallel = keywords.get("parallel_tool_calls")
    parallel = parallel is None or checks.switch("parallel_tool_calls", parallel)
    if isinstance(given, Mapping):
        return ToolChoice("required", _function("tool_choice", given)["name"], parallel)
    if given not in _MODES:
        raise refuse("tool_choice", 'none, auto, required or {"type": "function", "function": {"name": ...}}', given)
    return ToolChoice(given, "", parallel)


def checked_calls(name: str, value: Any) -> tuple[ToolCall, ...]:
    items = checks.items(name, value, "a list of calls")
    return tuple(_call(f"{name}[{index}]", item, index) for index, item in enumerate(items))


def _call(name: str, given: Any, index: int) -> ToolCall:
    function = _function(name, given)
    call_id = checks.text(f"{name}.id", given.get("id") or "")
    arguments = _arguments(f"{name}.function.arguments", function.get("arguments") or {})
    return ToolCall(call_id, function["name"], arguments, index)


def _arguments(name: str, given: Any) -> str:
    """Any text is accepted and kept, since a reply that reached max_tokens has arguments that are cut off."""
    if not isinstance(given, str):
        return json.dumps(checks.json_object(name, given), ensure_ascii=False)
    if checks.text(name, given).strip() in ("", "null", "[]"):
        return "{}"
    parsed = parsed_arguments(given)
    return given if parsed is None else json.dumps(parsed, ensure_ascii=False)


def parsed_arguments(text: str) -> dict[str, Any] | None:
    """Returns None unless the text is a JSON object."""
    try:
        return checks.json_object("arguments", checks.parsed_json("arguments", text))
    except InvalidRequestError:
        return None


def _function(name: str, given: Any) -> Mapping[str, Any]:
    """Tools, calls and a named choice all have this form."""
    if not isinstance(given, Mapping) or not isinstance(function := given.get("function"), Mapping):
        raise refuse(name, '{"type": "function", "function": {"name": ...}}', given)
    if given.get("type") not in (None, "function"):
        raise refuse(f"{name}.type", "'function'", given["type"])
    # A name stands unescaped in prompts and in replies.
    if not isinstance(function.get("name"), str) or not re.fullmatch(NAME_CHARACTER + "{1,128}", function["name"]):
        raise refuse(f"{name}.function.name", "1 to 128 letters, digits or any of _-./:", function.get("name"))
    return function
