"""Text and chats become the ids that transformers gives."""

import json
import shutil
from pathlib import Path

import pytest

from jaxserve.tokenizer.detokenizer import decode
from tests.support.checkpoints import CHECKPOINTS, PLAIN, copy, edit_json, expected
from tests.support.prompts import encode, opened

TOKENIZER_CASES = json.loads(Path(__file__).with_name("tokenizer_cases.json").read_text())["cases"]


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


def test_special_tokens_of_an_early_llama_2_tokenizer_json_match_in_mid_text(tmp_path):
    folder, flags = copy("mistral-tiny", tmp_path), dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    vocab = {piece: index for index, piece in enumerate(["</s>", "▁", "a", "<", "/", "s", ">"])}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "</s>", "special": True, "normalized": True, **flags}],
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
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
