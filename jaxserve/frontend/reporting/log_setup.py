"""Decides where log records go, and in which format: for a command's whole process, or for an embedded model."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from jaxserve.frontend.reporting.log_formats import FORMATTERS

log = logging.getLogger("jaxserve")

_STDERR = 2
_LAST_LINES_SECONDS = 1  # The wait has a limit, since a child process may still hold the pipe.


class _Handler(logging.Handler):
    """Writes each record to standard error, unless it is holding them back."""

    def __init__(self) -> None:
        super().__init__()
        self.relay: _StderrRelay | None = None
        self.held: list[logging.LogRecord] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is not None:
            self.held.append(record)
            return
        # `sys.stderr` is looked up for each line, because a progress bar replaces it in order to print above itself.
        stream = self.relay.real_stderr if self.relay else sys.stderr
        with contextlib.suppress(OSError):  # A full disk or a closed pipe must not fail a request.
            stream.write(self.format(record) + "\n")
            stream.flush()


class _StderrRelay:
    """Puts a pipe in the place of standard error, and logs each line of it. Native libraries write there directly."""

    def __init__(self) -> None:
        self.real_stderr: TextIO = os.fdopen(os.dup(_STDERR), "w")
        read_end, write_end = os.pipe()
        os.dup2(write_end, _STDERR)
        os.close(write_end)
        self._thread = threading.Thread(target=self._log_lines, args=(read_end,), name="stderr", daemon=True)
        self._thread.start()

    def _log_lines(self, read_end: int) -> None:
        with open(read_end, errors="replace") as pipe:
            for line in pipe:
                if line.strip():
                    logging.getLogger("stderr").warning("%s", line.rstrip())

    def close(self) -> None:
        sys.stderr.flush()
        os.dup2(self.real_stderr.fileno(), _STDERR)
        self._thread.join(_LAST_LINES_SECONDS)


_handler = _Handler()


def configure_process(level: str, log_format: str) -> None:
    """Takes over all logging, and for JSON all of standard error. A later call replaces the level and the format."""
    _handler.setFormatter(FORMATTERS[log_format])
    log.setLevel(level.upper())
    root = logging.getLogger()
    root.addHandler(_handler)
    root.setLevel(max(log.level, logging.WARNING))  # Below that, a library may log what requests hold.
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # It would quote each bad `tracestate`.
    logging.captureWarnings(True)
    if log_format == "json" and not _handler.relay:
        _handler.relay = _StderrRelay()


def configure_embedded(level: str, log_format: str | None) -> None:
    """Sets the `jaxserve` logger's level. It gets a handler only for a format, or if its lines would reach none."""
    log.setLevel(level.upper())
    if log_format is None and log.hasHandlers():
        return
    _handler.setFormatter(FORMATTERS[log_format or "text"])
    log.addHandler(_handler)
    log.propagate = False  # The program's own handlers would write each line again.


def is_json() -> bool:
    return _handler.formatter is FORMATTERS["json"]


@contextlib.contextmanager
def holding_records() -> Iterator[None]:
    """Holds back what is logged in the block, and then writes it with the level and format that apply by then."""
    held: list[logging.LogRecord] = []
    _handler.held = held
    try:
        yield
    finally:
        _handler.held = None
        for record in held:
            if logging.getLogger(record.name).isEnabledFor(record.levelno):
                _handler.handle(record)


def release_stderr() -> None:
    """Logs what is still on its way from standard error. A process calls this just before it exits."""
    if _handler.relay:
        _handler.relay.close()
