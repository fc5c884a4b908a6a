"""Takes the server through its states: start-up, recovery from engine crashes, draining and shutdown."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from jaxserve.config.settings import Config
from jaxserve.doctor import preflight
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend.admission import Admission
from jaxserve.frontend.engine_client import EngineClient
from jaxserve.frontend.inputs.grammar_compiler import GrammarCompiler
from jaxserve.frontend.inputs.served_model import ServedModel, open_model
from jaxserve.frontend.metrics import Metrics
from jaxserve.ipc.messages import Ready
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.supervisor import Supervisor
from jaxserve.threads import on_daemon_thread
from jaxserve_client.errors import UnavailableError

log = logging.getLogger("jaxserve")

State = Literal["starting", "ready", "recovering", "draining", "failed", "closed"]

ACCEPTING: tuple[State, ...] = ("ready", "recovering")  # In these states, new requests are accepted.
SERVING: tuple[State, ...] = (*ACCEPTING, "draining")  # In these, accepted requests go on.


class Lifecycle:
    """Holds the server's state, and connects the engine client to whichever engine is running."""

    def __init__(
        self,
        config: Config,
        supervisor: Supervisor,
        metrics: Metrics,
        admission: Admission,
        grammar_compiler: GrammarCompiler,
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._admission = admission
        self._grammar_compiler = grammar_compiler
        self._supervisor = supervisor
        supervisor.on_crash = self._on_crash
        self.engine_client = EngineClient(self._supervisor.send, metrics)

        self.state: State = "starting"
        self.stopping = False  # This server was told to stop. It also drains when only another host was.
        # The cause of the last crash, until a new engine is ready. It is shown without an API key.
        self.cause: str | None = None
        self.failure: EngineCrashError | None = None  # Why the state is "failed".
        self.ready: Ready  # What the newest engine reported when it had started.

        self.state_listeners: list[Callable[[State], None]] = []
        self.sending_checks: list[Callable[[], bool]] = []  # Each says whether an API is still sending a reply.
        self._host_leaving = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def require_state(self, allowed: Sequence[State]) -> None:
        if self.state not in allowed:
            raise self._unavailable(f"the server is {self.state}")

    async def start(self) -> ServedModel:
        """Opens the model and starts the first engine. If it raises StartupError, it leaves no process behind."""
        supervisor = self._supervisor
        try:
            await supervisor.spawn()
            gpus = await preflight.check_gpus(supervisor.config)
            await supervisor.admit_hosts(gpus, self._host_leaving.set)
            self._tasks.append(asyncio.create_task(self._handle_leaving_hosts()))
            model = await on_daemon_thread(partial(open_model, self._config))
            fingerprint = {}
            if self._config.nnodes > 1:
                fingerprint = await on_daemon_thread(model.fingerprint)
            ready = await supervisor.start(model.model_config, model.tensors, model.draft_tensors, fingerprint)
        except BaseException as error:
            await supervisor.stop(error if isinstance(error, StartupError) else None)
            await self.close()
            raise
        self._tasks.append(asyncio.create_task(self._run_engines()))
        self._on_engine_ready(ready)
        return model

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the open ones this long to finish, on a new engine if need be."""
        self.stopping = True
        await self._drain(seconds, self.sending_checks)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._shut_down()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run_engines(self) -> None:
        """Passes the engine's outputs to the engine client, and has the engine replaced after each crash."""
        supervisor = self._supervisor
        client = self.engine_client
        try:
            while True:
                crash = await supervisor.watch(client.on_output)
                num_explained = client.on_crash(crash, self.ready.max_num_seqs)
                ready = await supervisor.recover(crash, made_tokens=client.made_tokens, explained=num_explained)
                self._on_engine_ready(ready)
        except EngineCrashError as error:
            self.failure = error
        except Exception as error:  # With nothing to pass outputs on, every stream would wait for ever.
            log.exception("the front end failed")
            self.cause = "the front end met a fault"
            self.failure = EngineCrashError(f"{self.cause}: {error!r}", "read the traceback above")
        finally:  # This also runs when the event loop ends under an AsyncLLM that was never closed.
            await self._shut_down()

    def _on_engine_ready(self, ready: Ready) -> None:
        self.ready = ready
        self.cause = None
        phase_seconds = self._supervisor.phase_seconds
        self._metrics.on_engine_ready(ready, phase_seconds, safe_mode=self._supervisor.safe_mode)
        self.engine_client.on_new_engine(ready)
        if self.state != "draining":
            self._set_state("ready")

    def _on_crash(self, crash: EngineCrash) -> None:
        self.cause = crash.cause
        self._metrics.on_crash()
        if self.state == "ready":
            self._set_state("recovering")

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
            host_left = await self._supervisor.dismiss_leavers()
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
        for request in self.engine_client.live_requests():
            error = self._unavailable("the server shut down before the reply was complete")
            self.engine_client.fail(request, error)
        self._set_state("failed" if self.failure else "closed")
        await self._supervisor.stop(self.failure)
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
