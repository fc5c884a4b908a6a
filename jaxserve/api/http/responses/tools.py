"""Translates the tools of a Responses request into functions, and remembers how to translate their calls back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.turns import as_object, function_tool, leave_out_tool, objects_in, text_field
from jaxserve_client import checks
from jaxserve_client.tools import MAX_TOOLS, checked_name

_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False  # Its input is one string, and not JSON.


class ResponseTools:
    """A request's tools. Built-in ones, such as `web_search`, are left out."""

    def __init__(self, tools: Any) -> None:
        self.functions: list[JsonObject] = []  # As chat completions have them.
        self._by_name: dict[str, ClientTool] = {}
        for name, tool in objects_in("tools", tools):
            if tool.get("type") == "namespace":
                namespace = checked_name(f"{name}.name", tool.get("name"))
                for member_name, member in objects_in(f"{name}.tools", tool.get("tools")):
                    self._add(member_name, member, namespace)
            else:
                self._add(name, tool, "")

    def find(self, function_name: str) -> ClientTool:
        """Returns the tool that the model has called. One that was not offered is a function."""
        return self._by_name.get(function_name, ClientTool(function_name))

    def chat_choice(self, choice: Any) -> Any:
        """Returns a `tool_choice` as chat completions have it."""
        if isinstance(choice, str):
            return choice
        choice = as_object("tool_choice", choice)
        if choice.get("type") in ("function", "custom"):
            return _function(function_name("tool_choice", choice))
        if choice.get("type") != "allowed_tools":
            raise checks.wrong_value("tool_choice.type", "function, custom or allowed_tools", choice.get("type"))

        names = set()
        namespaces = set()
        for name, tool in objects_in("tool_choice.tools", choice.get("tools")):
            if tool.get("type") in ("function", "custom"):
                names.add(function_name(name, tool))
            elif tool.get("type") == "namespace":
                namespaces.add(checked_name(f"{name}.name", tool.get("name")))
        names.update(name for name, member in self._by_name.items() if member.namespace in namespaces)
        allowed_tools = {"mode": choice.get("mode"), "tools": list(map(_function, sorted(names)))}
        return {"type": "allowed_tools", "allowed_tools": allowed_tools}

    def _add(self, name: str, tool: Mapping[str, Any], namespace: str) -> None:
        tool_type = tool.get("type", "function")
        if tool_type not in ("function", "custom"):
            leave_out_tool(name, tool)
            return
        if len(self.functions) == MAX_TOOLS:
            raise checks.invalid("tools", f"may hold {MAX_TOOLS} tools, with the members of namespaces")
        if "function" in tool and "name" not in tool:
            raise checks.invalid(name, "has the form of chat completions; here name and parameters stand beside type")
        own_name = checked_name(f"{name}.name", tool.get("name"))
        qualified_name = checked_name(f"{name}.name", _qualified(namespace, own_name))
        if qualified_name in self._by_name:
            raise checks.invalid(f"{name}.name", f"is {qualified_name}, as is that of an earlier tool")
        if tool_type == "custom":
            tool = {"description": _custom_description(name, tool), "parameters": _CUSTOM_SCHEMA}
        self.functions.append(function_tool(name, qualified_name, tool, "parameters"))
        self._by_name[qualified_name] = ClientTool(own_name, namespace, is_custom=tool_type == "custom")


def function_name(name: str, reference: Mapping[str, Any]) -> str:
    """Returns the name by which the model knows the tool that a call or a choice names."""
    return _qualified(text_field(name, reference, "namespace"), checked_name(f"{name}.name", reference.get("name")))


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _function(name: str) -> JsonObject:
    return {"type": "function", "function": {"name": name}}


def _custom_description(name: str, tool: Mapping[str, Any]) -> str | None:
    """A custom tool may have a grammar for its input, which the model can follow only if it sees it."""
    description = text_field(name, tool, "description")
    input_format = as_object(f"{name}.format", tool.get("format") or {})
    if definition := text_field(f"{name}.format", input_format, "definition"):
        syntax = text_field(f"{name}.format", input_format, "syntax")
        description = f"{description}\n\nThe input must follow this {syntax} grammar:\n{definition}".lstrip()
    return description or None
