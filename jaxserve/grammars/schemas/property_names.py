"""Replaces `propertyNames` with listed properties or with a pattern for the names."""

import math
import sys

from jaxserve.grammars.matching import select_valid
from jaxserve.grammars.schemas import patterns
from jaxserve.grammars.schemas.alternatives import (
    UNENFORCEABLE_KEYWORDS,
    Conjunction,
    Flattener,
    as_schema,
    constraints_of,
    exact_values,
    types_of,
)
from jaxserve.grammars.schemas.objects import MAX_OPTIONAL_PROPERTIES, list_pattern_matches, listed_names
from jaxserve.grammars.schemas.tree import Schema, SchemaTree, count_of, mapping_of, required_names

_STRING: Schema = {"type": "string"}
_UNENFORCEABLE = "propertyNames cannot be enforced; give it an enum, a length or one pattern without look-around"


def replace_property_names(tree: SchemaTree) -> None:
    flattener = Flattener(tree)
    for schema in tree.walk():
        if "propertyNames" not in schema:
            continue
        alternatives = flattener.exact_alternatives(schema.pop("propertyNames"))
        if alternatives is None:
            raise tree.error(schema, _UNENFORCEABLE)
        alternatives = [(_STRING, *each) for each in alternatives if "string" in types_of(each)]
        if any(map(_allows_any_name, alternatives)):
            continue

        tree.mark_narrowed(schema)
        names = exact_values(alternatives)
        _settle_listed_names(tree, schema, alternatives)
        if names is not None and ("patternProperties" in schema or _can_list(schema, names)):
            _list_names(tree, schema, names)
        else:
            _match_names(tree, schema, alternatives)


def _allows_any_name(alternative: Conjunction) -> bool:
    return all(constraints_of(part).keys() <= {"type"} for part in alternative)


def _can_list(schema: Schema, names: list[str]) -> bool:
    """Says whether names can become optional properties. llguidance cannot count those."""
    num_optional = len(set(names) - set(required_names(schema)))
    is_counted = "minProperties" in schema or "maxProperties" in schema
    return num_optional == 0 or (num_optional <= MAX_OPTIONAL_PROPERTIES and not is_counted)


def _settle_listed_names(tree: SchemaTree, schema: Schema, alternatives: list[Conjunction]) -> None:
    """Gives each listed or required name its whole schema in `properties`, which is false if the name is invalid."""
    names = listed_names(schema)
    valid_names: list[str] | None = []
    if alternatives:
        valid_names = select_valid({"anyOf": list(map(as_schema, alternatives))}, names)
    if valid_names is None:
        raise tree.error(schema, _UNENFORCEABLE)
    _add_properties(tree, schema, names)
    for name in set(names) - set(valid_names):
        mapping_of(schema, "properties")[name] = False


def _add_properties(tree: SchemaTree, schema: Schema, names: list[str]) -> None:
    """Lists names in `properties`, with the schemas that `patternProperties` or `additionalProperties` gave them."""
    if not names or not isinstance(schema.setdefault("properties", {}), dict):
        return
    for pattern in mapping_of(schema, "patternProperties"):
        list_pattern_matches(tree, schema, pattern, names)
    others = schema.get("additionalProperties", True)
    for name in names:
        if name not in schema["properties"] and others is not False:
            schema["properties"][name] = tree.share(others)


def _list_names(tree: SchemaTree, schema: Schema, names: list[str]) -> None:
    listed = mapping_of(schema, "properties")
    _add_properties(tree, schema, [name for name in names if name not in listed])
    schema.pop("patternProperties", None)
    schema["additionalProperties"] = False


def _match_names(tree: SchemaTree, schema: Schema, alternatives: list[Conjunction]) -> None:
    """Closes an object but for patterns, each of which matches only valid names."""
    others = schema.get("additionalProperties", True)
    value_schemas = mapping_of(schema, "patternProperties")
    if not value_schemas and others is not False:
        value_schemas = {"": others}

    narrowed = {}
    for pattern, value_schema in value_schemas.items():
        choices = [_name_pattern(tree, schema, ({"pattern": pattern}, *each)) for each in alternatives]
        # llguidance cannot read the anchors of a pattern whose alternatives are all the same.
        distinct_choices = dict.fromkeys(filter(None, choices))
        if joined := "|".join(distinct_choices):
            narrowed[joined] = value_schema

    # A pattern applies to listed properties too, which `additionalProperties` did not.
    if "" in value_schemas and others not in (True, {}):
        own_names = [
            name for name, value in mapping_of(schema, "properties").items() if not _is_same(tree, value, others)
        ]
        if any(select_valid({"pattern": pattern}, own_names) for pattern in narrowed):
            narrowed = {}
    schema["patternProperties"] = narrowed
    schema["additionalProperties"] = False


def _is_same(tree: SchemaTree, value: object, other: object) -> bool:
    return isinstance(value, dict) and tree.target(value) is other


def _name_pattern(tree: SchemaTree, schema: Schema, alternative: Conjunction) -> str:
    """Returns one pattern for the names that fit an alternative. It is empty if none do."""
    if (names := exact_values([alternative])) is not None:
        return "|".join(map(patterns.matching_only, names))

    own_patterns = {str(part["pattern"]) for part in alternative if part.get("pattern")}
    if len(own_patterns) > 1 or any(not UNENFORCEABLE_KEYWORDS.isdisjoint(part) for part in alternative):
        raise tree.error(schema, _UNENFORCEABLE)
    pattern = own_patterns.pop() if own_patterns else "^"
    shortest = max(count_of(part, "minLength", 0) for part in alternative)
    longest = min(count_of(part, "maxLength", sys.maxsize) for part in alternative)
    if shortest == 1 and select_valid({"pattern": pattern}, [""]) == []:
        shortest = 0
    if shortest == 0 and longest == sys.maxsize:
        return pattern

    limited = patterns.limit_length(pattern, shortest, math.inf if longest == sys.maxsize else longest)
    if limited is None:
        problem = "the length in propertyNames cannot be combined with this pattern; put the length in the pattern"
        raise tree.error(schema, problem)
    return limited
