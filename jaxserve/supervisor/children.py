"""Starts child processes with retries, notices stopped ones, and ends them within a deadline."""

import asyncio
import contextlib
import logging
import os
import signal
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from typing import TypeVar

from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")

T = TypeVar("T")

# Python 3.11 needs a thread for each child, and raises RuntimeError if it cannot start one.
SPAWN_ERRORS = (OSError, RuntimeError)
SPAWN_SECONDS = 30
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 2.0


class SpawnError(StartupError):
    """The system kept refusing to start a process."""


async def spawn_with_backoff(what: str, spawn: Callable[[], Awaitable[T]], seconds: float = SPAWN_SECONDS) -> T:
    """Retries `spawn` for `seconds`, and then raises `SpawnError`. `what` names the child in messages."""
    backoff = _FIRST_BACKOFF_SECONDS
    waited = 0.0
    while True:
        try:
            return await spawn()
        except SPAWN_ERRORS as error:
            if waited >= seconds:
                fix = "more memory, or higher limits on processes and open files (ulimit -u, ulimit -n, pids.max)"
                raise SpawnError(f"{what} could not be started in {seconds:g} s: {error}", fix) from None
            if not waited:  # Only the first failure is logged.
                log.warning("%s could not be started (%s); trying again for %g s", what, error, seconds)
        await asyncio.sleep(backoff)
        waited += backoff
        backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)


def is_stopped(process: Process) -> bool:
    """Returns whether a signal such as SIGSTOP has stopped the process.

    Where Python has no `os.waitid` it returns False, and the caller's deadline finds the process instead.
    """
    if process.returncode is not None or not hasattr(os, "waitid"):
        return False
    try:
        status = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return status is not None


def send_signal(process: Process, number: int) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)  # `process.send_signal` may reap the process before asyncio does.


async def wait_for_exit(process: Process, seconds: float) -> int | None:
    """Returns the exit status, or None after `seconds`: a process that is stuck in a driver can outlast SIGKILL."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), seconds)
    return process.returncode


async def end(process: Process) -> None:
    """Kills the process, and waits a few seconds for it to exit."""
    send_signal(process, signal.SIGKILL)
    await wait_for_exit(process, 5)
