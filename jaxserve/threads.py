"""Keeps long work off the event loop that all streams share."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Fewer characters, tokens or logprobs than this take less time to process than to hand to a thread.
_MIN_THREAD_SIZE = 2000
_HEAVY_THREAD = concurrent.futures.ThreadPoolExecutor(1)


async def off_loop_if_long(size: int, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs `work` on a thread if `size`, in characters, tokens or logprobs, is large enough to be worth it."""
    if size < _MIN_THREAD_SIZE:
        return work(*args, **kwargs)
    return await asyncio.to_thread(work, *args, **kwargs)


async def on_heavy_thread(work: Callable[[], T]) -> T:
    """Runs the heaviest work one job at a time, which bounds its memory and leaves the other threads free."""
    return await asyncio.wrap_future(_HEAVY_THREAD.submit(work))


async def on_daemon_thread(work: Callable[[], T]) -> T:
    """Runs `work` on a new daemon thread, so that an interrupted program need not wait for a download to end."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
