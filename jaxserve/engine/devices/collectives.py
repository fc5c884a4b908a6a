"""Checks that the all-reduce gives right sums, and measures it between hosts."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.config.settings import Config
from jaxserve.engine.devices.open import Notify, capability
from jaxserve.ipc.messages import Notice, Progress
from jaxserve_sharding.mesh import sharding

DEADLINE = 120.0  # NCCL's first call finds the links between GPUs, which can take tens of seconds.

# On GPUs, XLA runs all-reduces of up to 4 MiB with a kernel of its own, and larger ones through NCCL. A step has both.
_SMALL_WIDTH = 2**12
_LARGE_WIDTH = 2**22

# NCCL over TCP seldom exceeds 5 GB/s, and the slowest RDMA in GPU hosts, at 100 Gbit/s, gives about 11.
RDMA_GIGABYTES_PER_SECOND = 8


def check_all_reduce(mesh: Mesh, dtype: str, options: dict[str, Any], notify: Notify) -> None:
    """Every device must end up with the right sum. The numbers are small integers, which 16 bits hold exactly."""
    notify(Progress("checking the all-reduce", deadline=DEADLINE, collective=True))
    all_reduce = _all_reduce(mesh, dtype, options)
    widths = (_SMALL_WIDTH, _LARGE_WIDTH) if _is_gpu(mesh) else (_SMALL_WIDTH,)
    for width in widths:
        parts = np.random.default_rng(0).integers(1, 4, (mesh.size, width), np.int8)
        placed = jax.make_array_from_callback(parts.shape, sharding(mesh, "features"), parts.astype(dtype).__getitem__)
        expected = parts.sum(0)
        for shard in all_reduce(placed).addressable_shards:
            num_wrong = np.count_nonzero(np.asarray(shard.data, np.float32) != expected)
            if num_wrong:
                raise RuntimeError(f"the all-reduce gave wrong sums on {shard.device}: {num_wrong} of {width}")


def report_bandwidth(mesh: Mesh, config: Config, options: dict[str, Any], notify: Notify) -> None:
    """Times an all-reduce across all hosts. The figure is nccl-tests' bus bandwidth, which compares with a link's."""
    notify(Progress("timing the all-reduce between hosts", deadline=DEADLINE, collective=True))
    part = np.ones((1, 2**24 if _is_gpu(mesh) else 2**19), np.float32)
    parts = jax.make_array_from_callback((mesh.size, part.size), sharding(mesh, "features"), lambda _: part)
    all_reduce = _all_reduce(mesh, "float32", options)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        result = all_reduce(parts).block_until_ready()
        seconds.append(time.perf_counter() - start)
    if np.any(np.asarray(result) != mesh.size):
        raise RuntimeError("the all-reduce gave wrong sums between the hosts")
    bytes_on_the_bus = 2 * (mesh.size - 1) / mesh.size * part.nbytes
    notify(judge_bandwidth(bytes_on_the_bus / min(seconds) / 1e9, config))


def judge_bandwidth(gigabytes_per_second: float, config: Config) -> Notice:
    text = f"the all-reduce between hosts runs at {gigabytes_per_second:.3g} GB/s"
    if gigabytes_per_second >= RDMA_GIGABYTES_PER_SECOND:
        return Notice(text)
    if config.tensor_parallel_size <= config.devices_per_host:
        return Notice(f"{text}, which looks like plain TCP; only the stages' hidden states cross it", warning=True)
    fix = "keep each stage within a host with --pipeline-parallel-size, which needs far less"
    if config.device == "cuda":
        fix = f"give NCCL the RDMA devices (NCCL_DEBUG=INFO shows NET/IB or NET/Socket), or {fix}"
    return Notice(f"{text}, which looks like plain TCP; {fix}", warning=True)


def _is_gpu(mesh: Mesh) -> bool:
    return capability(mesh.local_devices[0]) is not None


def _all_reduce(mesh: Mesh, dtype: str, options: dict[str, Any]) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda parts: parts.sum(0, dtype=dtype), out_shardings=sharding(mesh), compiler_options=options)
