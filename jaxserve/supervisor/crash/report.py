"""An engine's death, and the places where it is reported."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from jaxserve.supervisor.crash.signatures import HOST_LOST, HOST_MEMORY, OUTSIDE, PEER_LOST, STOPPED, CrashSignature

log = logging.getLogger("jaxserve")

TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_LOG_BYTES = 4096  # Kubernetes keeps no more, and of a longer file it keeps the end.


class EngineCrash(msgspec.Struct, frozen=True, tag=True):
    stage: str  # Completes "while ...".
    how: str  # Completes "the engine ...".
    sign: CrashSignature
    lines: Sequence[str] = ()  # The last that it wrote.
    kernel: str | None = None  # That it was checking.
    hung: bool = False
    host: int | None = None  # Its rank, if there are several.

    @property
    def from_outside(self) -> bool:
        """Whether no request can have caused it."""
        return self.sign in (OUTSIDE, STOPPED, HOST_LOST)

    @property
    def crash(self) -> bool:
        """Whether the engine brought it on itself."""
        return self.sign not in (OUTSIDE, STOPPED, HOST_LOST, PEER_LOST, HOST_MEMORY)

    @property
    def cause(self) -> str:
        """Holds none of the engine's own words, so anyone may be shown it."""
        where = "" if self.host is None else f" of host {self.host}"
        return f"while {self.stage}, the engine{where} {self.how}" + (f": {self.sign.cause}" if self.sign.cause else "")

    @property
    def summary(self) -> str:
        """The cause, and where it is not a known one, the engine's last error."""
        errors = [line for line in self.lines if re.match(r"[\w.]*(Error|Exception)\b|F\d{4} ", line)]
        return self.cause if self.sign.cause or not errors else f"{self.cause}: {errors[-1][:300]}"

    def report(self) -> None:
        head = f"{self.summary}.\n  try: {self.sign.fix}"
        lines = [f"\n  | {line[:300]}" for line in self.lines[-20:]]
        nothing = "" if self.sign == HOST_LOST else "\n  it wrote nothing"
        log.error("%s%s", head, "".join(["\n  its last lines:", *lines]) if lines else nothing)
        write_termination_log(head, self.lines)


def write_termination_log(message: str, lines: Sequence[str] = ()) -> None:
    """What `kubectl describe pod` shows of a container that has ended. Elsewhere there is no such file."""
    head = f"{message}\n".encode(errors="replace")[: _TERMINATION_LOG_BYTES - 1]
    tail = "".join(f"| {line[:300]}\n" for line in lines).encode(errors="replace")
    with contextlib.suppress(OSError), open(os.open(TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC), "wb") as file:
        file.write(head + tail[len(head) - _TERMINATION_LOG_BYTES :])


def count_oom_kills() -> int:
    """In this container if it has a count of its own, or else on the whole machine."""
    for path in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.M):
                return int(found[1])
    return 0
