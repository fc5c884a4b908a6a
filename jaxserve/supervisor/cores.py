"""Divides a host's cores among replicas that run on the CPU.

The threads of XLA and of the native kernels spin while they wait, so two engines on the same cores slow each other far
more than by half. A replica keeps to its cores while it restarts too, so it takes nothing from those that still serve.
"""

import os
import re
from pathlib import Path

from jaxserve.config.settings import Config
from jaxserve_kernels.native.cpu_quota import QUOTA_FILE, cores_in_quota

_CPUS = Path("/sys/devices/system/cpu")


def cores_of_replica(config: Config, replica: int) -> list[int] | None:
    """Returns the cores that a replica's engines run on, or None if they may use all."""
    if config.device != "cpu" or config.data_parallel_size == 1 or not hasattr(os, "sched_getaffinity"):
        return None
    cores = sorted(os.sched_getaffinity(0), key=_physical_order)
    start = replica * len(cores) // config.data_parallel_size
    end = (replica + 1) * len(cores) // config.data_parallel_size
    return cores[start : max(end, start + 1)]  # With fewer cores than replicas, neighbours share one.


def thread_variables(config: Config, replica: int, quota: Path = QUOTA_FILE) -> dict[str, str]:
    """Limits a replica's threads to its share of a container's CPU quota, if that is less than its cores."""
    cores = cores_of_replica(config, replica)
    allowed = cores_in_quota(quota)
    if cores and allowed:
        num_threads = max(allowed // config.data_parallel_size, 1)
        if num_threads < len(cores):
            return {"OMP_NUM_THREADS": str(num_threads)}
    return {}


def _physical_order(core: int) -> tuple[int, int]:
    """Sorts the hardware threads of one physical core next to each other, so that one replica gets them all."""
    try:
        siblings = (_CPUS / f"cpu{core}/topology/thread_siblings_list").read_text()
        return int(re.split("[,-]", siblings)[0]), core
    except (OSError, ValueError):
        return core, core
