"""Opens the devices, and picks the type that suits them."""

import importlib.util
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxserve.errors import StartupError
from jaxserve.messages import Notice
from jaxserve_kernels import matmul


def open_devices(device: str, count: int) -> list[Any]:
    """The supervisor has told JAX, through the environment, which platform to use and how many CPU devices to make."""
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """JAX logs why a plugin did not load, with a traceback, and later raises an error that does not say."""
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    logging.getLogger("jax._src.xla_bridge").addFilter(keep_cause)
    try:
        devices = jax.devices(device)
    except Exception as error:  # With no usable driver, JAX raises a bare AssertionError.
        if device == "cpu":
            raise
        if not any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
            fix = "install jaxserve with its cuda12 extra, or pass --device cpu"
            raise StartupError("JAX cannot use an NVIDIA GPU: its CUDA plugin is not installed", fix) from None
        cause = str(causes[0] if causes else error)[:400] or "it found no driver"
        fix = "check that the cuda12 extra is installed and nvidia-smi shows driver 525 or later, or pass --device cpu"
        raise StartupError(f"JAX cannot use an NVIDIA GPU ({cause})", fix) from None
    if len(devices) < count:
        problem = f"--tensor-parallel-size is {count}, but only {len(devices)} GPUs are visible"
        raise StartupError(problem, f"--tensor-parallel-size {len(devices)}, or check CUDA_VISIBLE_DEVICES")
    return devices[:count]


def capability(device: Any) -> int | None:
    """A GPU's major compute capability; None for a CPU."""
    return None if device.platform == "cpu" else int(str(device.compute_capability).split(".")[0])


def usable_bytes(device: Any, count: int) -> int:
    """What one of `count` devices may hold. On a GPU it is JAX's arena, which --gpu-memory-utilization sized."""
    if device.platform == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // count
    if not (limit := (device.memory_stats() or {}).get("bytes_limit")):
        raise StartupError("JAX's allocator does not say how much memory it has", "unset XLA_PYTHON_CLIENT_ALLOCATOR")
    return int(limit)


def choose_dtype(asked: str, published: str, major: int | None, tell: Callable[[Notice], None]) -> str:
    if asked == "bfloat16" and major is not None and major < 8:
        raise StartupError(f"a GPU of compute capability {major} has no bfloat16", "--dtype float16")
    if asked != "auto":
        return asked
    if major is not None:
        dtype = "float16" if major < 8 or published == "float16" else "bfloat16"
        if dtype != published:
            tell(Notice(f"the checkpoint is {published}, and --dtype auto on this GPU is {dtype}"))
        return dtype
    if published not in ("bfloat16", "float16"):
        return "float32"
    if published == "bfloat16" and has_bfloat16_instructions():
        return published
    times = {dtype: time_product(dtype) for dtype in (published, "float32")}
    dtype = min(times, key=times.__getitem__)
    measured = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items())
    tell(Notice(f"XLA has no {published} instructions to use on this CPU; --dtype auto takes {dtype} ({measured})"))
    return dtype


def has_bfloat16_instructions() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and bool(re.search(r"\b(avx512_bf16|amx_bf16|bf16)\b", info.read_text()))


def time_product(dtype: str) -> float:
    """Seconds for a decode-sized product, with weights too large for a core's cache."""
    x, weight = jnp.ones((16, 2048), dtype), jnp.ones((8192, 2048), dtype)
    product = jax.jit(lambda x, weight: matmul.on_cpu(x, weight, x.dtype))
    times = []
    for _ in range(6):
        start = time.perf_counter()
        product(x, weight).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)
