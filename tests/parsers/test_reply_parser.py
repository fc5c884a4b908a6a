"""How replies are split into reasoning, text and calls, however their text is cut."""

import functools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.parsers.reply_parser import ReplyParser
from tests.support import round_trips
from tests.support.parsing import Parsed, parse, split
from tests.support.tools import MARKERS, TEMPLATES, THINKING_TEMPLATES

SOURCES = TEMPLATES | {f"{form}, thinking": source for form, source in THINKING_TEMPLATES.items()}
del SOURCES["harmony"]  # It always thinks.
FAMILIES = [
    "hermes",
    "llama",
    "mistral",
    "mistral-by-name",
    "granite",
    "qwen-xml",
    "glm47",
    "gemma4",
    "harmony, thinking",
]


@functools.cache
def template(form):
    return round_trips.Template(SOURCES[form], reply_end="<|call|>" if "harmony" in form else "")


def parsed(form, text, **options):
    """Parses a text whole and a character at a time, which must agree."""
    whole = parse(template(form).settings, text, **options)
    assert parse(template(form).settings, text, [1], **options) == whole
    return whole


@pytest.mark.parametrize("form", SOURCES)
@settings(max_examples=30)
@given(calls=round_trips.calls, sizes=round_trips.sizes, has_text=st.booleans())
def test_any_split_of_what_a_template_wrote_gives_the_message_that_it_was_given(form, calls, sizes, has_text):
    text = "One <moment>." if has_text and form != "llama" else ""
    thought = 'Is <tool_call> [TOOL_CALLS] {"name": "edit"}\n\n  right?' if "thinking" in form else ""
    template(form).check(calls[:1] if form == "llama" else calls, sizes, text, thought)


_NOISE = [*MARKERS, *'{}[]",;: \n\\a龙', "<function=edit>", "<parameter=text>", "</parameter>", "</function>", "edit"]
_NOISE += ["call:", "thought", "analysis", " to=functions.edit", '{"name": "edit", ', '"arguments": {', "<tool_"]


@pytest.mark.parametrize("form", [*FAMILIES, "qwen-xml, thinking"])
@settings(max_examples=60)
@given(data=st.data(), sizes=round_trips.sizes, cut_off=st.booleans())
def test_any_split_of_a_damaged_reply_gives_what_the_whole_does(form, data, sizes, cut_off):
    text = template(form).reply(
        [("edit", {"text": "a\nb", "list": [1, "c"]}), ("edit.all", {"ratio": 2})], "So.", "Hm."
    )
    for _ in range(data.draw(st.integers(0, 3))):
        start = data.draw(st.integers(0, len(text)))
        noise = "".join(data.draw(st.lists(st.sampled_from(_NOISE), max_size=3)))
        text = text[:start] + noise + text[start + data.draw(st.sampled_from([0, 1, 9, 999])) :]
    whole = parse(template(form).settings, text, cut_off=cut_off)
    assert parse(template(form).settings, text, sizes, cut_off=cut_off) == whole
    if not (whole.calls or cut_off or "thinking" in form):
        assert whole.text == text


@pytest.mark.parametrize("form", FAMILIES)
@pytest.mark.parametrize("arguments", [{"text": "word " * 40}, {"list": ["word " * 40]}], ids=["text", "list"])
def test_a_call_has_its_name_and_most_of_its_arguments_out_before_it_is_half_done(form, arguments):
    reply = template(form).reply([("edit", arguments)])
    parser = ReplyParser(template(form).settings)
    parser.push(reply[: reply.index("word") + 100])
    [call] = parser.output.take_calls()
    assert call.name == "edit" and call.arguments.count("word") == 20


@pytest.mark.parametrize("form", FAMILIES)
def test_a_call_that_is_cut_off_is_never_completed(form):
    arguments = {"count": 125, "text": "rm -rf /tmp/a"}
    reply = template(form).reply([("edit", arguments)])
    for end in range(len(reply)):
        for _, text in parse(template(form).settings, reply[:end], cut_off=True).calls:
            try:
                assert json.loads(text) == arguments
            except json.JSONDecodeError:
                assert end < len(reply) - 1 or not reply.endswith("}}")


