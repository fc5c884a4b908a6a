"""Judges a described GPU machine against the settings. Nothing here touches a device."""

import math
import re
from collections.abc import Iterator

from jaxserve.config.settings import Config
from jaxserve.doctor.finding import Finding
from jaxserve.doctor.machine import Machine
from jaxserve.errors import StartupError
from jaxserve.planning.memory import gpu_dtype, too_few_gpus
from jaxserve_sharding.memory import GIB, format_bytes

_DRIVER_FOR_CUDA = {12: 525, 13: 580}
_FULL_GRAPHS = (12, 3)  # Driver 545.
_LEAST_CUBLAS, _LEAST_CUBLAS_ON_H20 = "12.1.3.1", "12.4.5.8"
_CUDNN_WITHOUT_VOLTA = "9.11"
_LEAST_JAX_FOR_PALLAS = "0.11.2"

_DRIVER_FIXES = {
    "libcuda": "install the NVIDIA driver; in a container, start it with --gpus all; or pass --device cpu",
    "NO_DEVICE": "check CUDA_VISIBLE_DEVICES; in a container, start it with --gpus all; or pass --device cpu",
    "SYSTEM_DRIVER_MISMATCH": "reboot after a driver upgrade, or take the cuda-compat folder off LD_LIBRARY_PATH",
    "COMPAT_NOT_SUPPORTED": "take the cuda-compat folder off LD_LIBRARY_PATH, and upgrade the driver",
    "SYSTEM_NOT_READY": "start nvidia-fabricmanager, in the driver's own version",
}


def judge(machine: Machine, config: Config) -> list[Finding]:
    """The rules that need a GPU's description are left out where the driver gave none."""
    findings = [*_driver(machine), *_plugin(machine)]
    if machine.driver.gpus:
        findings += [*_gpus(machine, config), *_cublas(machine), *_cudnn(machine), *_dtype(machine, config)]
        findings += [*_free_memory(machine, config), *_links(machine, config)]
    return findings


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _plugins(machine: Machine) -> list[int]:
    return [cuda for cuda in _DRIVER_FOR_CUDA if f"jax-cuda{cuda}-plugin" in machine.packages]


def _library(machine: Machine, name: str) -> str | None:
    cuda = max(_plugins(machine), default=12)
    return machine.packages.get(f"nvidia-{name}-cu{cuda}") or (
        machine.packages.get(f"nvidia-{name}") if cuda > 12 else None
    )


def _is_volta(machine: Machine) -> bool:
    return any(gpu.capability < (7, 5) for gpu in machine.driver.gpus)


def _driver(machine: Machine) -> Iterator[Finding]:
    driver, needed = machine.driver, max(_plugins(machine), default=12)
    if driver.error or not driver.cuda:
        fixes = (fix for sign, fix in _DRIVER_FIXES.items() if sign in str(driver.error))
        fix = next(fixes, "run nvidia-smi, and look for Xid lines in dmesg")
        yield Finding("driver", "fail", f"the NVIDIA driver cannot be used: {driver.error}", fix)
        return
    has = "the driver supports CUDA {}.{}".format(*driver.cuda)
    if driver.cuda[0] < needed:
        other = "the cuda12 extra" if driver.cuda[0] == 12 else "NVIDIA's cuda-compat-12-8 package on LD_LIBRARY_PATH"
        fix = f"driver {_DRIVER_FOR_CUDA[needed]} or later, or {other}"
        yield Finding("driver", "fail", f"{has}, but JAX needs CUDA {needed}", fix)
    elif driver.cuda < _FULL_GRAPHS:
        loss = "below 12.3 XLA leaves products, kernels and collectives out of CUDA graphs, so decoding is slower"
        yield Finding("driver", "warn", f"{has}, and {loss}", "driver 545 or later, or NVIDIA's cuda-compat package")
    else:
        yield Finding("driver", "ok", has)


def _plugin(machine: Machine) -> Iterator[Finding]:
    plugins, jaxlib = _plugins(machine), machine.packages.get("jaxlib")
    extra = "v100" if _is_volta(machine) else "cuda12"
    if not plugins:
        yield Finding(
            "plugin", "fail", "JAX's CUDA plugin is not installed", f"install jaxserve with its {extra} extra"
        )
        return
    name = f"jax-cuda{plugins[-1]}"
    versions = {part: machine.packages.get(part, "absent") for part in (f"{name}-plugin", f"{name}-pjrt")}
    unlike = [f"{part} is {version}" for part, version in versions.items() if version != jaxlib]
    if len(plugins) > 1:
        fix = "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt, or the two for CUDA 12"
        yield Finding("plugin", "fail", "JAX's plugins for CUDA 12 and 13 are both installed", fix)
    elif unlike:
        fix = f"pip install 'jax[cuda{plugins[-1]}]=={machine.packages.get('jax')}'"
        yield Finding("plugin", "fail", f"{unlike[0]}, but jaxlib is {jaxlib}", fix)
    elif plugins == [13] and _is_volta(machine):
        problem = 'CUDA 13 has no code for this GPU, which would fail with "no kernel image"'
        yield Finding("plugin", "fail", problem, "a new environment, with jaxserve's v100 extra")
    elif _numbers(str(jaxlib)) < _numbers(_LEAST_JAX_FOR_PALLAS) and not _is_volta(machine):
        problem = f"jax {jaxlib} is too old for the Pallas kernels, so XLA's slower attention serves"
        yield Finding("plugin", "warn", problem, "Python 3.12 or later")
    else:
        yield Finding("plugin", "ok", f"{name}-plugin {jaxlib} matches jaxlib")


