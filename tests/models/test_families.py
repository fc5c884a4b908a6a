"""The newer families against transformers in float32: their options, their layouts on disk, and what they refuse."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.configs import read_generation, read_model_config
from jaxserve.checkpoint.safetensors_reader import weight_files
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.planning.placement import gpu_dtype
from jaxserve.planning.plan import make_plan
from jaxserve_sharding.gpus import GPUS
from tests.support.checkpoints import (
    CHECKPOINTS,
    DENSE,
    FAMILY_VARIANTS,
    RECURRENT,
    WITH_EXPERTS,
    copy,
    edit_json,
    edit_tensors,
    edit_text_config,
    expected,
    family_variant,
)
from tests.support.models import against

slow = pytest.mark.slow


def check(folder, case, devices=1, **settings):
    errors, choices = against(case, folder, "float32", devices, **{"max_model_len": 256} | settings)
    assert errors.max() < 1e-3 and choices == case["token_ids"]


@pytest.mark.parametrize("name", DENSE + WITH_EXPERTS + RECURRENT)
def test_each_family_gives_its_references_logprobs_and_uses_every_tensor_of_its_text_model(name, caplog):
    check(CHECKPOINTS / name, expected(name)["cases"][-1], native=True)
    assert not caplog.text


@slow
@pytest.mark.parametrize(("index", "name"), list(enumerate(FAMILY_VARIANTS)))
def test_each_option_and_dialect_gives_the_reference(index, name, tmp_path):
    check(*family_variant(name, tmp_path), devices=1 + index % 4, native=True, enable_expert_parallel=index % 3 == 0)


def test_longrope_takes_the_long_factors_unless_the_length_limit_is_within_the_original_length(tmp_path):
    """The variant's short factors are the base's long ones, so its reference is that of the long factors."""
    folder, case = family_variant("phi3-su-with-a-window", tmp_path)
    rope = FAMILY_VARIANTS["phi3-su-with-a-window"]["set"]["rope_scaling"]
    edit_json(folder / "config.json", {"rope_scaling": rope | {"short_factor": [1.0] * 12}})
    check(folder, case, native=True, max_model_len=257)
    check(folder, case, native=True, max_model_len=None)
    assert against(case, folder, native=True, max_model_len=256)[0].max() > 0.1


def rename(old, new):
    def edit(tensors):
        for name in list(tensors):
            tensors[re.sub(old, new, name)] = tensors.pop(name)

    return edit


def fuse_experts(tensors):
    """As transformers 5 holds them, and as it saves them with save_original_format=False."""
    for old, new in (("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
        rename(old, new)(tensors)
    for prefix in {name.partition(".0.gate_proj")[0] for name in tensors if ".experts.0.gate_proj" in name}:
        count = sum(name.startswith(prefix) and "down_proj" in name for name in tensors)
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(count)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}


def split_experts(tensors):
    """As quantisation tools write them."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        prefix = name.removesuffix(".gate_up_proj")
        for expert, (both, down) in enumerate(zip(tensors.pop(name), tensors.pop(f"{prefix}.down_proj"), strict=True)):
            for part, weight in zip(("gate", "up", "down"), (*np.split(both, 2), down), strict=True):
                tensors[f"{prefix}.{expert}.{part}_proj.weight"] = weight.copy()


def name_granite_as_in_memory(tensors):
    rename("input_linear.weight", "experts.gate_up_proj")(tensors)
    rename("output_linear.weight", "experts.down_proj")(tensors)
    rename("router.layer", "router")(tensors)


def add_drafting_head(tensors):
    for name in ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight", "mtp.pre_fc_norm_hidden.weight"):
        tensors[name] = np.ones((2, 2), np.float32)


LAYOUTS = {
    "mixtral-fused": ("mixtral-tiny", fuse_experts),
    "glm4-moe-fused": ("glm4-moe-tiny", fuse_experts),
    "qwen3.5-moe-fused": ("qwen3.5-moe-tiny", fuse_experts),
    "qwen3.5-with-a-drafting-head": ("qwen3.5-tiny", add_drafting_head),
    "gemma4-moe-one-by-one": ("gemma4-moe-tiny", split_experts),
    "gemma4-moe-as-vllm-names-it": ("gemma4-moe-tiny", rename(r"\.experts\.", ".moe.experts.")),
    "granitemoe-as-in-memory": ("granitemoe-tiny", name_granite_as_in_memory),
    "gemma3-as-in-memory": ("gemma3-tiny", rename("^language_model.model.", "model.language_model.")),
    "ministral3-with-no-prefix": ("ministral3-tiny", rename("^language_model.", "")),
}


