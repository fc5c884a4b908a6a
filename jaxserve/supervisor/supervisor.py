"""Keeps a replica's engine running: starts one, passes on its outputs, and replaces it when it crashes or hangs.

With several hosts this runs on rank 0, and the engines of all hosts are started and replaced together.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import msgspec

from jaxserve.config.settings import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.ipc.messages import OPENING_DEVICES, Command, Ready, Start, StartupFailure
from jaxserve.supervisor import restart_policy
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.multihost.fingerprint import Fingerprint, host_fingerprint
from jaxserve.supervisor.multihost.leader import Leader
from jaxserve.supervisor.process import EngineListener, EngineProcess
from jaxserve.supervisor.progress import StartupProgress
from jaxserve.supervisor.restart_policy import RestartPolicy, in_safe_mode
from jaxserve.supervisor.shared_memory import SharedMemory
from jaxserve.supervisor.standby import LocalEngines
from jaxserve.supervisor.summary import log_summary
from jaxserve.supervisor.weight_files import WeightFiles

log = logging.getLogger("jaxserve")

T = TypeVar("T")


class Supervisor:
    """Looks after one replica. `ReplicaSet` starts it, and the front end then calls `watch` and `recover` in turn."""

    def __init__(self, config: Config, replica: int, files: WeightFiles, shared_memory: SharedMemory) -> None:
        """`config` has its device resolved."""
        self.config = config
        self.replica = replica
        self.phase_seconds: dict[str, float] = {}  # How long each phase of the last start-up took.
        self.safe_mode = False
        self.on_crash: Callable[[EngineCrash], None] = lambda crash: None
        self._has_peers = config.data_parallel_size > 1
        self._engines = LocalEngines(config, replica, files, shared_memory)
        self._policy = RestartPolicy(gpu=config.device == "cuda", has_peers=self._has_peers)
        self._leader: Leader | None = None  # It stays None on a single host.
        self._checkpoint: Fingerprint = {}
        self._start: Start  # The first message of every engine.
        self._ready_time = 0.0  # When the last engine became ready. It is 0 until one has.

    @property
    def _engine(self) -> EngineProcess:
        assert self._engines.current
        return self._engines.current

    @property
    def failed_to_open_devices(self) -> bool:
        """After a failed start, whether the engine got no further than its devices."""
        engine = self._engines.current
        return engine is not None and engine.progress.phase == OPENING_DEVICES

    async def spawn(self) -> None:
        """Starts the first engine process, unless it runs already, so that it imports JAX early."""
        await self._engines.spawn_standby()

    async def admit_hosts(self, gpus: Sequence[str], on_leaving: Callable[[], None]) -> None:
        """Starts to accept the other hosts, if there are any. `on_leaving` is called when one of them gets SIGTERM."""
        config = self.config
        if config.nnodes > 1:
            self._leader = Leader(config, host_fingerprint(config, gpus), on_leaving)
            await self._leader.open()
        elif config.master_addr != Config.master_addr or config.master_port != Config.master_port:
            log.info("--master-addr and --master-port have nothing to do here: --nnodes is 1")

    async def dismiss_leavers(self) -> bool:
        """Lets the hosts that have had SIGTERM exit, and returns whether there were any."""
        if not self._leader:
            return False
        return await self._leader.dismiss_leavers()

    def configure(self, start: Start) -> None:
        """Sets the first message of this replica's engines.

        Each replica has its own `disabled_kernels`, since a kernel may fail its self-test because of one faulty GPU.
        """
        disabled_kernels = dict(start.disabled_kernels)
        self._start = msgspec.structs.replace(start, replica=self.replica, disabled_kernels=disabled_kernels)

    def adopt_choices(self, start: Start, ready: Ready) -> None:
        """Makes every later engine take the choices that the server's first engine has made.

        Which kernels work is not one of them: a replica that has not started yet tests them on its own devices.
        """
        if not self._ready_time:
            self.configure(start)
        self._start.config = dataclasses.replace(start.config, dtype=ready.dtype, max_model_len=ready.max_model_len)
        self._start.working_bytes = ready.working_bytes
        self._start.step_costs = ready.step_costs

    async def start(self, checkpoint: Fingerprint, *, progress_bar: bool) -> Ready:
        """Brings the replica's first engine, or the one after a sleep, to ready, or raises `StartupError`."""
        self._checkpoint = checkpoint
        while True:
            result = await self._launch(progress_bar=progress_bar)
            if isinstance(result, Ready):
                return result
            if isinstance(result, StartupFailure):
                raise StartupError(result.problem, result.fix)
            if not self._should_retry_first_start(result):
                await self._engines.stop_current()
                raise EngineCrashError(result.summary, result.signature.fix, result.last_lines)

    def send(self, message: Command) -> None:
        self._engine.send(message)

    async def watch(self, listener: EngineListener) -> EngineCrash:
        """Passes each step's output to the listener, and returns when the engine of any host is lost."""
        crash = await self._unless_a_host_fails(self._engines.watch(listener))
        assert isinstance(crash, EngineCrash)
        self._report(crash)
        return crash

    async def recover(self, crash: EngineCrash, *, made_tokens: bool, explained: int) -> Ready:
        """Starts engines until one is ready. Raises `EngineCrashError` when the restart policy gives up.

        Args:
            made_tokens: The lost engine generated at least one token.
            explained: How many of the last crashes one request has just been found to cause, or 0.
        """
        self._policy.on_crash(
            time.monotonic(),
            engine_at_fault=crash.engine_at_fault,
            made_tokens=made_tokens,
            uptime=self._engine.last_message_time - self._ready_time,
        )
        if crash.signature == signatures.CUDA_GRAPH:
            self._policy.on_graph_failure()
        if explained:
            self._policy.on_request_blamed(explained)

        while (backoff := self._policy.backoff) is not None:
            delay = f" in {backoff:g} s" if backoff else ""
            waiting = "" if self._has_peers else "; open requests wait for it"
            log.warning("starting another engine%s%s", delay, waiting)
            await asyncio.sleep(backoff)
            result = await self._relaunch()
            if isinstance(result, Ready):
                return result
            crash = result
        problem = f"gave up after {self._policy.crashes_in_a_row} engines in a row crashed: {crash.summary}"
        raise EngineCrashError(problem, crash.signature.fix, crash.last_lines)

    async def rejoin(self) -> Ready:
        """Tries a replica that was given up again, at long intervals, until one of its engines is ready."""
        interval = restart_policy.FIRST_RETRY_SECONDS
        while True:
            await self._engines.stop_current()
            log.warning("this replica is tried again in %g s", interval)
            await asyncio.sleep(interval)
            interval = min(2 * interval, restart_policy.MAX_RETRY_SECONDS)
            try:
                result = await self._relaunch()
            except EngineCrashError as error:
                log.error("%s", error)
                continue
            if isinstance(result, Ready):
                return result

    def excuse_crash(self) -> None:
        """Keeps a crash from counting towards safe mode: the request that caused it was blamed on another replica."""
        self._policy.on_request_blamed_elsewhere()

    async def sleep(self) -> None:
        """Ends the engine, since JAX gives a GPU's memory back only by exiting. `start` then takes the standby."""
        await self._engines.stop_current()
        await self._engines.spawn_standby()

    async def stop(self, error: StartupError | None = None) -> None:
        """Ends the replica's engines on this host. The other hosts exit too, with `error` if there is one."""
        if self._leader:
            await self._leader.close(error)
        await self._engines.stop()

    def _should_retry_first_start(self, crash: EngineCrash) -> bool:
        """A stopped engine or a lost host is replaced. A GPU engine that crashes gets one more try, in safe mode."""
        is_transient = crash.signature in (signatures.HOST_LOST, signatures.STOPPED)
        if is_transient and self._policy.backoff is not None:
            return True
        if self.safe_mode or not self._policy.safe_mode:
            return False
        return in_safe_mode(self.config) != self.config

    async def _relaunch(self) -> Ready | EngineCrash:
        """Launches an engine in a recovery. The settings have worked before, so a failure counts as a crash."""
        try:
            result = await self._launch(progress_bar=not self._has_peers)
        except StartupError as error:  # A host stayed away, or no process could be spawned.
            raise EngineCrashError(error.problem, error.fix) from None
        if not isinstance(result, StartupFailure):
            return result
        if result.final:
            raise EngineCrashError(result.problem, result.fix)
        crash = EngineCrash(
            phase=self._engine.progress.phase,
            how="could not go on",
            signature=signatures.CrashSignature(cause="", fix=result.fix),
            last_lines=[f"Error: {result.problem}"],
        )
        self._policy.on_failed_start(engine_at_fault=False)
        self._report(crash)
        return crash

    async def _launch(self, *, progress_bar: bool) -> Ready | StartupFailure | EngineCrash:
        """Launches an engine. If a kernel fails its self-test, it launches another with that kernel disabled."""
        config = self._choose_mode()
        while True:
            result = await self._launch_once(config, progress_bar=progress_bar)
            if isinstance(result, Ready):
                return result
            if isinstance(result, StartupFailure):
                if result.final or not result.kernel:
                    return result
                self._start.disabled_kernels[result.kernel] = result.problem
                continue
            self._report(result)
            if not result.kernel or not result.engine_at_fault:
                self._policy.on_failed_start(engine_at_fault=result.engine_at_fault)
                return result
            self._start.disabled_kernels[result.kernel] = f"the engine {result.how} while running it"

    async def _launch_once(self, config: Config, *, progress_bar: bool) -> Ready | StartupFailure | EngineCrash:
        if self._leader:
            # The next engine imports JAX while the other hosts are waited for.
            await self._engines.stop_current()
            await self._engines.spawn_standby()
            await self._leader.wait_for_hosts(self._checkpoint, recovering=bool(self._ready_time))
        engine = await self._engines.replace_current()
        start = msgspec.structs.replace(self._start, config=config, distrust_host_cache=self._policy.distrusts_cache)
        if self._leader:
            start = self._leader.start_followers(start)
        with StartupProgress(engine.progress.phase, bar=progress_bar) as progress:
            result = await self._unless_a_host_fails(self._engines.load(start, progress.show))
        assert isinstance(result, Ready | StartupFailure | EngineCrash)
        if isinstance(result, Ready):
            self.phase_seconds = progress.phase_seconds
            self._ready_time = time.monotonic()
            log_summary(result, config, start.model_config, engine.pid, progress.phase_seconds)
        return result

    def _choose_mode(self) -> Config:
        """Enters or leaves safe mode as the restart policy says, and returns the next engine's settings."""
        was_in_safe_mode = self.safe_mode
        self.safe_mode = self._policy.safe_mode
        if not self.safe_mode:
            if was_in_safe_mode:
                log.warning("leaving safe mode: one request caused the crashes, and it has been failed")
            return self._start.config
        config = in_safe_mode(self._start.config)
        log.error(
            "SAFE MODE, because the engine crashed: it now runs with --attention-backend %s --enforce-eager "
            "--disable-custom-all-reduce --linear-backend %s, which is slower, until the server is restarted",
            config.attention_backend,
            config.linear_backend,
        )
        return config

    async def _unless_a_host_fails(self, local_work: Coroutine[Any, Any, T]) -> T | EngineCrash | StartupFailure:
        """Awaits this host's engine. If the engine of another host fails first, it returns that failure."""
        if not self._leader:
            return await local_work
        return await self._leader.watch_hosts(local_work, lambda: self._engine.progress.phase)

    def _report(self, crash: EngineCrash) -> None:
        crash.report()
        self.on_crash(crash)
