"""Keeps an engine running: starts one, passes on its reports, and replaces it when it dies or hangs.

With several hosts this runs on rank 0, and their engines start, die and are replaced together.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import msgspec

from jaxserve.checkpoint.open import Stored
from jaxserve.config.settings import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.ipc.messages import Command, EngineOutput, Ready, Start, StartupFailure
from jaxserve.models.model_config import ModelConfig
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import engine_environment, resolve_device
from jaxserve.supervisor.multihost.channel import Facts
from jaxserve.supervisor.multihost.fingerprint import host_facts
from jaxserve.supervisor.multihost.leader import Leader
from jaxserve.supervisor.process import EngineProcess
from jaxserve.supervisor.progress import StartupProgress
from jaxserve.supervisor.restart_policy import RestartPolicy
from jaxserve.supervisor.standby import Engines
from jaxserve_sharding.memory import format_bytes

log = logging.getLogger("jaxserve")

T = TypeVar("T")


def in_safe_mode(config: Config) -> Config:
    """A kernel that the user named is never replaced."""
    attention, linear = (
        "xla" if each == "auto" else each for each in (config.attention_backend, config.linear_backend)
    )
    return dataclasses.replace(
        config, attention_backend=attention, linear_backend=linear, enforce_eager=True, disable_custom_all_reduce=True
    )


class Supervisor:
    def __init__(self, config: Config, on_death: Callable[[EngineCrash], None]) -> None:
        self.config = dataclasses.replace(resolve_device(config), api_key=())
        self._engines, self._on_death = Engines(engine_environment(self.config)), on_death
        self._restarts = RestartPolicy(gpu=self.config.device == "cuda")
        self._roster: Leader | None = None
        self._checkpoint: Facts = {}
        self._start: Start
        self._ready_since = 0.0
        self.stage_seconds: dict[str, float] = {}
        self.safe_mode = False

    @property
    def _engine(self) -> EngineProcess:
        assert self._engines.current
        return self._engines.current

    async def spawn(self) -> None:
        await self._engines.spawn()

    async def admit_hosts(self, gpus: Sequence[str], on_leaving: Callable[[], None]) -> None:
        """From now on, if there are other hosts. `on_leaving` hears that one of them waits to be dismissed."""
        if self.config.nnodes > 1:
            self._roster = Leader(self.config, host_facts(self.config, gpus), on_leaving)
            await self._roster.open()
        elif (self.config.master_addr, self.config.master_port) != (Config.master_addr, Config.master_port):
            log.info("--master-addr and --master-port have nothing to do here: --nnodes is 1")

    async def dismiss_leavers(self) -> bool:
        return bool(self._roster and await self._roster.dismiss_leavers())

    async def start(self, model_config: ModelConfig, tensors: Stored | None, checkpoint: Facts) -> Ready:
        """Every engine reads the files that `tensors` has open, which stay open until `stop`.

        A GPU engine that crashes gets one more try, in safe mode. A stopped engine or a host that goes is replaced.
        """
        self._start = Start(self.config, model_config, folder="", disabled_kernels={})
        self._engines.files = tensors.files if tensors else None
        self._checkpoint = checkpoint
        while not isinstance(outcome := await self._launch(), Ready):
            if isinstance(outcome, StartupFailure):
                raise StartupError(outcome.problem, outcome.fix)
            if outcome.sign in (signatures.HOST_LOST, signatures.STOPPED) and self._restarts.pause is not None:
                continue
            if self.safe_mode or not self._restarts.safe_mode or in_safe_mode(self.config) == self.config:
                raise EngineCrashError(outcome.summary, outcome.sign.fix, outcome.lines)
        # Accepted requests rely on these, so no later engine may choose otherwise.
        self._start.config = dataclasses.replace(self.config, dtype=outcome.dtype, max_model_len=outcome.max_length)
        self._start.working_bytes = outcome.working_bytes
        return outcome

    def send(self, message: Command) -> None:
        self._engine.send(message)

    async def watch(self, on_report: Callable[[EngineOutput], None]) -> EngineCrash:
        """Returns when an engine is lost."""
        death = await self._beside_hosts(self._engines.watch(on_report, self.config.step_timeout))
        assert isinstance(death, EngineCrash)
        self._report(death)
        return death

    async def recover(self, death: EngineCrash, *, made_tokens: bool, explained: int) -> Ready:
        """Raises EngineCrashError when it gives up. `explained` counts the deaths that a request was found to cause."""
        lived = self._engine.heard - self._ready_since
        self._restarts.on_death(time.monotonic(), crash=death.crash, made_tokens=made_tokens, lived=lived)
        if death.sign == signatures.CUDA_GRAPH:
            self._restarts.on_graph_failure()
        if explained:
            self._restarts.explain(explained)
        while (pause := self._restarts.pause) is not None:
            log.warning("starting another engine%s; open requests wait for it", f" in {pause:g} s" if pause else "")
            await asyncio.sleep(pause)
            try:
                outcome = await self._launch()
            except StartupError as absence:
                raise EngineCrashError(absence.problem, absence.fix) from None
            if isinstance(outcome, Ready):
                return outcome
            if isinstance(outcome, StartupFailure):
                if outcome.final:
                    raise EngineCrashError(outcome.problem, outcome.fix)
                sign, lines = signatures.CrashSignature("", outcome.fix), [f"Error: {outcome.problem}"]
                outcome = EngineCrash(self._engine.progress.phase, "could not go on", sign, lines)
                self._restarts.on_failed_start(crash=False)
                self._report(outcome)
            death = outcome
        problem = f"gave up after {self._restarts.in_a_row} engines in a row died: {death.summary}"
        raise EngineCrashError(problem, death.sign.fix, death.lines)

    async def stop(self, error: StartupError | None = None) -> None:
        """The other hosts end too, with this error."""
        if self._roster:
            await self._roster.close(error)
        await self._engines.stop()

    async def _beside_hosts(self, own: Coroutine[Any, Any, T]) -> T | EngineCrash | StartupFailure:
        return await (self._roster.beside(own, lambda: self._engine.progress.phase) if self._roster else own)

    async def _launch(self) -> Ready | StartupFailure | EngineCrash:
        """An engine whose kernel fails its check is followed by one that leaves that kernel alone."""
        was_safe, config = self.safe_mode, self._choose_mode()
        cache = self._engines.environment["JAX_COMPILATION_CACHE_DIR"]
        cached = self._ready_since and was_safe == self.safe_mode and cache
        # Hosts could not agree on the moment from which each further program may be used.
        fast_restart = bool(cached) and self._restarts.in_a_row == 1 and not self._roster
        while True:
            if self._roster:
                await self._engines.retire()
                await self._engines.spawn()
                await self._roster.complete(self._checkpoint, patient=bool(self._ready_since))
            engine = await self._engines.next()
            start = msgspec.structs.replace(self._start, config=config, fast_restart=fast_restart)
            if self._roster:
                start = self._roster.launch(start)
            with StartupProgress(engine.progress.phase) as stages:
                outcome = await self._beside_hosts(self._engines.load(start, stages.show))
            assert isinstance(outcome, Ready | StartupFailure | EngineCrash)
            if isinstance(outcome, Ready):
                self.stage_seconds, self._ready_since = stages.seconds, time.monotonic()
                log_summary(outcome, config, engine.pid, stages.seconds)
                return outcome
            if isinstance(outcome, StartupFailure):
                if outcome.final or not outcome.kernel:
                    return outcome
                self._start.disabled_kernels[outcome.kernel] = outcome.problem
                continue
            self._report(outcome)
            if not (outcome.kernel and outcome.crash):
                self._restarts.on_failed_start(crash=outcome.crash)
                return outcome
            self._start.disabled_kernels[outcome.kernel] = f"the engine {outcome.how} while running it"

    def _choose_mode(self) -> Config:
        was, self.safe_mode = self.safe_mode, self._restarts.safe_mode
        if not self.safe_mode:
            if was:
                log.warning("leaving safe mode: one request caused the crashes, and it has been failed")
            return self._start.config
        config = in_safe_mode(self._start.config)
        log.error(
            "SAFE MODE, because the engine crashed: it now runs with --attention-backend %s --enforce-eager "
            "--disable-custom-all-reduce --linear-backend %s, which is slower, until the server is restarted",
            *(config.attention_backend, config.linear_backend),
        )
        return config

    def _report(self, death: EngineCrash) -> None:
        death.report()
        self._on_death(death)


def log_summary(ready: Ready, config: Config, pid: int, seconds: dict[str, float]) -> None:
    layout = f" in {config.pipeline_parallel_size} stages" if config.pipeline_parallel_size > 1 else ""
    layout += f" on {config.nnodes} hosts" if config.nnodes > 1 else ""
    log.info(
        "engine ready (pid %d): %d x %s%s, %s, %s attention",
        *(pid, ready.devices, ready.device, layout, ready.dtype, ready.attention_backend),
    )
    if ready.quantization:
        log.info("the weights are quantised: %s", ready.quantization)
    log.info(
        "each device holds %s of weights and %s of KV: %d tokens in all, at most %d a request",
        *(format_bytes(ready.weight_bytes), format_bytes(ready.kv_bytes), ready.kv_tokens, ready.max_length),
    )
    log.info("took %s", ", ".join(f"{spent:.1f} s {stage}" for stage, spent in seconds.items() if spent >= 0.05))
