"""Walks a JSON schema: to tighten it, to refuse what would be enforced wrongly, and to find where an error lies."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

MAX_DEPTH = 120  # Of nested JSON objects and lists. llguidance reads no more than 128.
WHITESPACE_OPTIONS = ("whitespace_pattern", "whitespace_flexible")  # These are llguidance's, under "x-guidance".

_DEFINITION_KEYWORDS = ("$defs", "definitions")
# The values of these map names to schemas.
_MAPPING_KEYWORDS = ("properties", "patternProperties", *_DEFINITION_KEYWORDS)
# The values of these are schemas, or lists of schemas.
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# With any of these, an object may have properties that its "properties" does not list.
_EXTENDING_KEYWORDS = ("additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref")

_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"  # From 04 to 96.
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_NONZERO_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_NOT_FEBRUARY_29 = "(0[13-9]|1|02-([01]|2[0-8]))"
_POSSIBLE_DATE = f"^({_NONZERO_YEAR}-{_NOT_FEBRUARY_29}|{_LEAP_YEAR}-02-29)"


def find_problem(root: Schema) -> str | None:
    """Returns what is wrong with a schema that llguidance would accept, or fail on, without saying so."""
    depth = sum(1 for _ in _json_levels(root))
    if depth > MAX_DEPTH:
        return f"is nested more than {MAX_DEPTH} levels deep"
    options = root.get("x-guidance")
    if isinstance(options, dict) and any(option not in WHITESPACE_OPTIONS for option in options):
        return f"cannot be used, at #/x-guidance: it may only have {' and '.join(WHITESPACE_OPTIONS)}"
    for pointer, schema in _walk(root):
        if _has_huge_integer([schema.get("const"), schema.get("enum")]):
            return f"cannot be used, at {pointer[:400]}: an integer above 2^53 would be rounded; make it a string"
    return None


def forbid_additional_properties(root: Schema, *, throughout: bool) -> None:
    """Limits the root object, or with `throughout` every object, to the properties that it lists.

    An object is left alone if anything else may give it properties, as the other members of an allOf do.
    """
    schemas = dict(_walk(root)) if throughout else {"#": root}
    all_of_pointers = set()  # The members of each allOf, and the schemas that they refer to.
    for pointer, schema in schemas.items():
        parent_pointer, _, _ = pointer.rpartition("/")
        if parent_pointer.endswith("/allOf"):
            all_of_pointers.add(pointer)
            all_of_pointers.add(str(schema.get("$ref")))

    for pointer, schema in schemas.items():
        if pointer in all_of_pointers or any(keyword in schema for keyword in _EXTENDING_KEYWORDS):
            continue
        properties = schema.get("properties")
        required = schema.get("required", [])
        if isinstance(properties, dict) and isinstance(required, list):
            requires_unlisted = any(str(name) not in properties for name in required)
            schema["additionalProperties"] = requires_unlisted


def forbid_impossible_dates(root: Schema) -> None:
    """Adds a pattern to each date. llguidance allows 29 February in any year, and a year 0, which few parsers do."""
    for _, schema in list(_walk(root)):
        all_of = schema.get("allOf", [])
        if schema.get("format") in ("date", "date-time") and isinstance(all_of, list):
            schema["allOf"] = [*all_of, {"pattern": _POSSIBLE_DATE}]


def locate_error(root: Schema, has_same_error: Callable[[Schema], bool]) -> str:
    """Returns the JSON pointer of the innermost subschema that has the root's error by itself."""
    definitions = {keyword: root[keyword] for keyword in _DEFINITION_KEYWORDS if keyword in root}
    # Subschemas are first tried without the definitions, so that the error itself is found, and not a reference to it.
    contexts: list[Schema] = [{}, definitions] if definitions else [{}]

    def find_failing_child(schema: Schema) -> tuple[str, Schema] | None:
        for context in contexts:
            for path, child in _children(schema):
                if has_same_error(context | child):
                    return path, child
        return None

    pointer = "#"
    schema = root
    while failing := find_failing_child(schema):
        path, schema = failing
        pointer += path
    return pointer


def _walk(schema: Schema, pointer: str = "#") -> Iterator[tuple[str, Schema]]:
    """Yields a schema and all the schemas within it, each with its JSON pointer."""
    yield pointer, schema
    for path, child in _children(schema):
        yield from _walk(child, pointer + path)


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Yields the schemas directly within this one, each with its relative JSON pointer."""
    for keyword, value in schema.items():
        if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
            children = {f"/{keyword}/{_escape_pointer(name)}": child for name, child in value.items()}
        elif keyword in _SUBSCHEMA_KEYWORDS and isinstance(value, list):
            children = {f"/{keyword}/{index}": child for index, child in enumerate(value)}
        elif keyword in _SUBSCHEMA_KEYWORDS:
            children = {f"/{keyword}": value}
        else:
            continue
        for path, child in children.items():
            if isinstance(child, dict):
                yield path, child


def _escape_pointer(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")


def _has_huge_integer(value: Any) -> bool:
    items = itertools.chain.from_iterable(_json_levels(value))
    return any(isinstance(item, int) and abs(item) > 2**53 for item in items)


def _json_levels(value: Any) -> Iterator[list[Any]]:
    """Yields the values in some JSON, level by level. It does not recurse, so any depth is safe."""
    level = [value]
    while level:
        yield level
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level += item.values()
            elif isinstance(item, list):
                next_level += item
        level = next_level
