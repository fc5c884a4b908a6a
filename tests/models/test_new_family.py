"""A family added as one file. Its checkpoints compute what the tiny ones do, so transformers is the reference."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.models import families
from tests.support import engines
from tests.support.checkpoints import (
    CHECKPOINTS,
    FAMILIES,
    REGISTER_FAMILIES,
    copy,
    edit_json,
    edit_tensors,
    expected,
    variant,
)
from tests.support.models import against


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(FAMILIES)])


def rewrite_as_patchwork(folder, windows, *, uneven=True):
    """Renames and fuses the tensors, and divides out the family's scales.

    With `uneven`, the second layer holds each KV head twice, and has a wider MLP whose new features are zero.
    """
    config = json.loads((folder / "config.json").read_text())
    old = {}
    for path in folder.glob("*.safetensors"):
        old |= {name.removesuffix(".weight"): array.astype(np.float32) for name, array in load_file(path).items()}
        path.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    dim = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
    qk_norm = config["model_type"] == "qwen3"

    new = {"wte": old["model.embed_tokens"] / 2, "ln": old["model.norm"], "unembed": old["lm_head"] * 2}
    new["vision.tower"] = np.ones(3, np.float32)
    blocks = []
    for index, window in enumerate(windows):
        prefix = f"model.layers.{index}."
        layer = {name.split(".")[-1]: array for name, array in old.items() if name.startswith(prefix)}
        copies, padding = (2, 24) if uneven and index == 1 else (1, 0)
        key, value = (
            layer[name].reshape(-1, dim, config["hidden_size"]).repeat(copies, 0).reshape(-1, config["hidden_size"])
            for name in ("k_proj", "v_proj")
        )
        gate, up = (np.pad(layer[name], ((0, padding), (0, 0))) for name in ("gate_proj", "up_proj"))
        tensors = {
            "qkv": np.concatenate([layer["q_proj"] / (1 if qk_norm else 2), key, value]),
            "out": layer["o_proj"],
            "fc1": np.concatenate([gate, up]),
            "fc2": np.pad(layer["down_proj"], ((0, 0), (0, padding))) / 4,
            "ln1": layer["input_layernorm"],
            "ln2": layer["post_attention_layernorm"],
        }
        if qk_norm:
            tensors |= {"q_ln": layer["q_norm"] / 2, "k_ln": layer["k_norm"]}
        new |= {f"net.{index}.{name}": array for name, array in tensors.items()}
        blocks.append((len(key) // dim, window, len(gate)))

    save_file({f"{name}.weight": array for name, array in new.items()}, folder / "model.safetensors")
    identity = {"architectures": ["PatchworkForCausalLM"], "model_type": "patchwork"}
    edit_json(folder / "config.json", identity | {"head_size": dim, "qk_norm": qk_norm, "blocks": blocks})
    return folder


def test_the_family_is_one_short_file():
    assert len((FAMILIES / "patchwork.py").read_text().splitlines()) < 60


@pytest.mark.slow
@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_server_serves_it_with_the_reference_tokens(serve, tmp_path, devices):
    folder, case = variant("window-by-layer-types", tmp_path)
    rewrite_as_patchwork(folder, [20, None])
    server = serve(folder, "-tp", devices, server_code=REGISTER_FAMILIES).ready()  # The engine gets the spec as data.
    options = {"max_tokens": len(case["token_ids"]), "temperature": 0, "ignore_eos": True, "logprobs": 0}
    reply = server.client.generate(case["prompt_token_ids"], repetition_penalty=1, **options)
    assert list(reply.token_ids) == case["token_ids"]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(case["logprobs"], abs=1e-3)
    assert "no use for" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "stages", "backend"), [(1, 1, "xla"), (3, 1, "native"), (1, 2, "native")])
def test_layers_with_smaller_pages_share_an_array(registered, tmp_path, devices, stages, backend):
    folder = rewrite_as_patchwork(copy("mistral-tiny", tmp_path), [48, 48, 48])
    layout = {"tensor_parallel_size": devices, "pipeline_parallel_size": stages, "attention_backend": backend}
    engine = engines.start(folder, max_num_batched_tokens=16, block_size=4, num_gpu_blocks_override=30, **layout)
    if stages == 1:
        [runner] = engine.pipeline.runners
        assert len(runner._buffers.kv_cache) == 1
    cases = expected("mistral-tiny")["cases"] * 2
    assert engines.run(engine, [*map(engines.make_request, cases)])[0] == [case["token_ids"] for case in cases]


def test_quantisation_at_load_finds_its_matrices(registered, tmp_path):
    """Each row has its own scale, so fusing rows and scaling them by powers of two changes nothing."""
    folder = rewrite_as_patchwork(copy("mistral-tiny", tmp_path), [48, 48, 48], uneven=False)
    case = expected("mistral-tiny")["cases"][1]
    errors, _ = against(case, folder, "float32", 3, quantization="int8")
    errors_as_mistral, _ = against(case, CHECKPOINTS / "mistral-tiny", "float32", 3, quantization="int8")
    assert errors.mean() > 1e-3
    assert errors == pytest.approx(errors_as_mistral, abs=1e-3)


def test_a_lora_on_a_fused_module_gives_the_reference_of_peft(registered, tmp_path):
    folder = rewrite_as_patchwork(copy("mistral-tiny", tmp_path), [48, 48, 48], uneven=False)
    lora = Path(shutil.copytree(CHECKPOINTS / "mistral-tiny-lora-qv", tmp_path / "lora"))

    def fuse(tensors):
        """The adapters of Q and V become one of twice the rank."""
        for index in range(3):
            prefix = f"base_model.model.model.layers.{index}.self_attn"
            q_a, q_b, v_a, v_b = (tensors.pop(f"{prefix}.{p}_proj.lora_{f}.weight") for p in "qv" for f in "AB")
            b = np.zeros((len(q_b) + 2 * len(v_b), 2 * len(q_a)), q_b.dtype)
            b[: len(q_b), : len(q_a)] = q_b / 2
            b[-len(v_b) :, len(q_a) :] = v_b
            tensors[f"base_model.model.net.{index}.qkv.lora_A.weight"] = np.concatenate([q_a, v_a])
            tensors[f"base_model.model.net.{index}.qkv.lora_B.weight"] = b

    edit_tensors(lora / "adapter_model.safetensors", fuse)
    settings = json.loads((lora / "adapter_config.json").read_text())
    edit_json(lora / "adapter_config.json", {"r": 2 * settings["r"], "lora_alpha": 2 * settings["lora_alpha"]})
    case = expected("mistral-tiny-lora-qv")["cases"][1]
    errors, choices = against(case, folder, "float32", 3, lora, max_lora_rank=32)
    assert choices == case["token_ids"] and errors.max() < 1e-3
