"""What masks allow, by jsonschema and by Python's own regexes, and what is said of a grammar that cannot be used."""

import calendar
import json
import re

import pytest

from jaxserve import InvalidRequestError
from jaxserve_client.requests import checked_request
from tests.support.grammars import Walk, opened
from tests.support.schemas import SCHEMAS, WORD, record, validate

BOTH_KINDS = ["llama3-tiny", "mistral-tiny"]


def finished(walk, count=12, **options):
    texts = [text for text, _, reason in (walk.run(seed, **options) for seed in range(count)) if reason == "stop"]
    assert len(texts) >= count / 2
    return texts


@pytest.mark.parametrize("name", BOTH_KINDS)
@pytest.mark.parametrize("schema", SCHEMAS)
def test_any_walk_through_a_schema_is_valid(name, schema):
    for text in finished(Walk(opened(name), guided_json=SCHEMAS[schema])):
        validate(text, SCHEMAS[schema])


@pytest.mark.parametrize("name", BOTH_KINDS)
@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"regex": r" [0-9]{2}/[a-cé龙]+\n"}, r" [0-9]{2}/[a-cé龙]+\n"),
        ({"choice": ["", "a", "ab", '"\\\x7f🙂', "<|eot_id|></s>"]}, r'|a|ab|"\\\x7f🙂|<\|eot_id\|></s>'),
        ({"grammar": 'start: "(" start? ")" | WORD\nWORD: /[xy]{2}/'}, r"\(*(?:[xy]{2})?\)*"),
        ({"grammar": '# A sum.\nroot ::= digit ("+" digit)?\ndigit ::= [0-9]'}, r"[0-9](\+[0-9])?"),
    ],
)
def test_any_walk_through_a_regex_a_choice_or_a_grammar_matches_it(name, shape, pattern):
    texts = finished(Walk(opened(name), structured_outputs=shape), 30)
    assert all(re.fullmatch(pattern, text) and text.count("(") == text.count(")") for text in texts)
    assert len(set(texts)) > 2


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_a_mask_allows_every_token_that_fits_and_no_other(name):
    model, walk = opened(name), Walk(opened(name), guided_choice=["the other", "there"]).begin()
    text = b""
    while text not in (b"the other", b"there"):
        fitting = [
            token
            for token, piece in model.tokenizer.pieces.items()
            if piece and any(each.startswith(text + piece) for each in (b"the other", b"there"))
        ]
        assert walk.allowed() == sorted(fitting)
        walk.stream.push(fitting[0], None)
        text += model.tokenizer.pieces[fitting[0]]
    assert walk.allowed() == sorted(model.eos_ids)


@pytest.mark.parametrize(
    ("options", "gap"),
    [({}, r" |\n[ \t]{0,20}"), ({"whitespace_pattern": " {1,2}"}, "  ?"), ({"disable_any_whitespace": True}, "")],
)
def test_a_reply_that_would_pad_for_ever_cannot(options, gap):
    schema = {"type": "array", "items": record(a={"type": "null"}), "minItems": 2, "maxItems": 2}
    walk = Walk(opened("llama3-tiny"), structured_outputs={"json": schema, **options})
    gaps = {each for text in finished(walk, liked=b" \n\t\r") for each in re.findall(r"\s+", text)}
    assert all(re.fullmatch(gap, each) for each in gaps) and bool(gaps) == bool(gap)


