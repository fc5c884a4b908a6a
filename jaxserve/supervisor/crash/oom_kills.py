"""Reads how many processes Linux has killed for lack of memory."""

import contextlib
import re
from pathlib import Path

_COUNTER_FILES = (
    "/sys/fs/cgroup/memory.events",  # cgroup v2
    "/sys/fs/cgroup/memory/memory.oom_control",  # cgroup v1
    "/proc/vmstat",
)


def count_oom_kills() -> int:
    """Returns this container's count if it has one, or else the whole machine's."""
    for path in _COUNTER_FILES:
        with contextlib.suppress(OSError):
            match = re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.MULTILINE)
            if match:
                return int(match[1])
    return 0
