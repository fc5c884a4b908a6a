"""Checks the description of a GPU machine against the settings. Nothing here touches a device."""

import math
import re
from collections.abc import Container

from jaxserve.config.settings import Config
from jaxserve.doctor.finding import Finding
from jaxserve.doctor.machine import DriverInfo, MachineInfo
from jaxserve.errors import StartupError
from jaxserve.planning.placement import check_gpu_dtype, too_few_gpus
from jaxserve_sharding.byte_sizes import GIB, format_bytes
from jaxserve_sharding.gpus import find as find_gpu

_MIN_DRIVER_FOR_CUDA = {12: 525, 13: 580}
_MIN_CUDA_FOR_FULL_GRAPHS = (12, 3)  # Driver 545.
_MIN_CUBLAS = "12.1.3.1"
_MIN_CUBLAS_ON_H20 = "12.4.5.8"
_FIRST_CUDNN_WITHOUT_VOLTA = "9.11"
_MIN_JAX_FOR_PALLAS = "0.11.2"
_MIN_SHARED_MEMORY = GIB // 2

# The keys are parts of the names of CUDA's errors.
_DRIVER_FIXES = {
    "NO_DEVICE": "check CUDA_VISIBLE_DEVICES; in a container, start it with --gpus all; or pass --device cpu",
    "SYSTEM_DRIVER_MISMATCH": "reboot after a driver upgrade, or take the cuda-compat folder off LD_LIBRARY_PATH",
    "COMPAT_NOT_SUPPORTED": "take the cuda-compat folder off LD_LIBRARY_PATH, and upgrade the driver",
    "SYSTEM_NOT_READY": "start nvidia-fabricmanager, in the driver's own version",
}


def check_machine(machine: MachineInfo, config: Config) -> list[Finding]:
    """Returns a finding for each rule that applies. If the driver listed no GPU, the rules about GPUs are left out."""
    findings = [_check_driver(machine), _check_plugin(machine)]
    if not machine.driver.gpus:
        return findings
    findings.append(_check_gpus(machine, config))
    findings.append(_check_cublas(machine))
    if _has_volta(machine):
        findings.append(_check_cudnn_on_volta(machine))
    findings.append(_check_dtype(machine, config))
    dead_replicas = _replicas_with_dead_gpus(machine, config)
    if len(dead_replicas) == config.data_parallel_size:  # The check of memory then fails, and says why.
        dead_replicas = {}
    for replica, problem in dead_replicas.items():
        fix = "look for Xid lines in dmesg, and repair the GPU"
        findings.append(Finding("replicas", "warn", f"{problem}, so replica {replica} is left out", fix))
    findings.append(_check_free_memory(machine, config, dead_replicas))
    if config.devices_per_host > 1:
        findings.append(_check_peer_access(machine))
        findings.append(_check_shared_memory(machine))
    return findings


def _check_driver(machine: MachineInfo) -> Finding:
    driver = machine.driver
    if driver.error or not driver.cuda:
        return Finding("driver", "fail", f"the NVIDIA driver cannot be used: {driver.error}", _driver_fix(driver))
    major, minor = driver.cuda
    detail = f"the driver supports CUDA {major}.{minor}"
    needed = _cuda_of_jax(machine)
    if major < needed:
        alternative = "the cuda12 extra" if major == 12 else "NVIDIA's cuda-compat-12-8 package on LD_LIBRARY_PATH"
        fix = f"driver {_MIN_DRIVER_FOR_CUDA[needed]} or later, or {alternative}"
        return Finding("driver", "fail", f"{detail}, but JAX needs CUDA {needed}", fix)
    if driver.cuda < _MIN_CUDA_FOR_FULL_GRAPHS:
        effect = "below 12.3 XLA leaves matmuls, kernels and collectives out of CUDA graphs, so decoding is slower"
        fix = "driver 545 or later, or NVIDIA's cuda-compat package"
        return Finding("driver", "warn", f"{detail}, and {effect}", fix)
    return Finding("driver", "ok", detail)


def _driver_fix(driver: DriverInfo) -> str:
    if not driver.installed:
        return "install the NVIDIA driver; in a container, start it with --gpus all; or pass --device cpu"
    for error_name, fix in _DRIVER_FIXES.items():
        if error_name in str(driver.error):
            return fix
    return "run nvidia-smi, and look for Xid lines in dmesg"


