"""The model's log-probabilities at every position, against those of transformers in float32."""

import math

import pytest

from tests.support.checkpoints import (
    CHECKPOINTS,
    PLAIN,
    SMOLLM2,
    VARIANTS,
    edit_json,
    expected,
    smollm2_folder,
    variant,
)
from tests.support.models import against

# The largest and the mean difference from the reference, as docs/models.md states them.
TOLERANCES = {"float32": (1e-3, 1e-4), "float16": (0.08, 0.01), "bfloat16": (0.6, 0.08)}


def check(folder, case, dtype, devices, native=False):
    errors, choices = against(case, folder, dtype, devices, native=native)
    print(f"{folder.name} {dtype}: largest {errors.max():.2g}, mean {errors.mean():.2g}")
    assert errors.max() < TOLERANCES[dtype][0]
    assert errors.mean() < TOLERANCES[dtype][1]
    if dtype == "float32":
        assert choices == case["token_ids"]


@pytest.mark.parametrize(("name", "devices"), [(name, 1 + index % 3) for index, name in enumerate(VARIANTS)])
def test_each_dialect_of_config_gives_the_reference(name, devices, tmp_path):
    check(*variant(name, tmp_path), "float32", devices)


def test_yarns_attn_factor_multiplies_the_usual_amplitude(tmp_path):
    """That is how vLLM reads it. The reference is from transformers, with the same amplitude as attention_factor."""
    folder, case = variant("yarn-attention-factor", tmp_path)
    rope = dict(VARIANTS["yarn-attention-factor"]["set"]["rope_scaling"])
    rope["attn_factor"] = rope.pop("attention_factor") / (0.1 * math.log(rope["factor"]) + 1)
    edit_json(folder / "config.json", {"rope_scaling": rope})
    check(folder, case, "float32", 1)


@pytest.mark.parametrize("devices", [2, 3, 5, 16])
def test_a_device_count_that_divides_nothing_gives_the_reference(devices, tmp_path):
    check(*variant("odd-shapes-and-biases", tmp_path), "float32", devices)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("name", "devices"), [(name, 1 + index % 3) for index, name in enumerate(PLAIN)])
def test_sixteen_bits_stay_within_the_stated_tolerance(name, devices, dtype):
    check(CHECKPOINTS / name, expected(name)["cases"][-1], dtype, devices)


@pytest.mark.parametrize(("name", "devices"), [(name, 3 - index % 3) for index, name in enumerate(PLAIN)])
def test_the_native_kernels_stay_within_it_too(name, devices):
    check(CHECKPOINTS / name, expected(name)["cases"][-1], "bfloat16", devices, native=True)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "native"), [*((dtype, False) for dtype in TOLERANCES), ("bfloat16", True)])
def test_smollm2_stays_within_the_stated_tolerance(dtype, native):
    check(smollm2_folder(), SMOLLM2["cases"][5], dtype, 1, native)
