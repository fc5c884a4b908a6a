"""A description of a machine, as far as it bears on serving from its GPUs."""

import asyncio
import contextlib
import importlib.metadata
import shutil
import sys
from asyncio.subprocess import DEVNULL, PIPE
from functools import partial
from pathlib import Path

import msgspec

from jaxserve.supervisor import children

PROBE_SECONDS = 90  # Without persistence mode, a driver takes seconds to wake each GPU.


class Device(msgspec.Struct):
    name: str
    capability: tuple[int, int]
    memory: int
    free: int
    reaches_peers: bool = True
    error: str | None = None  # Why no context could be made on it.


class Driver(msgspec.Struct):
    cuda: tuple[int, int] | None = None  # The newest that it supports, a forward-compatibility package counted.
    gpus: list[Device] = []  # Those that the mesh would use.
    error: str | None = None


class Machine(msgspec.Struct):
    driver: Driver
    packages: dict[str, str]  # The versions of JAX's and NVIDIA's.
    free_shared_memory: int


async def describe(gpus: int) -> Machine:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    return Machine(await _ask_driver(gpus), _packages(), free)


def _packages() -> dict[str, str]:
    names = ["jax", "jaxlib", "nvidia-cublas"]  # CUDA 13's libraries have no suffix.
    for cuda in (12, 13):
        names += [f"jax-cuda{cuda}-{part}" for part in ("plugin", "pjrt")]
        names += [f"nvidia-{library}-cu{cuda}" for library in ("cublas", "cudnn", "nccl")]
    versions = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


async def _ask_driver(gpus: int) -> Driver:
    command = sys.executable, "-P", str(Path(__file__).with_name("driver_probe.py")), str(gpus)
    spawn = partial(asyncio.create_subprocess_exec, *command, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
    probe = await children.spawn_with_backoff("the process that asks the NVIDIA driver", spawn)
    try:
        output, _ = await asyncio.wait_for(probe.communicate(), PROBE_SECONDS)
        return msgspec.json.decode(output.strip().rpartition(b"\n")[2], type=Driver)
    except TimeoutError:
        return Driver(error=f"it gave no answer in {PROBE_SECONDS} s")
    except msgspec.DecodeError:
        return Driver(error=f"asking it ended the process with status {probe.returncode}")
    finally:
        await children.end(probe)
