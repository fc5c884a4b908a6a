"""Writes the rules for arguments in a `TagNotation`, as Qwen's XML and GLM have them."""

import json
import re
from typing import Any

from jaxserve.grammars.notations.json_types import ArgumentTypes, Types, written_type
from jaxserve.grammars.notations.raw_strings import ANY_TEXT, regex, string_terminal, without
from jaxserve.grammars.notations.rule_set import RuleSet, delimiter_symbol
from jaxserve.grammars.notations.typed_schemas import (
    Keywords,
    NotationError,
    TypedSchema,
    allows_anything,
    object_members,
    split_by_type,
)
from jaxserve.grammars.spec import TagNotation

_CONSTANTS = {None: "null|None", True: "true|True", False: "false|False"}  # Qwen's templates write Python's names.
_INTEGER = "-?(0|[1-9][0-9]*)"
_SCALARS = {
    "null": _CONSTANTS[None],
    "boolean": f"{_CONSTANTS[True]}|{_CONSTANTS[False]}",
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
# The raw texts that the parser may read as each type, and so not as a string.
_LOOKALIKES = _SCALARS | {"array": r"\[(?s:.*)", "object": r"\{(?s:.*)"}
_STARTS_LIKE_NUMBER = "[0-9-](?s:.*)"


class TagRules:
    """The rules for one tool. `types` are those by which the parser will read the values."""

    def __init__(self, rules: RuleSet, notation: TagNotation, types: ArgumentTypes) -> None:
        self._rules = rules
        self._notation = notation
        self._types = types

    def arguments(self) -> str:
        """Adds the rules, and returns the body of the one for all of a call's arguments."""
        bodies = []
        for typed in split_by_type(self._rules.flattener, self._rules.root):
            found = object_members(typed.keywords)
            if found is None:
                raise NotationError("at its top, it may have only properties, required and additionalProperties")
            members, others = found
            symbols = []
            for member in members:
                if re.search("[<>\n]", member.key) or member.key != member.key.strip() or not member.key:
                    raise NotationError(f"a tag cannot hold the name {member.key[:200]!r}")
                argument = self._argument(json.dumps(member.key), member.schema, member.key)
                symbols.append(argument if member.required else f"{argument}?")
            if others is not False:
                key = self._rules.terminal(self._rules.other_key(members, "<>"))
                symbols.append(f"{self._argument(key, others, None)}*")
            bodies.append(" ".join(symbols))
        return " | ".join(bodies)

    def _argument(self, key_symbol: str, schema: Any, name: str | None) -> str:
        values = self._values(schema, self._types.of_argument(name))
        if not values:
            raise NotationError(f"the schemas of the argument {name!r} cannot be merged; write them as one")
        notation = self._notation
        value = " | ".join(values)
        return self._rules.rule(
            f"{notation.before_key} {key_symbol} {notation.before_value} ({value}) {notation.after_value}"
        )

    def _values(self, schema: Any, parsed_types: Types) -> list[str]:
        """Returns the ways to write a value, each with the delimiter after it."""
        found = split_by_type(self._rules.flattener, schema)
        delimiter = self._notation.delimiter
        if allows_anything(found):
            return [self._rules.delimited(self._unambiguous(ANY_TEXT), delimiter)]

        strings = [each.keywords for each in found if each.type == "string" and each.keywords is not None]
        others = [each for each in found if each.type != "string"]

        # The lexer cannot back out of a raw text. So a scalar that starts like one has to be in the same terminal.
        terminals = []
        json_types = set()
        for typed in others:
            if (strings or typed.type in ("null", "boolean")) and (scalar := _scalar_terminal(typed)):
                terminals.append(scalar)
            else:
                json_types.add(typed.type)
        if strings:
            terminals.append(self._string_terminal(strings, parsed_types, json_types))
        raw_values = [self._rules.delimited(" | ".join(terminals), delimiter)] if terminals else []
        return raw_values + self._json_values(schema, json_types)

    def _string_terminal(self, strings: list[Keywords], parsed_types: Types, json_types: set[str]) -> str:
        """Returns a terminal for those of the strings that neither the parser nor the lexer takes for another type."""
        excluded = [_LOOKALIKES[name] for name in sorted(parsed_types - {"string"})]
        if json_types & {"integer", "number"}:
            excluded.append(_STARTS_LIKE_NUMBER)
        terminal = self._unambiguous(" | ".join(f"({string_terminal(keywords)})" for keywords in strings))
        return f"{terminal} & ~{regex('|'.join(excluded))}" if excluded else terminal

    def _json_values(self, schema: Any, types: set[str]) -> list[str]:
        if not types:
            return []
        return [f"{self._rules.json(schema, types, ' ')} {delimiter_symbol(self._notation.delimiter)}"]

    def _unambiguous(self, terminal: str) -> str:
        return without(terminal, f"{re.escape(self._notation.delimiter.text)}|{self._notation.ambiguous}")


def _scalar_terminal(typed: TypedSchema) -> str | None:
    """Returns a terminal for an alternative that is a scalar with no bounds."""
    keywords = typed.keywords
    if keywords is None or typed.type not in _SCALARS or keywords.keys() - {"enum"}:
        return None
    if "enum" not in keywords:
        return regex(_SCALARS[typed.type])
    values = [value for value in keywords["enum"] if written_type(value) == typed.type]
    if typed.type in ("null", "boolean"):
        return regex("|".join(_CONSTANTS[value] for value in values))
    return " | ".join(json.dumps(json.dumps(value)) for value in values)
