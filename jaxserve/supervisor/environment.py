"""Builds the environment variables of an engine process, which tell JAX its platform and its devices."""

import contextlib
import dataclasses
import importlib.util
import logging
import os
import sys
from pathlib import Path

from jaxserve.config.settings import KEY_VARIABLES, SECRET_VARIABLE, Config
from jaxserve.errors import StartupError
from jaxserve.supervisor.compile_cache import compile_cache_variables
from jaxserve.supervisor.cores import thread_variables

log = logging.getLogger("jaxserve")

# In Mosaic's interpreter, a waiting warpgroup holds one of XLA's threads. The default of one a core can run out.
INTERPRETER_ENVIRONMENT = {"PJRT_NPROC": "16"}

# malloc asks for transparent huge pages, so that reading the weights misses the TLB less often.
_CPU_DEFAULTS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}

_MULTIHOST_ENVIRONMENT = {
    # Hosts match their collectives by a hash of the program, source locations included. Without these two, a program
    # from the cache, or from another folder, would wait for ever for one that was compiled differently.
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    "JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY": "1",
    "JAX_ENABLE_PREEMPTION_SERVICE": "0",  # That service swallows SIGTERM.
}

_PCI_VENDOR_NVIDIA = "0x10de"
_PCI_CLASS_DISPLAY = "0x03"


def resolve_device(config: Config) -> Config:
    """Replaces `--device auto` with cuda or cpu."""
    if config.device != "auto":
        return config
    device = "cuda" if has_nvidia_gpu() else "cpu"
    return dataclasses.replace(config, device=device)


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """Returns whether the machine has a GPU that the user has not hidden.

    A GPU with no driver counts too: that must be an error to fix, and not a silent fallback to the CPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    if (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor = (device / "vendor").read_text().strip()
            pci_class = (device / "class").read_text()
            if vendor == _PCI_VENDOR_NVIDIA and pci_class.startswith(_PCI_CLASS_DISPLAY):
                return True
    return False


def engine_environment(config: Config, replica: int = 0) -> dict[str, str]:
    """Returns an engine's variables: defaults, then this process's own, then those that nothing may override."""
    inherited = _inherited_variables(config)
    fixed = {
        # The engine must find the packages that its parent found, even in a notebook that changed sys.path.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "PYTHONUNBUFFERED": "1",
        "JAX_PLATFORMS": config.device,
        "JAX_ENABLE_X64": "0",
        "JAX_THREEFRY_PARTITIONABLE": "1",  # Without it, a seed would sample other tokens on another mesh.
    }
    defaults = compile_cache_variables()
    if config.device == "cpu":
        defaults |= _CPU_DEFAULTS | thread_variables(config, replica)
        fixed |= _cpu_variables(config)
    else:
        fixed |= _gpu_variables(config, replica)
    if config.nnodes > 1:
        # XLA would split a program's autotuning among the hosts, and wait for one that has it cached or never runs it.
        user_flags = inherited.get("XLA_FLAGS", "")
        fixed["XLA_FLAGS"] = f"{user_flags} --xla_gpu_shard_autotuning=false".strip()
        fixed |= _MULTIHOST_ENVIRONMENT

    environment = defaults | inherited | fixed
    if config.device == "cuda":
        user_fraction = environment.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", "")
        if user_fraction and replica == 0:
            log.warning("--gpu-memory-utilization takes the place of XLA_PYTHON_CLIENT_MEM_FRACTION")
    return environment


def aot_environment() -> dict[str, str]:
    """Returns the variables of an engine that compiles for absent GPUs. It uses no real GPU, and no compile cache."""
    ptxas = _find_ptxas()
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_cuda12_plugin", "jax_cuda13_plugin"))
    if not ptxas or not has_plugin:
        raise StartupError(
            "compiling for a GPU needs JAX's CUDA plugin and ptxas, which are not installed",
            "the compile extra: in the clone, scripts/setup compile, or pip install '.[compile]'",
        )
    return engine_environment(Config(device="cpu")) | {
        "PATH": os.pathsep.join([str(ptxas.parent), os.environ.get("PATH", "")]),
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }


def _inherited_variables(config: Config) -> dict[str, str]:
    """Returns this process's variables, without those that an engine must not have."""
    inherited = {}
    for name, value in os.environ.items():
        if name in KEY_VARIABLES or name == SECRET_VARIABLE:
            continue
        if config.nnodes > 1 and name.lower().endswith("_proxy"):
            continue  # gRPC would send the calls to JAX's coordinator through the proxy.
        inherited[name] = value
    return inherited


def _cpu_variables(config: Config) -> dict[str, str]:
    variables = {"JAX_NUM_CPU_DEVICES": str(config.devices_per_host)}
    if config.uses_interpreter:
        variables |= INTERPRETER_ENVIRONMENT
    return variables


def _gpu_variables(config: Config, replica: int) -> dict[str, str]:
    # JAX takes its share of memory from every GPU that it sees, so it may see only those of the mesh.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(index) for index in range(config.devices_of_all_replicas)]
    if visible is not None:
        gpus = visible.split(",")
    first = replica * config.devices_per_host
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + config.devices_per_host]),
        "XLA_CLIENT_MEM_FRACTION": str(config.gpu_memory_utilization),
        "XLA_PYTHON_CLIENT_ALLOCATOR": "default",  # A trainer may have another, which cannot say how much it holds.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",  # An arena that grows piece by piece cannot be filled.
    }


def _find_ptxas() -> Path | None:
    """Returns the ptxas that pip has installed. Of several, it returns the last by name."""
    nvidia = importlib.util.find_spec("nvidia")
    if not nvidia or not nvidia.submodule_search_locations:
        return None
    candidates: list[Path] = []
    for folder in nvidia.submodule_search_locations:
        candidates += sorted(Path(folder).glob("*/bin/ptxas"))
    return candidates[-1] if candidates else None
