"""Brings an engine to ready, then passes on its reports until it dies or hangs."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from jaxserve.architecture import Architecture
from jaxserve.config import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.messages import Abort, Add, Notice, Progress, Ready, Refusal, Report, Start
from jaxserve.supervisor.environment import engine_environment, resolve_device
from jaxserve.supervisor.process import EngineProcess
from jaxserve.supervisor.stages import Stages
from jaxserve_sharding.memory import format_bytes

log = logging.getLogger("jaxserve")

KERNEL_CHECK_SECONDS = 180  # A kernel that waits on a barrier which never fires hangs for good. Compiling counts.
_TICK = 0.1


class Supervisor:
    def __init__(self, config: Config) -> None:
        self._config = resolve_device(config)
        self._environment = engine_environment(self._config)
        self._engine: EngineProcess | None = None
        self._silence = 0.0
        self.stage_seconds: dict[str, float] = {}

    async def spawn(self) -> None:
        """Comes before `start`, so that the engine imports JAX while the checkpoint is found."""
        self._engine = await EngineProcess.spawn(self._environment)

    async def start(self, architecture: Architecture, folder: Path) -> Ready:
        """An engine whose kernel fails its check is followed by one that leaves that kernel alone."""
        set_aside: dict[str, str] = {}
        while not (ready := await self._try_start(Start(self._config, architecture, str(folder), set_aside))):
            await self.stop()
            await self.spawn()
        return ready

    def send(self, message: Add | Abort) -> None:
        assert self._engine
        self._engine.send(message)

    async def watch(self, on_report: Callable[[Report], None], busy: Callable[[], bool]) -> str:
        """Returns when the engine is lost, with the cause."""
        tasks = [asyncio.create_task(self._relay(on_report)), asyncio.create_task(self._await_hang(busy))]
        try:
            return await next(iter(asyncio.as_completed(tasks)))
        finally:
            for task in tasks:
                task.cancel()

    async def stop(self) -> None:
        if self._engine:
            await self._engine.stop()

    async def _try_start(self, start: Start) -> Ready | None:
        """None if a kernel failed its check; `start.set_aside` then holds it."""
        assert self._engine
        self._engine.send(start)
        kernel = None
        with Stages("starting the engine") as stages:
            while True:
                try:
                    message = await asyncio.wait_for(self._engine.receive(), KERNEL_CHECK_SECONDS if kernel else None)
                    cause = None if message else await self._engine.cause_of_death()
                except TimeoutError:
                    message, cause = None, f"hung for {KERNEL_CHECK_SECONDS} s"
                match message:
                    case Progress():
                        kernel = message.kernel
                        stages.update(message.stage, message.done, message.total)
                    case Notice():
                        log.log(logging.WARNING if message.warning else logging.INFO, "%s", message.text)
                    case Refusal() if kernel:
                        start.set_aside[kernel] = message.problem
                        return None
                    case Refusal():
                        raise StartupError(message.problem, message.fix)
                    case Ready():
                        break
                    case None if kernel:
                        start.set_aside[kernel] = f"the engine {cause} while running it"
                        return None
                    case None:
                        fix = (
                            "read the engine's lines above; if a GPU's memory ran out, a lower --gpu-memory-utilization"
                        )
                        raise EngineCrashError(f"while {stages.current}, the engine {cause}", fix)
        self.stage_seconds = stages.seconds
        _log_summary(message, self._engine.pid, stages.seconds)
        return message

    async def _relay(self, on_report: Callable[[Report], None]) -> str:
        assert self._engine
        while isinstance(report := await self._engine.receive(), Report):
            self._silence = 0
            on_report(report)
        return f"the engine {await self._engine.cause_of_death()}"

    async def _await_hang(self, busy: Callable[[], bool]) -> str:
        # Ticks are counted, not the clock, so that a stall of this process is not blamed on the engine.
        while self._silence < self._config.step_timeout:
            await asyncio.sleep(_TICK)
            self._silence = self._silence + _TICK if busy() else 0
        return f"the engine finished no step in {self._config.step_timeout:g} s (--step-timeout)"


def _log_summary(ready: Ready, pid: int, seconds: dict[str, float]) -> None:
    log.info(
        "engine ready (pid %d): %d x %s, %s, %s attention",
        *(pid, ready.devices, ready.device, ready.dtype, ready.attention_backend),
    )
    log.info(
        "each device holds %s of weights and %s of KV: %d tokens in all, at most %d a request",
        *(format_bytes(ready.weight_bytes), format_bytes(ready.kv_bytes), ready.kv_tokens, ready.max_length),
    )
    log.info("took %s", ", ".join(f"{spent:.1f} s {stage}" for stage, spent in seconds.items() if spent >= 0.05))
