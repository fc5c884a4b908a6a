"""Experts, FP8 blocks, MXFP4, delta-net and the newer kinds of attention, compiled for GPUs that are not there."""

import re

import pytest

from tests.support.checkpoints import copy, edit_json, edit_text_config
from tests.support.gpu_compile import MARKS, SHARED_MEMORY, compile_plan, fate_of_large_arguments

pytestmark = MARKS
release = pytest.mark.release

# These are the sizes of Gemma 4 26B-A4B and E4B, GLM-4.5-Air and Phi-3-mini, as changes to a tiny checkpoint's config.
GEMMA_4 = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "per_layer_config": {"1": {"head_dim": 512, "num_key_value_heads": 2}},
    "attention_k_eq_v": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "sliding_window": 1024,
}
GEMMA_4_E = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_kv_shared_layers": 1,
    "per_layer_config": {},
    "head_dim": 256,
    "hidden_size_per_layer_input": 256,
}
GLM_AIR = {
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "num_hidden_layers": 2,
}
PHI_3 = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 32}
LONG = {"max_position_embeddings": 32768}


def compiled(tmp_path, name, changes, flags):
    edit_text_config(model := copy(name, tmp_path), changes)
    return compile_plan(model, flags)


def check_fast_path(made, layers, expert_layers, *, packed=False):
    plan = made.plan
    assert plan["fits"] and "slower xla" not in made.log
    assert made.compiled["attention_backend"] == "pallas"
    assert made.compiled["linear_backend"] == ("pallas" if expert_layers or packed else "xla")
    assert made.ptxas and set(re.findall(r"(\d+) bytes spill", "".join(made.ptxas))) == {"0"}
    assert "serialized" not in "".join(made.ptxas)
    sizes = [int(re.search(r"smem_scratch_bytes=(\d+)", text)[1]) for text in made.resources]
    assert max(sizes) + 1024 <= SHARED_MEMORY[plan["gpu"]]
    assert made.compiled["all_reduces"] == (2 * layers + 1 if plan["devices"] > 1 else 0)
    for text in made.forwards:
        assert len(re.findall(r'custom_call_target="mosaic_gpu.*grouped', text)) == 2 * expert_layers
        assert not re.findall(r" (all-gather|all-to-all|collective-permute|reduce-scatter)[\w-]*\(", text)
        assert " while(" not in text
    assert made.estimate["working_bytes_per_device"] == pytest.approx(plan["working_bytes_per_device"], rel=0.25)


@pytest.mark.parametrize(
    ("name", "changes", "flags", "expert_layers"),
    [
        ("gpt-oss-120b-shape", {"num_hidden_layers": 2}, "--gpu h100 -tp 2", 2),
        ("qwen3-30b-a3b-fp8-shape", {"num_hidden_layers": 2}, "--gpu a100-80gb -tp 4", 2),
        pytest.param("gpt-oss-120b-shape", {"num_hidden_layers": 2}, "--gpu a100-80gb", 2, marks=release),
        pytest.param("gemma4-moe-tiny", GEMMA_4 | LONG, "--gpu h100 -tp 2", 2, marks=release),
        pytest.param("gemma4-moe-tiny", GEMMA_4 | LONG, "--gpu a100-80gb --kv-cache-dtype fp8", 2, marks=release),
        pytest.param("gemma4-e-tiny", GEMMA_4_E | LONG, "--gpu h100", 0, marks=release),
        pytest.param("glm4-moe-tiny", GLM_AIR | LONG, "--gpu h20 -tp 4 -ep --enable-lora", 2, marks=release),
        pytest.param("phi3-tiny", PHI_3 | LONG | {"rope_parameters": {}}, "--gpu a100-80gb", 0, marks=release),
    ],
)
def test_two_layers_take_the_fast_path_with_no_spill_and_one_all_reduce_for_the_experts(
    tmp_path, name, changes, flags, expert_layers
):
    made = compiled(tmp_path, name, changes, flags)
    check_fast_path(made, 2, expert_layers)
    decode = min(made.forwards, key=lambda text: text.count("[8192,"))
    assert "copy" not in fate_of_large_arguments(decode, min_size=2**22)


