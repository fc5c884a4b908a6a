"""Options that no fixture has. Known codes are packed here, bit by bit, as each tool's source does it.

The model that they stand for is also written in plain float32, and both must give the same log-probabilities.
"""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.open import open_tensors
from jaxserve.checkpoint.quantization.gptq import read_module
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.models.weight_format import QuantScheme
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, edit_tensors
from tests.support.models import logprobs

IDS = np.arange(3, 23)


def words(codes, bits, order=None):
    """Along the last axis."""
    order, count = order or range(32 // bits), 32 // bits
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % count))).astype(np.uint32)
    return sum(codes[:, source::count] << np.uint32(bits * place) for place, source in enumerate(order)).view(np.int32)


def stored(tool, codes, scales, zeros, index, bits):
    if tool.startswith("gptq"):
        qzeros = words(zeros.T, bits)
        if tool == "gptq":  # As GPTQModel's convert_gptq_v2_to_v1_format_module does it.
            qzeros -= {4: 0x11111111, 8: 0x01010101}[bits]
        named = {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": index}
        return named | {"bias": np.zeros(len(codes), np.float16)}
    if tool == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}
    if tool == "pack-quantized":
        named = {"weight_packed": words(codes, bits), "weight_zero_point": words(zeros.T, bits).T}
        if (zeros == 2 ** (bits - 1)).all():
            del named["weight_zero_point"]
        return named | {"weight_scale": scales, "weight_g_idx": index, "weight_shape": np.array(codes.shape)}
    signed = [(each - 2 ** (bits - 1)).astype(np.int8) for each in (codes, zeros)]
    return {"weight": signed[0], "weight_zero_point": signed[1], "weight_scale": scales}


def write_both(
    folder,
    tool,
    settings,
    *,
    bits=4,
    group=0,
    symmetric=True,
    ordered=False,
    only="_proj",
    single=False,
    base="mistral-tiny",
):
    """Returns the two folders. Every matrix with act-order has an index of its own."""
    rng, quantised, plain = np.random.default_rng(0), copy(base, folder), folder / "plain"
    edit_json(quantised / "config.json", {"num_hidden_layers": 1})
    shutil.copytree(quantised, plain)
    wide = {
        name: each
        for name, each in load_file(plain / "model.safetensors").items()
        if "layers" not in name or "layers.0." in name
    }
    narrow = dict(wide)
    for name in [name for name in wide if any(part in name for part in only.split())]:
        (out, inputs), module = narrow.pop(name).shape, name.removesuffix("weight")
        index = (np.arange(inputs) // (group or inputs)).astype(np.int32)
        index, table = rng.permutation(index) if ordered else index, (1, 1) if single else (out, index.max() + 1)
        scales = (rng.uniform(0.2, 0.4, table) / 2**bits).astype(np.float16)
        zeros = np.full(table, 2 ** (bits - 1)) if symmetric else rng.integers(2**bits, size=table)
        if tool == "fp8":
            codes, zeros = rng.normal(0, 60, (out, inputs)).astype(ml_dtypes.float8_e4m3fn), 0 * zeros
            tensors = {"weight": codes, "weight_scale": scales.reshape(()), "input_scale": np.ones((), np.float32)}
        else:
            codes = rng.integers(2**bits, size=(out, inputs))
            tensors = stored(tool, codes, scales, zeros, index, bits)
        wide[name] = ((codes.astype(np.float32) - zeros[:, index]) * scales[:, index]).astype(np.float32, order="C")
        narrow |= {module + field: np.array(each, order="C") for field, each in tensors.items()}
    save_file(wide, plain / "model.safetensors")
    save_file(narrow, quantised / "model.safetensors")
    if "quant_method" in settings:
        edit_json(quantised / "config.json", {"quantization_config": settings})
    else:
        (quantised / ("quant_config.json" if tool == "awq" else "quantize_config.json")).write_text(
            json.dumps(settings)
        )
    return quantised, plain


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4} | settings


def compressed(stored_as, ignore=("lm_head",), targets=("Linear",), inputs=None, **weights):
    group = {"targets": targets, "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": stored_as, "ignore": ignore, "config_groups": {"0": group}}