@slow
@pytest.mark.parametrize(("name", "edit"), LAYOUTS.values(), ids=LAYOUTS)
def test_another_layout_on_disk_gives_the_same_model(name, edit, tmp_path, caplog):
    folder = copy(name, tmp_path)
    edit_tensors(folder / "model.safetensors", edit)
    assert load_file(folder / "model.safetensors").keys() != load_file(CHECKPOINTS / name / "model.safetensors").keys()
    check(folder, expected(name)["cases"][-1], native=True)
    assert not caplog.text


@slow
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("gemma3-tiny", "Gemma3ForCausalLM"),
        ("gemma4-tiny", "Gemma4ForCausalLM"),
        ("ministral3-tiny", "Ministral3ForCausalLM"),
        ("qwen3.5-tiny", "Qwen3_5ForCausalLM"),
        ("qwen3.5-moe-tiny", "Qwen3_5MoeForCausalLM"),
    ],
)
def test_a_text_model_serves_without_its_wrapper(name, architecture, tmp_path):
    folder = copy(name, tmp_path)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    (folder / "config.json").write_text(json.dumps(text | {"architectures": [architecture]}))
    edit_tensors(folder / "model.safetensors", rename(r"language_model\.", ""))
    check(folder, expected(name)["cases"][-1], native=True)


def test_gemma_4_12bs_names_give_the_same_text_model(tmp_path):
    folder = copy("gemma4-tiny", tmp_path)
    names = {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified"}
    edit_json(folder / "config.json", names)
    edit_text_config(folder, {"model_type": "gemma4_unified_text"}, remove=["hidden_size_per_layer_input"])
    assert read_model_config(folder) == read_model_config(CHECKPOINTS / "gemma4-tiny")


def shard(folder, file_of):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {name: file_of(name) for name in tensors}
    for file in set(weight_map.values()):
        save_file({name: tensor for name, tensor in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(("name", "unused"), [("gemma3-tiny", "vision|multi_modal"), ("glm4-moe-tiny", r"layers\.2\.")])
def test_a_file_with_only_a_vision_tower_or_a_drafting_layer_is_not_needed(name, unused, tmp_path, caplog):
    folder = copy(name, tmp_path)
    edit_json(folder / "config.json", {"num_hidden_layers": 2})
    shard(folder, lambda name: "other.safetensors" if re.search(unused, name) else "text.safetensors")
    (folder / "other.safetensors").unlink()
    assert weight_files(folder) == ["text.safetensors"]
    assert open_model(Config(model=str(folder))).tensors and not caplog.text


def test_the_end_token_and_the_template_are_found_where_only_the_text_config_and_the_processor_have_them(tmp_path):
    folder = copy("ministral3-tiny", tmp_path)
    (folder / "generation_config.json").unlink()
    assert read_generation(folder).eos_ids == [639]
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert open_model(Config(model=str(folder))).chat_prompts


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("gemma3-tiny", "language_model.model.layers.1.mlp.up_proj.weight"),
        ("mixtral-tiny", "model.layers.1.block_sparse_moe.experts.2.w3.weight"),
        ("granitemoe-tiny", "model.layers.1.block_sparse_moe.output_linear.weight"),
        ("gpt-oss-tiny", "model.layers.1.mlp.experts.gate_up_proj_bias"),
        ("gpt-oss-tiny", "model.layers.0.self_attn.sinks"),
        ("qwen3.5-tiny", "model.language_model.layers.1.linear_attn.conv1d.weight"),
        ("qwen3.5-tiny", "model.language_model.layers.2.linear_attn.in_proj_qkv.weight"),
        ("qwen3-next-tiny", "model.layers.0.linear_attn.A_log"),
    ],
)
def test_a_tensor_that_is_missing_or_misshapen_is_named_as_the_checkpoint_names_it(name, tensor, tmp_path):
    folder = copy(name, tmp_path)
    edit_tensors(
        folder / "model.safetensors", lambda tensors: tensors.update({tensor: tensors[tensor][..., :2].copy()})
    )
    with pytest.raises(StartupError, match=f"{tensor} in .* has the shape"):
        open_model(Config(model=str(folder)))
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.pop(tensor))
    with pytest.raises(StartupError, match=f"lacks the tensor {tensor}"):
        open_model(Config(model=str(folder)))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3-tiny", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3-tiny", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3-tiny", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        (
            "gemma4-tiny",
            {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9},
            "vocab_size_per_layer_input",
        ),
        ("gemma4-tiny", {"num_kv_shared_layers": 1}, "no earlier layer that is like layer 2"),
        ("gemma4-tiny", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-tiny", {"per_layer_config": {"2": {"intermediate_size": 8}}}, "intermediate_size"),
        ("gemma4-tiny", {"per_layer_config": {"2": {"num_key_value_heads": 3}}}, "3 KV heads do not divide"),
        ("gemma4-tiny", {"enable_moe_block": True}, "but not num_experts"),
        ("granite-hybrid-tiny", {"layer_types": ["mamba", "attention"]}, "mamba in layer_types"),
        ("granite-hybrid-tiny", {"layer_types": None}, "mamba in layer_types"),
        ("granitemoe-tiny", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("ministral3-tiny", {"model_type": "mistral4"}, "type 'mistral4'"),
        ("glm4-moe-tiny", {"n_group": 3}, "n_group 3"),
        ("glm4-moe-tiny", {"scoring_func": "softmax"}, "scoring_func"),
        ("phi3-tiny", {"num_attention_heads": 2}, "12 numbers in short_factor or long_factor, and needs 24"),
        ("smollm3-tiny", {"no_rope_layers": [1]}, "entries in no_rope_layers"),
        ("qwen3-moe-tiny", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3-moe-tiny", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("qwen3.5-tiny", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("qwen3.5-tiny", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3.5-tiny", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5-tiny", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim 1"),
        ("qwen3.5-moe-tiny", {"linear_num_value_heads": 5}, "5 linear value heads"),
        ("qwen3-next-tiny", {"layer_types": ["linear_attention"] * 3}, "full_attention in one at least"),
    ],
)
def test_an_option_that_is_not_built_or_cannot_be_is_refused_by_name(name, changes, words, tmp_path):
    folder = copy(name, tmp_path)
    edit_text_config(folder, changes)
    with pytest.raises(StartupError, match=words):
        read_model_config(folder)


