"""Replies with calls: how they are parsed, however they are cut, and how grammars hold them to their schemas."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.parsers.tools import hermes, llama3_json, mistral
from jaxserve.parsers.tools.call_format import ToolCallSettings
from jaxserve.parsers.tools.stream_parser import ToolCallParser
from jaxserve_client.replies import join_calls
from jaxserve_client.tools import checked_tools
from tests.support.checkpoints import copy, edit_json
from tests.support.grammars import Walk, opened
from tests.support.schemas import SCHEMAS, validate
from tests.support.tools import TEMPLATES, TOOLS, WEATHER

NAMES = [tool["function"]["name"] for tool in TOOLS]


def as_json(calls, key="arguments"):
    return [json.dumps({"name": name, key: arguments}, ensure_ascii=False) for name, arguments in calls]


# Each format, and how its models write calls.
FORMATS = {
    "hermes": (hermes.HERMES, lambda calls: "\n".join(f"<tool_call>\n{c}\n</tool_call>" for c in as_json(calls))),
    "llama": (llama3_json.LLAMA3_JSON, lambda calls: "; ".join(as_json(calls, "parameters"))),
    "mistral": (mistral.MISTRAL, lambda calls: f"[TOOL_CALLS][{', '.join(as_json(calls))}]"),
    "mistral-by-name": (
        mistral.MISTRAL_BY_NAME,
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}" for name, given in calls),
    ),
}
BITS = [
    "<tool_call>",
    "</tool_call>",
    "<tool_",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<think>",
    "</think>",
    "weather",
    "<|python_tag|>",
]
BITS += [*'{}[]",;: \n\\a龙', '{"name": "weather", ', '"arguments": {}', '"parameters": {}']
noise = st.lists(st.sampled_from(BITS), max_size=6).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | noise,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(noise, inner, max_size=2),
    max_leaves=4,
)
calls = st.lists(st.tuples(st.sampled_from(NAMES), st.dictionaries(noise, values, max_size=2)), min_size=1, max_size=3)
sizes = st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any)


def parse(form, text, sizes=(10**9,), *, forced=False, parallel=True):
    tools = dict(enumerate(checked_tools("tools", TOOLS)))
    parser = ToolCallParser(ToolCallSettings(FORMATS[form][0], tools, forced, parallel))
    said, parts, turn = "", [], 0
    while text:
        size, turn = sizes[turn % len(sizes)], turn + 1
        said, text = said + parser.push(text[:size]), text[size:]
        parts += parser.take()
    said += parser.push("", last=True)
    made = join_calls(parts + parser.take())
    assert [call.index for call in made] == [*range(len({call.id for call in made}))] and all(call.id for call in made)
    return said, [(call.name, call.arguments) for call in made], parser.has_complete_calls


@pytest.mark.parametrize("form", FORMATS)
@given(calls=calls, sizes=sizes, forced=st.booleans())
def test_any_split_gives_the_calls_that_were_written(form, calls, sizes, forced):
    before = "" if forced or form == "llama" else "One <moment>."
    said, made, called = parse(form, f"{before}\n" * bool(before) + FORMATS[form][1](calls), sizes, forced=forced)
    assert (said, [(name, json.loads(arguments)) for name, arguments in made], called) == (before, calls, True)


@pytest.mark.parametrize("form", FORMATS)
@settings(max_examples=200)
@given(parts=st.lists(noise | calls, max_size=4), end=st.integers(0, 300), sizes=sizes, parallel=st.booleans())
def test_any_split_of_any_text_gives_what_the_whole_does_and_text_without_calls_is_all_there(
    form, parts, end, sizes, parallel
):
    text = "".join(part if isinstance(part, str) else FORMATS[form][1](part) for part in parts)
    for each in (text, text[:end]):
        said, made, _ = whole = parse(form, each, parallel=parallel)
        assert parse(form, each, sizes, parallel=parallel) == whole
        assert made or said == each
        assert all(name in NAMES and isinstance(json.loads(arguments), dict) for name, arguments in made)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "Calls go between <tool_call> and </tool_call>. "),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": Oslo}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Os'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
        ("hermes", '<think><tool_call>{"name": "weather", "arguments": {}}</tool_call>?</think>No.'),
        ("hermes", '{"name": "weather", "arguments": {}}'),
        ("llama", '{"name": "weather"}'),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "weather", "parameters": {}} would call it.'),
        ("llama", 'Write {"name": "weather", "parameters": {}}'),
        ("mistral", '[{"name": "weather", "arguments": {}}]'),
        ("mistral", '[TOOL_CALLS][{"name": "weather", "arguments": {}}, 3]'),
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(form, text):
    assert parse(form, text) == parse(form, text, [1]) == (text, [], False)


@pytest.mark.parametrize(
    ("form", "text", "said"),
    [
        ("hermes", '<tool_call> {"arguments": {"n": 1.10}, "name": "weather"}', ""),
        (
            "hermes",
            'A <tool_call>. <tool_call>{"name":"weather","arguments":{"n": 1.10}}</tool_call> B\n',
            "A <tool_call>. B",
        ),
        ("llama", ' <|python_tag|>{"type": "function", "name": "weather", "arguments": {"n": 1.10}}\n', ""),
        ("mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {"n": 1.10}, "id": "a1b2c3d4e"}]', ""),
        ("mistral", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"n": 1.10}', ""),
    ],
)
def test_the_ways_that_models_vary_are_read_and_arguments_stay_as_written(form, text, said):
    assert parse(form, text, [2]) == (said, [("weather", '{"n": 1.10}')], True)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A tokenizer in which the markers of calls are special tokens."""
    folder = copy("qwen2-tiny", tmp_path_factory.mktemp("marked"))
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    marks = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
    added += [added[0] | {"id": 616 + at, "content": mark} for at, mark in enumerate(marks)]
    edit_json(folder / "tokenizer.json", {"added_tokens": added})
    return folder


