"""Simplifies a tool's schema for a chat template that reads only plain ones, as those of Gemma 4 and gpt-oss do.

Only the prompt gets the result. A grammar still enforces the schema that was sent.
"""

import json
from dataclasses import replace
from typing import Any

from jaxserve.grammars.schemas.tree import resolve
from jaxserve_client.tools import Tool

_MAX_DEPTH = 16
_MAX_GROWTH = 8  # References may make a schema about this many times as large.


def with_plain_schema(tool: Tool) -> Tool:
    """Puts the targets of references in their place, and writes a union with null as `nullable`."""
    if not tool.parameters:
        return tool
    root = json.loads(tool.parameters)
    plain = _Simplifier(root, budget=_MAX_GROWTH * len(tool.parameters)).simplify(root, ())
    return replace(tool, parameters=json.dumps(plain, ensure_ascii=False))


def filled_tool(tool: Tool) -> Tool:
    """Gives a tool what some templates cannot do without: a description, parameters, and text as an enum's default."""
    schema = json.loads(tool.schema)
    properties = schema.get("properties")
    for argument in properties.values() if isinstance(properties, dict) else ():
        has_choices = isinstance(argument, dict) and ("enum" in argument or "oneOf" in argument)
        if has_choices and not isinstance(argument.get("default", ""), str):
            argument["default"] = json.dumps(argument["default"])
    return replace(tool, description=tool.description or "", parameters=json.dumps(schema, ensure_ascii=False))


class _Simplifier:
    def __init__(self, root: dict[str, Any], budget: int) -> None:
        self._root = root
        self._budget = budget  # In characters, for the targets of references.

    def simplify(self, schema: Any, parents: tuple[int, ...]) -> Any:
        """`parents` are the ids of the schemas that lead here."""
        if not isinstance(schema, dict) or len(parents) > _MAX_DEPTH:
            return schema
        parents = (*parents, id(schema))
        plain = {keyword: value for keyword, value in schema.items() if keyword not in ("$defs", "definitions")}
        if isinstance(plain.get("properties"), dict):
            plain["properties"] = {name: self.simplify(value, parents) for name, value in plain["properties"].items()}
        if "items" in plain:
            plain["items"] = self.simplify(plain["items"], parents)

        if isinstance(plain.get("type"), list) and len(plain["type"]) == 2 and "null" in plain["type"]:
            plain["type"] = plain["type"][1 - plain["type"].index("null")]
            plain["nullable"] = True
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(plain.get(keyword), list):
                plain = self._without_union(plain, keyword, parents)
        if "$ref" in plain:
            plain = self._target(plain.pop("$ref"), parents) | plain
        return plain

    def _without_union(self, plain: dict[str, Any], keyword: str, parents: tuple[int, ...]) -> dict[str, Any]:
        members = [self.simplify(member, parents) for member in plain.pop(keyword)]
        not_null = [member for member in members if member != {"type": "null"}]
        if len(not_null) != 1 or not isinstance(not_null[0], dict):
            return plain | {keyword: members}
        if len(members) > 1:
            plain["nullable"] = True
        return not_null[0] | plain

    def _target(self, reference: Any, parents: tuple[int, ...]) -> dict[str, Any]:
        """A schema within itself, or one past the budget, keeps only its type."""
        target = resolve(self._root, reference)
        if not isinstance(target, dict):
            return {}
        if id(target) in parents or self._budget <= 0:
            return {"type": target["type"]} if isinstance(target.get("type"), str) else {}
        self._budget -= len(json.dumps(target))
        return dict(self.simplify(target, parents))
