"""Sends a benchmark's requests at a fixed concurrency or a Poisson rate, and records their timings."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from jaxserve.bench.failures import FailureKind, RequestFailed
from jaxserve.bench.prompts import BenchPrompt


@dataclass
class Timing:
    """The measurements of one request. Times come from `time.perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # When each chunk that holds tokens arrived.
    ended: float = 0
    input_tokens: int | None = None  # This and the next are the server's own counts, if it reports usage.
    output_tokens: int | None = None
    error: str | None = None
    error_kind: FailureKind = FailureKind.OTHER


# It sends a prompt, asks for that many output tokens and fills in the Timing, or raises RequestFailed.
Send = Callable[[BenchPrompt, int, Timing], Awaitable[None]]


async def run(
    send: Send,
    prompts: Sequence[BenchPrompt],
    output_len: int,
    *,
    timeout: float,
    concurrency: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    on_end: Callable[[], object] = lambda: None,
) -> list[Timing]:
    """Sends every prompt, and returns their timings in the same order. `on_end` is called as each request ends."""
    slots = asyncio.Semaphore(concurrency or len(prompts))

    async def run_request(prompt: BenchPrompt, due_time: float) -> Timing:
        await asyncio.sleep(due_time - time.perf_counter())
        timing = Timing(sent=time.perf_counter())
        async with slots:
            # With a rate, the wait for a slot counts, so that the latency shows a server that falls behind.
            if not rate:
                timing.sent = time.perf_counter()
            await _send_and_record(send, prompt, output_len, timing, timeout)
        on_end()
        return timing

    due_times = _due_times(len(prompts), rate, seed)
    return await asyncio.gather(*map(run_request, prompts, due_times))


def _due_times(num_requests: int, rate: float | None, seed: int) -> list[float]:
    """Returns when each request is to be sent. Without a rate, all are due now."""
    rng = random.Random(seed)
    due_time = time.perf_counter()
    due_times = []
    for _ in range(num_requests):
        due_times.append(due_time)
        if rate:
            due_time += rng.expovariate(rate)
    return due_times


async def _send_and_record(send: Send, prompt: BenchPrompt, output_len: int, timing: Timing, timeout: float) -> None:
    try:
        async with asyncio.timeout(timeout):
            await send(prompt, output_len, timing)
        if not timing.arrivals:
            timing.error = "the reply was empty"
    except RequestFailed as error:
        timing.error = str(error)
        timing.error_kind = error.kind
    except TimeoutError:
        timing.error = f"the reply was not complete after {timeout:g} s (--timeout)"
    timing.ended = time.perf_counter()
