"""Tools, calls and their results in a prompt."""

import json
import re
from typing import Literal

import pydantic
import pytest

from jaxserve import InvalidRequestError
from jaxserve.parsers.tools import gemma4, glm45, granite, hermes, llama3_json, mistral, openai, qwen3_coder
from jaxserve_client.requests import checked_options, checked_prompt, checked_request
from tests.support.checkpoints import copy, edit_json
from tests.support.grammars import opened
from tests.support.tools import TEMPLATES, TOOLS, template

CALL = {"id": "call_from_elsewhere", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Å"}'}}
CHAT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "none"},
    {"role": "tool", "tool_call_id": CALL["id"], "content": [{"type": "text", "text": "some"}]},
]
WRITTEN = '<tool_call>\n{"name": "weather", "arguments": {"city": "Å"}}\n</tool_call>'


def rendered(model, chat=CHAT, tools=TOOLS):
    return model.chat_prompts.render(checked_prompt(chat), checked_options({"tools": tools}), model.tokenizer.escaper)


def format_of(model, **keywords):
    request = checked_request([checked_prompt(CHAT)], {"tools": TOOLS, **keywords})
    return model.chat_prompts.tools.call_settings(request).format


def test_a_template_gets_tools_and_calls_as_objects():
    listed = json.dumps(TOOLS[:1])
    assert rendered(opened("llama3-tiny", chat_template=TEMPLATES["hermes"]), tools=TOOLS[:1]) == (
        f"<tools>{listed}</tools><user>Rain?<assistant>{WRITTEN}{WRITTEN}"
        "<tool call_from_elsewhere>none<tool call_from_elsewhere>some<assistant>"
    )


def test_mistrals_templates_get_ids_of_nine_characters_that_still_pair_up():
    ids = re.findall(r'(?:"id": "|<tool )(\w+)', rendered(opened("llama3-tiny", chat_template=TEMPLATES["mistral"])))
    assert len(ids) == 4 and [*map(len, set(ids))] == [9]


def test_llamas_templates_get_one_call_per_message_each_before_its_result():
    calls = [CALL | {"id": name, "function": {"name": name}} for name in "ab"]
    chat = [
        CHAT[0],
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": ""} for name in "ab"),
    ]
    turns = "".join(f'<assistant>{{"name": "{name}", "parameters": {{}}}}<tool {name}>' for name in "ab")
    assert (
        rendered(opened("llama3-tiny", chat_template=TEMPLATES["llama"]), chat, []) == f"<user>Rain?{turns}<assistant>"
    )


def test_the_format_is_the_templates_unless_the_flag_names_another():
    wanted = [hermes.HERMES, llama3_json.LLAMA3_JSON, mistral.MISTRAL, mistral.MISTRAL_SPACED]
    wanted += [mistral.MISTRAL_WITH_ID, mistral.MISTRAL_BY_NAME, granite.GRANITE, qwen3_coder.QWEN_XML]
    wanted += [glm45.GLM45, glm45.GLM47, gemma4.GEMMA4, openai.OPENAI]
    assert [format_of(opened("llama3-tiny", chat_template=each)) for each in TEMPLATES.values()] == wanted
    sources = [*TEMPLATES.values()][:6]
    flagged = [opened("llama3-tiny", chat_template=each, tool_call_parser="mistral") for each in sources]
    assert [*map(format_of, flagged)] == [mistral.MISTRAL] * 3 + wanted[3:6]


@pytest.mark.parametrize(
    ("name", "form"), [("qwen3_coder", "qwen-xml"), ("glm45", "glm47"), ("gemma4", "gemma4"), ("granite", "granite")]
)
def test_a_template_that_drops_calls_gets_them_in_the_format_that_the_flag_names(name, form):
    chat = [CHAT[0], {"role": "assistant", "tool_calls": [CALL]}]
    written = rendered(opened("llama3-tiny", chat_template=TEMPLATES[form]), chat, []).split("<assistant>")[1]
    assert written in rendered(opened("llama3-tiny", tool_call_parser=name), chat, [])


def test_a_tool_reaches_the_template_as_it_was_sent_unless_the_template_needs_more():
    tools = [
        {"type": "function", "function": {"name": "a"}},
        {"type": "function", "function": {"name": "b", "strict": True}},
    ]
    assert json.dumps(tools) in rendered(opened("llama3-tiny", chat_template=TEMPLATES["hermes"]), CHAT[:1], tools)
    needy = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }};{% endfor %}" + TEMPLATES["hermes"]
    )
    assert rendered(opened("llama3-tiny", chat_template=needy), CHAT[:1], tools).startswith("a;b;")


WORDY_CHAT = [CHAT[0], {"role": "assistant", "content": "Well.", "reasoning": "Hm.", "tool_calls": [CALL]}, CHAT[2]]


