"""Collects the Lark rules for the arguments of one tool."""

import json
from collections.abc import Callable, Collection, Iterable
from typing import Any

from jaxserve.grammars.notations.typed_schemas import Member
from jaxserve.grammars.schemas.alternatives import Flattener
from jaxserve.grammars.schemas.tree import SchemaTree
from jaxserve.grammars.spec import Delimiter

JsonRule = Callable[[str, dict[str, Any], str | None], str]  # It takes a rule's name, a schema and its whitespace.


class RuleSet:
    """Names rules and terminals as they are added, and gives equal ones the same name."""

    def __init__(self, prefix: str, root: dict[str, Any], json_rule: JsonRule) -> None:
        self.root = root
        self.flattener = Flattener(SchemaTree(root))
        self.lines: list[str] = []
        self._prefix = prefix
        self._json_rule = json_rule
        self._names: dict[str, str] = {}
        self._num_names = 0

    def new_name(self) -> str:
        self._num_names += 1
        return f"{self._prefix}_{self._num_names}"

    def define(self, name: str, body: str) -> str:
        self.lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        return self.define(self.new_name(), body)

    def terminal(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.define(self.new_name().upper(), body)
        return self._names[body]

    def delimited(self, terminal: str, delimiter: Delimiter) -> str:
        """Returns the symbols for a text and its delimiter.

        A delimiter that is spelt out is part of the lexeme, or else the lexer would take its start for more text.
        That lexeme is lazy, since proving that a greedy one cannot go on takes too long for a text with a `maxLength`.
        """
        if delimiter.token is not None:
            return f"{self.terminal(terminal)} {delimiter_symbol(delimiter)}"
        body = f"({terminal}) {delimiter_symbol(delimiter)}"
        if body not in self._names:
            self._names[body] = self.new_name()
            self.define(f"{self._names[body]}[lazy]", body)
        return self._names[body]

    def other_key(self, members: Iterable[Member], forbidden: str) -> str:
        """Returns a terminal's body for the name of a property that is not among these members.

        The name has no whitespace at its ends, and none of the characters in `forbidden`, which is part of a class.
        """
        edge = rf"[^\s\x00-\x1f{forbidden}]"
        name = rf"/{edge}([^\x00-\x1f{forbidden}]*{edge})?/"
        return " & ".join([name, *(f"~{json.dumps(member.key)}" for member in members)])

    def json(self, schema: Any, types: Collection[str], whitespace: str | None) -> str:
        """Returns a rule for those values of a subschema that have these types, written as JSON."""
        text = json.dumps({"allOf": [schema], "type": sorted(types), "x-guidance": self.root.get("x-guidance", {})})
        if '"$ref": "#' in text:  # The root goes along, and each reference moves to its copy.
            text = json.dumps(json.loads(text) | {"$defs": {"root": _without_identity(self.root)}})
            text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
        if text not in self._names:
            self._names[text] = self.new_name()
            self.lines.append(self._json_rule(self._names[text], json.loads(text), whitespace))
        return self._names[text]


def delimiter_symbol(delimiter: Delimiter) -> str:
    return json.dumps(delimiter.text) if delimiter.token is None else f"<[{delimiter.token}]>"


def _without_identity(root: dict[str, Any]) -> dict[str, Any]:
    return {keyword: value for keyword, value in root.items() if keyword not in ("$id", "$schema", "x-guidance")}
