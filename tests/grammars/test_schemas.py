"""What the schemas of pydantic and of agents' tools allow, by jsonschema and by pydantic itself."""

import datetime
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLTokenizer
from pydantic import BaseModel, Field, TypeAdapter, confloat, conint, constr

from jaxserve.grammars import lark
from jaxserve.grammars.matching import start_matching
from jaxserve.grammars.spec import GrammarPart, GrammarSpec
from tests.support.grammars import Walk, opened
from tests.support.schemas import WORD, record

BYTES = LLTokenizer("byte")
INTEGER = {"type": "integer"}
NULL = {"type": "null"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DECIMAL_TEXT = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}  # As pydantic 2.12 writes it.
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


class Grammar:
    """A schema's grammar over single bytes, which is quick to walk through."""

    def __init__(self, schema, strict=False):
        self.schema = schema
        part = GrammarPart("json", json.dumps(schema), "schema", whitespace="", strict=strict)
        self.verdict = lark.write(GrammarSpec((part,)), BYTES)

    def start(self):
        assert isinstance(self.verdict, str), self.verdict
        return start_matching(BYTES, self.verdict)

    def allows_text(self, text):
        matcher = self.start()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def allows(self, value):
        return self.allows_text(json.dumps(value, separators=(",", ":"), ensure_ascii=False))

    def is_valid(self, value):
        validator = jsonschema.validators.validator_for(self.schema)
        return validator(self.schema, format_checker=validator.FORMAT_CHECKER).is_valid(value)

    def replies(self, count=25):
        """Returns random replies, each checked by jsonschema. No walk may meet a dead end."""
        start = self.start()
        texts = [text for seed in range(count) if (text := self._walk(start.deep_copy(), random.Random(seed)))]
        assert len(texts) >= count / 2
        for text in texts:
            assert self.is_valid(json.loads(text)), text
        return texts

    def _walk(self, matcher, rng):
        text = bytearray()
        while len(text) < 400:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), text
            allowed = np.flatnonzero(bits[:256]).tolist()
            if matcher.is_accepting() and (not allowed or rng.random() < 0.1):
                return text.decode()
            liked = rng.choice([b'"]})', b'",:@./-[({\\', b""])
            byte = rng.choice([each for each in allowed if each in liked] or allowed)
            assert matcher.consume_token(byte)
            text.append(byte)
        return None


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Hound(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    level: Literal[Level.LOW] = Level.LOW


class Terrier(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    level: Literal[Level.HIGH] = Level.HIGH


class Pack(BaseModel):
    kind: Literal["pack"] = "pack"
    leader: "Annotated[Cat | Pack, Field(discriminator='kind')]"


Dog = Annotated[Hound | Terrier, Field(discriminator="level")]
Pet = Annotated[Cat | Dog | Pack, Field(discriminator="kind")]

# Each type, with a value that a model must be able to write.
TYPES = {
    "path": (Path, "/tmp/a b"),
    "secret": (pydantic.SecretStr, "hunter2"),
    "bytes": (bytes, "é"),
    "base64": (pydantic.Base64Bytes, "aGk/Pw=="),
    "base64url": (pydantic.Base64UrlBytes, "aGk_Pz8="),
    "uuid": (uuid.UUID, str(uuid.NAMESPACE_DNS)),
    "uuid1": (pydantic.UUID1, str(uuid.NAMESPACE_DNS)),
    "uuid3": (pydantic.UUID3, str(uuid.uuid3(uuid.NAMESPACE_DNS, "a"))),
    "uuid4": (pydantic.UUID4, "f47ac10b-58cc-4372-a567-0e02b2c3d479"),
    "uuid5": (pydantic.UUID5, str(uuid.uuid5(uuid.NAMESPACE_DNS, "a"))),
    "regex": (re.Pattern, r"^(?:[a-z0-9_-]+|(\d{1,3}\.)*?)\b.$"),
    "date": (datetime.date, "2024-02-29"),
    "time": (datetime.time, "23:59:59.5+01:00"),
    "datetime": (pydantic.AwareDatetime, "1999-12-31T23:59:59Z"),
    "timedelta": (datetime.timedelta, "P3DT4H30M"),
    "url": (pydantic.AnyUrl, "https://me@a-b.example.com:8080/a%20b/?q=1&r=/#top"),
    "url-without-host": (pydantic.AnyUrl, "mailto:me@example.com"),
    "file-url": (pydantic.AnyUrl, "file:///etc/hosts"),
    "address": (pydantic.IPvAnyAddress, "2001:db8::1"),
    "interface": (pydantic.IPvAnyInterface, "192.0.2.7/24"),
    "network": (pydantic.IPvAnyNetwork, "172.16.0.0/12"),
    "ipv6-network": (ipaddress.IPv6Network, "2001:db8::/32"),
    "json": (pydantic.Json, '{"a": [1, {"b": null}]}'),
    "set-of-enum": (set[Colour], ["blue", "red"]),
    "set-of-literal": (frozenset[Literal["a", 2, None]], [None, 2, "a"]),
    "set-of-bool": (set[bool] | None, [False, True]),
    "set-of-few-integers": (set[conint(gt=0, le=4)], [4, 1]),
    "set-with-lengths": (Annotated[set[Colour | None], Field(min_length=2, max_length=3)], [None, "red"]),
    "enum-keys": (dict[Colour, dict[Colour, bool]], {"red": {"green": True}, "blue": {}}),
    "counted-enum-keys": (Annotated[dict[Colour, bool], Field(min_length=1, max_length=2)], {"blue": True}),
    "integer-enum-keys": (dict[Level, bool], {}),
    "uuid-keys": (dict[uuid.UUID, bool], {str(uuid.NAMESPACE_DNS): True}),
    "date-keys": (dict[datetime.date, bool], {"2024-02-29": True}),
    "url-keys": (dict[pydantic.AnyUrl, bool], {"http://a.b": True}),
    "short-keys": (dict[constr(min_length=2, max_length=3), bool], {"a\n": True, "abc": False}),
    "pattern-keys": (dict[constr(pattern="^x-"), bool], {"x-a": True}),
    "short-pattern-keys": (dict[constr(pattern="^[a-z][a-z_]*$", min_length=2, max_length=4), bool], {"ab_c": True}),
    "tagged-union": (Pet, {"kind": "puppy", "level": 2}),
    "optional-tagged-unions": (list[Pet | None], [None, {"kind": "pack", "leader": {"kind": "cat"}}]),
    "int64": (conint(ge=-(2**63), le=2**63 - 1), 1_700_000_000_000_000_000),
    "uint64": (conint(ge=0, lt=2**64), 0),
    "large-integer": (conint(gt=2**60), 2**61),
    "wide-float": (confloat(ge=1e-7, le=1e21), 12.5),
    "any-double": (confloat(ge=-1.7976931348623157e308, le=1.7976931348623157e308), -0.5),
    "positive-double": (confloat(ge=5e-324), 0.001),
    "small-float": (confloat(gt=0, lt=0.5), 0.25),
}


@pytest.mark.parametrize("name", TYPES)
def test_pydantic_accepts_any_reply_to_its_own_schema(name):
    annotation, example = TYPES[name]
    adapter = TypeAdapter(annotation)
    grammar = Grammar(adapter.json_schema(), strict=True)
    for text in grammar.replies():
        adapter.validate_json(text)
    adapter.validate_json(json.dumps(example))
    assert grammar.allows(example)


def test_a_model_with_many_such_fields_validates_with_a_real_vocabulary():
    names = ["uuid4", "set-of-enum", "enum-keys", "int64", "wide-float", "address", "timedelta"]
    model = pydantic.create_model("Many", **{name: (TYPES[name][0], ...) for name in names})
    walk = Walk(opened("llama3-tiny"), guided_json=model.model_json_schema())
    replies = [text for text, _, reason in map(walk.run, range(6)) if reason == "stop"]
    assert replies
    for text in replies:
        model.model_validate_json(text)


def closed(**keywords):
    return {"type": "object", "additionalProperties": False, **keywords}


def tagged(tag):
    return {"properties": {"tag": {"const": tag}}}


# Each schema, with a value that it must allow.
SCHEMAS = {
    "unknown-format": (record(a={"type": "string", "format": "colour"}), {"a": "?"}),
    "format-and-pattern": ({"type": "string", "format": "uri", "pattern": "^https://"}, "https://a.b/c"),
    "zod-record": (DRAFT_7 | {"type": "object", "propertyNames": {"type": "string"}}, {"": 1, "b": []}),
    "zod-enum-record": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": NULL, "required": ["a", "b"]},
        {"a": None, "b": None},
    ),
    "zod-integer": (DRAFT_7 | INTEGER | {"minimum": -(2**53 - 1), "maximum": 2**53 - 1}, 2**53 - 1),
    "zod-email": ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@example.com"),
    "zod-optional": ({"anyOf": [{"not": {}}, WORD]}, "a"),
    "zod-set": (DRAFT_7 | {"type": ["array", "null"], "uniqueItems": True, "items": {"enum": [1, 1.0, 2]}}, None),
    "draft-4-bound": (
        {"$schema": "http://json-schema.org/draft-04/schema#", **INTEGER, "minimum": 0, "exclusiveMinimum": True},
        1,
    ),
    "names-and-properties": (
        {"type": "object", "properties": {"id": INTEGER, "ID": NULL}, "propertyNames": {"pattern": "^[a-z]+$"}},
        {"id": 1, "other": None},
    ),
    "names-and-other-values": (
        record(id=INTEGER) | {"additionalProperties": NULL, "propertyNames": {"pattern": "^[a-z]+$"}},
        {"id": 1},
    ),
    "names-and-patterns": (
        {"type": "object", "patternProperties": {"^a": NULL}, "propertyNames": {"enum": ["ab", "c"]}},
        {"ab": None},
    ),
    "union-of-names": (
        {"type": "object", "propertyNames": {"anyOf": [{"const": "a.b"}, {"pattern": "^[0-9]$"}]}},
        {"a.b": 1, "7": 2},
    ),
    "no-names": ({"type": "object", "propertyNames": False}, {}),
    "recursive-map": (
        {"type": "object", "propertyNames": {"enum": ["l", "r"]}, "additionalProperties": {"$ref": "#"}},
        {"l": {"r": {}}},
    ),
    "reference-to-a-moved-schema": (
        record(
            a={"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": INTEGER},
            b={"$ref": "#/properties/a/additionalProperties"},
            c={"anyOf": [DECIMAL_TEXT, INTEGER, NULL]},
            d={"$ref": "#/properties/c/anyOf/1"},
        ),
        {"a": {"k": 1}, "b": 2, "c": None, "d": 3},
    ),
    "reference-outside-defs": ({"$ref": "#/components/a", "components": {"a": WORD | {"format": "path"}}}, "a"),
    "pattern-for-a-listed-name": (closed(properties={"a": {}}, patternProperties={"^a$": NULL}), {"a": None}),
    "pattern-for-a-name-in-an-allof": (
        {"allOf": [{"properties": {"a": {}}}, closed(patternProperties={"^a$": NULL})]},
        {"a": None},
    ),
    "pattern-for-one-more-name": (closed(properties={"a": {}}, patternProperties={"^[ab]$": NULL}), {"b": None}),
    "oneof-of-constants": ({"oneOf": [{"const": 1, "title": "One"}, {"const": 2}, WORD]}, 2),
    "oneof-of-untyped-tags": ({"oneOf": [tagged("a"), tagged("b")]}, {"tag": "b"}),
    "oneof-of-closed-objects": ({"oneOf": [record(a={"anyOf": [DECIMAL_TEXT, INTEGER]}), record(b=NULL)]}, {"a": 1}),
    "negative-fraction": ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, -0.25),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_any_reply_to_a_tools_schema_is_valid(name):
    schema, example = SCHEMAS[name]
    grammar = Grammar(schema, strict=True)
    grammar.replies()
    assert grammar.is_valid(example)
    assert grammar.allows(example)


@pytest.mark.parametrize("annotation", [Decimal, Annotated[Decimal, Field(ge=1, lt=10)], Decimal | None])
def test_a_decimal_whose_text_has_look_ahead_is_written_as_a_number(annotation):
    adapter = TypeAdapter(annotation)
    schema = adapter.json_schema()
    schema["anyOf"][1] = DECIMAL_TEXT
    grammar = Grammar(schema)
    assert grammar.allows(1.5)
    for text in grammar.replies():
        if "e" not in text.lower():  # A random exponent overflows.
            adapter.validate_json(text)


def test_a_fraction_in_a_string_is_one_that_python_reads():
    grammar = Grammar({"type": "string", "format": "fraction"})
    assert grammar.allows("-1/3")
    for text in grammar.replies():
        Fraction(json.loads(text))


def test_a_small_set_allows_exactly_the_arrays_without_a_repeat():
    grammar = Grammar(TypeAdapter(set[Colour]).json_schema())
    for length in range(5):
        for array in map(list, itertools.product(["red", "green", "blue"], repeat=length)):
            assert grammar.allows(array) == grammar.is_valid(array)


def test_many_sets_of_up_to_ten_values_are_enforced_in_the_order_of_their_enum():
    def set_of(values):
        return {"type": "array", "uniqueItems": True, "items": {"enum": list(values)}}

    schema = record(**{f"a{index}": set_of("abcdefghij") for index in range(30)}, b=set_of("klmnopqrst"))
    grammar = Grammar(schema, strict=True)
    grammar.replies(2)
    assert grammar.allows({name: list("abcdefghij") for name in schema["required"]} | {"b": ["k", "t"]})


@pytest.mark.parametrize("annotation", [set[str], frozenset[Literal[tuple("abcdefghijklmnop")]]])
def test_other_sets_hold_several_items_and_are_refused_only_if_strict(annotation):
    schema = record(tags=TypeAdapter(annotation).json_schema())
    assert Grammar(schema).allows({"tags": ["c", "a", "b"]})
    assert re.search("at #/properties/tags: uniqueItems .* strict", Grammar(schema, strict=True).verdict.problem)


@pytest.mark.parametrize("bound", [0, 1, 0.1, 1e-7, 1e-40, 2**53, 2**53 + 1, 10**18 + 1, 2**62 + 1])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_no_number_next_to_a_bound_is_allowed_on_its_wrong_side(keyword, sign, bound):
    for kind in ("integer", "number"):
        grammar = Grammar({"type": kind, keyword: sign * bound})
        for step in (-1000, -1, 0, 1, 1000):
            text = f"{Decimal(str(sign * bound)) + step:f}"
            assert grammar.is_valid(json.loads(text)) or not grammar.allows_text(text)


def test_an_exclusive_bound_is_not_allowed_in_a_range_shorter_than_one():
    assert not Grammar({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}).allows(0)


@pytest.mark.parametrize("pattern", ['^[^"]$', r"^[^\\]$", "^[^-!-/]$", r"^[^\n\t]$", r"^\S$", r"^\W$"])
def test_a_negated_class_leaves_out_characters_that_json_escapes(pattern):
    grammar = Grammar({"type": "string", "pattern": pattern})
    for character in '"\\\t-a ':
        assert grammar.allows(character) == grammar.is_valid(character)


def test_a_listed_name_cannot_come_again_in_another_spelling():
    grammar = Grammar({"type": "object", "properties": {"a": NULL}})
    assert grammar.allows_text('{"a":null,"b":1}')
    assert not grammar.allows_text(r'{"a":null,"\u0061":1}')


@pytest.mark.parametrize("count", [500, 1000])
def test_an_object_can_have_hundreds_of_optional_properties(count):
    schema = {"type": "object", "properties": {f"p{index}": {} for index in range(count)}}
    text = '{"p0":"a","p1":1,"p499":null}'
    assert Walk(opened("llama3-tiny"), guided_json=schema).say(text)[0] == text


def optional(prefix, count):
    return {"type": "object", "properties": {f"{prefix}{index}": NULL for index in range(count)}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (optional("a", 1001), ": 1001 optional properties .* require some"),
        ({"anyOf": [optional("a", 600), optional("b", 600)]}, ": 1200 optional properties"),
        ({"type": "object", "minProperties": 2}, ": minProperties of 2 .* lower it to 1"),
        ({"properties": {"a": {}}, "propertyNames": {"minLength": 2}, "minProperties": 2}, ": minProperties of 2"),
        ({"type": "number", "minimum": 1e20}, ": a number beyond"),
        ({"anyOf": [DECIMAL_TEXT, NULL]}, "/anyOf/0: look-around.* write the pattern without it"),
        ({"propertyNames": {"not": {"const": "a"}}}, ": propertyNames cannot be enforced"),
        ({"propertyNames": {"pattern": "^(ab)+$", "maxLength": 5}}, ": the length in propertyNames"),
        ({"propertyNames": {"enum": ["k"]}, "additionalProperties": {"type": "strng"}}, "/additionalProperties: Inv"),
        ({"oneOf": [record(tag={"const": 1}), record(tag={"const": 2}, b={"not": {}})]}, "/oneOf/1/properties/b: "),
        ({"oneOf": [tagged("a"), tagged("a")], "discriminator": {"propertyName": "tag"}}, ": oneOf .* use anyOf"),
        ({"oneOf": [{"anyOf": [DECIMAL_TEXT, INTEGER]}, WORD]}, ": oneOf .* use anyOf"),
        ({"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, ": minItems is more than the 2"),
    ],
)
def test_a_refusal_points_into_the_users_own_schema(schema, words):
    problem = Grammar(record(x=schema)).verdict.problem
    assert re.search(f"at #/properties/x{words}", problem)
    assert "\n" not in problem


def test_nested_maps_do_not_multiply_the_grammar():
    schema = NULL
    for _ in range(20):
        schema = {"type": "object", "propertyNames": {"enum": list("abcd")}, "additionalProperties": schema}
    assert len(Grammar(schema).verdict) < 10 * len(json.dumps(schema))


@pytest.mark.parametrize("value", [None, -1, "#", [[]], [{"$ref": "#"}], {"a": 1}])
def test_an_ill_typed_or_circular_keyword_gives_a_grammar_or_a_refusal(value):
    keywords = "type enum const format pattern minimum exclusiveMaximum items uniqueItems minItems properties required"
    keywords += " patternProperties additionalProperties propertyNames maxLength oneOf anyOf allOf discriminator $ref"
    schemas = [
        {"properties": {"a": NULL}, "propertyNames": {"enum": ["a", "b"]}, "patternProperties": {"^a$": {}}},
        {"items": {"enum": [1, 2]}, "uniqueItems": True, "format": "date", "pattern": "1"},
        {"oneOf": [tagged("a"), tagged("b")]},
    ]
    for keyword in [*keywords.split(), "$defs"]:
        wrong = {keyword: value}
        nested = [{"propertyNames": wrong}, {"items": wrong, "uniqueItems": True}, {"oneOf": [tagged("a") | wrong]}]
        for schema in [*(each | wrong for each in schemas), *nested]:
            verdict = Grammar(schema).verdict
            assert isinstance(verdict, str) or "\n" not in verdict.problem
