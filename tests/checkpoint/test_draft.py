"""Draft models and EAGLE-3 heads are opened as they are published, and a pair that does not match is refused."""

import json
import os
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.draft import open_draft, with_resolved_method
from jaxserve.checkpoint.held_files import WeightsChangedError
from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.open import open_tensors
from jaxserve.config.settings import Config
from jaxserve.engine.open_weights import open_weights
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.ipc.messages import Start
from jaxserve.supervisor.multihost.fingerprint import find_mismatch, host_fingerprint
from jaxserve_sharding.mesh import make_mesh
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, edit_tensors
from tests.support.drafts import HEADS, original_layout, with_draft


def load_draft(config, model=None, checksum=None, devices=1):
    """Loads the draft as an engine does, from the server's open files. Returns its arrays, and the checksums."""
    model = model or open_model(config)
    start = Start(config, model.model_config, str(model.folder), {}, checksum=checksum)
    descriptors = []
    if model.tensors:
        start.files = model.tensors.files.stamps
        start.draft_files = model.draft_tensors.files.stamps
        start.draft_folder = str(model.draft_tensors.files.folder)
        for tensors in (model.tensors, model.draft_tensors):
            descriptors += map(os.dup, tensors.files.descriptors.values())
    weights = open_weights(start, descriptors, "float32")
    draft = model.model_config.draft
    loader = WeightLoader(draft, weights.draft, "float32")
    mesh = make_mesh(jax.devices()[:devices])
    listed = draft.weights(draft.single_stage(devices))
    return {name: np.asarray(loader.place(weight, mesh)) for name, weight in listed.items()}, weights.verify()


def edit_head_config(folder, changes, layer_changes=()):
    config = json.loads((folder / "config.json").read_text())
    config["transformer_layer_config"].update(layer_changes)
    (folder / "config.json").write_text(json.dumps(config | changes))


