"""The kernels and the engine's programs, compiled for absent PCIe cards. Most have 99 KiB of shared memory a block.

Mosaic would allow them an H100's, so the sizes are read from its dumps.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxserve.supervisor.environment import aot_environment
from tests.support.checkpoints import copy, edit_text_config
from tests.support.gpu_compile import MARKS, SHARED_MEMORY, compile_plan, fate_of_large_arguments

pytestmark = MARKS
release = pytest.mark.release

PTX_TARGETS = {"a10g": "sm_86", "l4": "sm_89", "l40s": "sm_89", "rtx4090": "sm_89", "h100-pcie": "sm_90a"}
ALL_KERNELS = [f"attention-{dim}{kv}" for dim in (64, 96, 128, 256, 512) for kv in ("", "-fp8")]
ALL_KERNELS += ["packed-4", "packed-8", "grouped"]


def check_kernels(gpu, ptx, ptxas, resources):
    assert set(re.findall(r"\.target (\w+)", "".join(ptx))) == {PTX_TARGETS[gpu]}
    assert set(re.findall(r"(\d+) bytes spill", "".join(ptxas))) == {"0"}
    sizes = [int(re.search(r"smem_scratch_bytes=(\d+)", text)[1]) for text in resources]
    print(gpu, sorted(sizes))
    assert max(sizes) + 1024 <= SHARED_MEMORY[gpu]


@pytest.mark.parametrize(
    ("gpu", "kernels"),
    [
        ("a10g", ["attention-256", "attention-512-fp8", "packed-8", "grouped"]),
        pytest.param("a10g", ALL_KERNELS, marks=release),
        pytest.param("l4", ALL_KERNELS, marks=release),
    ],
    ids=["a10g", "a10g-all", "l4-all"],
)
def test_the_largest_tiles_fit_in_99_kib_with_no_spill(tmp_path, gpu, kernels):
    env = os.environ | aot_environment() | {"MOSAIC_GPU_DUMP_TO": str(tmp_path), "MOSAIC_GPU_DUMP_PTXAS": "1"}
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, script, gpu, *kernels], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    dumps = [[path.read_text() for path in tmp_path.glob(f"*.{kind}")] for kind in ("ptx", "ptxas", "resources.txt")]
    assert len(dumps[0]) >= len(kernels)
    check_kernels(gpu, *dumps)


def compiled(tmp_path, name, changes, flags):
    model = copy(f"{name}-shape", tmp_path)
    edit_text_config(model, changes)
    made = compile_plan(model, flags)
    print(name, flags, made.plan)
    assert made.plan["fits"] and made.compiled["attention_backend"] == "pallas" and "slower xla" not in made.log
    check_kernels(made.plan["gpu"], made.ptx, made.ptxas, made.resources)
    assert made.estimate["working_bytes_per_device"] == pytest.approx(made.plan["working_bytes_per_device"], rel=0.25)
    return made


def test_an_l4_multiplies_fp8_weights_in_eight_bits(tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    made = compiled(tmp_path, "llama-3.1-8b", {"num_hidden_layers": 1, "quantization_config": settings}, "--gpu l4")
    assert made.compiled["decode_cuda_graphs"] == 2
    for text in made.forwards:
        assert re.findall(r"= f8e4m3fn\[(?:32|8192),\d+\]", text)
        assert not re.findall(r"= (?:bf16|f16|f32)\[28672,4096\]", text), "a matrix was widened"


@release
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama-3.1-8b", "--gpu a10g"),
        ("llama-3.1-8b", "--gpu rtx4090 -tp 2"),
        ("llama-3.1-8b", "--gpu h100-pcie -tp 2"),
        ("qwen3-30b-a3b-fp8", "--gpu l40s"),
    ],
)
def test_published_models_fit_at_full_size_and_no_weight_is_copied(tmp_path, name, flags):
    made = compiled(tmp_path, name, {}, flags)
    decode = min(made.forwards, key=lambda text: text.count("[8192,"))
    assert "copy" not in fate_of_large_arguments(decode, min_size=2**22)


@release
def test_delta_net_decodes_with_its_kernel_and_leaves_prompts_to_xla_without_a_copy_of_the_states(tmp_path):
    made = compiled(tmp_path, "qwen3.5-27b", {"num_hidden_layers": 2, "full_attention_interval": 2}, "--gpu l40s")
    for text in made.forwards:
        assert len(re.findall(r'custom_call_target="mosaic_gpu.*delta_net_steps', text)) == 1
        assert not re.findall(r'custom_call_target="mosaic_gpu.*delta_net_chunks', text)
        assert not re.findall(rf"= f32\[{made.estimate['recurrent_states'] + 1},[\d,]+\]\S* copy\(", text)
