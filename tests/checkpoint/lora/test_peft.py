"""An adapter is applied whole, or refused by name."""

import numpy as np
import pytest

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.lora.peft import read_adapter
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, edit_tensors
from tests.support.models import logprobs

LAYER = "base_model.model.model.layers"
A, B = (f"{LAYER}.1.self_attn.q_proj.lora_{letter}.weight" for letter in "AB")
ONES = np.ones((8, 128), np.float32)


def read(folder, base="mistral-tiny", **settings):
    return read_adapter(folder, read_model_config(CHECKPOINTS / base, Config(enable_lora=True, **settings)))


def test_an_adapter_on_some_layers_only_equals_the_model_with_it_merged_in(tmp_path):
    adapter, merged, kept = copy("mistral-tiny-lora-qv", tmp_path), copy("mistral-tiny", tmp_path), {}

    def keep_one(tensors):
        kept.update({name: tensors[name] for name in (A, B)})
        tensors.clear()
        tensors.update(kept)

    def merge(tensors):
        name = "model.layers.1.self_attn.q_proj.weight"
        tensors[name] = tensors[name] + 16 / 8 * kept[B] @ kept[A]

    edit_tensors(adapter / "adapter_model.safetensors", keep_one)
    edit_tensors(merged / "model.safetensors", merge)
    ids = np.arange(3, 23)
    assert (
        np.abs(logprobs(CHECKPOINTS / "mistral-tiny", ids, devices=2, adapter=adapter) - logprobs(merged, ids)).max()
        < 1e-3
    )


@pytest.mark.parametrize(
    ("settings", "edit", "words"),
    [
        ({"use_dora": True}, None, "asks for use_dora"),
        ({"modules_to_save": ["lm_head"]}, None, "asks for modules_to_save"),
        ({"bias": "all"}, None, "asks for bias all"),
        ({"peft_type": "IA3"}, None, "peft_type IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "init_lora_weights pissa"),
        ({"init_lora_weights": "astra"}, None, "init_lora_weights astra"),
        ({"r": 4}, None, r"is \(8, 128\), but this model and its rank need \(4, 128\)"),
        ({"rank_pattern": {"(": 2}}, None, "no regular expression"),
        ({"lora_alpha": "much"}, None, "not as expected"),
        ({}, lambda tensors: tensors.update({"base_model.model.lm_head.lora_A.weight": ONES}), "lm_head.lora_A"),
        ({}, lambda tensors: tensors.update({A.replace(".1.", ".9."): ONES}), "layers.9.* this model lacks"),
        ({}, lambda tensors: tensors.pop(B), "lora_B of .* is missing"),
        ({}, lambda tensors: tensors[B].fill(np.nan), "not finite"),
        ({}, lambda tensors: tensors[B].fill(6e4), "not finite"),
    ],
)
def test_what_cannot_be_applied_whole_is_refused(tmp_path, settings, edit, words):
    folder = copy("mistral-tiny-lora-qv", tmp_path)
    edit_json(folder / "adapter_config.json", settings)
    if edit:
        edit_tensors(folder / "adapter_model.safetensors", edit)
    with pytest.raises(StartupError, match=words):
        read(folder)


def test_the_wrong_base_too_high_a_rank_and_a_pickle_are_refused(tmp_path):
    with pytest.raises(StartupError, match="the base that it was trained on"):
        read(CHECKPOINTS / "mistral-tiny-lora-qv", "llama3-tiny")
    with pytest.raises(StartupError, match="try: --max-lora-rank 12"):
        read(CHECKPOINTS / "mistral-tiny-lora-all", max_lora_rank=8)
    folder = copy("mistral-tiny-lora-qv", tmp_path)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(StartupError, match="is a pickle"):
        read(folder)