@pytest.mark.parametrize(("kind", "rest"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_february_has_a_29th_only_in_leap_years(kind, rest):
    model = opened("llama3-tiny")
    schema = {"type": "array", "items": {"type": "string", "format": kind, "pattern": "-02-"}}
    walk = Walk(model, guided_json=schema)
    for year in (4, 1058, 1900, 1996, 2000, 2023, 2024):
        walk.begin()
        for character in f'["{year:04}-02-28{rest}","{year:04}-02-2':
            [token] = model.tokenizer.encode(character, False)
            walk.stream.push(token, None)
        assert (model.tokenizer.encode("9", False)[0] in walk.allowed()) == calendar.isleap(year)


def test_objects_can_be_closed_throughout():
    inner = {"type": "object", "properties": {"b": {"type": "null"}}}
    shape = {"json": {"type": "object", "properties": {"a": inner}}, "disable_additional_properties": True}
    made = map(json.loads, finished(Walk(opened("llama3-tiny"), structured_outputs=shape), 30, liked=b'",'))
    assert {json.dumps(each) for each in made} == {"{}", '{"a": {}}', '{"a": {"b": null}}'}


def test_closing_leaves_the_parts_of_an_allof_open_to_each_other():
    parts = [{"type": "object", "properties": {name: {"type": "null"}}, "required": [name]} for name in "ab"]
    schema = {"allOf": [{"$ref": "#/$defs/a"}, parts[1]], "$defs": {"a": parts[0]}}
    walk = Walk(opened("llama3-tiny"), structured_outputs={"json": schema, "disable_additional_properties": True})
    assert walk.say('{"a":null,"b":null}')


def test_min_tokens_puts_off_an_end_only_where_the_grammar_can_go_on():
    assert set(finished(Walk(opened("llama3-tiny"), guided_regex="#{1,3}", min_tokens=9))) == {"###"}


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"json": record(a=WORD, b={"items": {"type": "strng"}})}, "at #/properties/b/items: Invalid type: strng"),
        ({"json": record(**{"x/y": {"contains": {}}})}, 'at #/properties/x~1y: these keywords .* \\["contains'),
        (
            {"json": record(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": WORD | {"pattern": "("}}}},
            r"#/\$defs/a: unclosed",
        ),
        ({"json": {"anyOf": [WORD, {"$ref": "#/nowhere"}]}}, "at #/anyOf/1: Pointer '/nowhere'"),
        ({"json": {"$ref": "http://127.0.0.1:1/a"}}, "at #: the .ref .* nothing is fetched"),
        ({"json": record(a={"type": "integer", "minimum": 5, "maximum": 1})}, "property 'a' is unsatisfiable"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "use anyOf"),
        ({"json": {"$ref": "#"}}, "no token can come next"),
        ({"json": WORD, "whitespace_pattern": "["}, "whitespace_pattern"),
        ({"json": record(id={"enum": [1, 2**53 + 1]})}, "at #/properties/id: an integer above"),
        ({"json": '{"items":' * 500 + "{}" + "}" * 500}, "more than 120 levels"),
        ({"json": {"x-guidance": {"lenient": True}}}, "at #/x-guidance"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"grammar": "start: a\na: b"}, 'line 2, column 4: unknown name: "b"'),
        ({"grammar": "root ::= ("}, "GBNF"),
    ],
)
def test_what_cannot_be_used_is_refused_in_one_line_that_says_where(shape, words):
    rejection = Walk(opened("llama3-tiny"), structured_outputs=shape).verdict
    assert rejection.field == f"structured_outputs.{next(iter(shape))}"
    assert re.search(words, rejection.problem) and "\n" not in rejection.problem and "part_0" not in rejection.problem


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"guided_json": '{"type": }'}, "guided_json is not JSON: .* column 10"),
        ({"guided_whitespace_pattern": " ", "guided_regex": "a"}, "guided_whitespace_pattern .* needs a JSON shape"),
        ({"guided_json": [1]}, "guided_json must be a JSON object"),
        ({"guided_json": {"description": "a" * 2**20}}, "guided_json is too large"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice is empty"),
        ({"structured_outputs": {"choice": ["a", 1]}}, r"choice\[1\] must be a string"),
        ({"structured_outputs": {"schema": {}}}, "cannot have 'schema'"),
        ({"structured_outputs": {"disable_any_whitespace": True}}, "needs one of"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "together with guided_regex"),
        ({"response_format": {"type": "json_schema", "json_schema": WORD}}, "json_schema.schema is missing"),
    ],
)
def test_a_keyword_of_the_wrong_form_is_named(keywords, words):
    with pytest.raises(InvalidRequestError, match=words):
        checked_request(["a"], keywords)