def _check_plugin(machine: MachineInfo) -> Finding:
    plugins = _installed_plugins(machine)
    if not plugins:
        extra = "v100" if _has_volta(machine) else "cuda12"
        fix = f"install jaxserve with its {extra} extra"
        return Finding("plugin", "fail", "JAX's CUDA plugin is not installed", fix)
    if len(plugins) > 1:
        fix = "pip uninstall jax-cuda13-plugin jax-cuda13-pjrt, or the two for CUDA 12"
        return Finding("plugin", "fail", "JAX's plugins for CUDA 12 and 13 are both installed", fix)

    [cuda] = plugins
    jaxlib = machine.packages.get("jaxlib")
    for package in (f"jax-cuda{cuda}-plugin", f"jax-cuda{cuda}-pjrt"):
        version = machine.packages.get(package, "absent")
        if version != jaxlib:
            fix = f"pip install 'jax[cuda{cuda}]=={machine.packages.get('jax')}'"
            return Finding("plugin", "fail", f"{package} is {version}, but jaxlib is {jaxlib}", fix)
    if cuda == 13 and _has_volta(machine):
        problem = 'CUDA 13 has no code for this GPU, which would fail with "no kernel image"'
        return Finding("plugin", "fail", problem, "a new environment, with jaxserve's v100 extra")
    if _is_older(str(jaxlib), _MIN_JAX_FOR_PALLAS) and not _has_volta(machine):
        problem = f"jax {jaxlib} is too old for the Pallas kernels, so XLA's slower attention serves"
        return Finding("plugin", "warn", problem, "Python 3.12 or later")
    return Finding("plugin", "ok", f"jax-cuda{cuda}-plugin {jaxlib} matches jaxlib")


def _check_gpus(machine: MachineInfo, config: Config) -> Finding:
    gpus = machine.driver.gpus
    if len(gpus) < config.devices_of_all_replicas:
        return Finding.from_error("gpus", too_few_gpus(config, len(gpus)))
    names = sorted({gpu.name for gpu in gpus})
    capabilities = {gpu.capability for gpu in gpus}
    if len(capabilities) > 1:
        problem = f"one program cannot run on both {names[0]} and {names[-1]}"
        return Finding("gpus", "fail", problem, "pick GPUs of one kind with CUDA_VISIBLE_DEVICES")
    major, minor = gpus[0].capability
    detail = f"{len(gpus)} x {' and '.join(names)}, compute capability {major}.{minor}"
    if known_gpu := find_gpu(gpus[0].name):
        detail += f"; jaxserve plan knows it as --gpu {known_gpu.name}"
    return Finding("gpus", "ok", detail)


def _check_cublas(machine: MachineInfo) -> Finding:
    version = _library_version(machine, "cublas")
    has_h20 = any(re.search(r"\bH20\b", gpu.name) for gpu in machine.driver.gpus)
    minimum = _MIN_CUBLAS_ON_H20 if has_h20 else _MIN_CUBLAS
    fix = f"pip install 'nvidia-cublas-cu12>={_MIN_CUBLAS_ON_H20}'"
    if not version:
        problem = f"pip has installed no cuBLAS, so the system's must be {minimum} or later"
        return Finding("cublas", "warn", problem, fix)
    if _is_older(version, minimum):
        effect = "faults on the H20, at start-up or while serving" if has_h20 else "is too old for JAX"
        return Finding("cublas", "fail", f"cuBLAS {version} {effect}", fix)
    return Finding("cublas", "ok", f"cuBLAS {version}")


def _check_cudnn_on_volta(machine: MachineInfo) -> Finding:
    version = _library_version(machine, "cudnn")
    fix = "install jaxserve with its v100 extra"
    if not version:
        problem = f"pip has installed no cuDNN, so the system's must be older than {_FIRST_CUDNN_WITHOUT_VOLTA}"
        return Finding("cudnn", "warn", problem, fix)
    if not _is_older(version, _FIRST_CUDNN_WITHOUT_VOLTA):
        problem = f'cuDNN {version} has no code for this GPU, so "no kernel image" would follow'
        return Finding("cudnn", "fail", problem, fix)
    return Finding("cudnn", "ok", f"cuDNN {version} has code for this GPU")


