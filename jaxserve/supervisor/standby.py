"""One host's engine process, the spare that will take its place, and the weight files that each of them is given."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from jaxserve.checkpoint.held_files import HeldFiles, WeightsChangedError
from jaxserve.ipc.messages import EngineOutput, Notice, Progress, Ready, Start, StartupFailure, StartupReply
from jaxserve.supervisor.children import SPAWN_ERRORS, SPAWN_SECONDS, spawn_with_backoff
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.process import EngineProcess

log = logging.getLogger("jaxserve")

SPARE_AFTER_SECONDS = 1  # The streams that have waited for this engine get the CPU first.
_SPARE_CHECK_SECONDS = 0.5
_LONGEST_SPARE_PAUSE = 60  # Spares that keep failing are started this far apart.
_RECOVERY_SPAWN_SECONDS = 300  # Giving up would lose the open streams.
_TEARDOWN_SECONDS = 30  # A dead engine holds its GPUs' memory until the driver has cleaned up.


class Engines:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.current: EngineProcess | None = None
        self.files: HeldFiles | None = None  # It stays None if the weights are made up.
        self._checksum: int | None = None  # Of the weights that this host's first engine loaded.
        self._spare: EngineProcess | None = None  # Has imported JAX, and has not touched a device.

    async def spawn(self) -> None:
        """Comes early, so that the engine imports JAX while the checkpoint and the other hosts are found."""
        with contextlib.suppress(*SPAWN_ERRORS):  # `next` tries again.
            self._spare = self._spare or await EngineProcess.spawn(self.environment)

    async def retire(self) -> None:
        if self.current:
            await self.current.stop(_TEARDOWN_SECONDS)

    async def next(self) -> EngineProcess:
        """Replaces the current engine with the spare, or else with a new process. Raises SpawnError."""
        await self.retire()
        await self._discard_lost_spare()
        if not self._spare:
            seconds = _RECOVERY_SPAWN_SECONDS if self.current else SPAWN_SECONDS
            self._spare = await spawn_with_backoff("an engine", partial(EngineProcess.spawn, self.environment), seconds)
        self.current = self._spare
        self._spare = None
        return self.current

    async def load(self, start: Start, show: Callable[[Progress | Notice], None]) -> StartupReply | EngineCrash:
        """Has the current engine start from this host's files, and returns how that ended."""
        assert self.current
        if self.files:
            start = replace(start, folder=str(self.files.folder), files=self.files.stamps, checksum=self._checksum)
            self.current.send_with_descriptors(start, list(self.files.descriptors.values()))
        else:
            self.current.send(start)
        outcome = await self.current.follow_start(show)
        if isinstance(outcome, Ready):
            self._checksum = outcome.checksum
        # A file that is cut short under a reader kills it with SIGBUS. In a recovery, the next engine says why.
        first_died = isinstance(outcome, EngineCrash) and self._checksum is None
        if first_died and self.files and (modified := self.files.first_modified()):
            error = WeightsChangedError(modified)
            return StartupFailure(error.problem, error.fix, final=True)
        return outcome

    async def watch(self, on_report: Callable[[EngineOutput], None], step_timeout: float) -> EngineCrash:
        """Returns when the engine is lost."""
        assert self.current
        spare = asyncio.create_task(self._keep_spare())
        try:
            return await self.current.watch(on_report, step_timeout)
        finally:
            spare.cancel()

    async def stop(self) -> None:
        if self.files:
            self.files.close()
            self.files = None
        await asyncio.gather(*(process.stop() for process in (self.current, self._spare) if process))

    async def _keep_spare(self) -> None:
        await asyncio.sleep(SPARE_AFTER_SECONDS)
        pause = _SPARE_CHECK_SECONDS
        while True:
            began = time.monotonic()
            try:
                self._spare = self._spare or await EngineProcess.spawn(self.environment)
            except SPAWN_ERRORS as error:
                if pause == _SPARE_CHECK_SECONDS:
                    log.warning("a spare engine could not be started (%s); trying again", error)
            while self._spare:
                await asyncio.sleep(_SPARE_CHECK_SECONDS)
                await self._discard_lost_spare()
            if time.monotonic() - began > _LONGEST_SPARE_PAUSE:
                pause = _SPARE_CHECK_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_SPARE_PAUSE)

    async def _discard_lost_spare(self) -> None:
        """Whatever ended or stopped a spare while it waited says nothing of the next."""
        spare = self._spare
        if spare and (spare.ended or spare.stopped):
            log.warning(
                "the spare engine (pid %d) has %s, and is replaced", spare.pid, "ended" if spare.ended else "stopped"
            )
            self._spare = None
            await spare.stop()
