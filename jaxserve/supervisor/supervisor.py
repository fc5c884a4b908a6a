"""Keeps an engine running: starts one, passes on its reports, and replaces it when it dies or hangs."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from jaxserve.architecture import Architecture
from jaxserve.config import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.messages import Abort, Add, Ready, Refusal, Report, Start
from jaxserve.supervisor import signs
from jaxserve.supervisor.death import Death
from jaxserve.supervisor.environment import engine_environment, resolve_device
from jaxserve.supervisor.process import EngineProcess
from jaxserve.supervisor.restarts import Restarts
from jaxserve.supervisor.stages import Stages
from jaxserve_sharding.memory import format_bytes

log = logging.getLogger("jaxserve")

SPARE_AFTER_SECONDS = 1  # The streams that have waited for this engine get the CPU first.
_TEARDOWN_SECONDS = 30  # A dead engine holds its GPUs' memory until the driver has cleaned up.


def in_safe_mode(config: Config) -> Config:
    """A kernel that the user named is never replaced."""
    backend = "xla" if config.attention_backend == "auto" else config.attention_backend
    return dataclasses.replace(config, attention_backend=backend, enforce_eager=True, disable_custom_all_reduce=True)


class Supervisor:
    def __init__(self, config: Config, on_death: Callable[[Death], None]) -> None:
        self.config = dataclasses.replace(resolve_device(config), api_key=())
        self._environment, self._on_death = engine_environment(self.config), on_death
        self._restarts = Restarts(gpu=self.config.device == "cuda")
        self._engine: EngineProcess | None = None
        self._spare: EngineProcess | None = None  # Has imported JAX, and has not touched a device.
        self._start: Start
        self._ready_since = 0.0
        self.stage_seconds: dict[str, float] = {}
        self.safe_mode = False

    async def spawn(self) -> None:
        """Comes before `start`, so that the engine imports JAX while the checkpoint is found."""
        self._spare = self._spare or await EngineProcess.spawn(self._environment)

    async def start(self, architecture: Architecture, folder: Path) -> Ready:
        """A GPU engine that crashes gets one more try, in safe mode."""
        self._start = Start(self.config, architecture, str(folder), set_aside={})
        while not isinstance(outcome := await self._launch(), Ready):
            if isinstance(outcome, Refusal):
                raise StartupError(outcome.problem, outcome.fix)
            if self.safe_mode or not self._restarts.safe_mode or in_safe_mode(self.config) == self.config:
                raise EngineCrashError(outcome.summary, outcome.sign.fix, outcome.lines)
        # Accepted requests rely on these, so no later engine may choose otherwise.
        self._start.config = dataclasses.replace(self.config, dtype=outcome.dtype, max_model_len=outcome.max_length)
        self._start.working_bytes = outcome.working_bytes
        return outcome

    def send(self, message: Add | Abort) -> None:
        assert self._engine
        self._engine.send(message)

    async def watch(self, on_report: Callable[[Report], None]) -> Death:
        """Returns when the engine is lost."""
        assert self._engine
        spare = asyncio.create_task(self._prepare_spare())
        try:
            death = await self._engine.watch(on_report, self.config.step_timeout)
        finally:
            spare.cancel()
        self._report(death)
        return death

    async def recover(self, death: Death, *, made_tokens: bool, explained: int) -> Ready:
        """Raises EngineCrashError when it gives up. `explained` counts the deaths that a request was found to cause."""
        assert self._engine
        lived = self._engine.heard - self._ready_since
        self._restarts.on_death(time.monotonic(), crash=death.crash, made_tokens=made_tokens, lived=lived)
        if explained:
            self._restarts.explain(explained)
        while (pause := self._restarts.pause) is not None:
            log.warning("starting another engine%s; open requests wait for it", f" in {pause:g} s" if pause else "")
            await asyncio.sleep(pause)
            outcome = await self._launch()
            if isinstance(outcome, Ready):
                return outcome
            if isinstance(outcome, Refusal):
                sign, lines = signs.Sign("", outcome.fix), [f"Error: {outcome.problem}"]
                outcome = Death(self._engine.progress.stage, "could not go on", sign, lines)
                self._restarts.on_failed_start(crash=False)
                self._report(outcome)
            death = outcome
        problem = f"gave up after {self._restarts.in_a_row} engines in a row died: {death.summary}"
        raise EngineCrashError(problem, death.sign.fix, death.lines)

    async def stop(self) -> None:
        await asyncio.gather(*(process.stop() for process in (self._engine, self._spare) if process))

    async def _prepare_spare(self) -> None:
        await asyncio.sleep(SPARE_AFTER_SECONDS)
        try:
            await self.spawn()
        except OSError as error:
            log.warning("no spare engine could be started, so a recovery will be slower: %s", error)

    async def _launch(self) -> Ready | Refusal | Death:
        """An engine whose kernel fails its check is followed by one that leaves that kernel alone."""
        was_safe, config = self.safe_mode, self._choose_mode()
        cached = self._ready_since and was_safe == self.safe_mode and self._environment["JAX_COMPILATION_CACHE_DIR"]
        hurry = bool(cached) and self._restarts.in_a_row == 1
        while True:
            engine = await self._next_engine()
            engine.send(msgspec.structs.replace(self._start, config=config, hurry=hurry))
            with Stages(engine.progress.stage) as stages:
                outcome = await engine.follow_start(stages.show)
            assert isinstance(outcome, Ready | Refusal | Death)
            if isinstance(outcome, Ready):
                self.stage_seconds, self._ready_since = stages.seconds, time.monotonic()
                _log_summary(outcome, engine.pid, stages.seconds)
                return outcome
            kernel = engine.progress.kernel
            if isinstance(outcome, Refusal):
                if not kernel:
                    return outcome
                self._start.set_aside[kernel] = outcome.problem
                continue
            self._report(outcome)
            if not (kernel and outcome.crash):
                self._restarts.on_failed_start(crash=outcome.crash)
                return outcome
            self._start.set_aside[kernel] = f"the engine {outcome.how} while running it"

    async def _next_engine(self) -> EngineProcess:
        if self._engine:
            await self._engine.stop(_TEARDOWN_SECONDS)
            if self._spare and self._spare.ended:  # Whatever ended it while it waited says nothing of the next.
                await self._spare.stop()
                self._spare = None
        await self.spawn()
        assert self._spare
        self._engine, self._spare = self._spare, None
        return self._engine

    def _choose_mode(self) -> Config:
        was, self.safe_mode = self.safe_mode, self._restarts.safe_mode
        if not self.safe_mode:
            if was:
                log.warning("leaving safe mode: one request caused the crashes, and it has been failed")
            return self._start.config
        config = in_safe_mode(self._start.config)
        log.error(
            "SAFE MODE, because the engine crashed: it now runs with --attention-backend %s --enforce-eager "
            "--disable-custom-all-reduce, which is slower, until the server is restarted",
            config.attention_backend,
        )
        return config

    def _report(self, death: Death) -> None:
        death.report()
        self._on_death(death)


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
