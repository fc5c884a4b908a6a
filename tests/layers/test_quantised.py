"""Quantised checkpoints and adapters, as their tools saved them, against those tools' own outputs."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.config.settings import Config
from jaxserve_kernels import matmul
from jaxserve_kernels.quantised import backends, xla
from jaxserve_kernels.quantised.weight_layout import QuantisedWeight
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.gpus import HOPPER
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, expected
from tests.support.models import against

EIGHT_BIT = ["llama3-tiny-w8a8", "llama3-tiny-fp8-dynamic"]
GROUPED = [
    "mistral-tiny-gptq",
    "mistral-tiny-awq",
    "mistral-tiny-w4a16-actorder",
    "llama3-tiny-w4a16",
    "llama3-tiny-w8a16",
]
ADAPTED = [
    (base, f"mistral-tiny-lora-{kind}") for base in ("mistral-tiny", "mistral-tiny-gptq") for kind in ("qv", "all")
]
MESHES = [pytest.param(1, 0, marks=pytest.mark.slow), (3, 1), pytest.param(4, 2, marks=pytest.mark.slow)]


@pytest.mark.parametrize(("devices", "prompt"), MESHES)
@pytest.mark.parametrize(("name", "adapter"), [*((name, None) for name in GROUPED + EIGHT_BIT), *ADAPTED])
def test_each_gives_its_references_tokens_in_float32(name, adapter, devices, prompt):
    variant = "-weight-only" if name in EIGHT_BIT else "-gptq" if adapter and "gptq" in name else ""
    case = expected(adapter or name, variant)["cases"][prompt]
    on_hopper = backends.load("xla", KernelTarget(9, 132, HOPPER), "float32")  # Which must not quantise activations.
    errors, choices = against(
        case, CHECKPOINTS / name, "float32", devices, adapter and CHECKPOINTS / adapter, quantised=on_hopper
    )
    assert choices == case["token_ids"] and errors.max() < 1e-3


@pytest.mark.parametrize("name", EIGHT_BIT)
def test_quantised_activations_stay_within_the_references_own_noise(name):
    on_hopper, case = backends.load("xla", KernelTarget(9, 132, HOPPER), "bfloat16"), expected(name)["cases"][1]
    errors, choices = against(case, CHECKPOINTS / name, "float32", quantised=on_hopper)
    assert errors.max() < 0.7 and np.mean(np.equal(choices, case["token_ids"])) > 0.8
    assert np.abs(errors - against(case, CHECKPOINTS / name, "float32")[0]).max() > 0.01, "they were not quantised"


@pytest.mark.parametrize(("kind", "edge"), [("int8", 127.5), ("float8_e4m3fn", 448)])
def test_an_eight_bit_matmul_is_exact_for_rows_that_lie_on_their_own_grid(kind, edge):
    """As in compressed-tensors, a row's largest magnitude is half the type's range."""
    rng = np.random.default_rng(0)
    codes, values = (rng.integers(-120, 120, (count, 64)).astype(kind) for count in (5, 16))
    steps, scales = 2.0 ** rng.integers(-8, 8, (5, 1)), rng.uniform(1, 2, (1, 16)).astype(np.float32)
    grid, values[:, 0] = codes.astype(np.float32), 0
    grid[:, 0] = edge
    ours = xla.eight_bit_matmul(jnp.asarray(grid * steps, jnp.float32), QuantisedWeight(values, scales), jnp.float32)
    assert np.allclose(ours, grid * steps @ values.astype(np.float32).T * scales, rtol=1e-5)


def test_fp8_with_a_scale_for_each_row_reaches_the_kernel_for_packed_weights_as_the_same_matrix():
    shapes = []

    def kernel(x, weight, out_dtype, shape):
        shapes.append(shape)
        return xla.weight_only_matmul(x, weight, matmul.on_cpu, out_dtype, shape.floating)

    rng = np.random.default_rng(0)
    x, scales = rng.normal(size=(3, 512)).astype(np.float32), rng.uniform(1, 2, (1, 64)).astype(np.float32)
    values = rng.normal(size=(64, 512)).astype("float8_e4m3fn")
    weight = QuantisedWeight(jnp.asarray(values), scales)
    ours = backends.QuantisedMatmuls(kernel)(jnp.asarray(x), weight, None, jnp.float32, activations=True, floating=True)
    assert len(shapes) == 1 and np.allclose(ours, x @ values.astype(np.float32).T * scales, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "dtype", "most"), [("mistral-tiny-awq", "float16", 0.08), ("llama3-tiny-w8a16", "bfloat16", 0.6)]
)
def test_sixteen_bits_stay_within_the_stated_tolerance(name, dtype, most):
    assert against(expected(name)["cases"][0], CHECKPOINTS / name, dtype, 2)[0].max() < most


def test_int8_at_load_is_near_the_plain_model_and_the_same_on_any_mesh():
    case, folder = expected("qwen2-tiny")["cases"][1], CHECKPOINTS / "qwen2-tiny"
    one, three = (against(case, folder, "float32", devices, quantization="int8")[0] for devices in (1, 3))
    assert 1e-3 < one.mean() < 0.08 and np.abs(one - three).max() < 1e-3


@pytest.mark.parametrize(("name", "settings"), [("llama3-tiny-w4a16", {}), ("llama3-tiny", {"quantization": "int8"})])
def test_a_step_holds_one_matrix_unpacked_at_most(tmp_path, monkeypatch, name, settings):
    edit_json(
        (folder := copy(name, tmp_path)) / "config.json",
        {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128},
    )
    monkeypatch.setattr(engines, "open_checked_tensors", lambda _, model: (None, model))
    memory = engines.programs(folder, "float32", **settings).lower_forward(2).compile().memory_analysis()
    largest = 2 * 2048 * 1024 * 4
    assert memory.temp_size_in_bytes < 1.1 * largest


def test_without_enable_lora_there_is_no_trace_of_adapters():
    off, on = (engines.opened(CHECKPOINTS / "mistral-tiny", Config(enable_lora=each))[1] for each in (False, True))
    assert (off.weight_format.lora_slots, on.weight_format.lora_slots) == (0, 4)
    programs = engines.programs(CHECKPOINTS / "mistral-tiny", "float32")
    assert not programs.lora_indices and not any("lora" in name for name in programs.weights)
