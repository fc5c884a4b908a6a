"""Writes the rules for arguments in a `QuoteNotation`, as Gemma 4 has them.

Its parser also reads JSON, in place of any value. So what these rules cannot express is left to llguidance's JSON.
"""

import json
import re
from typing import Any

from jaxserve.grammars.notations.raw_strings import string_terminal, without
from jaxserve.grammars.notations.rule_set import RuleSet, delimiter_symbol
from jaxserve.grammars.notations.typed_schemas import Keywords, Member, TypedSchema, object_members, split_by_type
from jaxserve.grammars.spec import QuoteNotation

_NOT_IN_KEY = r':,{}\[\]<"'
_BARE_KEY = re.compile(r"[\w$@.-]+(?: [\w$@.-]+)*")


class QuoteRules:
    """The rules for one tool."""

    def __init__(self, rules: RuleSet, notation: QuoteNotation) -> None:
        self._rules = rules
        self._delimiter = notation.delimiter
        self._names_by_id: dict[int, str] = {}  # The rule of each subschema, which may refer to itself.

    def arguments(self) -> str:
        """Adds the rules, and returns the body of the one for all of a call's arguments."""
        return self._value(self._rules.root)

    def _value(self, schema: Any) -> str:
        if id(schema) in self._names_by_id:
            return self._names_by_id[id(schema)]
        name = self._rules.new_name()
        self._names_by_id[id(schema)] = name

        bodies = []
        json_types = set()
        for typed in split_by_type(self._rules.flattener, schema):
            body = self._body(typed)
            if body is None:
                json_types.add(typed.type)
            else:
                bodies.append(body)
        if json_types:
            bodies.append(self._rules.json(schema, json_types, ""))
        return self._rules.define(name, " | ".join(bodies))

    def _body(self, typed: TypedSchema) -> str | None:
        """Returns the schema in this notation, or None if it is to be JSON."""
        if typed.keywords is None:
            return None
        if typed.type == "string":
            text = without(string_terminal(typed.keywords), re.escape(self._delimiter.text))
            return f"{delimiter_symbol(self._delimiter)} {self._rules.delimited(text, self._delimiter)}"
        if typed.type == "array":
            return self._array(typed.keywords)
        if typed.type == "object":
            return self._object(typed.keywords)
        return None

    def _array(self, keywords: Keywords) -> str | None:
        items = keywords.get("items", True)
        if keywords.keys() - {"items", "minItems", "maxItems"} or isinstance(items, list):
            return None
        if items is False or keywords.get("maxItems") == 0:
            return '"[" "]"'
        item = self._value(items)
        fewest = int(keywords.get("minItems", 0))
        most_after_first = int(keywords["maxItems"]) - 1 if "maxItems" in keywords else ""
        body = item
        if most_after_first != 0:
            body += f' ("," {item}){{{max(fewest - 1, 0)},{most_after_first}}}'
        return f'"[" {body} "]"' if fewest else f'"[" ({body})? "]"'

    def _object(self, keywords: Keywords) -> str | None:
        found = object_members(keywords)
        if found is None:
            return None
        members, others = found
        if not all(_BARE_KEY.fullmatch(member.key) for member in members):
            return None

        # The rules are built from the last member back: `first` has no member before it, and `rest` has one.
        first = rest = ""
        if others is not False:
            key = self._rules.terminal(f'({self._rules.other_key(members, _NOT_IN_KEY)}) ":"')
            other = f"{key} {self._value(others)}"
            rest = self._rules.rule(f'("," {other})*')
            first = self._rules.rule(f"({other} {rest})?")
        for member in sorted(members, key=_template_order, reverse=True):
            pair = f"{json.dumps(member.key + ':')} {self._value(member.schema)}"
            if member.required:
                first = self._rules.rule(f"{pair} {rest}")
                rest = self._rules.rule(f'"," {pair} {rest}')
            else:
                first = self._rules.rule(f"{pair} {rest} | {first}")
                rest = self._rules.rule(f'("," {pair})? {rest}')
        return f'"{{" {first} "}}"'


def _template_order(member: Member) -> str:
    """Gemma's template sorts keys, so the model writes them in that order."""
    return member.key.lower()
