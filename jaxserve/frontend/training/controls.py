"""Changes an embedded model's weights, and puts it to sleep, at moments when no request runs."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxserve.frontend.inputs.served_model import ServedModel
from jaxserve.frontend.lifecycle import SERVING, Lifecycle
from jaxserve.frontend.training.arrays import ArrayChecker
from jaxserve.supervisor.shared_weights import SharedWeights
from jaxserve_client.errors import NotAllowedError, UnavailableError

_POLL_SECONDS = 0.002


class TrainingControls:
    """Runs one operation at a time. No API with a port calls these."""

    def __init__(self, lifecycle: Lifecycle, shared_weights: SharedWeights | None) -> None:
        """There is no `shared_weights` with several hosts, or off Linux."""
        self._lifecycle = lifecycle
        self._shared_weights = shared_weights
        # It is part of each request's cache salt. So with a new one, no earlier page or snapshot can be found, on any
        # replica or in the host cache, and the caches evict them as the oldest.
        self.cache_epoch = ""
        self.model: ServedModel  # The front end sets it when it has started.
        self._checker: ArrayChecker | None = None
        self._lock = asyncio.Lock()
        self._not_holding = asyncio.Event()
        self._not_holding.set()
        self._writer = ThreadPoolExecutor(1)  # A cancelled update stops writing before the next one begins.

    async def wait_for_turn(self) -> None:
        """Holds a new request during an operation. The caller gives it to the dispatcher with no further await."""
        while not self._not_holding.is_set():
            await self._not_holding.wait()
        if self._lifecycle.is_asleep:
            raise UnavailableError("the model is asleep; call wake_up first")

    def reset_prefix_cache(self) -> None:
        self.cache_epoch = uuid.uuid4().hex

    async def update_weights(self, weights: Any) -> None:
        """If it raises before the commit, nothing has changed. After the commit, every request has the new weights."""
        shared = self._require_one_host("update_weights")
        loop = asyncio.get_running_loop()
        async with self._lock:
            self._lifecycle.require_state(SERVING)
            self._checker = self._checker or ArrayChecker(self.model, self._lifecycle.ready.dtype)
            arrays = self._checker.check(weights)
            if not arrays:
                return
            async with self._holding_requests():
                written = await loop.run_in_executor(self._writer, shared.write, arrays, self._checker.tensors)
                await self._until(lambda: not self._lifecycle.dispatcher.live)
                shared.commit(written)
                self.reset_prefix_cache()
                self._lifecycle.send_weights()  # An engine reads this before any request that was held.
            await self._until(self._lifecycle.engines_have_weights)

    async def sleep(self) -> None:
        self._require_one_host("sleep")
        async with self._lock, self._holding_requests():
            await self._until(lambda: not self._lifecycle.dispatcher.live)
            await self._lifecycle.sleep()

    async def wake_up(self) -> None:
        async with self._lock, self._holding_requests():
            self._lifecycle.require_state(SERVING)
            await self._lifecycle.wake_up()

    async def close(self) -> None:
        """Follows the lifecycle's `close`, which makes a pending operation fail."""
        async with self._lock:
            self._writer.shutdown()
            if self._shared_weights:
                self._shared_weights.close()

    def _require_one_host(self, call: str) -> SharedWeights:
        if self._shared_weights is None:
            raise NotAllowedError(f"{call} needs a model on one Linux host")
        return self._shared_weights

    @contextlib.asynccontextmanager
    async def _holding_requests(self) -> AsyncIterator[None]:
        self._not_holding.clear()
        try:
            yield
        finally:
            self._not_holding.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Raises UnavailableError if the model is closed, or fails, first."""
        while True:
            self._lifecycle.require_state(SERVING)
            if condition():
                return
            await asyncio.sleep(_POLL_SECONDS)
