"""How grammars hold a reply's calls and its answer to their schemas, in each format, and after any reasoning."""

import json

import pytest

from tests.support import round_trips
from tests.support.grammars import Walk, opened, with_markers
from tests.support.schemas import SCHEMAS, validate
from tests.support.tools import TEMPLATES, THINKING_TEMPLATES, TOOLS, WEATHER

NAMES = [tool["function"]["name"] for tool in TOOLS]
STRICT = [{"function": TOOLS[0]["function"] | {"strict": True}}]
GOOD = {"city": "Oslo", "unit": "C"}
BAD = {"city": "Oslo", "unit": "K"}


def model_for(source, special):
    return opened(with_markers() if special else "qwen2-tiny", chat_template=source)


def written(form, arguments, name="weather", **message):
    """Returns a reply with one call, as the format's template writes it."""
    source = THINKING_TEMPLATES[form] if "thought" in message else TEMPLATES[form]
    template = round_trips.Template(source, reply_end="<|call|>" if form == "harmony" else "")
    return template.reply([(name, arguments)], **message)


def check(made):
    for call in made:
        validate(call.arguments, WEATHER if call.name == "weather" else {"const": {}})


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", TEMPLATES)
def test_any_walk_through_a_forced_call_keeps_to_its_schema(form, special):
    model = opened(with_markers() if special else "mistral-tiny", chat_template=TEMPLATES[form])
    named = {"type": "function", "function": {"name": "weather"}}
    most_calls = 1 if form in ("llama", "harmony") else 2
    for choice, names, most in (("required", NAMES, most_calls), (named, NAMES[:1], 1)):
        walk = Walk(model, tools=TOOLS, tool_choice=choice)
        runs = [each for each in map(walk.run, range(20)) if each[2] != "length"]
        assert {(text, reason) for text, _, reason in runs} == {("", "tool_calls")}
        assert {call.name for _, made, _ in runs for call in made} == {*names}
        assert min(max(len(made) for _, made, _ in runs), 2) == most
        check(call for _, made, _ in runs for call in made)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", sorted(TEMPLATES.keys() - {"mistral", "mistral-spaced"}))
def test_a_strict_tool_may_be_left_alone_but_a_call_keeps_to_its_schema(form, special):
    walk = Walk(model_for(TEMPLATES[form], special), tools=STRICT, stop=["\n", "}", ","])
    text = "" if form == "llama" else "Wait."
    assert walk.say(written(form, GOOD, text=text)) == (text, [json.dumps(GOOD)])
    assert walk.say(written(form, BAD, text=text)) is None
    assert walk.say(written(form, GOOD, name="other")) is None
    header = "<|channel|>final<|message|>" if form == "harmony" else ""
    assert walk.say(f"{header}No <tool.") == ("No <tool.", [])


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("form", ["hermes", "qwen-xml", "glm47", "gemma4", "harmony"])
def test_only_allowed_tools_can_be_called(form, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[:1]}}
    walk = Walk(model_for(TEMPLATES[form], mode == "auto"), tools=TOOLS, tool_choice=choice)
    assert walk.say(written(form, GOOD)) == ("", [json.dumps(GOOD)])
    assert walk.say(written(form, {}, name="weather.alerts")) is None
    loose = {"city": "Oslo", "days": [1, {"a": None}]}
    assert walk.say(written(form, loose)) == (("", [json.dumps(loose)]) if mode == "auto" else None)


@pytest.mark.parametrize("form", ["hermes", "llama", "mistral", "qwen-xml", "gemma4", "harmony"])
def test_with_tools_and_a_schema_a_reply_is_calls_or_keeps_to_the_schema(form):
    walk = Walk(model_for(TEMPLATES[form], True), tools=STRICT, guided_json=SCHEMAS["record"])
    runs = [each for each in map(walk.run, range(20)) if each[2] != "length"]
    assert {reason for _, _, reason in runs} == {"stop", "tool_calls"}
    for text, made, _ in runs:
        check(made) if made else validate(text, SCHEMAS["record"])


