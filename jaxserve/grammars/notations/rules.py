"""Writes the rules for a tool's arguments in the notation that its part names."""

import json
from typing import Any

from jaxserve.grammars.notations.json_types import ArgumentTypes
from jaxserve.grammars.notations.quotes import QuoteRules
from jaxserve.grammars.notations.rule_set import JsonRule, RuleSet
from jaxserve.grammars.notations.tags import TagRules
from jaxserve.grammars.notations.typed_schemas import NotationError
from jaxserve.grammars.spec import GrammarPart, TagNotation

__all__ = ["NotationError", "argument_rules"]


def argument_rules(name: str, part: GrammarPart, schema: dict[str, Any], json_rule: JsonRule) -> list[str]:
    """Returns the rule `name` and those that it needs, or raises NotationError. `schema` is the part's, prepared."""
    assert part.notation
    rules = RuleSet(name, schema, json_rule)
    if isinstance(part.notation, TagNotation):
        body = TagRules(rules, part.notation, ArgumentTypes(json.loads(part.text))).arguments()
    else:
        body = QuoteRules(rules, part.notation).arguments()
    rules.define(name, body)
    return rules.lines