def rename_tokens(folder, names):
    """`names` maps the old text of a token to the new one."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for added in tokenizer["added_tokens"]:
        added["content"] = names.get(added["content"], added["content"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_head_has_the_arrays_that_the_speculators_package_saved(devices):
    arrays, _ = load_draft(with_draft("qwen3-tiny", "eagle3-qwen3-tiny"), devices=devices)
    saved = load_file(CHECKPOINTS / "eagle3-qwen3-tiny" / "model.safetensors")
    stored_names = {
        "embedding.weight": "embed_tokens.weight",
        "eagle.fc.weight": "fc.weight",
        "eagle.feature_norms.1": "fc_norm.1.weight",
        "eagle.hidden_norm": "layers.0.hidden_norm.weight",
        "eagle.target_offsets": "d2t",
        "layers.0.0.pre_norm": "layers.0.input_layernorm.weight",
        "layers.1.0.k_norm": "layers.1.self_attn.k_norm.weight",
        "final_norm": "norm.weight",
    }
    for name, stored_name in stored_names.items():
        assert np.array_equal(arrays[name], saved[stored_name].astype(np.float32)), name
    assert arrays["eagle.target_offsets"].dtype == np.int32
    assert [arrays[f"layers.{index}.0.qkv.weight"].shape[1] for index in range(2)] == [256, 128]


@pytest.mark.parametrize("head", HEADS)
def test_every_tensor_of_a_published_head_is_used_or_known_to_be_for_training(head, caplog):
    config = with_draft(HEADS[head], head)
    model = open_model(config).model_config
    assert not caplog.text.count("has no use for")
    assert with_resolved_method(config, model).speculative_config.method == "eagle3"
    folder = CHECKPOINTS / HEADS[head]
    assert open_draft(config, folder, read_model_config(folder, config))[0].draft == model.draft


def test_both_layouts_give_the_same_head(tmp_path):
    configs = [with_draft("llama3-tiny", folder) for folder in ("eagle3-tiny", original_layout(tmp_path))]
    published, original = (open_model(config).model_config.draft.spec for config in configs)
    assert published.eagle == original.eagle and published.layers == original.layers
    published_arrays, original_arrays = (load_draft(config)[0] for config in configs)
    assert published_arrays.keys() == original_arrays.keys()
    assert all(np.array_equal(array, original_arrays[name]) for name, array in published_arrays.items())


def test_each_layout_has_its_own_defaults(tmp_path):
    published = copy("eagle3-tiny", tmp_path / "published")
    original = original_layout(tmp_path)
    heads = []
    for folder in (published, original):
        edit_json(
            folder / "config.json", remove=["norm_before_residual", "eagle_aux_hidden_state_layer_ids", "eagle_config"]
        )
        heads.append(open_model(with_draft("llama3-tiny", folder)).model_config.draft.spec.eagle)
    assert [head.norm_before_residual for head in heads] == [True, False]


def test_the_head_that_the_eagle_authors_published_for_llama_8b_reads_vllms_layers(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1, **sizes}
    config |= {"vocab_size": 128256, "draft_vocab_size": 32000, "max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps(config))
    head = open_model(with_draft("llama-3.1-8b-shape", tmp_path, load_format="dummy")).model_config.draft.spec
    assert head.eagle.target_layers == (2, 16, 29)
    assert head.attention_layers()[0].rope.theta == 10000 and head.attention_layers()[0].window is None
    assert head.max_model_len == 131072


def test_a_copy_of_the_targets_embedding_is_not_loaded_but_a_trained_one_is(tmp_path):
    assert "embedding.weight" not in load_draft(with_draft("llama3-tiny-w4a16", "eagle3-tiny"))[0]
    folder = copy("eagle3-tiny", tmp_path)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["embed_tokens.weight"][1].fill(0))
    assert "embedding.weight" in load_draft(with_draft("llama3-tiny", folder))[0]


def test_a_head_without_an_lm_head_takes_the_targets(tmp_path):
    folder = original_layout(tmp_path)
    edit_json(folder / "config.json", {"draft_vocab_size": 640})
    edit_tensors(
        folder / "model.safetensors", lambda tensors: [tensors.pop(name) for name in ("lm_head.weight", "d2t")]
    )
    arrays, _ = load_draft(with_draft("llama3-tiny", folder))
    target_head = open_tensors(CHECKPOINTS / "llama3-tiny").read("lm_head.weight", ())
    assert np.array_equal(arrays["head.weight"], target_head.astype(np.float32))


def test_dummy_weights_need_only_the_heads_config_and_keep_its_tokens_in_range(tmp_path):
    shutil.copy(CHECKPOINTS / "eagle3-tiny" / "config.json", tmp_path)
    arrays, checksum = load_draft(with_draft("llama3-tiny", tmp_path, load_format="dummy"))
    assert not arrays["eagle.target_offsets"].any() and checksum is None


def test_a_draft_has_its_own_quantisation_and_no_lora_slots_but_the_servers_kv_format():
    settings = {"quantization": "int8", "enable_lora": True, "kv_cache_dtype": "fp8"}
    config = with_draft("llama3-tiny", "llama3-tiny-w4a16", **settings)
    model = open_model(config).model_config
    assert (model.weight_format.quantization, model.draft.weight_format.quantization) == ("int8", "compressed-tensors")
    assert model.draft.weight_format.lora_slots == 0 and model.draft.kv_format.fp8
    assert with_resolved_method(config, model).speculative_config.method == "draft_model"


@pytest.mark.parametrize(
    ("target", "draft"),
    [("qwen2-tiny", "qwen2-tiny-format-1"), ("mistral-tiny", "mistral-tiny-gptq"), ("llama3-tiny", "llama-odd")],
)
def test_a_draft_may_be_converted_or_quantised_or_padded_differently(target, draft):
    assert "final_norm" in load_draft(with_draft(target, draft))[0]


def test_a_drafts_shorter_context_and_renamed_special_tokens_are_no_obstacle(tmp_path):
    folder = copy("llama3-tiny-w4a16", tmp_path)
    edit_json(folder / "config.json", {"max_position_embeddings": 64})
    last_token = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][-2]["content"]
    rename_tokens(folder, {last_token: "<|reserved_special_token_0|>"})
    model = open_model(with_draft("llama3-tiny", folder, max_model_len=512)).model_config
    assert model.draft.spec.max_model_len == 512


@pytest.mark.parametrize(
    ("target", "draft", "keys", "words"),
    [
        ("llama3-tiny", "mistral-tiny", {}, r"another tokenizer than the model: \d+ tokens differ, such as"),
        ("llama3-tiny", "llama-3.1-8b-shape", {}, "vocabulary of 128256 tokens, but the model has 640"),
        ("qwen3-tiny", "eagle3-tiny", {}, "hidden size of 256, but the model's is 128"),
        ("qwen3-tiny", "eagle3-original-tiny", {}, "hidden size of 256, but the model's is 128"),
        ("mistral-tiny", "eagle3-qwen3-tiny", {}, "vocabulary of 640 tokens, but the model has 704"),
        ("llama3-tiny", "eagle3-tiny", {"method": "draft_model"}, "is an EAGLE-3 head"),
        ("llama3-tiny", "llama3-tiny-w4a16", {"method": "eagle3"}, "is not an EAGLE-3 head"),
        ("llama3-tiny", "eagle3-tiny", {"revision": "v1"}, '"revision" in --speculative-config is for a Hugging Face'),
    ],
)
def test_a_pair_that_does_not_match_is_refused_by_its_small_files(target, draft, keys, words):
    with pytest.raises(StartupError, match=words):
        open_model(with_draft(target, draft, keys=keys, load_format="dummy"))


@pytest.mark.parametrize(
    ("changes", "layer_changes", "words"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, r"layers \[2, 16, 29\], but the model has 4 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2]}, {}, r"fc.weight in .* has the shape \[256, 768\]"),
        ({"speculators_model_type": "eagle"}, {}, "EAGLE-1 or EAGLE-2, which is not supported"),
        ({"speculators_model_type": "dflash"}, {}, "DFlash, which is not supported"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state: false"),
        ({"fc_norm": True}, {}, "lacks the tensor fc_norm.0.weight"),
        ({}, {"model_type": "gemma2"}, "head with gemma2 layers"),
    ],
)
def test_a_head_that_would_compute_something_else_is_refused(tmp_path, changes, layer_changes, words):
    folder = copy("eagle3-tiny", tmp_path)
    edit_head_config(folder, changes, layer_changes)
    with pytest.raises(StartupError, match=words):
        open_model(with_draft("llama3-tiny", folder))


def test_a_draft_token_outside_the_targets_vocabulary_is_refused(tmp_path):
    folder = copy("eagle3-tiny", tmp_path)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["d2t"][74:].fill(566))
    with pytest.raises(StartupError, match="maps the draft token 74 to 640, but the model has 640 tokens"):
        open_model(with_draft("llama3-tiny", folder))


@pytest.mark.parametrize("make", [original_layout, lambda into: copy("eagle3-original-tiny", into)])
def test_an_earlier_eagle_head_is_known_though_its_config_is_that_of_a_whole_model(tmp_path, make):
    folder = make(tmp_path)
    edit_json(folder / "config.json", {"architectures": ["LlamaForCausalLM"]}, remove=["draft_vocab_size"])
    with pytest.raises(StartupError, match="EAGLE-1 or EAGLE-2"):
        open_model(with_draft("llama3-tiny", folder))


@pytest.mark.parametrize("head", HEADS)
def test_a_head_is_not_served_by_itself(head):
    with pytest.raises(StartupError, match="EAGLE-3, which cannot be served by itself") as refusal:
        open_model(Config(model=str(CHECKPOINTS / head)))
    assert "--speculative-config" in refusal.value.fix


@pytest.mark.parametrize("head", ["eagle3-tiny", "eagle3-original-tiny"])
def test_a_later_engine_reads_a_draft_that_was_removed_and_refuses_one_that_was_overwritten(tmp_path, head):
    folder = copy(head, tmp_path)
    config = with_draft("llama3-tiny", folder)
    model = open_model(config)
    _, checksum = load_draft(config, model)
    [name] = model.draft_tensors.files.descriptors
    with (folder / name).open("r+b", buffering=0) as file:
        fc_start = file.read().index(model.draft_tensors.read("fc.weight", ()).tobytes())
        shutil.rmtree(folder)
        assert load_draft(config, model, checksum)[1] == checksum
        file.seek(fc_start)
        file.write(bytes(8))
    with pytest.raises(WeightsChangedError, match=head):
        load_draft(config, model, checksum)


def test_hosts_may_keep_the_draft_in_other_folders_but_not_have_other_weights(tmp_path):
    def fingerprint(folder, **keys):
        config = with_draft("llama3-tiny", folder, keys=keys)
        return host_fingerprint(config, []) | open_model(config).fingerprint()

    leader = fingerprint("eagle3-tiny")
    folder = copy("eagle3-tiny", tmp_path)
    assert find_mismatch(leader, fingerprint(folder), "host 1") is None
    assert "--speculative-config" in str(find_mismatch(leader, fingerprint(folder, num_speculative_tokens=2), "host 1"))
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["norm.weight"].fill(1))
    assert "the digest of the draft's norm.weight" in str(find_mismatch(leader, fingerprint(folder), "host 1"))
