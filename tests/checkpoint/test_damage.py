"""A checkpoint that cannot serve is refused in one line that names the file and the fix. A harmless oddity is not."""

import pickle

import numpy as np
import pytest

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.served_model import open_model
from tests.support.checkpoints import copy, edit_json, edit_tensors

SHARD = "model-00002-of-00003.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1969648\n"


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        open_model(Config(model=str(folder), **settings))
    assert str(caught.value).count("\n") == 1 and caught.value.fix
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("llama3-tiny", SHARD),
        ("llama3-tiny", "model.safetensors.index.json"),
        ("llama3-tiny", "config.json"),
        ("llama3-tiny", "tokenizer.json"),
        ("mistral-tiny", "tokenizer.model"),
    ],
)
def test_a_pointer_a_cut_off_file_and_a_missing_file_are_told_apart(tmp_path, name, file):
    path = copy(name, tmp_path) / file
    path.write_bytes(path.read_bytes()[:-101])
    assert f"{file} is cut off or damaged" in refusal(path.parent)
    path.write_text(POINTER)
    assert f"{file} is a Git LFS pointer" in refusal(path.parent) and "lfs pull" in refusal(path.parent)
    path.unlink()
    assert file in refusal(path.parent)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "auto_map": {"AutoModel": "remote.Model"}}, "GPT2LMHeadModel"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "gives no short_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal: false"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 64}}, "llama_4_scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e3}}}, "rope_parameters for each type of layer"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 1000}}, "alpha in rope_scaling"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "$.factor"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"attention_chunk_size": 16}, "attention_chunk_size"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention in layer_types"),
        ({"model_type": "granite"}, "model_type 'granite'"),
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"intermediate_size": 321}, "gate_proj.weight"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, changes, words):
    folder = copy("qwen2-tiny", tmp_path)
    edit_json(folder / "config.json", changes)
    assert words in refusal(folder)


def test_settings_that_change_nothing_are_accepted(tmp_path):
    folder = copy("qwen2-tiny", tmp_path)
    edit_json(folder / "config.json", {"rope_scaling": {"type": "yarn", "factor": 2}})
    plain = read_model_config(folder)
    rope = {"type": "yarn", "factor": 2, "finetuned": True, "extrapolation_factor": 1, "alpha": None}
    harmless = {"is_causal": True, "llama_4_scaling": None, "rope_interleaved": False, "unsloth_fixed": True}
    edit_json(folder / "config.json", harmless | {"rope_scaling": rope, "layer_types": ["full_attention"] * 2})
    assert read_model_config(folder) == plain


def test_a_missing_or_integer_tensor_is_named(tmp_path):
    folder, name = copy("qwen2-tiny", tmp_path), "model.layers.1.self_attn.k_proj.bias"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({name: np.zeros(64, np.int8)}))
    assert name in refusal(folder) and "I8" in refusal(folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(name))
    assert f"lacks the tensor {name}" in refusal(folder)


def test_a_pickle_is_never_run(tmp_path):
    class Bomb:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = copy("qwen2-tiny", tmp_path)
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Bomb()))
    assert "pytorch_model.bin is a pickle" in refusal(folder)
    assert not (tmp_path / "ran").exists()


def test_other_mistakes_in_naming_the_model_say_what_they_are(tmp_path):
    folder = copy("qwen2-tiny", tmp_path)
    assert "there is no folder" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(folder / "config.json")
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert "GGUF format, which is not supported" in refusal(tmp_path / "model.gguf")
    assert "is a LoRA adapter" in refusal(copy("mistral-tiny-lora-qv", tmp_path))
    assert "--revision" in refusal(folder, revision="main")
    assert "--max-model-len 512" in refusal(folder, max_model_len=513)


def test_files_and_tensors_that_nothing_asks_for_do_no_harm(tmp_path, caplog):
    folder = copy("qwen2-tiny", tmp_path)
    (folder / "consolidated.safetensors").write_text("not even safetensors")
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(extra))
    open_model(Config(model=str(folder)))
    assert not caplog.text
    edit_json(folder / "config.json", {"num_hidden_layers": 1})
    open_model(Config(model=str(folder)))
    assert "no use for 12 of the checkpoint's tensors" in caplog.text
