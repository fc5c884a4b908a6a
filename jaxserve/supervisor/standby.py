"""Keeps a replica's engine process on this host, and a standby engine that is ready to take its place."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable

from jaxserve.config.settings import Config
from jaxserve.ipc.messages import Notice, Progress, Ready, Start, StartupReply
from jaxserve.supervisor.children import SPAWN_ERRORS, SPAWN_SECONDS, spawn_with_backoff
from jaxserve.supervisor.cores import cores_of_replica
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import engine_environment
from jaxserve.supervisor.process import EngineListener, EngineProcess
from jaxserve.supervisor.shared_memory import SharedMemory
from jaxserve.supervisor.weight_files import WeightFiles

log = logging.getLogger("jaxserve")

STANDBY_DELAY_SECONDS = 1  # The streams that have waited for a new engine get the CPU first.
_STANDBY_CHECK_SECONDS = 0.5
_MAX_STANDBY_BACKOFF_SECONDS = 60  # Standby engines that keep failing are started this far apart.
_RECOVERY_SPAWN_SECONDS = 300  # It is long, because giving up would lose the open streams.
_TEARDOWN_SECONDS = 30  # A crashed engine holds its GPUs' memory until the driver has cleaned up.


class LocalEngines:
    """The current engine and the standby engine of one replica on this host.

    A standby engine has imported JAX and has not touched a device. It saves the import time in a recovery.
    """

    def __init__(self, config: Config, replica: int, files: WeightFiles, shared_memory: SharedMemory) -> None:
        """The caller closes `files` and `shared_memory`, which other replicas may share."""
        self._config = config
        self._environment = engine_environment(config, replica)
        self._cores = cores_of_replica(config, replica)
        self._files = files
        self._shared_memory = shared_memory
        self.current: EngineProcess | None = None
        self._standby: EngineProcess | None = None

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
            self._standby = await spawn_with_backoff("an engine", self._spawn, timeout)
        self.current = self._standby
        self._standby = None
        return self.current

    async def load(self, start: Start, show: Callable[[Progress | Notice], None]) -> StartupReply | EngineCrash:
        """Has the current engine load the model from this host's files, and returns its reply or its crash."""
        assert self.current
        descriptors = self._files.descriptors
        if self._shared_memory.descriptor is not None:
            descriptors.append(self._shared_memory.descriptor)
        self.current.send_with_descriptors(self._files.add_to(start), descriptors)
        result = await self.current.wait_for_startup(show)
        if isinstance(result, Ready):
            self._files.checksum = result.checksum

        # A file that is truncated under its reader kills that reader with SIGBUS. In a recovery the next engine
        # says why, so only the first engine's crash is explained here.
        is_first_engine = self._files.checksum is None
        if isinstance(result, EngineCrash) and is_first_engine:
            return self._files.find_change() or result
        return result

    async def watch(self, listener: EngineListener) -> EngineCrash:
        """Passes on the current engine's outputs and keeps a standby engine, until the current one is lost."""
        assert self.current
        keeper = asyncio.create_task(self._keep_standby())
        has_peers = self._config.data_parallel_size > 1
        try:
            return await self.current.watch(listener, self._config.step_timeout, has_peers=has_peers)
        finally:
            keeper.cancel()

    async def stop(self) -> None:
        """Ends both engines."""
        stops = [engine.stop() for engine in (self.current, self._standby) if engine]
        await asyncio.gather(*stops)

    async def _spawn(self) -> EngineProcess:
        engine = await EngineProcess.spawn(self._environment)
        if self._cores:  # The process has no other threads yet, and those that it starts inherit this.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(engine.pid, self._cores)
        return engine

    async def _ensure_standby(self) -> None:
        if not self._standby:
            self._standby = await self._spawn()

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
