"""Describes absent GPUs to XLA, so that programs can be compiled for them but not run. It needs the `compile` extra.

A process can do this for one architecture only, because Mosaic keeps the first target that it sees.
"""

import contextlib
from collections.abc import Iterator

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from jaxserve.engine import jax_hooks
from jaxserve_sharding.gpus import Gpu
from jaxserve_sharding.mesh import make_mesh


@contextlib.contextmanager
def absent_gpus(gpu: Gpu, num_gpus: int, num_hosts: int, cuda: tuple[int, int] = (12, 9)) -> Iterator[Mesh]:
    """`cuda` is the newest version that the GPUs' driver supports."""
    shape = f"{num_hosts}x1x{num_gpus // num_hosts}"
    topology = topologies.get_topology_desc(platform="cuda", target_config=_target_config(gpu, cuda), topology=shape)
    with jax_hooks.mosaic_target(gpu.capability):
        yield make_mesh(topology.devices)


def _target_config(gpu: Gpu, cuda: tuple[int, int]) -> str:
    """Returns XLA's GpuTargetConfigProto, as text."""
    major, minor = gpu.capability
    has_small_sms = gpu.capability in ((8, 6), (8, 9))
    features = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "device_interconnect_info": f"{{ active_links: {gpu.nvlinks} }}",
        "core_count": gpu.cores,
        "fpus_per_core": 128 if gpu.capability >= (8, 6) else 64,
        "clock_rate_ghz": 1.5,
        "device_memory_size": gpu.memory,
        "memory_bandwidth": gpu.bandwidth * 10**9,
        "l2_cache_size": gpu.l2_cache * 2**20,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + (1024 if major > 7 else 0),
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536 if has_small_sms else 2048,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "device_address_bits": 64,
        "driver_version": '"{}.{}.0"'.format(*cuda),
        "runtime_version": '"12.9.0"',
        "dnn_version": '"9.10.0"' if major == 7 else '"9.23.0"',
    }
    if jax.version.__version_info__ >= (0, 11):  # An older XLA refuses these, which it does not know.
        max_blocks = {(8, 6): 16, (8, 9): 24}.get(gpu.capability, 32)
        fields |= {"max_blocks_per_multiprocessor": max_blocks, "collective_memory_granularity": 2**21}
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    return f'gpu_device_info {{ {device} }} platform_name: "CUDA" device_description_str: "{gpu.kind}"'
