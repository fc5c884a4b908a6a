"""Splits a schema into simple ones of one type each, with no references, unions or intersections at their top."""

import functools
from typing import Any, NamedTuple

from jaxserve.grammars.notations.json_types import ALL_TYPES, Types, own_types
from jaxserve.grammars.schemas.alternatives import Flattener
from jaxserve.grammars.schemas.tree import Schema

Keywords = dict[str, Any]

_OBJECT_KEYWORDS = {"properties", "additionalProperties", "patternProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems", "additionalItems"}
_KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "patterns"},
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"minItems", "maxItems", *_ARRAY_KEYWORDS},
    "object": {"required", "minProperties", "maxProperties", *_OBJECT_KEYWORDS},
}
_KEYWORDS_BY_TYPE["number"] = _KEYWORDS_BY_TYPE["integer"]
_CONSTRAINING_KEYWORDS = {"enum"}.union(*_KEYWORDS_BY_TYPE.values())


class NotationError(Exception):
    """A schema cannot be enforced in a notation."""


class TypedSchema(NamedTuple):
    """One way to satisfy a schema."""

    type: str
    # The keywords that constrain this type, with `const` as `enum`, and with a list, `patterns`, for `pattern`.
    # It is None if several schemas apply that cannot be merged.
    keywords: Keywords | None


class Member(NamedTuple):
    """A property that an object's schema names."""

    key: str
    schema: Any
    required: bool


class _Branch(NamedTuple):
    types: Types
    keywords: Keywords | None


def split_by_type(flattener: Flattener, schema: Any) -> list[TypedSchema]:
    """Splits a schema that llguidance has accepted, and so has no oneOf whose alternatives overlap."""
    alternatives = flattener.alternatives(schema)
    if alternatives is None:
        raise NotationError("its unions and references have too many alternatives")
    found = []
    for parts in alternatives:
        branch = functools.reduce(_intersect, map(_own_branch, parts), _Branch(ALL_TYPES, {}))
        for json_type in sorted(branch.types):
            keywords = None
            if branch.keywords is not None:
                relevant = {"enum", *_KEYWORDS_BY_TYPE.get(json_type, ())}
                keywords = {name: value for name, value in branch.keywords.items() if name in relevant}
            found.append(TypedSchema(json_type, keywords))
    return found


def allows_anything(found: list[TypedSchema]) -> bool:
    return {typed.type for typed in found if typed.keywords == {}} == ALL_TYPES


def object_members(keywords: Keywords | None) -> tuple[list[Member], Any] | None:
    """Returns an object's members, and the schema of its other properties. Returns None if there is more to enforce.

    An object that lists properties has no others, unless its schema says that it may.
    """
    if keywords is None or keywords.keys() - {"properties", "required", "additionalProperties"}:
        return None
    properties = keywords.get("properties", {})
    required = set(keywords.get("required", ()))
    members = [Member(key, schema, key in required) for key, schema in properties.items() if schema is not False]
    for key in sorted(required - properties.keys()):
        members.append(Member(key, keywords.get("additionalProperties", True), required=True))
    others = keywords.get("additionalProperties", not properties)
    if len(members) < len(required | properties.keys()):  # Another property could take a forbidden name.
        others = False
    return members, others


def _own_branch(schema: Schema) -> _Branch:
    keywords = {name: value for name, value in schema.items() if name in _CONSTRAINING_KEYWORDS}
    keywords.pop("patterns", None)
    if "pattern" in schema:
        keywords["patterns"] = [schema["pattern"]]
    if "const" in schema:
        keywords["enum"] = [schema["const"]]
    return _Branch(own_types(schema | {"nullable": False}), keywords)


def _intersect(first: _Branch, second: _Branch) -> _Branch:
    types = first.types & second.types
    if first.keywords is None or second.keywords is None:
        return _Branch(types, None)
    for related in (_OBJECT_KEYWORDS, _ARRAY_KEYWORDS):  # The meaning of each depends on the others beside it.
        if related & first.keywords.keys() and related & second.keywords.keys():
            return _Branch(types, None)

    merged = first.keywords | second.keywords
    for name in first.keywords.keys() & second.keywords.keys():
        if name in ("required", "patterns"):
            merged[name] = first.keywords[name] + second.keywords[name]
        elif first.keywords[name] != second.keywords[name]:
            return _Branch(types, None)
    return _Branch(types, merged)