def _check_dtype(machine: MachineInfo, config: Config) -> Finding:
    oldest_major = min(gpu.capability[0] for gpu in machine.driver.gpus)
    try:
        check_gpu_dtype(config.dtype, oldest_major)
    except StartupError as error:
        return Finding.from_error("dtype", error)
    if config.dtype != "auto":
        return Finding("dtype", "ok", config.dtype)
    if oldest_major < 8:
        return Finding("dtype", "ok", "--dtype auto is float16")
    return Finding("dtype", "ok", "--dtype auto is bfloat16, or float16 for a float16 checkpoint")


def _replicas_with_dead_gpus(machine: MachineInfo, config: Config) -> dict[int, str]:
    """Returns the problem of each replica that has a GPU which cannot be opened."""
    problems = {}
    for index, gpu in enumerate(machine.driver.gpus):
        if gpu.error:
            problems[index // config.devices_per_host] = f"GPU {index} cannot be opened: {gpu.error}"
    return problems


def _check_free_memory(machine: MachineInfo, config: Config, skipped_replicas: Container[int]) -> Finding:
    """Checks the GPU with the smallest share of free memory."""
    free_shares = {}
    for index, gpu in enumerate(machine.driver.gpus):
        if index // config.devices_per_host not in skipped_replicas:
            free_shares[index] = gpu.free_bytes / gpu.total_bytes
    index = min(free_shares, key=free_shares.__getitem__, default=0)
    gpu = machine.driver.gpus[index]
    fix = "stop what else uses it, or pick another with CUDA_VISIBLE_DEVICES"
    if gpu.error:
        return Finding("gpu memory", "fail", f"GPU {index} cannot be opened: {gpu.error}", fix)

    detail = f"GPU {index} has {format_bytes(gpu.free_bytes)} free of {format_bytes(gpu.total_bytes)}"
    utilization = config.gpu_memory_utilization
    needed_bytes = int(gpu.total_bytes * utilization)
    if gpu.free_bytes >= needed_bytes:
        return Finding("gpu memory", "ok", detail)
    problem = f"{detail}, but --gpu-memory-utilization {utilization:g} asks for {format_bytes(needed_bytes)}"
    max_utilization = math.floor(100 * gpu.free_bytes / gpu.total_bytes) / 100
    if max_utilization:
        fix = f"--gpu-memory-utilization {max_utilization:g}, or {fix}"
    return Finding("gpu memory", "fail", problem, fix)


def _check_peer_access(machine: MachineInfo) -> Finding:
    if all(gpu.reaches_peers for gpu in machine.driver.gpus):
        return Finding("peer access", "ok", "each GPU reaches the others' memory")
    problem = "the GPUs cannot reach each other's memory, so every all-reduce goes through the host"
    fix = "GPUs joined by NVLink; nvidia-smi topo -m shows them"
    known_gpu = find_gpu(machine.driver.gpus[0].name)
    if known_gpu and not known_gpu.nvlinks:
        fix = "--pipeline-parallel-size in the place of --tensor-parallel-size, since stages need no all-reduce"
    return Finding("peer access", "warn", problem, fix)


def _check_shared_memory(machine: MachineInfo) -> Finding:
    free = format_bytes(machine.free_shared_memory)
    if machine.free_shared_memory >= _MIN_SHARED_MEMORY:
        return Finding("/dev/shm", "ok", f"{free} free")
    fix = "docker --shm-size 1g, or in Kubernetes an emptyDir with medium: Memory at /dev/shm"
    return Finding("/dev/shm", "warn", f"/dev/shm has {free} free, and NCCL can crash without more", fix)


def _installed_plugins(machine: MachineInfo) -> list[int]:
    """Returns the major CUDA version of each of JAX's plugins that is installed."""
    return [cuda for cuda in _MIN_DRIVER_FOR_CUDA if f"jax-cuda{cuda}-plugin" in machine.packages]


def _cuda_of_jax(machine: MachineInfo) -> int:
    return max(_installed_plugins(machine), default=12)


def _library_version(machine: MachineInfo, library: str) -> str | None:
    """Returns the version of an NVIDIA library that pip has installed for JAX's CUDA."""
    cuda = _cuda_of_jax(machine)
    version = machine.packages.get(f"nvidia-{library}-cu{cuda}")
    if not version and cuda > 12:
        return machine.packages.get(f"nvidia-{library}")
    return version


def _has_volta(machine: MachineInfo) -> bool:
    """Returns whether any GPU is a V100, or older."""
    return any(gpu.capability < (7, 5) for gpu in machine.driver.gpus)


def _is_older(version: str, than: str) -> bool:
    return _parse_version(version) < _parse_version(than)


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]
