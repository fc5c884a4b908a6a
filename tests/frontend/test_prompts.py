"""Text and chats become the ids that transformers gives."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from jaxserve import InvalidRequestError, StartupError
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.processor import InputProcessor
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.ipc.messages import SamplingOptions
from jaxserve.tokenizer.detokenizer import decode
from jaxserve_client.requests import checked_options, checked_prompt, checked_request
from tests.support.checkpoints import CHECKPOINTS, PLAIN, copy, edit_json, expected

HELLO = [{"role": "user", "content": "Hello"}]
TOKENIZER_CASES = json.loads(Path(__file__).with_name("tokenizer_cases.json").read_text())["cases"]


def opened(folder, **settings):
    return open_model(Config(model=str(CHECKPOINTS / folder), **settings))


def encode(model, prompt, **options):
    return model.encode(checked_prompt(prompt), checked_options(options))


def rendered(template, messages=HELLO, **options):
    model = opened("llama3-tiny", chat_template=template)
    return model.template.render(checked_prompt(messages), checked_options(options), model.tokenizer.escaper)


@pytest.mark.parametrize("name", PLAIN)
def test_texts_and_chats_give_the_reference_ids(name):
    model, reference = opened(name), expected(name)
    for text in reference["tokenizer"]["texts"]:
        assert encode(model, text["text"]) == text["token_ids"]
    for case in reference["cases"]:
        assert encode(model, case["prompt"]) == case["prompt_token_ids"]
    assert encode(model, reference["tokenizer"]["chat"]["messages"]) == reference["tokenizer"]["chat"]["token_ids"]


@pytest.mark.parametrize("name", ["llama3-tiny", "mistral-tiny"])
def test_a_text_that_starts_with_bos_gets_no_second_one_and_ids_are_never_changed(name):
    model, chat = opened(name), expected(name)["tokenizer"]["chat"]
    assert encode(model, chat["text"]) == chat["token_ids"]
    bos = chat["token_ids"][0]
    assert encode(model, [bos, bos, 7]) == [bos, bos, 7]
    assert encode(model, [7]) == [7]


def test_a_repeated_first_token_stays_where_the_tokenizer_adds_no_bos():
    assert encode(opened("qwen2-tiny"), "<|im_start|><|im_start|>") == [614, 614]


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


def test_slow_mode_prefers_tokenizer_model_and_another_tokenizer_can_be_named(tmp_path):
    folder = copy("mistral-tiny", tmp_path)
    shutil.copy(CHECKPOINTS / "qwen2-tiny" / "tokenizer.json", folder)
    fast, slow = (expected(name)["tokenizer"]["texts"][1] for name in ("qwen2-tiny", "mistral-tiny"))
    assert encode(opened(folder), fast["text"]) == fast["token_ids"]
    assert encode(opened(folder, tokenizer_mode="slow"), slow["text"]) == slow["token_ids"]
    assert encode(opened("mistral-tiny", tokenizer=str(CHECKPOINTS / "qwen2-tiny")), fast["text"]) == fast["token_ids"]


def test_a_legacy_sentencepiece_tokenizer_puts_a_space_after_special_tokens(tmp_path):
    folder, hello = copy("mistral-tiny", tmp_path), expected("mistral-tiny")["tokenizer"]["texts"][1]
    edit_json(folder / "tokenizer_config.json", {"legacy": True})
    assert encode(opened(folder), "</s>" + hello["text"]) == [1, 2, *hello["token_ids"][1:]]


def test_a_tokenizer_saved_with_truncation_cuts_no_prompt(tmp_path):
    folder, case = copy("llama3-tiny", tmp_path), expected("llama3-tiny")["cases"][-1]
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", {"truncation": cut})
    assert encode(opened(folder), case["prompt"]) == case["prompt_token_ids"]


def test_content_may_be_a_list_of_text_parts():
    model, parts = opened("llama3-tiny"), [{"type": "text", "text": "one"}, "two"]
    assert encode(model, [{"role": "user", "content": parts}]) == encode(
        model, [{"role": "user", "content": "one\ntwo"}]
    )
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\] must be a text part"):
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


def test_defaults_and_every_end_token_come_from_generation_config(tmp_path):
    folder = copy("llama3-tiny", tmp_path)
    published = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 50}
    published |= {"presence_penalty": 1.5, "frequency_penalty": 0.25}
    edit_json(folder / "generation_config.json", published)

    def order(settings=(), **asked):
        orders = InputProcessor(opened(folder, **dict(settings)), 100, 20, None)
        return orders.make(checked_request(["a"], asked), [[1, 2]])[0][0]

    assert (order().stop_ids, order().max_tokens, order(max_tokens=90).max_tokens) == ({635, 638, 639}, 50, 90)
    assert order(ignore_eos=True).stop_ids == set()
    assert order(seed=5).sampling == SamplingOptions(
        0.6, 0, 0.9, 0.0, 5, 0, 1.1, frequency_penalty=0.25, presence_penalty=1.5
    )
    neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert order(seed=0, temperature=1e-8, top_p=1.0, top_k=640, **neutral).sampling == SamplingOptions(0.01)
    assert order({"generation_config": "vllm"}, seed=0).sampling == SamplingOptions(1.0)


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


def test_special_tokens_of_an_early_llama_2_tokenizer_json_match_in_mid_text(tmp_path):
    folder, flags = copy("mistral-tiny", tmp_path), dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    vocab = {piece: index for index, piece in enumerate(["</s>", "▁", "a", "<", "/", "s", ">"])}
    described = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "</s>", "special": True, "normalized": True, **flags}],
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(described))
    assert encode(opened(folder), "a</s>") == [1, 2, 0]


@pytest.mark.parametrize("name", TOKENIZER_CASES)
def test_the_files_beside_a_tokenizer_give_the_ids_end_token_and_text_of_transformers(tmp_path, name):
    case = TOKENIZER_CASES[name]
    folder = copy("qwen3-tiny", tmp_path)
    for file, changes in case["edits"].items():
        if not (folder / file).exists():
            (folder / file).write_text("{}")
        edit_json(folder / file, changes)
    for file in ("config.json", "generation_config.json"):
        edit_json(folder / file, remove=["eos_token_id"])
    model = opened(folder)
    assert encode(model, case["text"]) == case["token_ids"]
    assert model.eos_ids == {case["eos_token_id"]}
    assert decode(model.tokenizer, case["token_ids"], skip_special_tokens=False) == case["decoded"]
    assert decode(model.tokenizer, case["token_ids"], skip_special_tokens=True) == case["without_special"]


def prompt_of(model, prompt, context=100, **asked):
    [ids] = InputProcessor(model, context, 20, None).encode(checked_request([checked_prompt(prompt)], asked))
    return ids


def test_a_text_that_is_truncated_keeps_its_bos():
    model = opened("llama3-tiny")
    text = "one two three four five six"
    from_transformers = {1: [634], 2: [634, 87], 4: [634, 267, 72, 87]}
    for count, ids in from_transformers.items():
        assert prompt_of(model, text, truncate_prompt_tokens=count) == ids
    assert prompt_of(model, text, 10, truncate_prompt_tokens=-1, max_tokens=6) == from_transformers[4]
    assert prompt_of(model, text, 5, truncate_prompt_tokens=-1, max_tokens=32000) == from_transformers[4]
    assert prompt_of(model, text, truncate_prompt_tokens=2, add_special_tokens=False) == [72, 87]
    assert prompt_of(model, [634, 1, 2, 3], truncate_prompt_tokens=2) == [2, 3]


@pytest.mark.parametrize("name", ["llama3-tiny", "mistral-tiny"])
def test_of_a_huge_text_no_more_is_tokenized_than_the_context_could_hold(name):
    model = opened(name)
    sizes = []

    def counting(text, wrap):
        sizes.append(len(text))
        return model.tokenizer.encode(text, wrap)

    watched = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, encode=counting))
    text = "".join(f"line {number} of many.\n" for number in range(700_000))
    for prompt in (text, [{"role": "user", "content": text}]):
        with pytest.raises(InvalidRequestError, match="more than 131072 tokens, but this model's maximum context"):
            prompt_of(watched, prompt, 131072)
    tail = prompt_of(watched, text, 131072, truncate_prompt_tokens=1000)
    assert sum(sizes) < len(text) / 10
    whole = encode(model, text[-300_000:])
    assert tail == whole[:1] + whole[-999:]


def test_a_long_text_that_just_fits_is_not_refused():
    model = opened("llama3-tiny")
    text = "<|start_header_id|>" * 20_000  # Few tokens for its length, and many more wherever it is cut.
    assert prompt_of(model, text, 20_001) == encode(model, text)
