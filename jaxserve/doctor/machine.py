"""Describes a machine's NVIDIA driver, GPUs and installed packages."""

import asyncio
import contextlib
import importlib.metadata
import shutil
import sys
from asyncio.subprocess import DEVNULL, PIPE
from functools import partial
from pathlib import Path

import msgspec

from jaxserve.config.settings import Config
from jaxserve.supervisor import children

PROBE_SECONDS = 90  # Without persistence mode, a driver takes seconds to wake each GPU.


class GpuInfo(msgspec.Struct):
    """One GPU, as the driver reports it."""

    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int
    reaches_peers: bool = True  # It has peer-to-peer access to all the other GPUs of its replica.
    error: str | None = None  # Why no CUDA context could be created on it.


class DriverInfo(msgspec.Struct):
    """What `driver_probe.py` prints."""

    cuda: tuple[int, int] | None = None  # The newest that it supports, counting a forward-compatibility package.
    gpus: list[GpuInfo] = []  # Only those that the server would use.
    error: str | None = None
    installed: bool = True


class MachineInfo(msgspec.Struct):
    """All that doctor's rules know of a machine."""

    driver: DriverInfo
    packages: dict[str, str]  # The versions of JAX's and NVIDIA's packages, by name.
    free_shared_memory: int  # Bytes of /dev/shm.


async def describe_machine(config: Config) -> MachineInfo:
    """Describes this machine, with only the GPUs that a server with these settings would use."""
    free_shared_memory = 0
    if Path("/dev/shm").is_dir():
        free_shared_memory = shutil.disk_usage("/dev/shm").free
    driver = await _probe_driver(config.devices_of_all_replicas, config.devices_per_host)
    return MachineInfo(driver, _package_versions(), free_shared_memory)


def _package_versions() -> dict[str, str]:
    names = ["jax", "jaxlib", "nvidia-cublas"]  # CUDA 13's libraries have no suffix.
    for cuda in (12, 13):
        names += [f"jax-cuda{cuda}-{part}" for part in ("plugin", "pjrt")]
        names += [f"nvidia-{library}-cu{cuda}" for library in ("cublas", "cudnn", "nccl")]
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


async def _probe_driver(num_gpus: int, mesh_size: int) -> DriverInfo:
    script = Path(__file__).with_name("driver_probe.py")
    command = [sys.executable, "-P", str(script), str(num_gpus), str(mesh_size)]
    spawn = partial(asyncio.create_subprocess_exec, *command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
    probe = await children.spawn_with_backoff("the process that queries the NVIDIA driver", spawn)
    try:
        output, _ = await asyncio.wait_for(probe.communicate(), PROBE_SECONDS)
        last_line = output.strip().split(b"\n")[-1]
        return msgspec.json.decode(last_line, type=DriverInfo)
    except TimeoutError:
        return DriverInfo(error=f"it gave no answer in {PROBE_SECONDS} s")
    except msgspec.DecodeError:
        return DriverInfo(error=f"asking it ended the process with status {probe.returncode}")
    finally:
        await children.end(probe)
