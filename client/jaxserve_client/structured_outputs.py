"""Reads the constraint on a reply from whichever keyword asks for structured outputs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxserve_client import checks
from jaxserve_client.checks import invalid, wrong_value

MAX_CHARACTERS = 2**20
ANY_OBJECT = '{"type": "object"}'

_KINDS = ("json", "regex", "choice", "grammar")
_KINDS_TEXT = ", ".join(_KINDS)
_STRUCTURED_OUTPUTS_KEYS = {
    *_KINDS,
    "json_object",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
    "strict",
    "disable_fallback",  # vLLM has this. It is accepted, and means nothing here.
}
CONSTRAINT_KEYWORDS = [
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "guided_whitespace_pattern",
]


@dataclass(frozen=True)
class OutputConstraint:
    """A JSON schema, a regex, a list of choices or a grammar that the reply must match."""

    kind: str  # One of _KINDS.
    text: str  # For a choice, this is a JSON list.
    field: str  # The request field that it came from, which errors name.
    whitespace: str | None = None  # A regex for the whitespace between JSON's tokens. If empty, there is none.
    disable_additional_properties: bool = False  # Objects have only the properties that their schemas list.
    strict: bool = False  # A schema is refused unless every keyword of it can be enforced.


def checked_constraint(keywords: Mapping[str, Any]) -> OutputConstraint | None:
    """Returns the request's constraint, if any. Some clients send every keyword, so an empty one counts as absent."""
    structured_outputs = _checked_structured_outputs(keywords.get("structured_outputs") or {})
    constraint = _find_constraint(structured_outputs, keywords)

    if "whitespace_pattern" in structured_outputs:
        whitespace_field = "structured_outputs.whitespace_pattern"
        whitespace = structured_outputs["whitespace_pattern"]
    else:
        whitespace_field = "guided_whitespace_pattern"
        whitespace = keywords.get("guided_whitespace_pattern")
    if whitespace is not None:
        _check_size(whitespace_field, checks.text(whitespace_field, whitespace))
    disable_any_whitespace = _flag(structured_outputs, "disable_any_whitespace")
    disable_additional_properties = _flag(structured_outputs, "disable_additional_properties")

    needs_json = "has an option that needs a JSON shape"
    if constraint is None:
        if structured_outputs.keys() - {"disable_fallback"}:
            raise invalid("structured_outputs", f"needs one of {_KINDS_TEXT} or json_object")
        if whitespace:
            raise invalid(whitespace_field, needs_json)
        return None
    if constraint.kind != "json":
        if whitespace is not None:
            raise invalid(whitespace_field, needs_json)
        if disable_any_whitespace or disable_additional_properties:
            raise invalid("structured_outputs", needs_json)
    if disable_any_whitespace:
        whitespace = ""
    return replace(
        constraint,
        whitespace=whitespace,
        disable_additional_properties=disable_additional_properties,
        strict=constraint.strict or _flag(structured_outputs, "strict"),
    )


def checked_schema(name: str, value: Any) -> str:
    """Takes a JSON schema, its text or a Pydantic model, and returns the schema's text."""
    if isinstance(value, str):
        _check_size(name, value)
        value = checks.parsed_json(name, value)
    elif hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    schema = json.dumps(checks.json_object(name, value), ensure_ascii=False)
    _check_size(name, schema)
    return schema


def _checked_structured_outputs(value: Any) -> dict[str, Any]:
    """Returns the entries of the keyword `structured_outputs` that are neither null nor false."""
    if not isinstance(value, Mapping):
        raise wrong_value("structured_outputs", f"an object with one of {_KINDS_TEXT}", value)
    entries = {}
    for key, entry in value.items():
        if entry is None or entry is False:
            continue
        if key not in _STRUCTURED_OUTPUTS_KEYS:
            raise invalid(
                "structured_outputs", f"cannot have {str(key)[:64]!r}; it takes one of {_KINDS_TEXT} or json_object"
            )
        entries[key] = entry
    return entries


def _flag(structured_outputs: Mapping[str, Any], key: str) -> bool:
    return checks.boolean(f"structured_outputs.{key}", structured_outputs.get(key, False))


def _find_constraint(structured_outputs: Mapping[str, Any], keywords: Mapping[str, Any]) -> OutputConstraint | None:
    """Looks in every field that can hold a constraint, and refuses a request that has two."""
    constraints = []
    for kind in _KINDS:
        if kind in structured_outputs:
            constraints.append(_make_constraint(kind, structured_outputs[kind], f"structured_outputs.{kind}"))
    if _flag(structured_outputs, "json_object"):
        constraints.append(OutputConstraint("json", ANY_OBJECT, "structured_outputs.json_object"))
    for kind in _KINDS:
        name = f"guided_{kind}"
        if keywords.get(name):
            constraints.append(_make_constraint(kind, keywords[name], name))
    if constraint := _from_response_format(keywords.get("response_format")):
        constraints.append(constraint)

    if len(constraints) > 1:
        first, second = constraints[:2]
        raise invalid(second.field, f"cannot be given together with {first.field}: a reply has one shape")
    return constraints[0] if constraints else None


def _from_response_format(response_format: Any) -> OutputConstraint | None:
    if not response_format:
        return None
    if hasattr(response_format, "model_json_schema"):
        return _make_constraint("json", response_format, "response_format")
    format_type = response_format.get("type") if isinstance(response_format, Mapping) else None
    if format_type == "text":
        return None
    if format_type == "json_object":
        if response_format.get("schema"):
            raise invalid("response_format.schema", "needs the type json_schema, and belongs in json_schema.schema")
        return OutputConstraint("json", ANY_OBJECT, "response_format")
    if format_type == "json_schema":
        name = "response_format.json_schema.schema"
        json_schema = response_format.get("json_schema")
        if not isinstance(json_schema, Mapping) or json_schema.get("schema") is None:
            raise invalid(name, 'is missing; give {"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}')
        strict = checks.boolean("response_format.json_schema.strict", json_schema.get("strict") or False)
        return replace(_make_constraint("json", json_schema["schema"], name), strict=strict)
    raise wrong_value("response_format", "an object whose type is text, json_object or json_schema", response_format)


def _make_constraint(kind: str, value: Any, name: str) -> OutputConstraint:
    if kind == "json":
        return OutputConstraint(kind, checked_schema(name, value), name)
    if kind == "choice":
        items = checks.as_list(name, value, "a list of strings")
        if not items:
            raise invalid(name, "is empty")
        choices = [checks.text(f"{name}[{index}]", item) for index, item in enumerate(items)]
        value = json.dumps(choices, ensure_ascii=False)
    text = checks.text(name, value)
    if not text:
        raise invalid(name, "is empty")
    _check_size(name, text)
    return OutputConstraint(kind, text, name)


def _check_size(name: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise invalid(name, f"is too large: it has {len(text)} characters, and may have {MAX_CHARACTERS}")
