"""Layers of experts on a mesh, plain and quantised, against transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.dummy import DummyTensors
from jaxserve.checkpoint.lora.peft import read_adapter
from jaxserve.checkpoint.open import open_tensors
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from tests.support import engines, models
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, edit_tensors, expected
from tests.support.models import against, logprobs

slow = pytest.mark.slow
BLOCKS = "qwen3-moe-fp8-blocks"
MXFP4 = "gpt-oss-mxfp4"
IDS = np.arange(3, 43)


def check(folder, case, devices, **settings):
    errors, choices = against(case, folder, "float32", devices, **settings)
    assert errors.max() < 1e-3 and choices == case["token_ids"]


# With five devices, the last holds only padding in either layout.
@pytest.mark.parametrize(
    ("name", "devices", "whole_experts", "native"),
    [
        ("gpt-oss-tiny", 2, False, True),
        pytest.param("gpt-oss-tiny", 5, True, False, marks=slow),
        pytest.param("glm4-moe-tiny", 5, False, False, marks=slow),
        ("gemma4-moe-tiny", 2, True, True),
        pytest.param(MXFP4, 1, False, True, marks=slow),
        (MXFP4, 3, False, True),
        pytest.param(MXFP4, 4, False, False, marks=slow),
        pytest.param(BLOCKS, 1, False, False, marks=slow),
        pytest.param(BLOCKS, 2, False, True, marks=slow),
        (BLOCKS, 3, False, True),
    ],
)
def test_split_and_whole_experts_give_the_reference(name, devices, whole_experts, native):
    check(CHECKPOINTS / name, expected(name)["cases"][1], devices, enable_expert_parallel=whole_experts, native=native)


@pytest.mark.parametrize(
    ("name", "tp", "asked", "shard"),
    [
        ("mixtral-tiny", 3, False, (4, 96, 32)),
        ("mixtral-tiny", 2, True, (2, 96, 96)),
        (BLOCKS, 2, False, (4, 256, 128 // 2)),
        (BLOCKS, 4, False, (1, 256, 256 // 2)),
    ],
)
def test_devices_hold_whole_experts_if_asked_or_if_parts_would_cut_a_block(name, tp, asked, shard):
    model = read_model_config(CHECKPOINTS / name, Config(enable_expert_parallel=asked))
    weights = model.weights(model.single_stage(tp))
    down = weights.get("layers.1.1.experts.down.weight") or weights["layers.1.1.experts.down.values"]
    assert down.shard_shape == shard


@slow
@pytest.mark.parametrize("name", ["glm4-moe-tiny", "gemma4-moe-tiny"])
def test_a_layer_with_a_shared_mlp_has_one_all_reduce_for_both(name):
    programs = engines.programs(CHECKPOINTS / name, "float32", devices=2, native=True, enable_lora=True)
    text = programs.lower_forward(8).compile().as_text()
    assert text.count(" all-reduce(") == 2 * len(programs.model.spec.layers) + 1
    assert "all-gather" not in text and "all-to-all" not in text


def stored(folder):
    """The safetensors library cannot read fp8 into NumPy."""
    tensors = open_tensors(folder)
    return {name: tensors.read(name, ()) for name in tensors.headers}


def test_compressed_tensors_blocks_give_the_same_model(tmp_path, caplog):
    """This is llm-compressor's FP8_BLOCK scheme."""
    folder = copy(BLOCKS, tmp_path)
    save_file({name.removesuffix("_inv"): each for name, each in stored(folder).items()}, folder / "other")
    (folder / "other").rename(folder / "model.safetensors")
    weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128], "group_size": None}
    inputs = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": group}}
    edit_json(folder / "config.json", {"quantization_config": settings | {"ignore": ["lm_head", "re:.*mlp.gate$"]}})
    check(folder, expected(BLOCKS)["cases"][1], 1, native=True)
    assert not caplog.text


