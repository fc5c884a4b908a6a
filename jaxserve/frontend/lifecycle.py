"""Takes the server through its states: start-up, recovery from engine crashes, sleep, draining and shutdown."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Literal

from jaxserve.config.settings import Config
from jaxserve.doctor import preflight
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend.admission import Admission
from jaxserve.frontend.dispatcher import Dispatcher
from jaxserve.frontend.inputs.grammar_compiler import GrammarCompiler
from jaxserve.frontend.inputs.served_model import ServedModel, open_model
from jaxserve.frontend.metrics import Metrics
from jaxserve.ipc.messages import Ready
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.output_pacer import OutputPacer
from jaxserve.supervisor.process import EngineListener
from jaxserve.supervisor.replica_log import logging_as_replica
from jaxserve.supervisor.replica_set import ReplicaSet
from jaxserve.supervisor.supervisor import Supervisor
from jaxserve.threads import on_daemon_thread
from jaxserve_client.errors import UnavailableError

log = logging.getLogger("jaxserve")

State = Literal["starting", "ready", "recovering", "draining", "failed", "closed"]

ACCEPTING: tuple[State, ...] = ("ready", "recovering")  # In these states, new requests are accepted.
SERVING: tuple[State, ...] = (*ACCEPTING, "draining")  # In these, accepted requests go on.


class Lifecycle:
    """Holds the server's state, and connects the dispatcher to whichever engine each replica is running."""

    def __init__(
        self,
        config: Config,
        replicas: ReplicaSet,
        metrics: Metrics,
        admission: Admission,
        grammar_compiler: GrammarCompiler,
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._admission = admission
        self._grammar_compiler = grammar_compiler
        self._replicas = replicas
        for supervisor in replicas.supervisors:
            supervisor.on_crash = partial(self._on_crash, supervisor.replica)
        self.dispatcher = Dispatcher(config, [supervisor.send for supervisor in replicas.supervisors], metrics)
        self._output_pacer = OutputPacer()
        self._ready_replicas: set[int] = set()
        self._left_out_replicas: set[int] = set()

        self.state: State = "starting"
        self.stopping = False  # This server was told to stop. It also drains when only another host was.
        # The cause of the last crash, while no engine is ready. It is shown without an API key.
        self.cause: str | None = None
        self.failure: EngineCrashError | None = None  # Why the state is "failed".
        self.ready: Ready  # What the newest engine reported when it had started.

        self.state_listeners: list[Callable[[State], None]] = []
        self.sending_checks: list[Callable[[], bool]] = []  # Each says whether an API is still sending a reply.
        self._host_leaving = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._watchers: list[asyncio.Task[None]] = []  # One for each replica, unless they are asleep.
        self._watcher_error: asyncio.Future[None]
        self.is_asleep = False
        self._transition: asyncio.Task[None] | None = None  # The latest sleep or wake-up.

    def require_state(self, allowed: Sequence[State]) -> None:
        if self.state not in allowed:
            raise self._unavailable(f"the server is {self.state}")

    async def start(self) -> ServedModel:
        """Opens the model and starts the replicas. If it raises StartupError, it leaves no process behind."""
        replicas = self._replicas
        try:
            await replicas.spawn()
            gpus = await preflight.check_gpus(replicas.config)
            await replicas.first.admit_hosts(gpus, self._host_leaving.set)
            self._tasks.append(asyncio.create_task(self._handle_leaving_hosts()))
            model = await on_daemon_thread(partial(open_model, self._config))
            fingerprint = {}
            if self._config.nnodes > 1:
                fingerprint = await on_daemon_thread(model.fingerprint)
            results = await replicas.start(model.model_config, model.tensors, model.draft_tensors, fingerprint)
        except BaseException as error:
            await replicas.stop(error if isinstance(error, StartupError) else None)
            await self.close()
            raise
        self._watcher_error = asyncio.get_running_loop().create_future()
        self._watch_replicas(results)
        self._tasks.append(asyncio.create_task(self._shut_down_on_error()))
        return model

    def send_weights(self) -> None:
        """Sends the latest update to the engines that are ready. Any other gets it when it is."""
        for replica in self._ready_replicas:
            self._send_weights(self._replicas.supervisors[replica])

    def engines_have_weights(self) -> bool:
        assert self._replicas.shared_weights
        version = self._replicas.shared_weights.current.version
        awake = [] if self.is_asleep else self.dispatcher.clients
        return all(client.weights_version == version or client.replica in self._left_out_replicas for client in awake)

    async def sleep(self) -> None:
        """Ends the engines, which have no requests."""
        await self._finish_transition()
        if not self.is_asleep:
            self.is_asleep = True
            await self._run_transition(self._end_engines())

    async def wake_up(self) -> None:
        """Starts engines again. If none can start, it raises StartupError, and the model stays asleep."""
        await self._finish_transition()
        if self.is_asleep:
            await self._run_transition(self._restart_engines())

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the open ones this long to finish, on a new engine if need be."""
        self.stopping = True
        await self._drain(seconds, self.sending_checks)

    async def close(self) -> None:
        await self._shut_down()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run_transition(self, work: Coroutine[None, None, None]) -> None:
        """The work goes on if the caller is cancelled, so that no engine is left half started."""
        transition = asyncio.create_task(work)
        self._transition = transition
        await self._finish_transition()
        transition.result()

    async def _finish_transition(self) -> None:
        if self._transition:
            await asyncio.wait([self._transition])
        self.require_state(SERVING)

    async def _end_engines(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.wait(self._watchers)
        self._ready_replicas.clear()
        self.dispatcher.on_sleep()
        await self._replicas.sleep()

    async def _restart_engines(self) -> None:
        await preflight.check_gpus(self._replicas.config)  # A trainer may still hold their memory.
        self._watch_replicas(await self._replicas.wake_up())
        self.is_asleep = False

    def _watch_replicas(self, start_results: Sequence[Ready | StartupError]) -> None:
        self._watchers = []
        for supervisor, result in zip(self._replicas.supervisors, start_results, strict=True):
            with logging_as_replica(self._config, supervisor.replica):
                if isinstance(result, Ready):
                    self._on_engine_ready(supervisor, result)
                else:
                    self._leave_out(supervisor.replica, result)
                self._watchers.append(asyncio.create_task(self._run_replica(supervisor)))
            self._watchers[-1].add_done_callback(self._on_watcher_done)

    def _on_watcher_done(self, watcher: asyncio.Task[None]) -> None:
        error = None if watcher.cancelled() else watcher.exception()
        if error and not self._watcher_error.done():
            self._watcher_error.set_exception(error)

    async def _shut_down_on_error(self) -> None:
        """Shuts the server down once no replica is left."""
        try:
            await self._watcher_error
        except EngineCrashError as error:
            self.failure = error
        except Exception as error:  # With nothing to pass outputs on, every stream would wait for ever.
            log.exception("the front end failed")
            self.cause = "the front end met a fault"
            self.failure = EngineCrashError(f"{self.cause}: {error!r}", "read the traceback above")
        finally:  # This also runs when the event loop ends under an AsyncLLM that was never closed.
            await self._shut_down()

    async def _run_replica(self, supervisor: Supervisor) -> None:
        """Leaves the replica out whenever its supervisor gives up, and raises that error if it was the last."""
        while True:
            if supervisor.replica in self._left_out_replicas:
                self._on_engine_ready(supervisor, await supervisor.rejoin())
            try:
                await self._run_engines(supervisor)
            except EngineCrashError as error:
                if len(self._left_out_replicas) + 1 == len(self._replicas.supervisors):
                    raise
                self._leave_out(supervisor.replica, error)

    async def _run_engines(self, supervisor: Supervisor) -> None:
        """Passes the outputs of a replica's engine to the dispatcher, and has it replaced after each crash."""
        dispatcher = self.dispatcher
        client = dispatcher.clients[supervisor.replica]
        listener = EngineListener(
            on_output=partial(dispatcher.on_output, client),
            on_silent=partial(dispatcher.on_silent, client),
            on_resumed=partial(dispatcher.on_resumed, client),
            pause_after=self._output_pacer.pause_after,
        )
        while True:
            crash = await supervisor.watch(listener)
            blame = dispatcher.on_crash(client, crash)
            for other_replica in blame.other_replicas:
                self._replicas.supervisors[other_replica].excuse_crash()
            ready = await supervisor.recover(crash, made_tokens=client.made_tokens, explained=blame.num_crashes)
            self._on_engine_ready(supervisor, ready)

    def _on_engine_ready(self, supervisor: Supervisor, ready: Ready) -> None:
        replica = supervisor.replica
        self.ready = ready
        self.cause = None
        self._ready_replicas.add(replica)
        self._left_out_replicas.discard(replica)
        self._metrics.engines[replica].on_ready(ready, supervisor.phase_seconds, safe_mode=supervisor.safe_mode)
        self._send_weights(supervisor)  # They may have been updated while it started.
        self.dispatcher.on_new_engine(self.dispatcher.clients[replica], ready)
        if self.state != "draining":
            self._set_state("ready")

    def _send_weights(self, supervisor: Supervisor) -> None:
        shared_weights = self._replicas.shared_weights
        if shared_weights and shared_weights.current.version:
            supervisor.send(shared_weights.current)

    def _on_crash(self, replica: int, crash: EngineCrash) -> None:
        self._ready_replicas.discard(replica)
        self._metrics.engines[replica].on_crash()
        if self._ready_replicas:
            return
        self.cause = crash.cause
        if self.state == "ready":
            self._set_state("recovering")

    def _leave_out(self, replica: int, error: StartupError) -> None:
        self._left_out_replicas.add(replica)
        num_replicas = len(self._replicas.supervisors)
        num_left = num_replicas - len(self._left_out_replicas)
        log.error("LEFT OUT, so %d of %d replicas remain: %s", num_left, num_replicas, error)
        self._metrics.engines[replica].on_left_out()
        self.dispatcher.on_left_out(self.dispatcher.clients[replica])

    async def _handle_leaving_hosts(self) -> None:
        """Drains the server before it lets another host stop, because the engine cannot run without that host.

        The server then recovers, which waits for the host to come back.
        """
        while True:
            await self._host_leaving.wait()
            await self._drain(self._config.shutdown_timeout)
            self._host_leaving.clear()
            if self.stopping:
                continue
            host_left = await self._replicas.first.dismiss_leavers()
            if self.state == "draining" and not self.stopping:
                self._set_state("recovering" if host_left or self.cause else "ready")

    async def _drain(self, seconds: float, sending_checks: Sequence[Callable[[], bool]] = ()) -> None:
        def is_busy() -> bool:
            if self._admission.open_requests:
                return True
            return any(is_sending() for is_sending in sending_checks)

        if self.state in ACCEPTING:
            self._set_state("draining")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while is_busy() and self.state == "draining":
                    await asyncio.sleep(0.05)

    async def _shut_down(self) -> None:
        """Fails the unfinished requests, and ends every child process."""
        for task in [*self._tasks, *self._watchers, self._transition]:
            if task and task is not asyncio.current_task():
                task.cancel()
        for request in self.dispatcher.live_requests():
            error = self._unavailable("the server shut down before the reply was complete")
            self.dispatcher.fail(request, error)
        self._set_state("failed" if self.failure else "closed")
        await self._replicas.stop(self.failure)
        await self._grammar_compiler.close()

    def _set_state(self, state: State) -> None:
        self.state = state
        self._metrics.ready = state == "ready"
        for listener in self.state_listeners:
            listener(state)

    def _unavailable(self, reason: str) -> UnavailableError:
        if self.failure:
            return UnavailableError(f"the server has failed: {self.cause}")
        return UnavailableError(reason)
