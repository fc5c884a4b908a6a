"""Sends a run's requests, at a fixed concurrency or a Poisson rate, and notes when each chunk arrives."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from jaxserve.bench.prompts import Prompt


class RequestFailed(Exception):
    pass


@dataclass
class Timing:
    """Of one request, by `time.perf_counter`."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # Of the chunks that hold tokens.
    ended: float = 0
    input_tokens: int | None = None  # By the server's own count, if it gives one.
    output_tokens: int | None = None
    error: str | None = None


Send = Callable[[Prompt, int, Timing], Awaitable[None]]  # Asks for so many tokens. Raises RequestFailed.


async def run(
    send: Send,
    prompts: Sequence[Prompt],
    output: int,
    *,
    timeout: float,
    concurrency: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    on_end: Callable[[], object] = lambda: None,
) -> list[Timing]:
    """With a rate, a request's clock starts when it is due, so that a server which falls behind shows it."""
    places, rng, start = asyncio.Semaphore(concurrency or len(prompts)), random.Random(seed), time.perf_counter()

    async def one(prompt: Prompt, due: float) -> Timing:
        await asyncio.sleep(due - time.perf_counter())
        due = time.perf_counter()
        async with places:
            timing = Timing(due if rate else time.perf_counter())
            try:
                async with asyncio.timeout(timeout):
                    await send(prompt, output, timing)
                timing.error = None if timing.arrivals else "the reply was empty"
            except RequestFailed as error:
                timing.error = str(error)
            except TimeoutError:
                timing.error = f"the reply was not complete after {timeout:g} s (--timeout)"
            timing.ended = time.perf_counter()
        on_end()
        return timing

    dues = itertools.accumulate((rng.expovariate(rate) if rate else 0 for _ in prompts[1:]), initial=start)
    return await asyncio.gather(*map(one, prompts, dues))
