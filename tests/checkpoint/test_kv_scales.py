"""An fp8 KV cache, with the scales that tools store. The reference is transformers with a cache that PyTorch rounds."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, expected
from tests.support.models import against
from tests.support.servers import jaxserve

REFERENCE = expected("llama3-tiny", "-fp8-kv")
[CASE] = REFERENCE["cases"]
SCALES = {f"layers.{layer}.0": tuple(np.float32(pair)) for layer, pair in enumerate(REFERENCE["scales"])}
KV_CACHE_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


def calibrated(into, tensors_of=lambda key, value: {"k_scale": [key], "v_scale": [value]}, scheme=KV_CACHE_SCHEME):
    """llama3-tiny with scales in a shard of their own, and with llm-compressor's settings if there is a `scheme`."""
    folder = copy("llama3-tiny", into)
    tensors = {}
    for layer, scales in enumerate(REFERENCE["scales"]):
        for name, value in tensors_of(*scales).items():
            tensors[f"model.layers.{layer}.self_attn.{name}"] = np.array(value, np.float32)
    save_file(tensors, folder / "scales.safetensors")
    index = folder / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"] | dict.fromkeys(tensors, "scales.safetensors")
    edit_json(index, {"weight_map": weight_map})
    if scheme:
        settings = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
        edit_json(folder / "config.json", {"quantization_config": settings | {"kv_cache_scheme": scheme}})
    return folder


def kv_format(folder, **settings):
    _, model = engines.opened(folder, Config(**settings))
    return model.kv_format


@pytest.mark.parametrize(("devices", "native"), [(1, True), (3, False)])
def test_a_calibrated_checkpoint_gives_the_reference_with_no_flag(tmp_path, devices, native):
    errors, choices = against(CASE, calibrated(tmp_path), "float32", devices, native=native)
    assert errors.max() < 1e-3 and choices == CASE["token_ids"]


def test_without_the_scales_it_would_not():
    errors, _ = against(CASE, CHECKPOINTS / "llama3-tiny", kv_cache_dtype="fp8")
    assert errors.max() > 0.05


@pytest.mark.parametrize(
    "tensors_of",
    [
        lambda key, value: {"k_scale": key, "v_scale": value, "q_scale": 1, "k_zero_point": 0},
        lambda key, value: {"k_proj.k_scale": key, "v_proj.v_scale": value},
        lambda key, value: {"k_proj.output_scale": key, "v_proj.output_scale": value},
        lambda key, value: {"qkv_proj.k_scale": key, "qkv_proj.v_scale": value},
        lambda key, value: {"attn.k_scale": key, "attn.v_scale": value},
        lambda key, value: {"k_scale": [[[key / 2]], [[key]]] * 4, "v_scale": [[[value]], [[value / 3]]] * 4},
    ],
    ids=["scalars", "in-the-projections", "of-their-outputs", "fused", "as-vllm-names-them", "for-each-head"],
)
def test_scales_are_found_as_tools_store_them_and_only_read_for_fp8(tmp_path, caplog, tensors_of):
    folder = calibrated(tmp_path, tensors_of, scheme=None)
    assert kv_format(folder, kv_cache_dtype="fp8").scales == SCALES
    assert not kv_format(folder).fp8 and not caplog.text


def test_scales_in_an_unknown_place_are_named_in_a_warning(tmp_path, caplog):
    assert not kv_format(calibrated(tmp_path, lambda key, value: {"cache.k_scale": key, "cache.v_scale": value})).scales
    assert "does not use 8 of the checkpoint's scales, such as model.layers.0.self_attn.cache.k_scale" in caplog.text


def test_one_scale_for_keys_and_values_serves_both(tmp_path):
    scales = kv_format(calibrated(tmp_path, lambda key, _: {"kv_scale": key})).scales
    assert scales == {prefix: (key, key) for prefix, (key, _) in SCALES.items()}


@pytest.mark.parametrize(
    ("tensors", "scheme", "words"),
    [
        ({"k_scale": 0, "v_scale": 1}, {}, "layers.0.self_attn.k_scale .* is 0.0"),
        ({"k_scale": 1, "v_scale": [1, np.nan]}, {}, "v_scale .* is nan"),
        ({"k_scale": [], "v_scale": 1}, {}, "k_scale .* not a scale"),
        ({"k_scale": 1}, {}, "lacks the tensor model.layers.0.self_attn.v_scale"),
        ({"k_scale": 1, "v_scale": 1}, {"symmetric": False}, "a KV cache with zero points"),
        ({"k_scale": 1, "v_scale": 1}, {"strategy": "token"}, "a scale for each token"),
    ],
)
def test_scales_that_cannot_be_used_are_refused_by_name(tmp_path, tensors, scheme, words):
    with pytest.raises(StartupError, match=words):
        kv_format(calibrated(tmp_path, lambda *_: tensors, KV_CACHE_SCHEME | scheme))


def test_naming_the_models_own_type_turns_fp8_off(tmp_path):
    assert not kv_format(calibrated(tmp_path), kv_cache_dtype="bfloat16").fp8


def test_fp8_holds_twice_the_tokens_and_another_type_than_the_models_is_refused():
    def plan(kv_cache_dtype):
        model = CHECKPOINTS / "llama-3.1-8b-shape"
        return jaxserve("plan", model, "--gpu=h100", "--json", "--kv-cache-dtype", kv_cache_dtype)

    own, fp8 = (json.loads(plan(name).stdout)["kv_cache_tokens"] for name in ("bfloat16", "fp8_e4m3"))
    assert fp8 == pytest.approx(2 * own, rel=1e-4)
    assert "--kv-cache-dtype is float16, but the model computes in bfloat16" in plan("float16").stderr


def test_plan_advises_fp8_where_that_is_enough_and_no_type_that_the_flag_rules_out():
    def plan(flags):
        return jaxserve("plan", CHECKPOINTS / "llama-3.1-8b-shape", *flags.split()).stdout

    tight = "--gpu h100 --gpu-memory-utilization 0.4 --max-model-len 131072"
    assert "  --kv-cache-dtype fp8\n" in plan(tight)
    assert "fits on 1 x h100, in bfloat16, with an fp8 KV cache." in plan(f"{tight} --kv-cache-dtype fp8")
    advice = plan("--gpu v100-32gb --dtype float32 --kv-cache-dtype float32")
    assert "--tensor-parallel-size 2" in advice and "--dtype" not in advice


@pytest.mark.slow
def test_a_converted_checkpoint_keeps_its_scales_and_serves_from_the_prefix_cache(tmp_path, serve):
    folder = calibrated(tmp_path, lambda key, value: {"k_scale": key, "v_scale": value}, scheme=None)
    assert jaxserve("convert", folder, tmp_path / "out").returncode == 0
    server = serve(tmp_path / "out", "--kv-cache-dtype=fp8", "--block-size=4").ready()
    assert "fp8 with the checkpoint's scales, in 4 of 4 layers" in server.log
    for num_cached in (0, 4):
        reply = server.client.generate(CASE["prompt_token_ids"], temperature=0, max_tokens=16, ignore_eos=True)
        assert (reply.token_ids, reply.usage.cached_tokens) == (CASE["token_ids"], num_cached)