@pytest.mark.parametrize("form", FAMILIES)
def test_a_call_of_a_tool_that_was_not_offered_is_a_call(form):
    [(name, arguments)] = parsed(form, template(form).reply([("other", {"a": "b", "n": 1})])).calls
    assert (name, json.loads(arguments)) == ("other", {"a": "b", "n": 1})


@pytest.mark.parametrize("form", FAMILIES)
def test_the_parser_holds_on_to_none_of_a_long_argument(form):
    """That is what keeps the work for a token from growing with the reply."""
    parser = ReplyParser(template(form).settings)
    for chunk in split(template(form).reply([("edit", {"text": "<p> a\n" * 2000})], thought="Hm, <b>. " * 1000), [5]):
        parser.push(chunk)
        assert len(parser._reader._text) < 80


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Calls go between <tool_call> and </tool_call>. "),
        ("hermes", '<tool_call>{"name": "a b", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "edit", "arguments": [1]}</tool_call>'),
        ("hermes", '{"name": "edit", "arguments": {}}'),
        ("hermes", "<think>This template has no reasoning.</think>"),
        ("llama", '{"name": "edit"}'),
        ("llama", '{"name": "Ada", "age": 36, "parameters": {}}'),
        ("llama", 'Write {"name": "edit", "parameters": {}}'),
        ("mistral", '[{"name": "edit", "arguments": {}}]'),
        ("mistral", "[TOOL_CALLS] is a token"),
        ("qwen-xml", "A tag such as <function=other>\n</function> or <tool_call>."),
        ("glm47", "<tool_call>is a tag</tool_call>"),
        ("gemma4", "<|tool_call>call:edit now<tool_call|>"),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(form, text):
    assert parsed(form, text) == ("", text, [])


@pytest.mark.parametrize(
    ("form", "text", "said"),
    [
        ("hermes", '<tool_call> {"arguments": {"ratio": 1.10}, "name": "edit"}', ""),
        (
            "hermes",
            'A <tool_call>. <tool_call>{"name":"edit","arguments":{"ratio": 1.10}}}</tool_call>B\n',
            "A <tool_call>. B",
        ),
        ("hermes", r'<tool_call>{"name": "edit", "arguments": "{\"ratio\": 1.10}"}</tool_call>', ""),
        ("hermes", "<tool_call>{'name': 'edit', 'arguments': {'ratio': 1.10,}}</tool_call>", ""),
        ("llama", ' <|python_tag|>{"type": "function", "name": "edit", "arguments": {"ratio": 1.10}}\n', ""),
        ("llama", 'So. <|python_tag|>{"name": "edit", "parameters": {"ratio": 1.10}}', "So."),
        ("llama", '{"name": "edit", "parameters": {"ratio": 1.10}}; {"a": 1}', '{"a": 1}'),
        ("mistral", '[TOOL_CALLS] [{"name": "edit", "arguments": {"ratio": 1.10}, "id": "a1b2c3d4e"}]', ""),
        ("mistral", '[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{"ratio": 1.10}', ""),
        ("granite", '<tool_call> [{"arguments": {"ratio": 1.10}, "name": "edit"}]', ""),
        ("qwen-xml", "So.\n<function=edit><parameter=ratio> 1.10 </parameter></function>\n</tool_call>", "So."),
        ("qwen-xml", "<tool_call>\n<function=edit>\n<parameter=ratio>\n1.10\n</function>\n</tool_call>", ""),
        ("glm47", "<tool_call>edit\n<arg_key>ratio</arg_key> <arg_value>1.10</tool_call>", ""),
        ("gemma4", '<|tool_call>call:edit{ <|"|>ratio<|"|> : 1.10, }', ""),
        ("harmony, thinking", '<|channel|>analysis to=functions.edit <|constrain|>json<|message|>{"ratio": 1.10}', ""),
    ],
)
def test_the_ways_that_models_vary_are_read_and_numbers_stay_as_written(form, text, said):
    assert parsed(form, text) == ("", said, [("edit", '{"ratio": 1.10}')])


def test_slips_within_a_json_string_are_mended():
    text = '<tool_call>{"name": "edit", "arguments": {"text": "a\n\tb \\d \\u12 \\\' \\u00e9 '
    text += '\\ud83e\\udd5d \\udd5d", "flag": True}}</tool_call>'
    [(_, arguments)] = parsed("hermes", text).calls
    assert json.loads(arguments) == {"text": "a\n\tb \\d \\u12 ' é 🥝 \ufffd", "flag": True}


