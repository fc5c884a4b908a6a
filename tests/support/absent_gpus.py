"""Compiles for H100s that are not there. Needs the `compile` extra, and a process of its own.

Run as a module, it compiles Llama-3.1-8B's programs for two of them and prints what the compiler made, as JSON.
"""

import contextlib
import json
import math
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import msgspec
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core, utils

from jaxserve.checkpoint.hf_config import read_architecture
from jaxserve.config import Config
from jaxserve.engine import sizing
from jaxserve.engine.programs import Programs, compiler_options
from jaxserve.models.llama import Runtime
from jaxserve.supervisor.supervisor import in_safe_mode
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends
from jaxserve_sharding.mesh import make_mesh

H100_BYTES = int(79.1 * 2**30)
H100 = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "device_interconnect_info": "{ active_links: 18 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.5,
    "device_memory_size": H100_BYTES,
    "memory_bandwidth": 3352 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "max_blocks_per_multiprocessor": 32,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "device_address_bits": 64,
    "collective_memory_granularity": 2**21,
    "driver_version": '"12.9.0"',
    "runtime_version": '"12.9.0"',
    "dnn_version": '"9.23.0"',
}


@contextlib.contextmanager
def absent_h100s(count):
    device = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'gpu_device_info {{ {device} }} platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    mesh = make_mesh(
        topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices
    )
    with contextlib.ExitStack() as stack:
        for module in (core, utils):  # Mosaic would ask the default device, which is a CPU.
            if hasattr(module, "_infer_arch"):
                stack.enter_context(mock.patch.object(module, "_infer_arch", return_value=(9, 0)))
        yield mesh


def describe(lowered, pool_numbers):
    compiled = lowered.compile()
    text, memory = compiled.as_text(), compiled.memory_analysis()
    operations = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
    # By channel, since the text shows a large all-reduce twice: in its asynchronous wrapper too.
    found = re.findall(r"= \(*(\w+)\[.* all-reduce(?:-start)?\(.*channel_id=(\d+)", text)
    all_reduces = {channel: dtype for dtype, channel in found}
    return {
        "kernels": len(re.findall(r'custom_call_target="mosaic_gpu', text)),
        "all_reduces": list(all_reduces.values()),
        "other_collectives": re.findall(r" (all-gather|all-to-all|collective-permute|reduce-scatter)[\w-]*\(", text),
        "sorts": len(re.findall(r" sort\(", text)),
        "pool_operations": sorted(
            {op for dims, op in operations if math.prod(map(int, dims.split(","))) == pool_numbers}
        ),
        "temp_bytes": memory.temp_size_in_bytes,
        "aliased_bytes": memory.alias_size_in_bytes,
        "argument_bytes": memory.argument_size_in_bytes,
    }


def graphs_and_all_reduces(programs):
    """Whether a decode step is captured in CUDA graphs, and whether it uses XLA's own all-reduce."""
    with tempfile.TemporaryDirectory() as folder:
        text = programs.lower_forward(8).compile({"xla_dump_to": folder}).as_text()
        thunks = "".join(path.read_text() for path in Path(folder).glob("*thunk*.txt"))
    return ["CommandBuffer" in thunks, "__triton_collective" in text]


def main(folder, backend):
    model = read_architecture(Path(folder))
    config = Config(model=folder, tensor_parallel_size=2, max_model_len=16000, device="cuda")
    options = compiler_options(config)
    usable = int(H100_BYTES * config.gpu_memory_utilization)
    with absent_h100s(2) as mesh:
        runtime = Runtime(mesh, matmul.on_gpu, backends.load(backend, gpu=True))

        def measure(limits):
            return Programs(model, runtime, limits, "bfloat16", options).working_bytes() + sizing.GPU_HEADROOM

        limits, budget = sizing.plan_limits(config, model, "bfloat16", gpu=True, usable=usable, measure=measure)
        programs = Programs(model, runtime, limits, "bfloat16", options)
        numbers = math.prod(programs.memory.pools[0].shape) // 2
        report = {
            "usable_bytes": usable,
            "weight_bytes": budget.weights,
            "working_bytes": budget.working,
            "kv_tokens": limits.pages * limits.page_size,
            "layer_pool_bytes": 2 * numbers,
            "decode": describe(programs.lower_forward(32), numbers),
            "prefill": describe(programs.lower_forward(limits.tokens), numbers),
            "sample": describe(programs.lower_sample(limits.slots), numbers),
            "score": describe(programs.lower_score(), numbers),
            "recall": describe(programs.lower_recall(), numbers),
            "admit": describe(programs.lower_admit(), numbers),
        }
        shallow = msgspec.structs.replace(model, windows=(None,))
        report["default_flags"], report["safe_flags"] = (
            graphs_and_all_reduces(Programs(shallow, runtime, limits, "bfloat16", compiler_options(each)))
            for each in (config, in_safe_mode(config))
        )
    print(json.dumps(report))


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    main(*sys.argv[1:])
