"""Reads a container's CPU quota. It imports no JAX, so that the supervisor can share the quota among replicas."""

import math
from pathlib import Path

QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def cores_in_quota(file: Path) -> int | None:
    """Returns the quota in whole cores, rounded up, or None if there is none."""
    try:
        allowed, period = map(int, file.read_text().split())
    except (OSError, ValueError):
        return None
    return math.ceil(allowed / period)
