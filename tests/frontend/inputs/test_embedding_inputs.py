"""The special tokens that close a text, where a tokenizer's files disagree about them."""

import pytest

from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.embedding_inputs import encode_inputs
from jaxserve.frontend.inputs.prompt_length import PromptLimit
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve_client.keywords import PromptOptions
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, embedding_model, expected

CASE = expected("qwen3-tiny-embedding")["cases"][-1]


@pytest.mark.parametrize("tokenizer_json_from", ["qwen3-tiny", "qwen3-tiny-embedding"])
def test_add_eos_token_gives_one_eos_whether_or_not_tokenizer_json_adds_it(tmp_path, tokenizer_json_from):
    """That of the published e5-mistral does not."""
    folder = embedding_model("qwen3-tiny-embedding", tmp_path)
    (folder / "tokenizer.json").write_bytes((CHECKPOINTS / tokenizer_json_from / "tokenizer.json").read_bytes())
    edit_json(folder / "tokenizer_config.json", {"add_eos_token": True})
    model = open_model(Config(model=str(folder)))

    def encode(num_tokens, **options):
        return encode_inputs(model, [CASE["text"]], PromptOptions(**options), PromptLimit(num_tokens, truncates=True))

    *text_ids, eos = CASE["token_ids"]
    assert encode(512) == [[*text_ids, eos]]
    assert encode(40) == [[*text_ids[:39], eos]]
    assert encode(512, add_special_tokens=False) == [text_ids]


def test_add_eos_token_does_not_close_a_prompt_for_generation(tmp_path):
    folder = copy("qwen3-tiny", tmp_path)
    edit_json(folder / "tokenizer_config.json", {"add_eos_token": True})
    assert open_model(Config(model=str(folder))).encode(CASE["text"], PromptOptions()) == CASE["token_ids"][:-1]