@release
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("name", "flags", "layers", "has_experts"),
    [
        ("qwen3-30b-a3b-fp8", "--gpu h100", 48, True),
        ("qwen3-30b-a3b-fp8", "--gpu a100-80gb", 48, True),
        ("qwen3-235b-a22b-fp8", "--gpu h20 -tp 8", 94, True),
        ("gpt-oss-120b", "--gpu h200", 36, True),
        ("gpt-oss-120b", "--gpu h100 -tp 2", 36, True),
        ("gemma-3-27b", "--gpu a100-80gb -tp 2", 62, False),
    ],
)
def test_published_models_fit_at_full_size_with_their_whole_context(tmp_path, name, flags, layers, has_experts):
    made = compiled(tmp_path, f"{name}-shape", {}, flags)
    print(name, flags, made.plan)
    check_fast_path(made, layers, layers * has_experts)
    assert made.plan["max_model_len"] == (40960 if name.startswith("qwen") else 131072)


def compiled_hybrid(tmp_path, name, changes, flags, fp8_blocks):
    edit_text_config(model := copy(f"{name}-shape", tmp_path), changes)
    if fp8_blocks:
        settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
        edit_json(model / "config.json", {"quantization_config": settings})
    return compile_plan(model, flags)


def check_states_stay_in_place(made, recurrent_layers):
    """Only the kernels and the scatter of tails may give an array of a pool's size."""
    entries = made.estimate["recurrent_states"] + 1
    for text in made.forwards:
        assert len(re.findall(r'custom_call_target="mosaic_gpu.*delta_net_steps', text)) == recurrent_layers
        pools = set(re.findall(rf'= (f32\[{entries},[\d,]+\])\S* parameter\(\d+\).*op_name="buffers.states', text))
        assert len(pools) == 2
        makers = set()
        for pool in pools:
            makers |= set(re.findall(rf"= {re.escape(pool)}\S* ([\w-]+)\(", text))
        assert makers <= {"parameter", "get-tuple-element", "bitcast", "fusion", "scatter"}
    chunk_kernels = {
        len(re.findall(r'custom_call_target="mosaic_gpu.*delta_net_chunks', text)) for text in made.forwards
    }
    assert chunk_kernels == {0, recurrent_layers}
    if made.plan["gpu"] == "h100":  # On an A100, each all-reduce ends a graph.
        assert made.compiled["decode_cuda_graphs"] == 2


@pytest.mark.parametrize(
    "flags", ["--gpu h100 -tp 2", pytest.param("--gpu a100-80gb -tp 3 --enable-lora", marks=release)]
)
def test_a_delta_net_layer_takes_the_fast_path_and_copies_no_states(tmp_path, flags):
    two_layers = {"num_hidden_layers": 2, "full_attention_interval": 2}
    made = compiled_hybrid(tmp_path, "qwen3.5-27b", two_layers, flags, fp8_blocks=False)
    check_fast_path(made, 2, 0)
    check_states_stay_in_place(made, 1)
    assert made.compiled["temp_bytes"] < made.plan["state_pool_bytes_per_device"] / 2


@release
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("flags", ["--gpu h100", "--gpu a100-80gb -tp 2"])
@pytest.mark.parametrize(("name", "layers", "expert_layers"), [("qwen3.5-27b", 64, 0), ("qwen3.5-35b-a3b", 40, 40)])
def test_hybrids_fit_at_full_size_with_no_copy_of_their_states(tmp_path, name, layers, expert_layers, flags):
    is_fp8 = "h100" in flags
    made = compiled_hybrid(tmp_path, name, {}, flags, is_fp8)
    print(name, flags, made.plan)
    check_fast_path(made, layers, expert_layers, packed=is_fp8)
    check_states_stay_in_place(made, 3 * layers // 4)
    assert made.plan["max_model_len"] == 262144