OPTIONS = {
    "gptq-8-bits-asymmetric-groups-straddle-shards": (
        *("gptq", gptq(bits=8, group_size=128, sym=False), 4),
        {"bits": 8, "group": 128, "symmetric": False},
    ),
    "gptq-v2-act-order-for-each-matrix": (
        *("gptq_v2", gptq(group_size=32, sym=False, desc_act=True, checkpoint_format="gptq_v2"), 5),
        {"group": 32, "symmetric": False, "ordered": True},
    ),
    "gptq-whole-rows-in-a-file-of-its-own": ("gptq", {"bits": 4, "group_size": -1, "desc_act": True}, 3, {}),
    "gptq-only-k-and-down-and-the-head": (
        *("gptq", gptq(group_size=64, desc_act=True, lm_head=True), 3),
        {"group": 64, "ordered": True, "only": "k_proj down_proj lm_head"},
    ),
    "gptq-dynamic-and-a-last-group-that-is-short": (
        *("gptq", gptq(bits=8, dynamic={r"-:.*attn": {}, r"+:.*mlp": {"bits": 4, "group_size": 80}}), 2),
        {"group": 80, "only": "gate_proj up_proj down_proj"},
    ),
    "awq-in-a-file-of-its-own": (
        "awq",
        {"w_bit": 4, "q_group_size": 128, "version": "GEMM"},
        16,
        {"group": 128, "symmetric": False},
    ),
    "packed-zero-points-and-ignore": (
        *(
            "pack-quantized",
            compressed("pack-quantized", ["re:.*[qv]_proj", "lm_head"], num_bits=4, group_size=32, symmetric=False),
            3,
        ),
        {"group": 32, "symmetric": False, "only": "k_proj o_proj mlp"},
    ),
    "packed-for-each-row": ("pack-quantized", compressed("pack-quantized", strategy="channel"), 3, {"bits": 8}),
    "int8-with-one-scale-and-zero-point": (
        *("int-quantized", compressed("int-quantized", strategy="tensor", symmetric=False), 2),
        {"bits": 8, "single": True, "symmetric": False},
    ),
    "fp8-with-static-scales": (
        "fp8",
        {"quant_method": "fp8", "activation_scheme": "static"},
        3,
        {"bits": 8, "single": True},
    ),
    "gptq-experts-each-with-an-act-order-of-its-own-and-the-router": (
        *("gptq", gptq(group_size=32, desc_act=True), 3),
        {"group": 32, "ordered": True, "base": "mixtral-tiny", "only": "_proj block_sparse_moe"},
    ),
    "gptq-only-the-experts-down-projections": (
        *("gptq", gptq(bits=8, group_size=32, desc_act=True, sym=False), 2),
        {"bits": 8, "group": 32, "ordered": True, "symmetric": False, "base": "mixtral-tiny", "only": "w2"},
    ),
    "awq-experts-beside-a-router-named-gate": (
        *("awq", {"quant_method": "awq", "group_size": 32, "modules_to_not_convert": ["gate"]}, 2),
        {"group": 32, "symmetric": False, "base": "qwen3-moe-tiny"},
    ),
    "packed-experts-under-the-names-that-the-tool-held": (
        *(
            "pack-quantized",
            compressed("pack-quantized", ["re:.*gate$"], ["re:.*mlp.experts"], num_bits=4, group_size=32),
            4,
        ),
        {"group": 32, "base": "mixtral-tiny", "only": "experts"},
    ),
    "fp8-experts-with-one-scale-each": (
        *("fp8", {"quant_method": "fp8"}, 2),
        {"bits": 8, "single": True, "base": "qwen3-moe-tiny"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "settings", "devices", "options"), OPTIONS.values(), ids=OPTIONS)
def test_known_codes_give_the_model_that_they_stand_for(tmp_path, caplog, tool, settings, devices, options):
    quantised, plain = write_both(tmp_path, tool, settings, **options)
    assert np.abs(logprobs(quantised, IDS, devices=devices) - logprobs(plain, IDS)).max() < 1e-3
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (gptq(bits=3), "GPTQ with 3 bits"),
        (gptq(bits=8), "bits is 8 in .*, but 4 in quantize_config.json"),
        (
            gptq(group_size=32, modules_in_block_to_quantize=[["mlp.up_proj"]]),
            "is quantised, but the checkpoint's settings",
        ),
        ({"quant_method": "awq", "format": "gemv"}, "layout gemv"),
        (gptq(checkpoint_format="marlin"), "format marlin"),
        (gptq(bits="four"), "not as expected"),
        (gptq(group_size=64), "does not give each group 64 columns"),
        (gptq(bits=8, group_size=32), "config.json implies"),
        ({"quant_method": "awq", "version": "gemv"}, "layout gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype fp4"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "not as expected"),
        (compressed("nvfp4-pack-quantized"), "format nvfp4"),
        (compressed("float-quantized", type="float", strategy="block"), "strategy block"),
        (compressed("pack-quantized", inputs={"num_bits": 8}, num_bits=4), "int4 weights with int8 inputs"),
        (compressed("int-quantized") | {"kv_cache_scheme": {"num_bits": 8}}, "a KV cache in int8"),
        (compressed("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
        (compressed("pack-quantized", ["re:("]), "not as expected"),
    ],
)
def test_any_other_scheme_is_refused_by_name(tmp_path, settings, words):
    edit_json((folder := copy("mistral-tiny-gptq", tmp_path)) / "config.json", {"quantization_config": settings})
    if "quantize_config" not in words:
        (folder / "quantize_config.json").unlink()
    with pytest.raises(StartupError, match=words):
        open_model(Config(model=str(folder)))


@pytest.mark.parametrize(
    ("name", "asked", "words"),
    [
        ("mistral-tiny-gptq", "awq", "is quantised with gptq"),
        ("llama3-tiny-w8a8", "int8", "is quantised with compressed-tensors"),
        ("mistral-tiny", "gptq", "is not quantised"),
    ],
)
def test_a_flag_that_disagrees_with_the_checkpoint_is_an_error(name, asked, words):
    with pytest.raises(StartupError, match=f"--quantization is {asked}, but .* {words}"):
        open_model(Config(model=str(CHECKPOINTS / name), quantization=asked))


def test_what_would_be_dropped_without_a_word_is_refused(tmp_path):
    folder, _ = write_both(tmp_path, "gptq", gptq(group_size=32, sym=True), group=32, symmetric=False)
    with pytest.raises(StartupError, match="say that it is symmetric"):
        logprobs(folder, IDS)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["model.layers.0.mlp.up_proj.bias"].fill(1))
    with pytest.raises(StartupError, match=r"up_proj\.bias that is not zero"):
        open_model(Config(model=str(folder)))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_point_of_0_in_gptq_v1_leaves_its_neighbours_alone(tmp_path, bits):
    zeros = np.array([[0, 8, 7, 0, 0, 15, 1, 0]]).T
    tensors = stored("gptq", np.zeros((8, 32), int), np.ones((8, 1), np.float16), zeros, np.zeros(32, np.int32), bits)
    save_file(
        {f"m.{name}": np.array(each, order="C") for name, each in tensors.items()}, tmp_path / "model.safetensors"
    )
    codes = read_module(open_tensors(tmp_path), "m", QuantScheme("gptq", bits, symmetric=False), (8, 32))
    assert codes.zeros.tolist() == zeros.tolist()


