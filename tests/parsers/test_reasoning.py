"""What the server detects of reasoning from a chat template and a prompt, and what the template gets."""

import pytest

from jaxserve.config.given import parse_settings
from jaxserve.errors import StartupError
from jaxserve.parsers import reasoning
from jaxserve_client.requests import checked_chat, checked_request
from tests.support import reciter
from tests.support.grammars import Walk, opened, with_markers
from tests.support.tools import TEMPLATES, THINKING_TEMPLATES, TOOLS

QUESTION = {"role": "user", "content": "Is <think> a tag? <think>"}


def prepared(source, messages=(QUESTION,), flags=(), **keywords):
    """Returns the text of the prompt, and the settings of its reply."""
    model = opened(with_markers(), chat_template=source, **parse_settings(dict(flags), str).values)
    request = checked_request([checked_chat(messages)], keywords)
    prompt = model.encode(request.prompts[0], request.options)
    return b"".join(map(model.tokenizer.pieces.get, prompt)).decode(), model.reply_settings(request, prompt)


@pytest.mark.parametrize(
    ("source", "flag", "wanted", "state"),
    [
        (THINKING_TEMPLATES["hermes"], None, reasoning.THINK, "possible"),
        (THINKING_TEMPLATES["qwen-xml"], None, reasoning.THINK, "open"),
        (THINKING_TEMPLATES["hermes"] + "<think>\n\n</think>\n\n", None, reasoning.THINK, "closed"),
        (THINKING_TEMPLATES["mistral-by-name"], None, reasoning.MISTRAL, "possible"),
        (THINKING_TEMPLATES["gemma4"], None, reasoning.GEMMA4, "possible"),
        (THINKING_TEMPLATES["harmony"], None, reasoning.HARMONY, "possible"),
        (TEMPLATES["hermes"], None, None, "answering"),
        (TEMPLATES["hermes"], "deepseek_r1", reasoning.THINK, "possible"),
        (THINKING_TEMPLATES["qwen-xml"], "none", None, "answering"),
    ],
)
def test_the_format_is_the_templates_unless_the_flag_names_another(source, flag, wanted, state):
    _, settings = prepared(source, flags={"reasoning_parser": flag} if flag else {})
    assert (settings.reasoning, settings.reasoning_state) == (wanted, state)


@pytest.mark.parametrize(
    ("begun", "state"), [("<think>\nSo", "open"), ("<think>So.</think>It is", "answering"), ("It is", "answering")]
)
def test_a_continued_message_goes_on_in_its_reasoning_or_in_its_answer(begun, state):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    _, settings = prepared(THINKING_TEMPLATES["hermes"], messages, continue_final_message=True)
    assert settings.reasoning_state == state


@pytest.mark.parametrize(
    ("keywords", "ending"),
    [
        ({}, "low False"),
        ({"reasoning_effort": "minimal"}, "low True"),
        ({"reasoning_effort": "high"}, "xhigh True"),
        ({"reasoning_effort": "none"}, "low False"),
        ({"reasoning_effort": "max", "chat_template_kwargs": {"enable_thinking": False}}, "xhigh False"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_accepts_over_the_servers_defaults(keywords, ending):
    source = TEMPLATES["hermes"] + "{{ reasoning_effort }} {{ enable_thinking }}"
    source += "{% if reasoning_effort not in ('low', 'xhigh') %}{{ raise_exception('no such effort') }}{% endif %}"
    flags = {"default_chat_template_kwargs": {"reasoning_effort": "low", "enable_thinking": False}}
    text, _ = prepared(source, flags=flags, **keywords)
    assert text.endswith(ending)


@pytest.mark.parametrize("value", ["enable_thinking=false", '{"messages": []}'])
def test_wrong_defaults_stop_the_start(value):
    with pytest.raises(StartupError, match="a JSON object"):
        parse_settings({"default_chat_template_kwargs": value}, str).to_config(needs_model=False)


def test_harmony_cannot_reason_again_once_a_budget_has_closed_its_reasoning():
    walk = Walk(opened(with_markers(), chat_template=TEMPLATES["harmony"]), tools=TOOLS, thinking_token_budget=5)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert walk.say(f"{thought}<|channel|>final<|message|>No.") == ("No.", [])
    assert walk.say(f"{thought}{thought}<|channel|>final<|message|>No.") is None


def test_the_token_that_ends_a_call_stops_the_reply_though_no_config_lists_it(tmp_path):
    model = opened(reciter.write(tmp_path, {"a": ["b"]}, TEMPLATES["harmony"], special=["<|call|>", "<|end|>"]))
    assert model.eos_ids == {model.tokenizer.special[token] for token in ("<|im_end|>", "<|call|>")}


def test_gpt_oss_gets_only_the_efforts_that_it_knows():
    source = TEMPLATES["harmony"] + "{{ reasoning_effort }}"
    texts = [prepared(source, reasoning_effort=effort)[0] for effort in ("none", "medium", "max")]
    assert [text.rpartition("assistant")[2] for text in texts] == ["low", "medium", "high"]
