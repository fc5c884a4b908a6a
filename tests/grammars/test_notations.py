"""Grammars for the formats whose arguments are not JSON: what they allow is valid, and they allow what is usual."""

import datetime
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from tests.support import round_trips
from tests.support.grammars import Walk, opened, with_markers
from tests.support.schemas import SCHEMAS, WORD, record, validate
from tests.support.tools import TEMPLATES

# The formats, each with whether its markers are special tokens.
FORMS = [("qwen-xml", False), ("glm45", True), ("glm47", False), ("gemma4", True), ("gemma4", False)]
BOUNDED = {"type": "integer", "minimum": 100, "maximum": 120}


def formatted(*names):
    return record(**{name: {"type": "string", "format": name} for name in names})


OBJECTS = {name: SCHEMAS[name] for name in ("record", "enum", "nested", "optional", "formats", "pattern", "tree")}
OBJECTS |= {
    "values": record(a=SCHEMAS["list"], b=SCHEMAS["union"], c=SCHEMAS["tuple"]),
    "mixed": record(
        a={"anyOf": [{"type": "string", "pattern": "^[0-9n\\[]{1,2}$"}, BOUNDED, SCHEMAS["tuple"]]},
        b={"enum": ["1", "null", "x", 2, None, True]},
    ),
    "either": {"anyOf": [record(a={"type": "string", "pattern": "^[1a]$"}), record(a=BOUNDED, b={"type": "null"})]},
    "map": {"type": "object", "additionalProperties": BOUNDED, "required": ["a"]},
    "times": formatted("date-time", "time", "duration"),
    "addresses": formatted("ipv6", "uuid"),
    "search": record(a={"type": "string", "pattern": "^a|[|]$|(b|c)d", "maxLength": 3}),
}


def walk_for(form, special, schema):
    model = opened(with_markers() if special else "qwen2-tiny", chat_template=TEMPLATES[form])
    tools = [{"function": {"name": "edit", "parameters": schema}}]
    return Walk(model, max_length=2000, tools=tools, tool_choice={"function": {"name": "edit"}})


def say(walk, form, arguments):
    said = walk.say(round_trips.Template(TEMPLATES[form]).reply([("edit", arguments)]))
    return said and json.loads(said[1][0])


@pytest.mark.parametrize(("form", "special"), FORMS[:2] + FORMS[3:4])
@pytest.mark.parametrize("name", OBJECTS)
def test_any_walk_through_a_call_is_valid(form, special, name):
    walk = walk_for(form, special, OBJECTS[name])
    runs = [walk.run(seed, liked=b'"]},<>/|\n:SZ') for seed in range(8)]
    finished = [calls for _, calls, reason in runs if reason == "tool_calls"]
    assert len(finished) >= 2
    for [call] in finished:
        validate(call.arguments, OBJECTS[name])


class Mode(enum.Enum):
    FAST = "fast"
    SAFE = "safe"


class Edit(pydantic.BaseModel):
    line: int
    text: str | None = None


class Request(pydantic.BaseModel):
    at: datetime.datetime
    code: str
    edits: list[Edit]
    extra: dict[str, object]
    id: uuid.UUID
    level: Literal[1, 2, "max"]
    mode: Mode
    note: str | None
    size: int | str
    tag: Annotated[str, pydantic.Field(pattern=r"^\w+-\d$", max_length=9)] = "a-1"
    url: pydantic.AnyUrl | None = None


USUAL = {
    "at": "2024-02-29T10:00:00+01:00",
    "code": '  if a < "b":\n\treturn {}  # </parameter> or </tool_call>\n',
    "edits": [{"line": 1, "text": "42"}, {"line": 2, "text": None}, {"line": 3}],
    "extra": {"a": [1.5, "b", {"c": True}]},
    "id": "123e4567-e89b-12d3-a456-426614174000",
    "level": 2,
    "mode": "safe",
    "note": None,
    "size": "10 Downing Street",
}


@pytest.mark.parametrize(("form", "special"), FORMS)
def test_what_a_template_writes_for_a_pydantic_model_is_allowed_and_read_back(form, special):
    walk = walk_for(form, special, Request.model_json_schema())
    usual = USUAL
    if special:  # Within a value, a special token would have to be spelt out, which `say` does not do.
        usual = USUAL | {"code": "  a\n"}
    other = usual | {"level": "max", "note": "nullable", "size": 10, "tag": "ab-2", "url": "https://a.example/b?c=d#e"}
    for arguments in (usual, other):
        Request.model_validate(arguments)
        assert say(walk, form, arguments) == arguments
    for wrong in ({"at": "2023-02-29T10:00:00Z"}, {"level": 3}, {"tag": "a-b"}, {"edits": [{}]}, {"unknown": 1}):
        assert say(walk, form, usual | wrong) is None


@pytest.mark.parametrize(("form", "special"), FORMS)
def test_a_long_string_and_any_usual_key_are_allowed(form, special):
    schema = record(a={"type": "string", "maxLength": 4096}) | {"additionalProperties": {"type": "integer"}}
    arguments = {"a": "hello", "src/$a b.py": 1}
    assert say(walk_for(form, special, schema), form, arguments) == arguments


@pytest.mark.parametrize(
    ("types", "raw", "value"),
    [
        (["string", "null"], "None", None),
        (["integer", "null"], "None", None),
        (["integer", "null"], "7", 7),
        ("boolean", "True", True),
        (["string", "number"], "1e-07", 1e-7),
    ],
)
def test_a_scalar_may_be_written_as_qwens_templates_do_in_python(types, raw, value):
    walk = walk_for("qwen-xml", False, record(a={"type": types}))
    _, [arguments] = walk.say(
        f"<tool_call>\n<function=edit>\n<parameter=a>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    )
    assert json.loads(arguments) == {"a": value}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"patternProperties": {"^a": WORD}}, "format of tool calls: at its top"),
        (record(**{"a>b": WORD}), "cannot hold the name 'a>b'"),
        (record(a={"not": {}}), "at #/properties/a"),
    ],
)
def test_a_schema_that_tags_cannot_express_is_refused_by_its_tools_name(schema, words):
    rejection = walk_for("qwen-xml", False, schema).verdict
    assert "edit" in rejection.field and re.search(words, rejection.problem)
