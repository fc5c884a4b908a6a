"""Walks a JSON schema: to tighten it, to refuse what would be enforced wrongly, and to find where a fault lies."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

MAX_DEPTH = 120  # Of JSON's objects and lists. llguidance reads no more than 128.
OWN_WHITESPACE = ("whitespace_pattern", "whitespace_flexible")  # Of llguidance's options, in x-guidance.

_DEFINITIONS = ("$defs", "definitions")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_INNER = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_MAY_ADD = ("additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref")

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_REAL_DAY = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"


def _inside(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Each with its JSON pointer from `schema`."""
    for keyword, value in schema.items():
        found: dict[str, Any] = {}
        if keyword in _MAPS and isinstance(value, dict):
            found = {"/" + name.replace("~", "~0").replace("/", "~1"): inner for name, inner in value.items()}
        elif keyword in _INNER:
            found = {f"/{at}": inner for at, inner in enumerate(value)} if isinstance(value, list) else {"": value}
        yield from ((f"/{keyword}{rest}", inner) for rest, inner in found.items() if isinstance(inner, dict))


def _walk(schema: Schema, pointer: str = "#") -> Iterator[tuple[str, Schema]]:
    yield pointer, schema
    for rest, inner in _inside(schema):
        yield from _walk(inner, pointer + rest)


def _levels(value: Any) -> Iterator[list[Any]]:
    """JSON's values, level by level, with no recursion."""
    level = [value]
    while level:
        yield level
        holders = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [inner for holder in holders for inner in holder]


def objection(root: Schema) -> str | None:
    """To a schema that llguidance would take, or fail on, without saying what is wrong."""
    if sum(1 for _ in _levels(root)) > MAX_DEPTH:
        return f"is nested more than {MAX_DEPTH} levels deep"
    if isinstance(options := root.get("x-guidance"), dict) and options.keys() - OWN_WHITESPACE:
        return f"cannot be used, at #/x-guidance: it may only have {' and '.join(OWN_WHITESPACE)}"
    for pointer, schema in _walk(root):
        values = (each for level in _levels([schema.get("const"), schema.get("enum")]) for each in level)
        if any(isinstance(each, int) and abs(each) > 2**53 for each in values):
            return f"cannot be used, at {pointer[:400]}: an integer above 2^53 would be rounded; make it a string"
    return None


def close(root: Schema, *, throughout: bool) -> None:
    """Leaves an object alone if anything but its `properties` may give it some, as the others in an allOf do."""
    found = dict(_walk(root)) if throughout else {"#": root}
    merged = {pointer for pointer in found if pointer.rpartition("/")[0].endswith("/allOf")}
    merged |= {str(found[pointer].get("$ref")) for pointer in merged}
    for schema in (found[pointer] for pointer in found.keys() - merged):
        listed, required = schema.get("properties"), schema.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and schema.keys().isdisjoint(_MAY_ADD):
            schema["additionalProperties"] = any(str(name) not in listed for name in required)


def keep_dates_real(root: Schema) -> None:
    """llguidance's formats give every year a 29 February, and allow a year 0, which few parsers do."""
    for _, schema in list(_walk(root)):
        if schema.get("format") in ("date", "date-time") and isinstance(others := schema.get("allOf", []), list):
            schema["allOf"] = [*others, {"pattern": _REAL_DAY}]


def locate(root: Schema, has_the_fault: Callable[[Schema], bool]) -> str:
    """The pointer to the innermost schema that has the root's fault by itself."""
    definitions = {name: root[name] for name in _DEFINITIONS if name in root}
    pointer, schema = "#", root
    while True:
        # Without the definitions first, so that the fault itself is found, and not a reference to it.
        tries = [(each, shared) for shared in ({}, definitions)[: 1 + bool(definitions)] for each in _inside(schema)]
        if not (found := next((each for each, shared in tries if has_the_fault(shared | each[1])), None)):
            return pointer
        pointer, schema = pointer + found[0], found[1]
