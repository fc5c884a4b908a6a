"""The model's log-probabilities at every position, against those of transformers in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.checkpoint import loader
from jaxserve.checkpoint.tensors import Safetensors
from jaxserve.models.llama import Llama
from jaxserve_kernels.attention.paged import Rows
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, PLAIN, SMOLLM2, VARIANTS, expected, smollm2_folder, variant

# The largest and the mean difference from the reference, as docs/models.md states them.
TOLERANCES = {"float32": (1e-3, 1e-4), "float16": (0.08, 0.01), "bfloat16": (0.6, 0.08)}


def check(folder, case, dtype, devices):
    programs = engines.programs(folder, dtype, devices=devices)
    model, runtime, tensors = programs.model, programs.runtime, Safetensors(folder)
    weights = {name: loader.place(weight, tensors, runtime.mesh, dtype) for name, weight in programs.listed.items()}
    ids = np.array(case["prompt_token_ids"] + case["token_ids"])

    @jax.jit
    def logprobs(llama):
        rows = Rows(jnp.array([0, len(ids)]), jnp.array([len(ids)]), jnp.array([0]), jnp.arange(1, 17)[None])
        hidden, _ = llama(jnp.asarray(ids), [jnp.zeros(pool.shape, pool.dtype) for pool in programs.memory.pools], rows)
        return jax.nn.log_softmax(llama.logits(hidden))

    table = np.asarray(logprobs(Llama(model, programs.stage, weights, runtime)))[:-1]
    errors = np.abs(table[np.arange(len(table)), ids[1:]] - (case["prompt_logprobs"][1:] + case["logprobs"]))
    print(f"{folder.name} {dtype}: largest {errors.max():.2g}, mean {errors.mean():.2g}")
    assert errors.max() < TOLERANCES[dtype][0]
    assert errors.mean() < TOLERANCES[dtype][1]
    if dtype == "float32":
        assert table[-len(case["token_ids"]) :].argmax(1).tolist() == case["token_ids"]


@pytest.mark.parametrize(("name", "devices"), [(name, 1 + index % 3) for index, name in enumerate(VARIANTS)])
def test_each_dialect_of_config_gives_the_reference(name, devices, tmp_path):
    check(*variant(name, tmp_path), "float32", devices)


@pytest.mark.parametrize("devices", [2, 3, 5, 16])
def test_a_device_count_that_divides_nothing_gives_the_reference(devices, tmp_path):
    check(*variant("odd-shapes-and-biases", tmp_path), "float32", devices)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("name", "devices"), [(name, 1 + index % 3) for index, name in enumerate(PLAIN)])
def test_sixteen_bits_stay_within_the_stated_tolerance(name, devices, dtype):
    check(CHECKPOINTS / name, expected(name)["cases"][-1], dtype, devices)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_smollm2_stays_within_the_stated_tolerance(dtype):
    folder = smollm2_folder()
    check(folder, SMOLLM2["cases"][5], dtype, 1)
