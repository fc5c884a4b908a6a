"""Flattens a schema's references and unions into alternatives, and finds the types and values that each allows."""

import json
from typing import Any

from jaxserve.grammars.matching import select_valid
from jaxserve.grammars.schemas.tree import APPLICATORS, Schema, SchemaTree, list_of

# One alternative of a schema. A value fits it if it fits all of these parts, leaving aside their applicators.
Conjunction = tuple[Schema, ...]

TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
ENFORCED_KEYWORDS = frozenset(
    {
        *("type", "enum", "const"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minLength", "maxLength", "pattern", "format"),
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"),
        *("properties", "patternProperties", "additionalProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties"),
    }
)
UNENFORCEABLE_KEYWORDS = frozenset(
    {
        *("not", "if", "then", "else", "$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
        *("contains", "minContains", "maxContains", "unevaluatedItems"),
        *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    }
)

_MAX_DEPTH = 32  # Of applicators within applicators. A cycle of references ends here too.
_MAX_SIZE = 10_000  # The schemas in all the alternatives together. An allOf of unions multiplies them.
_MAX_INTEGERS = 100  # A range of up to so many integers counts as a list of values.
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}


class Flattener:
    """Finds the alternatives of subschemas. It remembers them, so it must not outlive a change to a union."""

    def __init__(self, tree: SchemaTree) -> None:
        self._tree = tree
        self._known: dict[int, tuple[Schema, list[Conjunction] | None]] = {}

    def alternatives(self, schema: Any, depth: int = 0) -> list[Conjunction] | None:
        """Returns a schema's alternatives, or None if they are unknown or too many. A oneOf counts as an anyOf."""
        if isinstance(schema, bool):
            return [()] if schema else []
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return None
        if id(schema) not in self._known:
            self._known[id(schema)] = (schema, self._flatten(schema, depth))
        return self._known[id(schema)][1]

    def exact_alternatives(self, schema: Any) -> list[Conjunction] | None:
        """Returns a schema's alternatives only if they allow no more than it does."""
        alternatives = self.alternatives(schema)
        if any("oneOf" in part for alternative in alternatives or () for part in alternative):
            return None
        return alternatives

    def _flatten(self, schema: Schema, depth: int) -> list[Conjunction] | None:
        unions = [[member] for member in list_of(schema, "allOf")]
        unions += [list_of(schema, keyword) for keyword in ("anyOf", "oneOf") if keyword in schema]
        if "$ref" in schema:
            unions.append([self._tree.target(schema)])

        product: list[Conjunction] = [(schema,)]
        for branches in unions:
            choices: list[Conjunction] = []
            size = 0
            for branch in branches:
                alternatives = self.alternatives(branch, depth + 1)
                if alternatives is None:
                    return None
                choices += alternatives
                size += len(alternatives) * _size(product) + len(product) * _size(alternatives)
                if size > _MAX_SIZE:
                    return None
            product = [earlier + choice for earlier in product for choice in choices]
        return product


def constraints_of(schema: Schema) -> Schema:
    """Returns a schema's keywords without its annotations and applicators."""
    return {key: value for key, value in schema.items() if key in ENFORCED_KEYWORDS or key in UNENFORCEABLE_KEYWORDS}


def is_annotation(keyword: str) -> bool:
    return keyword not in ENFORCED_KEYWORDS and keyword not in UNENFORCEABLE_KEYWORDS and keyword not in APPLICATORS


def as_schema(alternative: Conjunction) -> Schema:
    return {"allOf": [constraints_of(part) for part in alternative]}


def types_of(alternative: Conjunction) -> set[str]:
    """Returns the types that an alternative's values may have. An integer counts as a number."""
    types = set(TYPES)
    for part in alternative:
        if "type" in part:
            types &= {"number" if name == "integer" else name for name in _type_names(part)}
        if (values := _listed_values(part)) is not None:
            types &= set(map(type_of, values))
    return types


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def possible_values(alternative: Conjunction) -> list[Any] | None:
    """Returns a list that holds every value of an alternative, and maybe more, or None if there is no short list."""
    types = types_of(alternative)
    lists = [values for part in alternative if (values := _listed_values(part)) is not None]
    if lists:
        values = min(lists, key=len)
    elif types <= {"boolean", "null"}:
        values = [True, False, None]
    else:
        return _integers_of(alternative)
    return [value for value in values if type_of(value) in types]


def exact_values(alternatives: list[Conjunction]) -> list[Any] | None:
    """Returns once each value that some alternatives allow, or None if there is no short list of them."""
    distinct = {}
    for alternative in alternatives:
        values = possible_values(alternative)
        keywords = [keyword for part in alternative for keyword in constraints_of(part) if keyword != "type"]
        is_plain_list = keywords in ([], ["enum"], ["const"]) and not any(type(each) is float for each in values or ())
        if values and not is_plain_list:
            values = select_valid(as_schema(alternative), values)
        if values is None:
            return None
        distinct.update({identity_of(value): value for value in values})
    return list(distinct.values())


def identity_of(value: Any) -> str:
    """Returns a text that is the same for two values if JSON Schema calls them equal, as it does 1 and 1.0."""

    def parse_float(text: str) -> float:
        number = float(text)
        return int(number) if number.is_integer() else number

    normalized = json.loads(json.dumps(value), parse_float=parse_float)
    return json.dumps(normalized, sort_keys=True)


def _listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return list_of(schema, "enum") if "enum" in schema else None


def _integers_of(alternative: Conjunction) -> list[Any] | None:
    """Returns the integers between an alternative's bounds, if it allows nothing else and they are few."""

    def bounds(*keywords: str) -> list[int]:
        return [part[keyword] for part in alternative for keyword in keywords if type(part.get(keyword)) is int]

    is_integer = any(_type_names(part) == ["integer"] for part in alternative)
    lower = bounds("minimum", "exclusiveMinimum")
    upper = bounds("maximum", "exclusiveMaximum")
    if not (is_integer and lower and upper) or min(upper) - max(lower) > _MAX_INTEGERS:
        return None
    return list(range(max(lower), min(upper) + 1))


def _type_names(schema: Schema) -> list[str]:
    return [str(name) for name in list_of(schema, "type") or [schema.get("type")]]


def _size(alternatives: list[Conjunction]) -> int:
    return sum(map(len, alternatives))
