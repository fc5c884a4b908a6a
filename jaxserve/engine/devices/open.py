"""Opens the devices, and picks the type to compute in."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxserve.config.settings import Config
from jaxserve.engine import jax_hooks
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import OPENING_DEVICES, Notice, Progress, Start
from jaxserve.models.spec import ModelSpec
from jaxserve.planning.host_memory import cpu_device_bytes
from jaxserve.planning.placement import gpu_dtype, too_few_gpus
from jaxserve_kernels import matmul
from jaxserve_kernels.native import library
from jaxserve_kernels.native.library import has_bfloat16_instructions, has_matrix_instructions
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding import gpus
from jaxserve_sharding.mesh import make_mesh

_FEW_CORES = 4

Notify = Callable[[Notice | Progress], None]


class OpenDevices(NamedTuple):
    mesh: Mesh  # Of all hosts' devices.
    target: KernelTarget  # What the kernels know of them.
    dtype: str


def leave_cores_to_kernels(start: Start, notify: Notify) -> None:
    """Gives XLA one thread if the native kernels will do nearly all of the work. Call this before XLA starts.

    XLA's idle threads spin. Among few cores that takes one from the kernels: a quarter of a decode step on two.
    """
    config = start.config
    model = start.model_config
    if config.device != "cpu" or config.devices > 1:
        return
    if library.thread_count() > _FEW_CORES or has_matrix_instructions():
        return
    if start.disabled_kernels or not {config.attention_backend, config.linear_backend} <= {"auto", "native"}:
        return
    dtype = model.spec.dtype if config.dtype == "auto" else config.dtype
    if dtype == "float16" or any(scheme.packed or scheme.floating for scheme in model.schemes_with_draft()):
        return
    if not _why_no_native_kernels(config, notify):
        os.environ.setdefault("PJRT_NPROC", "1")


def open_mesh(config: Config, spec: ModelSpec, notify: Notify) -> OpenDevices:
    if config.uses_interpreter and config.devices > 1:
        raise StartupError("Mosaic's interpreter runs on one device only", "-tp 1 -pp 1")
    notify(Progress(OPENING_DEVICES, deadline=300))
    devices = open_devices(config.device)
    if len(devices) < config.devices:
        num_local = sum(device.process_index == jax.process_index() for device in devices)
        raise too_few_gpus(config, num_local)
    by_rank = sorted(devices, key=lambda device: (device.process_index, device.id))
    mesh = make_mesh(by_rank[: config.devices])

    device = mesh.local_devices[0]
    major = capability(device)
    if major is None:
        no_native = _why_no_native_kernels(config, notify)
        # The tile sizes are for Mosaic's interpreter.
        target = KernelTarget(None, os.cpu_count() or 1, gpus.HOPPER, no_native, has_matrix_instructions())
    else:
        target = gpu_target(device, notify)
    target = target._replace(max_drafts=config.max_drafts)
    has_native_matmul = not target.no_native and config.linear_backend in ("auto", "native")
    dtype = choose_dtype(config.dtype, spec, major, notify, native=has_native_matmul)
    return OpenDevices(mesh, target, dtype)


def _why_no_native_kernels(config: Config, notify: Notify) -> str | None:
    """Builds the native kernels if they may be used. Returns why they cannot be, or None."""
    if {"auto", "native"}.isdisjoint((config.attention_backend, config.linear_backend)):
        return "it was not asked for"
    is_first_call = not library.unsupported_reason.cache_info().currsize
    if is_first_call:
        notify(Progress("building the native kernels"))
    return library.unsupported_reason()


def gpu_target(device: Any, notify: Notify) -> KernelTarget:
    major, minor = map(int, str(device.compute_capability).split("."))
    tuning = gpus.tuning_for(device.device_kind, major)
    return KernelTarget(major, _count_sms(device, notify), tuning, minor_capability=minor)


def _count_sms(device: Any, notify: Notify) -> int:
    if getattr(device, "core_count", 0):
        return int(device.core_count)
    known_gpu = gpus.find(device.device_kind)
    if known_gpu:
        return known_gpu.cores
    kind = device.device_kind
    notify(Notice(f"JAX does not say how many SMs a {kind} has, so the kernels split work as for an H100"))
    return gpus.GPUS["h100"].cores


def open_devices(platform: str) -> list[Any]:
    """The supervisor has told JAX, through the environment, which platform to use and how many CPU devices to make."""
    plugin_errors = jax_hooks.collect_plugin_errors()
    try:
        return jax.devices(platform)
    except Exception as error:  # With no usable driver, JAX raises a bare AssertionError.
        if platform == "cpu":
            raise
        first_error = plugin_errors[0] if plugin_errors else error
        cause = str(first_error)[:400] or "it found no driver"
        fix = "install jaxserve with its cuda12 extra, then run jaxserve doctor; or pass --device cpu"
        raise StartupError(f"JAX cannot use an NVIDIA GPU ({cause})", fix) from None


def capability(device: Any) -> int | None:
    """Returns a GPU's major compute capability, or None for a CPU."""
    if device.platform == "cpu":
        return None
    return int(str(device.compute_capability).split(".")[0])


def usable_bytes(device: Any, config: Config) -> int:
    """Returns what one device may hold. On a GPU that is JAX's arena, which --gpu-memory-utilization has sized."""
    if device.platform == "cpu":
        return cpu_device_bytes(config)
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if not limit:
        raise StartupError("JAX's allocator does not say how much memory it has", "jaxserve doctor")
    return int(limit)


def choose_dtype(requested: str, spec: ModelSpec, major: int | None, notify: Notify, *, native: bool = False) -> str:
    """Resolves --dtype. `major` is a GPU's compute capability, and `native` says that a CPU has our own matmul."""
    checkpoint_dtype = spec.dtype
    if requested == "float16" and spec.overflows_float16:
        notify(Notice("this model's activations can overflow float16, and such a request then fails", warning=True))
    if major is not None:
        dtype = gpu_dtype(requested, spec, major)
        if requested == "auto" and dtype != checkpoint_dtype:
            notify(Notice(f"the checkpoint is {checkpoint_dtype}, and --dtype auto on this GPU is {dtype}"))
        return dtype
    if requested != "auto":
        return requested
    if checkpoint_dtype not in ("bfloat16", "float16"):
        return "float32"
    if checkpoint_dtype == "bfloat16" and (native or has_bfloat16_instructions()):
        return checkpoint_dtype

    seconds = {dtype: time_matmul(dtype) for dtype in (checkpoint_dtype, "float32")}
    # A tie must not go by chance, or the next start would compile everything again.
    dtype = "float32" if seconds["float32"] < 0.8 * seconds[checkpoint_dtype] else checkpoint_dtype
    measured = ", ".join(f"{name} {time * 1e3:.1f} ms" for name, time in seconds.items())
    reason = f"XLA has no {checkpoint_dtype} instructions to use on this CPU"
    notify(Notice(f"{reason}; --dtype auto takes {dtype} ({measured})"))
    return dtype


def time_matmul(dtype: str) -> float:
    """Returns the seconds for a matmul of a decode step's size, with weights too large for a core's cache."""
    x = jnp.ones((16, 2048), dtype)
    weight = jnp.ones((8192, 2048), dtype)
    multiply = jax.jit(lambda x, weight: matmul.on_cpu(x, weight, x.dtype))
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        multiply(x, weight).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return min(seconds)
