"""Starts child processes in spite of a passing shortage, notices stopped ones, and ends them within a deadline."""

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

SPAWN_ERRORS = (OSError, RuntimeError)  # Python 3.11 needs a thread for each child, and raises the second without one.
SPAWN_SECONDS = 30
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0


class SpawnError(StartupError):
    """The system went on refusing a new process."""


async def spawn_with_backoff(what: str, spawn: Callable[[], Awaitable[T]], seconds: float = SPAWN_SECONDS) -> T:
    """Tries for this long, and then raises SpawnError. Only the first failure is logged."""
    pause = _FIRST_PAUSE
    waited = 0.0
    while True:
        try:
            return await spawn()
        except SPAWN_ERRORS as error:
            if waited >= seconds:
                fix = "more memory, or higher limits on processes and open files (ulimit -u, ulimit -n, pids.max)"
                raise SpawnError(f"{what} could not be started in {seconds:g} s: {error}", fix) from None
            if not waited:
                log.warning("%s could not be started (%s); trying again for %g s", what, error, seconds)
        await asyncio.sleep(pause)
        waited += pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def is_stopped(process: Process) -> bool:
    """Returns whether a signal such as SIGSTOP has stopped it. Where Python cannot ask, a deadline finds that out."""
    if process.returncode is not None or not hasattr(os, "waitid"):
        return False
    try:
        return os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def send_signal(process: Process, number: int) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)  # Popen's own way may reap the process before asyncio does.


async def wait_for_exit(process: Process, seconds: float) -> int | None:
    """Returns its status, or None if it is still there: a process that is stuck in a driver can outlast SIGKILL."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), seconds)
    return process.returncode


async def end(process: Process) -> None:
    send_signal(process, signal.SIGKILL)
    await wait_for_exit(process, 5)