def test_arguments_that_cannot_be_mended_reach_the_agent_as_they_are():
    text = '<tool_call>{"name": "edit", "arguments": {"text": Oslo, "map": {\n</tool_call>'
    assert parsed("hermes", text) == ("", "", [("edit", '{"text": Oslo, "map": {\n')])


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.50", "1.50"),
        ({"type": ["string", "integer"]}, "12 Main Street", "12 Main Street"),
        ({"allOf": [{"$ref": "#/properties/key"}, {"type": "string"}]}, "12", "12"),
        ({"type": "dict", "anyOf": 3, "$ref": 4}, "[1]", [1]),
        ({}, "[a link]", "[a link]"),
        ({}, "NaN", "NaN"),
    ],
)
def test_a_raw_value_has_the_type_that_its_schema_gives_it(schema, raw, value):
    base = template("qwen-xml").settings
    tool = replace(base.tools.tools[0], parameters=json.dumps({"properties": {"key": schema}}))
    typed = replace(base, tools=replace(base.tools, tools={0: tool}))
    text = f"<tool_call>\n<function=edit>\n<parameter=key>\n{raw}\n</parameter>\n</function>\n</tool_call>"
    assert parse(typed, text, [1]).calls == parse(typed, text).calls == [("edit", json.dumps({"key": value}))]


CALL = '<tool_call>{"name": "edit", "arguments": {}}</tool_call>'


@pytest.mark.parametrize(
    ("form", "text", "wanted"),
    [
        ("hermes", "\n<think>\n\n  a\n\nb\n</think>\n\n    c\n", Parsed("  a\n\nb", "    c\n", [])),
        ("hermes", " No <think>a</think>", Parsed("", " No <think>a</think>", [])),
        ("hermes", "<think>a</think>\n</think>\nb", Parsed("a", "b", [])),
        ("hermes", "<think></think>a</think>", Parsed("", "a</think>", [])),
        ("hermes", "<think>It never ends </thi", Parsed("It never ends </thi", "", [])),
        ("hermes", f"<think>Try {CALL}?</think>No.", Parsed(f"Try {CALL}?", "No.", [])),
        ("hermes", f"<think>Try {CALL}?", Parsed(f"Try {CALL}?", "", [])),
        ("hermes", f"<think>I forget to close.\n{CALL}\n", Parsed("I forget to close.", "", [("edit", "{}")])),
        ("hermes", f"<think>With <tool_call>:\n{CALL}{CALL}", Parsed("With <tool_call>:", "", [("edit", "{}")] * 2)),
        ("qwen-xml", "a\n</think>\n\nb", Parsed("a", "b", [])),
        ("gemma4", "<|channel>thought\n<channel|>b", Parsed("", "b", [])),
        ("harmony", "It has no header.", Parsed("", "It has no header.", [])),
        ("harmony", "<|channel|>final It has half a header.", Parsed("", "It has half a header.", [])),
        (
            "harmony",
            "<|channel|>analysis<|message|>a <|end|> b<|end|><|start|>assistant<|channel|>analysis<|message|>c<|end|>"
            "<|start|>assistant<|channel|>commentary<|message|>d<|end|><|start|>assistant<|channel|>final<|message|>e",
            Parsed("a <|end|> b\nc", "d\ne", []),
        ),
    ],
)
def test_only_the_start_of_a_reply_is_reasoning_and_a_call_drafted_there_is_no_call(form, text, wanted):
    assert parsed(f"{form}, thinking", text) == wanted


def test_granites_answer_loses_its_tags():
    granite = round_trips.Template(TEMPLATES["granite"] + "{# <think></think><response></response> #}").settings
    assert parse(granite, "<think>Hm.</think><response>Yes.</response>", [3]) == ("Hm.", "Yes.", [])


def test_a_list_of_numbers_is_streamed_too():
    parser = ReplyParser(template("hermes").settings)
    parser.push('<tool_call>{"name": "edit", "arguments": {"list": [1, 2, 3')
    assert parser.output.take_calls()[0].arguments == '{"list": [1, 2, 3'


def test_a_draft_at_the_end_of_reasoning_that_was_cut_off_is_no_call():
    assert parsed("hermes, thinking", f"<think>{CALL}", cut_off=True) == (CALL, "", [])