def _gpus(machine: Machine, config: Config) -> Iterator[Finding]:
    gpus = machine.driver.gpus
    names = sorted({gpu.name for gpu in gpus})
    if len(gpus) < config.devices_a_host:
        yield Finding.of("gpus", too_few_gpus(config, len(gpus)))
    elif len({gpu.capability for gpu in gpus}) > 1:
        problem = f"one program cannot run on both {names[0]} and {names[-1]}"
        yield Finding("gpus", "fail", problem, "pick GPUs of one kind with CUDA_VISIBLE_DEVICES")
    else:
        yield Finding(
            "gpus",
            "ok",
            "{} x {}, compute capability {}.{}".format(len(gpus), " and ".join(names), *gpus[0].capability),
        )


def _cublas(machine: Machine) -> Iterator[Finding]:
    version, h20 = _library(machine, "cublas"), any(re.search(r"\bH20\b", gpu.name) for gpu in machine.driver.gpus)
    least, fix = (
        _LEAST_CUBLAS_ON_H20 if h20 else _LEAST_CUBLAS,
        f"pip install 'nvidia-cublas-cu12>={_LEAST_CUBLAS_ON_H20}'",
    )
    if not version:
        yield Finding("cublas", "warn", f"pip has installed no cuBLAS, so the system's must be {least} or later", fix)
    elif _numbers(version) < _numbers(least):
        effect = "faults on the H20, at the start or in mid-service" if h20 else "is too old for JAX"
        yield Finding("cublas", "fail", f"cuBLAS {version} {effect}", fix)
    else:
        yield Finding("cublas", "ok", f"cuBLAS {version}")


def _cudnn(machine: Machine) -> Iterator[Finding]:
    if not _is_volta(machine):
        return
    version, fix = _library(machine, "cudnn"), "install jaxserve with its v100 extra"
    if not version:
        problem = f"pip has installed no cuDNN, so the system's must be older than {_CUDNN_WITHOUT_VOLTA}"
        yield Finding("cudnn", "warn", problem, fix)
    elif _numbers(version) >= _numbers(_CUDNN_WITHOUT_VOLTA):
        yield Finding(
            "cudnn", "fail", f'cuDNN {version} has no code for this GPU, so "no kernel image" would follow', fix
        )
    else:
        yield Finding("cudnn", "ok", f"cuDNN {version} has code for this GPU")


def _dtype(machine: Machine, config: Config) -> Iterator[Finding]:
    try:
        dtype = gpu_dtype(config.dtype, "bfloat16", min(gpu.capability[0] for gpu in machine.driver.gpus))
    except StartupError as error:
        yield Finding.of("dtype", error)
    else:
        unless = ", or float16 for a float16 checkpoint" if (config.dtype, dtype) == ("auto", "bfloat16") else ""
        yield Finding("dtype", "ok", f"--dtype auto is {dtype}{unless}" if config.dtype == "auto" else dtype)


def _free_memory(machine: Machine, config: Config) -> Iterator[Finding]:
    index, gpu = min(enumerate(machine.driver.gpus), key=lambda each: each[1].free / each[1].memory)
    wanted, most = int(gpu.memory * config.gpu_memory_utilization), math.floor(100 * gpu.free / gpu.memory) / 100
    has = f"GPU {index} has {format_bytes(gpu.free)} free of {format_bytes(gpu.memory)}"
    stop = "stop what else uses it, or pick another with CUDA_VISIBLE_DEVICES"
    if gpu.error:
        yield Finding("gpu memory", "fail", f"GPU {index} cannot be opened: {gpu.error}", stop)
    elif gpu.free < wanted:
        problem = (
            f"{has}, but --gpu-memory-utilization {config.gpu_memory_utilization:g} asks for {format_bytes(wanted)}"
        )
        yield Finding("gpu memory", "fail", problem, f"--gpu-memory-utilization {most:g}, or {stop}" if most else stop)
    else:
        yield Finding("gpu memory", "ok", has)


def _links(machine: Machine, config: Config) -> Iterator[Finding]:
    if config.devices_a_host == 1:
        return
    peers, has = all(gpu.reaches_peers for gpu in machine.driver.gpus), format_bytes(machine.free_shared_memory)
    if peers:
        yield Finding("peer access", "ok", "each GPU reaches the others' memory")
    else:
        problem = "the GPUs cannot reach each other's memory, so every all-reduce goes through the host"
        yield Finding("peer access", "warn", problem, "GPUs joined by NVLink; nvidia-smi topo -m shows them")
    if machine.free_shared_memory >= GIB // 2:
        yield Finding("/dev/shm", "ok", f"{has} free")
    else:
        fix = "docker --shm-size 1g, or in Kubernetes an emptyDir with medium: Memory at /dev/shm"
        yield Finding("/dev/shm", "warn", f"/dev/shm has {has} free, and NCCL can crash without more", fix)
