"""Decides which platform the engine runs on, and writes the environment that tells JAX so."""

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

log = logging.getLogger("jaxserve")

# In Mosaic's interpreter, a warpgroup that waits holds one of XLA's threads. With one for each core, they can run out.
INTERPRETER_ENVIRONMENT = {"PJRT_NPROC": "16"}

_SEVERAL_HOSTS = {
    # Hosts match their collectives by a hash of the program, source locations and all. One that came from the cache,
    # or from another folder, would wait for ever for one that did not.
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    "JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY": "1",
    "JAX_ENABLE_PREEMPTION_SERVICE": "0",  # It swallows SIGTERM.
}


def resolve_device(config: Config) -> Config:
    if config.device != "auto":
        return config
    return dataclasses.replace(config, device="cuda" if has_nvidia_gpu() else "cpu")


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """True also for a GPU with no driver: that must be an error to fix, not a quiet move to the CPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(root.glob("dev/nvidia[0-9]*")) or (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False


def engine_environment(config: Config) -> dict[str, str]:
    """Ours, with defaults that the user's own variables override, and settings that nothing may."""
    fixed = {
        # The engine must find what its parent found, even in a notebook that changed sys.path.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
        "PYTHONUNBUFFERED": "1",
        "JAX_PLATFORMS": config.device,
        "JAX_ENABLE_X64": "0",
        "JAX_THREEFRY_PARTITIONABLE": "1",  # Or a seed would draw other numbers on another mesh.
    }
    if config.device == "cpu":
        fixed["JAX_NUM_CPU_DEVICES"] = str(config.devices_a_host)
        fixed |= INTERPRETER_ENVIRONMENT if config.interprets else {}
    else:
        fixed["XLA_CLIENT_MEM_FRACTION"] = str(config.gpu_memory_utilization)
        fixed["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"  # An arena that grows by pieces cannot be filled.
        # JAX takes its share of every GPU that it sees, so it sees only those that the mesh uses.
        count, visible = config.devices_a_host, os.environ.get("CUDA_VISIBLE_DEVICES")
        fixed["CUDA_VISIBLE_DEVICES"] = ",".join(
            map(str, range(count)) if visible is None else visible.split(",")[:count]
        )
    inherited = {name: value for name, value in os.environ.items() if name not in (*KEY_VARIABLES, SECRET_VARIABLE)}
    if config.nnodes > 1:
        # gRPC would send the calls to JAX's coordinator through a proxy.
        inherited = {name: value for name, value in inherited.items() if not name.lower().endswith("_proxy")}
        # XLA would share the tuning of a program among the hosts, and wait for one that has it cached or never runs it.
        fixed["XLA_FLAGS"] = f"{inherited.get('XLA_FLAGS', '')} --xla_gpu_shard_autotuning=false".strip()
        fixed |= _SEVERAL_HOSTS
    environment = compile_cache_variables() | inherited | fixed
    if config.device == "cuda" and environment.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", ""):
        log.warning("--gpu-memory-utilization takes the place of XLA_PYTHON_CLIENT_MEM_FRACTION")
    return environment


def aot_environment() -> dict[str, str]:
    """For an engine that compiles for absent GPUs. It touches no real one, and takes nothing from the cache."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or []
    ptxas = [path.parent for folder in folders for path in sorted(Path(folder).glob("*/bin/ptxas"))]
    if not ptxas or not any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin"))):
        problem = "compiling for a GPU needs JAX's CUDA plugin and ptxas, which are not installed"
        raise StartupError(
            problem, "the compile extra: in the clone, scripts/setup compile, or pip install '.[compile]'"
        )
    return engine_environment(Config(device="cpu")) | {
        "PATH": os.pathsep.join([str(ptxas[-1]), os.environ.get("PATH", "")]),
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
    }
