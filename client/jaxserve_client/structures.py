"""The shape that a reply must have, from any of the keywords that can ask for one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxserve_client import checks
from jaxserve_client.checks import invalid, refuse

MAX_CHARACTERS = 2**20
ANY_OBJECT = '{"type": "object"}'

_KINDS = ("json", "regex", "choice", "grammar")
_OPTIONS = ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
STRUCTURE_KEYWORDS = ["response_format", "structured_outputs", *(f"guided_{each}" for each in (*_KINDS, _OPTIONS[0]))]


@dataclass(frozen=True)
class Structure:
    kind: str  # One of _KINDS.
    text: str  # For a choice, a JSON list.
    field: str  # Where the caller gave it.
    whitespace: str | None = None  # A regex for what may stand between JSON's tokens. Empty for nothing.
    closed: bool = False  # Objects have only the properties that their schemas list.


def checked_structure(keywords: Mapping[str, Any]) -> Structure | None:
    """Some clients send every keyword, so an empty one counts as not given."""
    given = keywords.get("structured_outputs") or {}
    if not isinstance(given, Mapping):
        raise refuse("structured_outputs", f"an object with one of {', '.join(_KINDS)}", given)
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    for name in given.keys() - {*_KINDS, *_OPTIONS, "json_object", "disable_fallback"}:
        raise invalid("structured_outputs", f"cannot have {str(name)[:64]!r}; it takes one of {', '.join(_KINDS)}")

    found = [_structure(kind, given[kind], f"structured_outputs.{kind}") for kind in _KINDS if kind in given]
    if checks.switch(name := "structured_outputs.json_object", given.get("json_object", False)):
        found.append(Structure("json", ANY_OBJECT, name))
    found += [_structure(kind, keywords[name], name) for kind in _KINDS if keywords.get(name := f"guided_{kind}")]
    found += _response_format(keywords.get("response_format") or {"type": "text"})
    if len(found) > 1:
        raise invalid(found[1].field, f"cannot be given together with {found[0].field}: a reply has one shape")

    name = "structured_outputs.whitespace_pattern" if "whitespace_pattern" in given else "guided_whitespace_pattern"
    pattern = given.get("whitespace_pattern", keywords.get("guided_whitespace_pattern"))
    whitespace = None if pattern is None else _bounded(name, checks.text(name, pattern))
    compact, closed = (checks.switch(f"structured_outputs.{each}", given.get(each, False)) for each in _OPTIONS[1:])
    if not found and given.keys() - {"disable_fallback"}:
        raise invalid("structured_outputs", f"needs one of {', '.join(_KINDS)} or json_object")
    if (whitespace is not None or compact or closed) and (found[0].kind != "json" if found else whitespace):
        raise invalid(name if whitespace is not None else "structured_outputs", "has an option that needs a JSON shape")
    return replace(found[0], whitespace="" if compact else whitespace, closed=closed) if found else None


def checked_schema(name: str, value: Any) -> str:
    """Takes a JSON schema, its text, or a Pydantic model."""
    if isinstance(value, str):
        value = checks.parsed_json(name, _bounded(name, value))
    elif hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    return _bounded(name, json.dumps(checks.json_object(name, value), ensure_ascii=False))


def _response_format(given: Any) -> list[Structure]:
    if hasattr(given, "model_json_schema"):
        return [_structure("json", given, "response_format")]
    kind = given.get("type") if isinstance(given, Mapping) else None
    if kind == "json_schema":
        name, inner = "response_format.json_schema.schema", given.get("json_schema")
        if not isinstance(inner, Mapping) or inner.get("schema") is None:
            raise invalid(name, 'is missing; give {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}')
        return [_structure("json", inner["schema"], name)]
    if kind not in ("text", "json_object"):
        raise refuse("response_format", "an object whose type is text, json_object or json_schema", given)
    if kind == "json_object" and given.get("schema"):
        raise invalid("response_format.schema", "needs the type json_schema, and belongs in json_schema.schema")
    return [] if kind == "text" else [Structure("json", ANY_OBJECT, "response_format")]


def _structure(kind: str, value: Any, name: str) -> Structure:
    if kind == "json":
        return Structure(kind, checked_schema(name, value), name)
    if kind == "choice":
        items = checks.items(name, value, "a list of strings")
        choices = [checks.text(f"{name}[{index}]", item) for index, item in enumerate(items)]
        value = json.dumps(choices, ensure_ascii=False) if choices else ""
    if not checks.text(name, value):
        raise invalid(name, "is empty")
    return Structure(kind, _bounded(name, value), name)


def _bounded(name: str, text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise invalid(name, f"is too large: it has {len(text)} characters, and may have {MAX_CHARACTERS}")
    return text
