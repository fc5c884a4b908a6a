"""Opens the devices, and picks the type that suits them."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import Notice, Progress, Start
from jaxserve.planning.memory import gpu_dtype, host_bytes, too_few_gpus
from jaxserve_kernels import matmul
from jaxserve_kernels.attention.backends import Target
from jaxserve_kernels.native import library
from jaxserve_kernels.native.library import has_bfloat16_instructions, has_matrix_instructions
from jaxserve_sharding import gpus
from jaxserve_sharding.mesh import make_mesh

_FEW_CORES = 4


def leave_cores_to_kernels(start: Start, notify: Callable[[Progress], None]) -> None:
    """Gives XLA one thread if the native kernels will do nearly all the work. It must come before XLA starts.

    XLA's idle threads spin, and among few cores that takes one from the kernels: a quarter of a decode step on two.
    """
    config, model = start.config, start.model_config
    native = {config.attention_backend, config.linear_backend} <= {"auto", "native"} and not start.disabled_kernels
    plain = (model.dtype if config.dtype == "auto" else config.dtype) != "float16"
    plain &= not any(scheme.packed or scheme.fp8 for _, scheme in model.schemes)
    few = config.device == "cpu" and config.devices == 1 and library.thread_count() <= _FEW_CORES
    if native and plain and few and not has_matrix_instructions() and not _no_native(config, notify):
        os.environ.setdefault("PJRT_NPROC", "1")


def open_mesh(config: Config, published: str, notify: Callable[[Notice | Progress], None]) -> tuple[Mesh, Target, str]:
    """A mesh of every host's devices, those as the kernels see them, and the type to compute in."""
    if config.interprets and config.devices > 1:
        raise StartupError("Mosaic's interpreter runs on one device only", "-tp 1 -pp 1")
    notify(Progress("opening the devices", deadline=300))
    found = open_devices(config.device)
    if len(found) < config.devices:
        raise too_few_gpus(config, sum(each.process_index == jax.process_index() for each in found))
    mesh = make_mesh(sorted(found, key=lambda each: (each.process_index, each.id))[: config.devices])
    device = mesh.local_devices[0]
    if (major := capability(device)) is None:
        # The sizes are for Mosaic's interpreter.
        target = Target(None, os.cpu_count() or 1, gpus.HOPPER, _no_native(config, notify), has_matrix_instructions())
    else:
        target = Target(major, _cores(device, notify), gpus.tiles_for(device.device_kind, major))
    native = not target.no_native and config.linear_backend in ("auto", "native")
    return mesh, target, choose_dtype(config.dtype, published, major, notify, native=native)


def _no_native(config: Config, notify: Callable[[Progress], None]) -> str | None:
    if {"auto", "native"}.isdisjoint((config.attention_backend, config.linear_backend)):
        return "it was not asked for"
    if not library.unsupported_reason.cache_info().currsize:
        notify(Progress("building the native kernels"))
    return library.unsupported_reason()


def _cores(device: Any, notify: Callable[[Notice], None]) -> int:
    known = gpus.find(device.device_kind)
    if cores := getattr(device, "core_count", 0) or (known.cores if known else 0):
        return cores
    notify(
        Notice(f"JAX does not say how many SMs a {device.device_kind} has, so the kernels split work as for an H100")
    )
    return gpus.GPUS["h100"].cores


def open_devices(device: str) -> list[Any]:
    """The supervisor has told JAX, through the environment, which platform to use and how many CPU devices to make."""
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """JAX logs why a plugin did not load, with a traceback, and later raises an error that does not say."""
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    logging.getLogger("jax._src.xla_bridge").addFilter(keep_cause)
    try:
        return jax.devices(device)
    except Exception as error:  # With no usable driver, JAX raises a bare AssertionError.
        if device == "cpu":
            raise
        cause = str(causes[0] if causes else error)[:400] or "it found no driver"
        fix = "install jaxserve with its cuda12 extra, then run jaxserve doctor; or pass --device cpu"
        raise StartupError(f"JAX cannot use an NVIDIA GPU ({cause})", fix) from None


def capability(device: Any) -> int | None:
    """A GPU's major compute capability; None for a CPU."""
    return None if device.platform == "cpu" else int(str(device.compute_capability).split(".")[0])


def usable_bytes(device: Any, count: int) -> int:
    """What one of `count` devices may hold. On a GPU it is JAX's arena, which --gpu-memory-utilization sized."""
    if device.platform == "cpu":
        return host_bytes() // count
    if not (limit := (device.memory_stats() or {}).get("bytes_limit")):
        raise StartupError("JAX's allocator does not say how much memory it has", "unset XLA_PYTHON_CLIENT_ALLOCATOR")
    return int(limit)


def choose_dtype(
    asked: str, published: str, major: int | None, notify: Callable[[Notice], None], *, native: bool = False
) -> str:
    if major is not None:
        dtype = gpu_dtype(asked, published, major)
        if asked == "auto" and dtype != published:
            notify(Notice(f"the checkpoint is {published}, and --dtype auto on this GPU is {dtype}"))
        return dtype
    if asked != "auto":
        return asked
    if published not in ("bfloat16", "float16"):
        return "float32"
    if published == "bfloat16" and (native or has_bfloat16_instructions()):
        return published
    times = {dtype: time_product(dtype) for dtype in (published, "float32")}
    # A tie must not go by chance, or the next start would compile everything again.
    dtype = "float32" if times["float32"] < 0.8 * times[published] else published
    measured = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items())
    notify(Notice(f"XLA has no {published} instructions to use on this CPU; --dtype auto takes {dtype} ({measured})"))
    return dtype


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