@pytest.mark.slow
def test_a_quantised_head_is_used_although_the_config_ties_it(tmp_path):
    quantised, plain = write_both(tmp_path, "gptq", gptq(group_size=64, lm_head=True), group=64, only="lm_head")
    edit_json(quantised / "config.json", {"tie_word_embeddings": True})
    assert np.abs(logprobs(quantised, IDS) - logprobs(plain, IDS)).max() < 1e-3


def test_autogptqs_own_file_name_is_found_and_its_settings_fill_what_config_json_lacks(tmp_path):
    settings = {"bits": 4, "group_size": 32, "sym": False}
    folder, plain = write_both(
        tmp_path, "gptq_v2", settings | {"checkpoint_format": "gptq_v2"}, group=32, symmetric=False
    )
    edit_json(folder / "config.json", {"quantization_config": settings})
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert np.abs(logprobs(folder, IDS) - logprobs(plain, IDS)).max() < 1e-3


def test_zero_points_that_contradict_the_settings_or_have_another_shape_are_refused(tmp_path):
    folder, _ = write_both(
        tmp_path, "int-quantized", compressed("int-quantized", strategy="channel"), bits=8, symmetric=False
    )
    with pytest.raises(StartupError, match="weight_zero_point that is not zero"):
        open_model(Config(model=str(folder)))
    nested = {"quant_method": "compressed-tensors", "quantization_config": compressed("int-quantized", symmetric=False)}
    edit_json(folder / "config.json", {"compression_config": nested}, remove=["quantization_config"])
    assert len(open_model(Config(model=str(folder))).model_config.weight_format.schemes) == 7
    name = "model.layers.0.mlp.up_proj.weight_zero_point"
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update({name: tensors[name].reshape(1, -1)}))
    with pytest.raises(StartupError, match=r"has the shape \[1, 384\]"):
        open_model(Config(model=str(folder)))


def test_experts_of_which_only_some_are_quantised_are_refused(tmp_path):
    folder, _ = write_both(tmp_path, "gptq", gptq(group_size=32), group=32, base="mixtral-tiny", only="experts.1.")
    with pytest.raises(StartupError, match=r"experts.1.w1 in .* is quantised and .*experts.0.w1 is not"):
        open_model(Config(model=str(folder)))