@slow
def test_blocks_of_fused_experts_give_the_same_model(tmp_path, caplog):
    folder = copy(BLOCKS, tmp_path)
    tensors, prefix = stored(folder), "model.layers.1.mlp.experts"
    for field, suffix in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.{field}") for expert in range(4)])
            for name in ("gate", "up", "down")
        )
        tensors |= {
            f"{prefix}.gate_up_proj{suffix}": np.concatenate([gate, up], 1),
            f"{prefix}.down_proj{suffix}": down,
        }
    save_file(tensors, folder / "model.safetensors")
    check(folder, expected(BLOCKS)["cases"][1], 1, native=True)
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "method"), [("mixtral-tiny", "fp8"), pytest.param("gpt-oss-tiny", "int8", marks=slow)]
)
def test_quantising_at_load_gives_the_model_of_the_rounded_weights(name, method, tmp_path):
    def round_rows(tensors):
        for key, tensor in tensors.items():
            if "layers" in key and tensor.ndim > 1 and not any(word in key for word in ("bias", "router", ".gate.")):
                wide = tensor.astype(np.float32)
                scales = np.abs(wide).max(1, keepdims=True) / (448 if method == "fp8" else 127)
                codes = (wide / scales).astype("float8_e4m3fn") if method == "fp8" else np.rint(wide / scales)
                tensors[key] = codes.astype(np.float32) * scales

    edit_tensors((rounded := copy(name, tmp_path)) / "model.safetensors", round_rows)
    ours = logprobs(CHECKPOINTS / name, IDS, devices=3, quantization=method, native=True)
    assert np.abs(ours - logprobs(rounded, IDS, native=True)).max() < 1e-3
    assert np.abs(ours - logprobs(CHECKPOINTS / name, IDS, native=True)).max() > 0.01


def write_adapter(folder, base, pattern, rename=str):
    """Returns an adapter for the modules with `pattern` in their name, and adds it to the weights of `base` too."""
    rng, factors = np.random.default_rng(0), {}

    def merge(tensors):
        for name, weight in tensors.items():
            if weight.ndim == 2 and "layers" in name and any(word in name for word in pattern):
                a, b = (
                    rng.normal(0, 0.1, shape).astype(np.float32) for shape in ((2, weight.shape[1]), (len(weight), 2))
                )
                module = "base_model.model." + rename(name).removesuffix(".weight")
                factors.update({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})
                tensors[name] = weight.astype(np.float32) + b @ a

    edit_tensors(base / "model.safetensors", merge)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2}))
    return folder


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("glm4-moe-tiny", ("self_attn", "shared_experts", "mlp.gate.")),
        pytest.param("gemma4-tiny", ("_proj",), marks=slow),
        pytest.param("gemma4-e-tiny", ("_proj", "per_layer_input_gate"), marks=slow),
        pytest.param("gemma3-tiny", ("q_proj", "v_proj"), marks=slow),
        pytest.param("phi3-tiny", ("_proj",), marks=slow),
    ],
)
def test_an_adapter_on_all_but_the_experts_gives_the_merged_model(name, pattern, tmp_path):
    def as_in_memory(tensor):
        return tensor.replace("language_model.model.", "model.language_model.")

    merged = copy(name, tmp_path)
    adapter = write_adapter(tmp_path / "adapter", merged, pattern, as_in_memory)
    assert name.startswith("gemma") == any("vision" in key for key in load_file(adapter / "adapter_model.safetensors"))
    adapted = logprobs(CHECKPOINTS / name, IDS, devices=3, adapter=adapter, native=True)
    assert np.abs(adapted - logprobs(merged, IDS, native=True)).max() < 1e-3


def test_an_adapter_on_the_experts_is_refused(tmp_path):
    adapter = write_adapter(tmp_path / "adapter", copy("mixtral-tiny", tmp_path), ("q_proj", "w1"))
    with pytest.raises(StartupError, match="LoRA on experts is not supported"):
        read_adapter(adapter, read_model_config(CHECKPOINTS / "mixtral-tiny", Config(enable_lora=True)))


@slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("native", [False, True])
def test_a_step_makes_no_copy_of_the_experts(tmp_path, monkeypatch, dtype, native):
    edit_json((folder := copy("mixtral-tiny", tmp_path)) / "config.json", {"num_local_experts": 256})
    monkeypatch.setattr(engines, "open_checked_tensors", lambda _, model: (None, model))
    memory = engines.programs(folder, dtype, native=native).lower_forward(2).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 256 * 96 * 96 * 2 / 4


@slow
@pytest.mark.parametrize("name", [BLOCKS, MXFP4])
def test_dummy_weights_give_finite_results(name, monkeypatch):
    shapes = read_model_config(CHECKPOINTS / name).checkpoint_shapes()
    monkeypatch.setattr(models, "open_tensors", lambda _: DummyTensors(shapes, "bfloat16"))
    assert np.isfinite(logprobs(CHECKPOINTS / name, IDS, "bfloat16", native=True)).all()


@slow
@pytest.mark.parametrize(
    ("name", "dtype", "native"),
    [(MXFP4, "bfloat16", True), (BLOCKS, "float16", False), ("granitemoe-tiny", "bfloat16", True)],
)
def test_in_sixteen_bits_most_tokens_stay_within_the_dense_models_mean_tolerance(name, dtype, native):
    """A near tie between two experts can move a single token much further."""
    errors, _ = against(expected(name)["cases"][-1], CHECKPOINTS / name, dtype, 2, native=native)
    assert np.median(errors) < {"float16": 0.01, "bfloat16": 0.08}[dtype]
