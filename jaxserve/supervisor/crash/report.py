"""Describes an engine crash, and writes it to the log and to Kubernetes' termination log."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.signatures import CrashSignature

log = logging.getLogger("jaxserve")

TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_LOG_BYTES = 4096  # Kubernetes keeps no more. Of a longer file, it keeps the end.
_MAX_LINE_LENGTH = 300
_NUM_LOGGED_LINES = 20
_ERROR_LINE = re.compile(r"[\w.]*(Error|Exception)\b|F\d{4} ")  # A Python exception, or a fatal line of XLA's log.


class EngineCrash(msgspec.Struct, frozen=True, tag=True):
    """How an engine was lost: it exited, was killed or hung, or another host's link closed."""

    phase: str  # Completes "while ...".
    how: str  # Completes "the engine ...".
    signature: CrashSignature
    last_lines: Sequence[str] = ()  # The end of the engine's output.
    kernel: str | None = None  # The kernel that the engine was self-testing, if any.
    hung: bool = False
    host: int | None = None  # The rank of the engine's host, if there are several.

    @property
    def from_outside(self) -> bool:
        """Whether the cause lies outside jaxserve, so that no request can be to blame."""
        return self.signature in (signatures.KILLED, signatures.STOPPED, signatures.HOST_LOST)

    @property
    def request_may_be_cause(self) -> bool:
        """Whether a request may have caused the crash, and could then crash another engine too."""
        return not self.from_outside and self.signature != signatures.HARDWARE

    @property
    def engine_at_fault(self) -> bool:
        """Whether the engine caused the crash itself. Only then could safe mode or another kernel help."""
        if self.from_outside:
            return False
        return self.signature not in (signatures.PEER_LOST, signatures.HOST_MEMORY)

    @property
    def cause(self) -> str:
        """The crash in one line. It holds none of the engine's output, so any client may be shown it."""
        engine = "the engine" if self.host is None else f"the engine of host {self.host}"
        text = f"while {self.phase}, {engine} {self.how}"
        if self.signature.cause:
            text += f": {self.signature.cause}"
        return text

    @property
    def summary(self) -> str:
        """The cause. If the signature is not a known one, the engine's last error follows it."""
        errors = [line for line in self.last_lines if _ERROR_LINE.match(line)]
        if self.signature.cause or not errors:
            return self.cause
        return f"{self.cause}: {errors[-1][:_MAX_LINE_LENGTH]}"

    def report(self) -> None:
        """Writes the summary, the fix and the engine's last lines to both logs."""
        headline = f"{self.summary}.\n  try: {self.signature.fix}"
        details = ""
        if self.last_lines:
            details = "\n  its last lines:"
            for line in self.last_lines[-_NUM_LOGGED_LINES:]:
                details += f"\n  | {line[:_MAX_LINE_LENGTH]}"
        elif self.signature != signatures.HOST_LOST:
            details = "\n  it wrote nothing"
        fields = {"event": "engine_crash", "cause": self.cause, "fix": self.signature.fix}
        log.error("%s%s", headline, details, extra={"fields": fields})
        write_termination_log(headline, self.last_lines)


def write_termination_log(message: str, lines: Sequence[str] = ()) -> None:
    """Writes what `kubectl describe pod` shows of an ended container: the message, and the last lines that fit.

    Outside Kubernetes the file does not exist, and it is not created.
    """
    head = f"{message}\n".encode(errors="replace")[: _TERMINATION_LOG_BYTES - 1]
    tail = "".join(f"| {line[:_MAX_LINE_LENGTH]}\n" for line in lines).encode(errors="replace")
    room_for_tail = _TERMINATION_LOG_BYTES - len(head)
    with contextlib.suppress(OSError):
        descriptor = os.open(TERMINATION_LOG, os.O_WRONLY | os.O_TRUNC)
        with open(descriptor, "wb") as file:
            file.write(head + tail[-room_for_tail:])
