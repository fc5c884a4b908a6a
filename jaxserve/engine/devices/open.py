"""Opens the devices, and picks the type to compute in."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxserve.config.settings import Config
from jaxserve.engine import jax_hooks
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import OPENING_DEVICES, Notice, Progress, Start
from jaxserve.models.spec import ModelSpec
from jaxserve.planning.host_memory import cpu_device_bytes
from jaxserve.planning.placement import gpu_dtype, too_few_gpus
from jaxserve_kernels.native import library
from jaxserve_kernels.native.library import has_matrix_instructions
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
    dtype = _cpu_dtype(config.dtype, model.spec)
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
    dtype = choose_dtype(config.dtype, spec, major, notify)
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


def choose_dtype(requested: str, spec: ModelSpec, major: int | None, notify: Notify) -> str:
    """Resolves --dtype. `major` is a GPU's compute capability, or None on a CPU.

    Nothing that may change between starts decides it, since a stream must go on in the type in which it began.
    """
    if requested == "float16" and spec.overflows_float16:
        notify(Notice("this model's activations can overflow float16, and such a request then fails", warning=True))
    if major is None:
        dtype = _cpu_dtype(requested, spec)
    else:
        dtype = gpu_dtype(requested, spec, major)
    if requested == "auto" and dtype != spec.dtype:
        device = "a CPU" if major is None else "this GPU"
        notify(Notice(f"the checkpoint is {spec.dtype}, and --dtype auto on {device} is {dtype}"))
    return dtype


def _cpu_dtype(requested: str, spec: ModelSpec) -> str:
    """Neither XLA nor the native kernels have a fast float16 matmul."""
    if requested != "auto":
        return requested
    return "bfloat16" if spec.dtype == "bfloat16" else "float32"
