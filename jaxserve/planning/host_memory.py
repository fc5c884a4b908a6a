"""Finds how much memory this machine and its container have, and checks that the host cache fits."""

import os
import re
from pathlib import Path

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve_sharding.byte_sizes import GIB, format_bytes

# What the server's processes need of the host's memory. On a CPU, the engine counts its weights and its pool itself.
_FRONT_END_BYTES = GIB // 2
_CPU_ENGINE_BYTES = GIB // 2
_GPU_ENGINE_BYTES = 6 * GIB  # With the CUDA libraries, the compiler, the buffers of the loader and a standby engine.

_ROOT = Path("/")


def host_bytes() -> int:
    """Returns the machine's memory, or the container's limit if that is less."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(machine, container_limit() or machine)


def container_limit(root: Path = _ROOT) -> int | None:
    """Returns the lowest memory limit of this process's control group and of those above it."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return None
    files = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            if not controllers:  # cgroup v2
                files.append(root / "sys/fs/cgroup" / folder / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes")
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min((int(limit) for limit in limits if limit != "max"), default=None)


def check_host_cache_fits(config: Config, root: Path = _ROOT) -> None:
    """Raises `StartupError` now, or Linux would kill a process once the cache had filled."""
    [available_kib] = re.findall(r"^MemAvailable: +(\d+)", (root / "proc/meminfo").read_text(), re.MULTILINE)
    room = int(available_kib) * 1024
    description = f"this machine has {format_bytes(room)} available"
    more = "more memory"
    limit = container_limit(root)
    if limit and limit < room:
        room = limit
        description = f"this container is limited to {format_bytes(room)}"
        more = "a higher memory limit"

    engine_bytes = _GPU_ENGINE_BYTES if config.device == "cuda" else _CPU_ENGINE_BYTES
    server_bytes = _FRONT_END_BYTES + config.data_parallel_size * engine_bytes
    if config.host_cache_bytes + server_bytes <= room:
        return
    problem = (
        f"--kv-offloading-size takes {format_bytes(config.host_cache_bytes)} of this host's memory, "
        f"and the server needs {format_bytes(server_bytes)} besides; {description}"
    )
    largest = (room - server_bytes) * config.nnodes // GIB
    raise StartupError(problem, f"--kv-offloading-size {largest}, or {more}" if largest > 0 else more)


def cpu_device_bytes(config: Config) -> int:
    """Returns what each CPU device may hold: its share of what the host cache leaves."""
    num_devices = config.devices_per_host * config.data_parallel_size
    return max(host_bytes() - config.host_cache_bytes, 0) // num_devices
