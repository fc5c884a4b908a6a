"""Keeps one host's engine process, and a standby engine that is ready to take its place."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from jaxserve.checkpoint.held_files import HeldFiles, WeightsChangedError
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.ipc.messages import Checksums, EngineOutput, Notice, Progress, Ready, Start, StartupFailure, StartupReply
from jaxserve.supervisor.children import SPAWN_ERRORS, SPAWN_SECONDS, spawn_with_backoff
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.process import EngineProcess
from jaxserve.supervisor.shared_memory import SharedMemory

log = logging.getLogger("jaxserve")

STANDBY_DELAY_SECONDS = 1  # The streams that have waited for a new engine get the CPU first.
_STANDBY_CHECK_SECONDS = 0.5
_MAX_STANDBY_BACKOFF_SECONDS = 60  # Standby engines that keep failing are started this far apart.
_RECOVERY_SPAWN_SECONDS = 300  # It is long, because giving up would lose the open streams.
_TEARDOWN_SECONDS = 30  # A crashed engine holds its GPUs' memory until the driver has cleaned up.


class LocalEngines:
    """The current engine and the standby engine of this host, and the weight files that every engine is given.

    A standby engine has imported JAX and has not touched a device. It saves the import time in a recovery.
    """

    def __init__(self, environment: Mapping[str, str], shared_memory: SharedMemory) -> None:
        self.environment = environment
        self._shared_memory = shared_memory
        self.current: EngineProcess | None = None
        self._files: HeldFiles | None = None  # These two stay None with dummy weights.
        self._draft_files: HeldFiles | None = None
        self._checksum: Checksums | None = None  # That of the weights that this host's first engine loaded.
        self._standby: EngineProcess | None = None

    @property
    def _all_files(self) -> list[HeldFiles]:
        """The model's files and then the draft's, which is the order of their descriptors."""
        return [files for files in (self._files, self._draft_files) if files]

    def keep_files(self, tensors: CheckpointReader | None, draft_tensors: CheckpointReader | None) -> None:
        """Takes the open files of the model and of its draft, for every engine to read."""
        self._files = tensors.files if tensors else None
        self._draft_files = draft_tensors.files if draft_tensors else None

    async def spawn_standby(self) -> None:
        """Starts a standby engine early, so that it imports JAX while the checkpoint and the other hosts are found."""
        with contextlib.suppress(*SPAWN_ERRORS):  # `replace_current` tries again.
            await self._ensure_standby()

    async def stop_current(self) -> None:
        if self.current:
            await self.current.stop(_TEARDOWN_SECONDS)

    async def replace_current(self) -> EngineProcess:
        """Replaces the current engine with the standby engine, or else with a new process. Raises `SpawnError`."""
        await self.stop_current()
        await self._discard_lost_standby()
        if not self._standby:
            timeout = _RECOVERY_SPAWN_SECONDS if self.current else SPAWN_SECONDS
            spawn = partial(EngineProcess.spawn, self.environment)
            self._standby = await spawn_with_backoff("an engine", spawn, timeout)
        self.current = self._standby
        self._standby = None
        return self.current

    async def load(self, start: Start, show: Callable[[Progress | Notice], None]) -> StartupReply | EngineCrash:
        """Has the current engine load the model from this host's files, and returns its reply or its crash."""
        assert self.current
        if self._draft_files:
            start = replace(start, draft_folder=str(self._draft_files.folder), draft_files=self._draft_files.stamps)
        if self._files:
            start = replace(start, folder=str(self._files.folder), files=self._files.stamps, checksum=self._checksum)
        descriptors = [descriptor for files in self._all_files for descriptor in files.descriptors.values()]
        if self._shared_memory.descriptor is not None:
            descriptors.append(self._shared_memory.descriptor)
        self.current.send_with_descriptors(start, descriptors)
        result = await self.current.wait_for_startup(show)
        if isinstance(result, Ready):
            self._checksum = result.checksum

        # A file that is truncated under its reader kills that reader with SIGBUS. In a recovery the next engine
        # says why, so only the first engine's crash is explained here.
        is_first_engine = self._checksum is None
        if isinstance(result, EngineCrash) and is_first_engine:
            for files in self._all_files:
                if modified_file := files.first_modified():
                    error = WeightsChangedError(modified_file)
                    return StartupFailure(error.problem, error.fix, final=True)
        return result

    async def watch(self, on_output: Callable[[EngineOutput], None], step_timeout: float) -> EngineCrash:
        """Passes on the current engine's outputs and keeps a standby engine, until the current one is lost."""
        assert self.current
        keeper = asyncio.create_task(self._keep_standby())
        try:
            return await self.current.watch(on_output, step_timeout)
        finally:
            keeper.cancel()

    async def stop(self) -> None:
        """Closes the weight files, and ends both engines."""
        for files in self._all_files:
            files.close()
        self._files = None
        self._draft_files = None
        stops = [engine.stop() for engine in (self.current, self._standby) if engine]
        await asyncio.gather(*stops)

    async def _ensure_standby(self) -> None:
        if not self._standby:
            self._standby = await EngineProcess.spawn(self.environment)

    async def _keep_standby(self) -> None:
        """Starts a standby engine, and replaces it whenever it is lost, with exponential backoff."""
        await asyncio.sleep(STANDBY_DELAY_SECONDS)
        backoff = _STANDBY_CHECK_SECONDS
        while True:
            spawn_time = time.monotonic()
            try:
                await self._ensure_standby()
            except SPAWN_ERRORS as error:
                is_first_failure = backoff == _STANDBY_CHECK_SECONDS
                if is_first_failure:
                    log.warning("a standby engine could not be started (%s); trying again", error)
            while self._standby:
                await asyncio.sleep(_STANDBY_CHECK_SECONDS)
                await self._discard_lost_standby()
            if time.monotonic() - spawn_time > _MAX_STANDBY_BACKOFF_SECONDS:
                backoff = _STANDBY_CHECK_SECONDS
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _MAX_STANDBY_BACKOFF_SECONDS)

    async def _discard_lost_standby(self) -> None:
        """Drops a standby engine that has ended or been stopped. That is no crash: it says nothing of the next one."""
        standby = self._standby
        if standby and (standby.ended or standby.stopped):
            state = "ended" if standby.ended else "stopped"
            log.warning("the standby engine (pid %d) has %s, and is replaced", standby.pid, state)
            self._standby = None
            await standby.stop()
