"""One host's engine process, and the spare that will take its place."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from jaxserve.messages import Report
from jaxserve.supervisor.death import Death
from jaxserve.supervisor.process import EngineProcess

log = logging.getLogger("jaxserve")

SPARE_AFTER_SECONDS = 1  # The streams that have waited for this engine get the CPU first.
_TEARDOWN_SECONDS = 30  # A dead engine holds its GPUs' memory until the driver has cleaned up.


class Engines:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.current: EngineProcess | None = None
        self._spare: EngineProcess | None = None  # Has imported JAX, and has not touched a device.

    async def spawn(self) -> None:
        """Comes early, so that the engine imports JAX while the checkpoint and the other hosts are found."""
        self._spare = self._spare or await EngineProcess.spawn(self.environment)

    async def retire(self) -> None:
        if self.current:
            await self.current.stop(_TEARDOWN_SECONDS)

    async def next(self) -> EngineProcess:
        await self.retire()
        # Whatever ended a spare while it waited says nothing of the next.
        if self.current and self._spare and self._spare.ended:
            await self._spare.stop()
            self._spare = None
        await self.spawn()
        assert self._spare
        self.current, self._spare = self._spare, None
        return self.current

    async def watch(self, on_report: Callable[[Report], None], step_timeout: float) -> Death:
        """Returns when the engine is lost."""
        assert self.current
        spare = asyncio.create_task(self._prepare_spare())
        try:
            return await self.current.watch(on_report, step_timeout)
        finally:
            spare.cancel()

    async def stop(self) -> None:
        await asyncio.gather(*(process.stop() for process in (self.current, self._spare) if process))

    async def _prepare_spare(self) -> None:
        await asyncio.sleep(SPARE_AFTER_SECONDS)
        try:
            await self.spawn()
        except OSError as error:
            log.warning("no spare engine could be started, so a recovery will be slower: %s", error)
