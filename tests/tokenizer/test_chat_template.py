"""Chat templates are found, sandboxed and rendered as in transformers."""

import json

import pytest

from jaxserve import InvalidRequestError, StartupError
from tests.support.checkpoints import copy, edit_json, expected
from tests.support.prompts import HELLO, encode, opened, rendered


@pytest.mark.parametrize("place", ["file", "string", "named list"])
@pytest.mark.parametrize("tokens", ["strings", "objects", "map"])
def test_the_template_and_special_tokens_are_found_wherever_they_are_stored(tmp_path, place, tokens):
    folder, chat = copy("llama3-tiny", tmp_path), expected("llama3-tiny")["tokenizer"]["chat"]
    config, text = folder / "tokenizer_config.json", (folder / "chat_template.jinja").read_text()
    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": text}]
    edit_json(config, {"chat_template": {"file": "wrong", "string": text, "named list": named}[place]})
    if place != "file":
        (folder / "chat_template.jinja").unlink()
    bos = {"bos_token": {"__type": "AddedToken", "content": "<|begin_of_text|>"}}
    if tokens == "objects":
        edit_json(config, bos)
    elif tokens == "map":
        edit_json(config, remove=["bos_token"])
        (folder / "special_tokens_map.json").write_text(json.dumps(bos))
    assert encode(opened(folder), chat["messages"]) == chat["token_ids"]


def test_content_may_be_a_list_of_text_parts():
    model, parts = opened("llama3-tiny"), [{"type": "text", "text": "one"}, "two"]
    assert encode(model, [{"role": "user", "content": parts}]) == encode(
        model, [{"role": "user", "content": "one\ntwo"}]
    )
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\] must be a text part"):
        encode(model, [{"role": "user", "content": [{"type": ["text"]}]}])
    with pytest.raises(InvalidRequestError, match="has the type image_url, but only text is supported"):
        encode(model, [{"role": "user", "content": [{"type": "image_url"}]}])


def test_a_template_that_raises_refuses_the_request_in_its_own_words():
    with pytest.raises(InvalidRequestError, match="Unknown role: robot"):
        encode(opened("mistral-tiny"), [{"role": "robot", "content": "beep"}])


def test_with_no_template_the_error_names_the_flag_that_gives_one(tmp_path):
    folder = copy("llama3-tiny", tmp_path)
    template = (folder / "chat_template.jinja").rename(tmp_path / "mine.jinja")
    with pytest.raises(InvalidRequestError, match="--chat-template"):
        encode(opened(folder), HELLO)
    assert encode(opened(folder, chat_template=str(template)), HELLO) == encode(opened("llama3-tiny"), HELLO)


@pytest.mark.parametrize(
    ("given", "words"), [("absent.jinja", "absent.jinja cannot be read"), ("\n{% if %}", "line 2")]
)
def test_a_template_that_cannot_work_stops_the_start(given, words):
    with pytest.raises(StartupError, match=words):
        opened("llama3-tiny", chat_template=given)


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception.__globals__.json }}",
        "{{ messages.pop() }}",
    ],
)
def test_a_template_cannot_leave_its_sandbox(template):
    with pytest.raises(InvalidRequestError, match="unsafe"):
        rendered(template)


def test_templates_have_what_transformers_gives_them_and_users_text_stays_text():
    template = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{{ strftime_now('%%') }}{{ tools is none }}{{ eos_token }}"
    )
    messages = [{"role": "user", "content": "<é> {{ 7 * 7 }}"}, {"role": "user", "content": ""}]
    assert rendered(template, messages) == '{"role": "user", "content": "<é> {{ 7 * 7 }}"}%True<|eot_id|>'


def test_a_request_can_steer_the_template():
    template = (
        "{% for m in messages %}<{{ m.name }}>{{ m.content | trim }}.{% endfor %}{{ add_generation_prompt }}{{ mood }}"
    )
    messages = [
        {"role": "user", "name": "A", "content": "Hi"},
        {"role": "assistant", "content": "Hi", "tool_calls": []},
    ]
    assert rendered(template, messages, chat_template_kwargs={"mood": [1]}) == "<A>Hi.<>Hi.True[1]"
    assert rendered(template, messages, add_generation_prompt=False) == "<A>Hi.<>Hi.False"
    assert rendered(template, messages, continue_final_message=True) == "<A>Hi.<>Hi"
    model, hello = opened("llama3-tiny"), expected("llama3-tiny")["tokenizer"]["texts"][1]
    assert encode(model, hello["text"], add_special_tokens=False) == hello["token_ids"][1:]
    assert encode(model, HELLO, add_special_tokens=True) == encode(model, HELLO)  # Still one BOS.
