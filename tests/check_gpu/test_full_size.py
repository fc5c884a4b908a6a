"""What `scripts/check-gpu` does only on a GPU, as far as it can be proven without one."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from check_gpu.llama import CHECKPOINTS, least_seconds
from check_gpu.stages.attention_speed import AttentionCase
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.supervisor.environment import aot_environment
from jaxserve_sharding.gpus import GPUS


def test_the_limits_of_llama_8b_on_an_h100_follow_from_its_published_size():
    """It has 8,030,261,248 weights, of which a step skips the embedding, and 128 KiB of KV a token."""
    model, h100 = read_model_config(CHECKPOINTS / "llama-3.1-8b-shape"), GPUS["h100"]
    weight_bytes = 2 * (8_030_261_248 - 128_256 * 4096)
    for streams in (1, 256):
        wanted = (weight_bytes + streams * 1024 * 2**17) / 3352e9
        assert least_seconds(model, h100, streams=streams, context=1024) == pytest.approx(wanted, rel=1e-3)
    matmuls, attention = 2 * (8_030_261_248 - 2 * 128_256 * 4096) * 8192, 2 * 8192**2 * 4096 * 32
    prompt = least_seconds(model, h100, streams=1, context=8192, new_tokens=8192)
    assert prompt == pytest.approx((matmuls + attention) / 989e12, rel=1e-3)


def test_attention_is_counted_as_flash_attentions_benchmark_counts_it():
    assert AttentionCase(1, 4096, 4096, layers=1).rate(1.0) == pytest.approx(4 * 4096**2 * 32 * 128 / 2 / 1e12)
    assert AttentionCase(32, 1, 2048, layers=32).rate(1.0) == pytest.approx(32 * 2048 * 2**17 / 1e9)


@pytest.mark.release
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the compile extra")
def test_every_kernel_that_the_stages_run_compiles_for_an_h100():
    script = Path(__file__).with_name("compile_stages.py")
    done = subprocess.run([sys.executable, script], env=aot_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
