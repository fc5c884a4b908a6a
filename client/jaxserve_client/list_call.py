"""Runs `generate` on a list: sends each prompt as a request of its own, as fast as the engine starts them."""

import asyncio
import math
import random
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from dataclasses import replace

from jaxserve_client.errors import DeadlineExceededError, JaxserveError, OverloadedError
from jaxserve_client.progress import ProgressMeter
from jaxserve_client.prompt_lists import name_prompt, sending_order
from jaxserve_client.replies import Chunk, Reply, Usage, join
from jaxserve_client.requests import CheckedRequest

OpenStream = Callable[[CheckedRequest], AsyncGenerator[Chunk, None]]

# This many choices are kept waiting for their first token, however many run. So the batch is full with any number of
# slots and replicas, and another client's request never queues behind the whole list.
_WAITING_CHOICES = 256
_LIMIT_GROWTH = 1.25


class ListCall:
    """One call of `generate` with a list. It runs once, on one event loop."""

    def __init__(self, request: CheckedRequest, timeout: float | None, *, shows_progress: bool) -> None:
        """`request` has all of the prompts."""
        self.request = request
        self.quiet_until = -math.inf  # The streams of a list warn of a lost server once between them.
        self._timeout = timeout
        self._shows_progress = shows_progress
        self._progress = ProgressMeter(len(request.prompts))
        self._replies: dict[int, Reply] = {}
        self._error: Exception | None = None
        self._is_aborted = False
        self._seeds: list[int] = []  # One for each prompt, once the first request has been accepted.

        self._unsent = deque(sending_order(request.prompts))
        self._first_index = self._unsent[0]
        self._open: dict[int, asyncio.Task[None]] = {}
        self._waiting: set[int] = set()  # The open prompts that have no token yet.
        self._max_waiting = _WAITING_CHOICES // request.sampling.n
        self._max_open = math.inf  # A full queue lowers this.
        self._growth_timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    async def run(self, open_stream: OpenStream, check: Callable[[], Awaitable[None]] | None = None) -> list[Reply]:
        """Returns the replies in order. However it ends, no request is left open. `check` runs before any is sent."""
        try:
            with self._progress.shown() if self._shows_progress else nullcontext():
                await asyncio.wait_for(self._run_prompts(open_stream, check), self._timeout)
        except asyncio.TimeoutError:
            done = f"{len(self._replies)} of {len(self.request.prompts)} replies were complete"
            raise DeadlineExceededError(f"the list took more than {self._timeout:g} s; {done}") from None
        return [self._replies.get(index) or self._aborted_reply() for index in range(len(self.request.prompts))]

    @property
    def is_accepted(self) -> bool:
        return bool(self._seeds)

    def on_accepted(self, seed: int) -> None:
        """A stream calls this with its seed. The first one decides all others.

        The requests may reach a server in any order, so seeds that it picked for each would not repeat under --seed.
        """
        if self.is_accepted:
            return
        seeds = random.Random(seed)
        self._seeds = [seeds.getrandbits(63) for _ in self.request.prompts]
        self._seeds[self._first_index] = seed
        self._changed.set()

    def abort(self) -> None:
        """Sends no more prompts. The caller aborts the open ones."""
        self._is_aborted = True
        self._unsent.clear()
        self._changed.set()

    async def _run_prompts(self, open_stream: OpenStream, check: Callable[[], Awaitable[None]] | None) -> None:
        if check:
            await check()
        try:
            while self._unsent or self._open:
                while self._unsent and self._has_room():
                    index = self._unsent.popleft()
                    self._waiting.add(index)
                    self._open[index] = asyncio.create_task(self._run_prompt(index, open_stream))
                await self._changed.wait()
                self._changed.clear()
                if self._error:
                    raise self._error
        finally:
            if self._growth_timer:
                self._growth_timer.cancel()
            for task in self._open.values():
                task.cancel()
            await asyncio.gather(*self._open.values(), return_exceptions=True)

    def _has_room(self) -> bool:
        if self._open and not self.is_accepted:
            return False
        return len(self._open) < self._max_open and len(self._waiting) < self._max_waiting

    async def _run_prompt(self, index: int, open_stream: OpenStream) -> None:
        try:
            if not self._is_aborted:
                self._replies[index] = await self._read_reply(index, open_stream)
                self._progress.num_done += 1
        except OverloadedError as error:
            self._unsent.appendleft(index)
            self._back_off(error.retry_after)
        except Exception as error:
            if not self._error:
                self._error = error
                if isinstance(error, JaxserveError):
                    name_prompt(error, index)
        finally:
            del self._open[index]
            self._waiting.discard(index)
            self._changed.set()

    async def _read_reply(self, index: int, open_stream: OpenStream) -> Reply:
        sampling = self.request.sampling
        if self._seeds and sampling.seed in (None, -1):
            sampling = replace(sampling, seed=self._seeds[index])
        request = replace(self.request, prompts=[self.request.prompts[index]], sampling=sampling)
        async with aclosing(open_stream(request)) as stream:
            chunks = [await anext(stream)]
            self._waiting.remove(index)
            self._changed.set()
            chunks += [chunk async for chunk in stream]
        return join(chunks)

    def _back_off(self, seconds: float) -> None:
        """Keeps to as many requests as the server has taken, and tries a few more after each period of `seconds`."""
        self._max_open = min(self._max_open, len(self._open) - 1)
        if not self._growth_timer:
            self._growth_timer = asyncio.get_running_loop().call_later(seconds, self._grow, seconds)

    def _grow(self, seconds: float) -> None:
        if len(self._open) >= self._max_open:
            self._max_open = int(self._max_open * _LIMIT_GROWTH) + 1
            self._changed.set()
        self._growth_timer = asyncio.get_running_loop().call_later(seconds, self._grow, seconds)

    def _aborted_reply(self) -> Reply:
        """Returns the reply of a prompt that was never sent."""
        choices = range(self.request.sampling.n)
        return join([Chunk("", [], "abort", usage=Usage(0, 0), index=index) for index in choices])