def test_a_model_whose_layers_share_more_than_hidden_states_is_neither_cut_into_stages_nor_advised_to_be():
    config = Config(model=str(CHECKPOINTS / "gemma4-e-tiny"), pipeline_parallel_size=2)
    with pytest.raises(StartupError, match="need all layers in one stage") as refusal:
        open_model(config)
    assert refusal.value.fix.startswith("--tensor-parallel-size 2")
    plan, _ = make_plan(Config(tensor_parallel_size=2), read_model_config(Path(config.model)), GPUS["h100"])
    assert [layout.pipeline_parallel_size for layout in plan.layouts] == [1]


@pytest.mark.parametrize("name", ["gemma3-tiny", "gpt-oss-tiny"])
def test_a_model_whose_residual_stream_outgrows_float16_never_gets_it_unasked(name, tmp_path):
    folder = copy(name, tmp_path)
    edit_json(folder / "config.json", {"dtype": "float16"})
    spec = read_model_config(folder).spec
    assert [gpu_dtype("auto", spec, major) for major in (7, 8)] == ["float32", "bfloat16"]


@pytest.mark.parametrize(
    ("name", "num_weights"),
    [("qwen3-30b-a3b-fp8", 30_532_122_624), ("qwen3-235b-a22b-fp8", 235_093_634_560), ("gemma-3-27b", 27_009_346_304)],
)
def test_a_published_shape_has_its_published_number_of_weights(name, num_weights):
    model = read_model_config(Path(CHECKPOINTS, f"{name}-shape"))
    shapes = model.checkpoint_shapes()
    assert sum(np.prod(shape) * (128 if "*" in name else 1) for name, shape in shapes.items()) == num_weights
