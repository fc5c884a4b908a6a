"""Llama-3.1-8B's real programs, compiled for two H100s that are not there."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.support.checkpoints import CHECKPOINTS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the compile extra"),
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Pallas needs a jax for Python 3.12"),
]
LAYERS = 32


@pytest.fixture(scope="module", params=["pallas", "xla"])
def compiled(request):
    ptxas = Path(importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0], "bin")
    environment = {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_PTXAS": "1", "PATH": f"{ptxas}:{os.environ['PATH']}"}
    command = [sys.executable, "-m", "tests.support.absent_gpus", CHECKPOINTS / "llama-3.1-8b-shape", request.param]
    done = subprocess.run(
        command, env=os.environ | environment, cwd=CHECKPOINTS.parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(re.search(r"^\{.*\}$", done.stdout, re.M)[0])
    return report | {"backend": request.param, "spills": re.findall(r"(\d+) bytes spill", done.stdout + done.stderr)}


@pytest.mark.parametrize("program", ["decode", "prefill"])
def test_a_step_updates_the_pool_in_place(compiled, program):
    step = compiled[program]
    assert "scatter" in step["pool_operations"]
    assert set(step["pool_operations"]) <= {"parameter", "bitcast", "fusion", "scatter", "get-tuple-element"}
    assert step["aliased_bytes"] > LAYERS * compiled["layer_pool_bytes"]
    assert step["temp_bytes"] < compiled["layer_pool_bytes"] / 2  # No room for a copy of even one layer's keys.


def test_the_kernel_is_in_every_layer_and_spills_no_register(compiled):
    pallas = compiled["backend"] == "pallas"
    assert compiled["decode"]["kernels"] == compiled["prefill"]["kernels"] == (LAYERS if pallas else 0)
    assert set(compiled["spills"]) == ({"0"} if pallas else set())


def test_the_only_collectives_are_all_reduces_two_a_layer_and_one_for_the_embedding(compiled):
    for program in ("decode", "prefill"):
        assert compiled[program]["all_reduces"] == ["bf16"] * (2 * LAYERS + 1)
    for program in ("decode", "prefill", "sample", "score", "admit", "recall"):
        assert (compiled[program]["other_collectives"], compiled[program]["sorts"]) == ([], 0)


def test_the_pool_fills_the_gpu_and_the_largest_step_still_fits(compiled):
    peak = compiled["prefill"]["argument_bytes"] + compiled["prefill"]["temp_bytes"] + compiled["sample"]["temp_bytes"]
    assert 0.98 * compiled["usable_bytes"] < peak < compiled["usable_bytes"]


def test_enforce_eager_and_disable_custom_all_reduce_reach_the_compiler(compiled):
    assert (compiled["default_flags"], compiled["safe_flags"]) == ([True, True], [False, False])