def test_a_template_that_takes_the_text_beside_a_call_for_reasoning_gets_both_as_that():
    """In a message of its own, the text would be a final answer to gpt-oss's template, which drops reasoning then."""
    check = "{% for m in messages if m.tool_calls and m.content and m.thinking %}{{ raise_exception('') }}{% endfor %}"
    text = rendered(opened("llama3-tiny", chat_template=check + TEMPLATES["harmony"]), WORDY_CHAT)
    assert "analysis<|message|>Hm.\nWell.<|end|><|start|>assistant to=" in text


def test_gemmas_turn_goes_on_after_a_call_with_text_beside_it():
    source = (
        "{% for m in messages if m.role != 'tool' %}{% for call in m.tool_calls %}<|tool_call>call:"
        "{{ call.function.arguments }}{{ messages[-1].content }}{% endfor %}"
        "{% if m.content %}{{ m.content + '<turn|>\n' }}{% endif %}"
        "{% if m.role == 'user' %}<|turn>{% endif %}{% endfor %}"
    )
    text = rendered(opened("llama3-tiny", chat_template=source), WORDY_CHAT, [])
    assert text == "Rain?<turn|>\n<|turn>Well.<|tool_call>call:{'city': 'Å'}none"


class Folder(pydantic.BaseModel):
    name: str | None
    inner: list["Folder"]
    depth: Literal[1, 2] = 1


def test_a_template_that_reads_only_plain_schemas_gets_references_and_nulls_spelt_out():
    source = (
        "{% for t in tools or [] %}{{ t.function.name }}{% for p in t.function.parameters.properties.values() %}"
        "{{ p | tojson }}{{ 'default ' + p.default if p.enum }}{% endfor %}{% endfor %}{{ messages }}"
    )
    tools = [{"function": {"name": "a", "parameters": Folder.model_json_schema()}}]
    text = rendered(opened("llama3-tiny", chat_template=source), CHAT[:1], tools)
    assert '{"type": "string", "title": "Name", "nullable": true}{"items": {"type": "object"}' in text
    assert "default 1" in text
    assert json.dumps(Folder.model_json_schema()) in rendered(
        opened("llama3-tiny", chat_template=TEMPLATES["hermes"]), CHAT[:1], tools
    )


@pytest.mark.parametrize(
    ("role", "ending"),
    [
        (
            "'user' if m.role == 'tool' else m.role",
            '<user><tool_response>\n{"name": "weather", "content": "none"}\n</tool_response>',
        ),
        ("m.role", "<tool>none"),
    ],
)
def test_a_result_gets_tags_if_a_template_with_tools_would_show_it_as_the_users(role, ending):
    source = f"{{{{ tools }}}}{{% for m in messages %}}<{{{{ {role} }}}}>{{{{ m.content }}}}{{% endfor %}}"
    assert rendered(opened("llama3-tiny", chat_template=source), CHAT[:3]).endswith(f"{WRITTEN}{ending}")


def test_with_a_format_that_is_not_known_a_call_can_only_be_forced():
    model = opened("llama3-tiny", chat_template=template("<tool_call><function={{ f.name }}>{{ f.arguments }}"))
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        format_of(model)
    assert format_of(model, tool_choice="required")


@pytest.mark.parametrize("name", ["llama3-tiny", "mistral-tiny"])
def test_a_template_that_knows_no_tools_loses_nothing(name):
    text = rendered(opened(name))
    assert re.search(r"Today's <sky>.*Any storms.*Rain\?.*none.*some", text, re.DOTALL)
    assert f"{WRITTEN}\n{WRITTEN}" in text


@pytest.mark.parametrize("in_a_file", [False, True])
def test_a_models_template_for_tools_is_used_only_with_tools(tmp_path, in_a_file):
    folder = copy("qwen2-tiny", tmp_path)
    named = [
        {"name": "default", "template": "plain {{ messages[0].content }}"},
        {"name": "tool_use", "template": TEMPLATES["llama"]},
    ]
    edit_json(folder / "tokenizer_config.json", {"chat_template": named[: 2 - in_a_file]})
    if in_a_file:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATES["llama"])
    assert (
        rendered(opened(folder), CHAT[:1], []) == "plain Rain?" and format_of(opened(folder)) == llama3_json.LLAMA3_JSON
    )


@pytest.mark.parametrize(
    ("chat", "keywords", "words"),
    [
        (CHAT, {"tools": [{"name": "a"}]}, r"tools\[0\] must be"),
        (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, r"tools\[0\].function.name"),
        (CHAT, {"tools": TOOLS * 2}, r"tools\[2\].function.name is weather"),
        (CHAT, {"tools": [{"function": {"name": "a", "parameters": {"type": "array"}}}]}, "parameters.type"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "a"}}}, "not among the tools"),
        (CHAT, {"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        (CHAT, {"tools": TOOLS, "tool_choice": {}}, "tool_choice must be"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": 5}}]}], {}, "a JSON object"),
    ],
)
def test_a_mistake_is_named(chat, keywords, words):
    with pytest.raises(InvalidRequestError, match=words):
        checked_request([checked_prompt(chat)], keywords)