@pytest.mark.parametrize(
    ("form", "keywords", "reply", "is_text"),
    [
        ("llama", {}, f" <|python_tag|>{written('llama', BAD)}", False),
        ("llama", {"response_format": {"type": "json_object"}}, written("llama", BAD), True),
        ("mistral", {"response_format": {"type": "json_object"}}, '{"a": "see [TOOL_CALLS]weather{} x"}', True),
        ("llama", {}, f"So <|python_tag|>{written('llama', BAD)}", True),
        ("qwen-xml", {}, written("qwen-xml", BAD).removeprefix("<tool_call>"), False),
        ("granite", {}, written("granite", BAD).replace("<|tool_call|>", "<tool_call>"), False),
    ],
)
def test_the_parser_finds_no_call_where_the_grammar_held_none_to_its_schema(form, keywords, reply, is_text):
    model = model_for(TEMPLATES[form], form == "llama" and bool(keywords))
    assert Walk(model, tools=STRICT, **keywords).say(reply) == ((reply, []) if is_text else None)


def test_a_strict_call_that_lacks_its_first_tag_is_still_a_call():
    walk = Walk(model_for(TEMPLATES["qwen-xml"], False), tools=STRICT)
    assert walk.say("So." + written("qwen-xml", GOOD).removeprefix("<tool_call>")) == ("So.", [json.dumps(GOOD)])


# How each format's model writes reasoning before an answer, and how its prompt ends.
THOUGHTS = {
    "hermes": ("<think>\n{}\n</think>", ""),
    "qwen-xml": ("{}\n</think>", "<think>\n"),
    "mistral-by-name": ("[THINK]{}[/THINK]", ""),
    "gemma4": ("<|channel>thought\n{}\n<channel|>", ""),
    "harmony": ("<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>", ""),
}


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", THOUGHTS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_model_may_reason_before_a_constrained_call_and_draft_a_wrong_one_there(form, special, choice):
    walk = Walk(model_for(THINKING_TEMPLATES[form], special), THOUGHTS[form][1], tools=STRICT, tool_choice=choice)
    thought = "Hm." if special or form == "harmony" else f"Is {written(form, BAD)} right?"
    assert walk.say(written(form, GOOD, thought=thought)) == ("", [json.dumps(GOOD)])
    assert walk.output.reasoning == thought
    assert walk.say(written(form, BAD, thought=thought)) is None


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", THOUGHTS)
@pytest.mark.parametrize(
    ("shape", "answer"),
    [
        ({"json": {"type": "array"}}, "[1]"),
        ({"regex": r"\n .*!"}, "\n a!"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": '%llguidance {}\n%ignore " "\nstart: call+\ncall: ANY\nANY: "a"'}, "a a"),
        ({"grammar": 'root ::= "(" root? ")"'}, "(())"),
    ],
)
def test_a_structured_output_constrains_only_what_follows_the_reasoning(form, special, shape, answer):
    pattern, prompt = THOUGHTS[form]
    walk = Walk(model_for(THINKING_TEMPLATES[form], special), prompt, structured_outputs=shape)
    assert walk.say(pattern.format("Any {text}!") + answer) == (answer, [])
    assert walk.output.reasoning == "Any {text}!"
    if form in ("mistral-by-name", "harmony"):
        assert walk.output.num_reasoning_tokens == len("Any {text}!")  # Each is a token, and no tag counts.
    assert walk.say(pattern.format("Hm.") + "Sure.") is None
    assert walk.say(pattern.partition("{}")[0] + answer) is None  # It may not end within its reasoning.
    if form == "hermes":
        assert walk.say(answer) == (answer, [])


def test_a_model_whose_prompt_has_closed_its_reasoning_answers_at_once():
    walk = Walk(model_for(THINKING_TEMPLATES["hermes"], False), "<think>\n\n</think>\n\n", guided_choice=["no"])
    assert walk.say("no") == ("no", [])
    assert walk.say("<think>Hm.</think>no") is None
