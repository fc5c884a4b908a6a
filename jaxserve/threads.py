"""Keeps long work off the event loop that all streams share."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SHORT = 2000  # Characters, tokens or logprobs that take less time to work through than to hand to a thread.
_HEAVY_THREAD = concurrent.futures.ThreadPoolExecutor(1)


async def off_loop_if_long(size: int, work: Callable[[], T]) -> T:
    return work() if size < _SHORT else await asyncio.to_thread(work)


async def on_heavy_thread(work: Callable[[], T]) -> T:
    """Runs the heaviest work one job at a time, which bounds its memory and leaves the other threads free."""
    return await asyncio.wrap_future(_HEAVY_THREAD.submit(work))


async def on_daemon_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, this does not make an interrupted program wait for a download to end."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
