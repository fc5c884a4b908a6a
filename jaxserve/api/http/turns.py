"""Builds a chat and its tools from the blocks or items in which the Responses and Messages APIs send them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxserve.api.http.body import JsonObject, warn_once
from jaxserve_client import checks
from jaxserve_client.replies import ToolCall
from jaxserve_client.requests import Message
from jaxserve_client.tools import checked_arguments, checked_name, checked_parameters

# An agent cannot take back what a tool has returned, so refusing it would fail every later turn.
_MEDIA_NOTE = "[The tool returned an image or a file here, which this model cannot read.]"


@dataclass
class _Turn:
    role: str
    tool_call_id: str = ""
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)


class Turns:
    """A chat under construction. What is added for the same role as before joins that message."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    @property
    def last_role(self) -> str | None:
        return self._turns[-1].role if self._turns else None

    def add_text(self, role: str, text: str) -> None:
        self._turn(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").reasoning.append(text)

    def add_call(self, field_name: str, call_id: str, name: Any, arguments: Any) -> None:
        calls = self._turn("assistant").calls
        name = checked_name(f"{field_name}.name", name)
        calls.append(ToolCall(call_id, name, checked_arguments(field_name, arguments or {}), len(calls)))

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", call_id, [text]))

    def messages(self) -> list[Message]:
        return [
            Message(
                role=turn.role,
                content="\n".join(filter(None, turn.texts)),
                tool_calls=turn.calls,
                tool_call_id=turn.tool_call_id,
                reasoning="\n".join(turn.reasoning),
            )
            for turn in self._turns
        ]

    def _turn(self, role: str) -> _Turn:
        if self.last_role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def as_object(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise checks.wrong_value(name, "an object", value)
    return value


def objects_in(name: str, value: Any) -> list[tuple[str, Mapping[str, Any]]]:
    """Returns the objects of a list, each with its name for errors."""
    items = checks.as_list(name, value, "a list of objects")
    return [(f"{name}[{index}]", as_object(f"{name}[{index}]", item)) for index, item in enumerate(items)]


def text_field(name: str, parent: Mapping[str, Any], key: str) -> str:
    """Returns a string field of an object, which is empty if it is absent."""
    value = parent.get(key)
    return "" if value is None else checks.text(f"{name}.{key}", value)


def content_of(name: str, message: Mapping[str, Any]) -> Any:
    """Returns a message's content. It refuses a message that has its text or its calls elsewhere."""
    if message.get("tool_calls"):
        raise checks.invalid(
            name, "has tool_calls, as in chat completions; here a call is a block or an item of its own"
        )
    if message.get("content") is None and message.get("role") != "assistant":
        raise checks.invalid(name, "has no content")
    return message.get("content")


def function_tool(name: str, tool_name: str, tool: Mapping[str, Any], schema_key: str) -> JsonObject:
    """Returns a tool as chat completions have it. It is checked here, where its fields have the client's names."""
    function: JsonObject = {"name": tool_name}
    if tool.get("description") is not None:
        function["description"] = text_field(name, tool, "description")
    if tool.get(schema_key):
        function["parameters"] = checked_parameters(f"{name}.{schema_key}", tool[schema_key])
    if tool.get("strict") is not None:
        function["strict"] = checks.boolean(f"{name}.strict", tool["strict"])
    return {"type": "function", "function": function}


def leave_out_tool(name: str, tool: Mapping[str, Any]) -> None:
    """Passes over a built-in tool, which has no schema. Agents offer some to every server, so this is no error."""
    tool_type = checks.text(f"{name}.type", tool.get("type"))
    warn_once("requests offer a built-in tool, which the model is not shown", tool_type)


def unreadable_part(name: str, part: Mapping[str, Any], *, in_result: bool) -> str:
    """Returns the text that stands for a part of a tool's result that is not text. Elsewhere it refuses the part."""
    if in_result:
        return _MEDIA_NOTE
    raise checks.invalid(name, f"has the type {str(part.get('type'))[:64]!r}, and this server reads only text")