def check(made):
    for call in made:
        validate(call.arguments, WEATHER if call.name == "weather" else {"const": {}})


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", TEMPLATES)
def test_any_walk_through_a_forced_call_keeps_to_its_schema(marked, form, special):
    model = opened(marked if special else "mistral-tiny", chat_template=TEMPLATES[form])
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, names, most in (("required", NAMES, 1 if form == "llama" else 2), (named, NAMES[:1], 1)):
        walk = Walk(model, tools=TOOLS, tool_choice=choice)
        runs = [each for each in map(walk.run, range(24)) if each[2] != "length"]
        assert {(text, reason) for text, _, reason in runs} == {("", "tool_calls")}
        assert {call.name for _, made, _ in runs for call in made} == {*names}
        assert min(max(len(made) for _, made, _ in runs), 2) == most
        check(call for _, made, _ in runs for call in made)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("form", "start"), [("hermes", "Wait.<tool_call>"), ("llama", "{"), ("mistral-by-name", "Wait.[TOOL_CALLS]")]
)
def test_a_strict_tool_may_be_left_alone_but_a_call_that_has_begun_keeps_to_its_schema(marked, form, start, special):
    model = opened(marked if special else "qwen2-tiny", chat_template=TEMPLATES[form])
    walk = Walk(model, tools=[{"function": TOOLS[0]["function"] | {"strict": True}}], parallel_tool_calls=False)
    for seed in range(6):
        text, made, reason = walk.run(seed, start=model.tokenizer.encode(start, False))
        assert (text, len(made), reason) == ("" if form == "llama" else "Wait.", 1, "tool_calls")
        check(made)
    assert walk.run(0, start=[*model.tokenizer.encode("No <tool.", False), min(model.eos_ids)]) == (
        "No <tool.",
        None,
        "stop",
    )


@pytest.mark.parametrize("form", ["hermes", "llama", "mistral"])
def test_with_tools_and_a_schema_a_reply_is_calls_or_keeps_to_the_schema(marked, form):
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    walk = Walk(opened(marked, chat_template=TEMPLATES[form]), tools=tools, guided_json=SCHEMAS["record"])
    runs = [each for each in map(walk.run, range(16)) if each[2] != "length"]
    assert {reason for _, _, reason in runs} == {"stop", "tool_calls"}
    for text, made, _ in runs:
        check(made) if made else validate(text, SCHEMAS["record"])


GOOD, BAD = {"city": "Oslo", "unit": "C"}, {"city": 1}


def written(form, arguments):
    return FORMATS[form][1]([("weather", arguments)])


THOUGHT = f"Is {written('hermes', BAD)} right?</think>"


@pytest.mark.parametrize(
    ("form", "keywords", "reply", "outcome"),
    [
        ("llama", {}, f"<think></think>{written('llama', BAD)}", "text"),
        ("llama", {}, f" <|python_tag|>{written('llama', BAD)}", "forbidden"),
        ("llama", {"response_format": {"type": "json_object"}}, written("llama", BAD), "text"),
        ("mistral", {"response_format": {"type": "json_object"}}, '{"a": "see [TOOL_CALLS]weather{} x"}', "text"),
        ("mistral", {}, f"So {written('mistral', BAD)}", "forbidden"),
        ("hermes", {}, f"<think>{THOUGHT}No.", "text"),
        ("hermes", {"prompt": "<think>\n"}, f"{THOUGHT}No.", "text"),
        ("hermes", {}, f"<think>{THOUGHT}{written('hermes', BAD)}", "forbidden"),
        ("hermes", {}, f"<think></think><think>{written('hermes', BAD)}", "forbidden"),
        ("hermes", {}, f"<think></think>{written('hermes', GOOD)}", ("<think></think>", [json.dumps(GOOD)])),
        ("hermes", {"stop": ["\n", "}", ","]}, written("hermes", GOOD), ("", [json.dumps(GOOD)])),
    ],
)
def test_the_parser_finds_a_call_just_where_the_grammar_held_it_to_a_strict_schema(
    marked, form, keywords, reply, outcome
):
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    model = opened("qwen2-tiny" if form == "hermes" else marked, chat_template=TEMPLATES[form])
    wanted = (reply, []) if outcome == "text" else None if outcome == "forbidden" else outcome
    assert Walk(model, tools=tools, **keywords).say(reply) == wanted
