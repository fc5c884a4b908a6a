"""What a host other than rank 0 runs in place of a front end: it calls rank 0, and keeps an engine as it is told."""

import asyncio
import contextlib
import dataclasses
import logging
import time
import uuid
from functools import partial

from msgspec.structs import replace

from jaxserve.config.settings import SECRET_VARIABLE, Config
from jaxserve.doctor import preflight
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.frontend.lifecycle import State
from jaxserve.ipc.messages import Ready, StartupFailure
from jaxserve.supervisor.children import SpawnError
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import engine_environment, resolve_device
from jaxserve.supervisor.multihost import channel as control
from jaxserve.supervisor.multihost.channel import Channel, Facts, LinkLost, WrongSecret
from jaxserve.supervisor.multihost.fingerprint import host_facts
from jaxserve.supervisor.multihost.leader import REMINDER_SECONDS
from jaxserve.supervisor.progress import StartupProgress
from jaxserve.supervisor.standby import Engines
from jaxserve.supervisor.supervisor import log_summary
from jaxserve.threads import on_daemon_thread

log = logging.getLogger("jaxserve")


class Follower:
    def __init__(self, config: Config) -> None:
        self.config = dataclasses.replace(resolve_device(config), api_key=(), lora_modules=(), lora_folder=None)
        self.cause: str | None = None
        self._state: State = "starting"
        self._secret = control.cluster_secret(config)
        self._engines = Engines(engine_environment(self.config))
        self._channel: Channel | None = None
        self._engine_life: asyncio.Task[None] | None = None
        self._checkpoint = Facts()
        self._leaving = False

    @property
    def state(self) -> State:
        return "draining" if self._leaving else self._state

    async def run(self) -> None:
        """Returns when rank 0 dismisses this host."""
        tasks: list[asyncio.Task[None]] = []
        try:
            await self._engines.spawn()
            facts = host_facts(self.config, await preflight.insist(self.config))
            tasks = [asyncio.create_task(self._follow(facts)), asyncio.create_task(self._open_checkpoint())]
            for ended in asyncio.as_completed(tasks):
                await ended
                if tasks[0].done():
                    return tasks[0].result()
        finally:
            for task in (*tasks, *filter(None, [self._engine_life])):
                task.cancel()
            await self._engines.stop()

    def leave(self) -> bool:
        """Asks to be dismissed. False if there is nobody to ask, or it has asked before."""
        if self._leaving or not self._channel:
            return False
        self._leaving = True
        log.info("this host keeps running steps until host 0 has finished its open streams")
        self._channel.send(control.Leaving())
        return True

    async def _open_checkpoint(self) -> None:
        try:
            model = await on_daemon_thread(partial(open_model, self.config))
            self._engines.files = model.tensors.files if model.tensors else None
            self._checkpoint = await on_daemon_thread(model.fingerprint)
        except StartupError as error:
            for _ in range(20):  # Rank 0 should hear the cause too, if it can be reached within a moment.
                if self._channel:
                    self._channel.send(StartupFailure(error.problem, error.fix))
                    await asyncio.sleep(0.2)
                    break
                await asyncio.sleep(0.1)
            raise
        if self._channel:
            self._channel.send(control.Loaded(self._checkpoint))

    async def _follow(self, facts: Facts) -> None:
        hello = control.Hello(self.config.node_rank, uuid.uuid4().hex, facts)
        while not self._leaving:
            self._channel = channel = await self._call()
            channel.send(hello)
            if self._checkpoint:
                channel.send(control.Loaded(self._checkpoint))
            try:
                return await self._obey(channel)
            except LinkLost as lost:
                log.error("the link to host 0 %s", lost)
                await self._halt(f"the link to host 0 {lost}")
            finally:
                self._channel = None
                channel.close()

    async def _call(self) -> Channel:
        host, port, patience = self.config.master_addr, self.config.master_port, self.config.distributed_timeout_seconds
        began, reminded = time.monotonic(), -float("inf")
        while True:
            try:
                channel = Channel(*await asyncio.wait_for(asyncio.open_connection(host, port), 3), self.config)
                with contextlib.ExitStack() as failure:
                    failure.callback(channel.close)
                    await channel.answer(self._secret)
                    failure.pop_all()
                log.info("reached host 0 at %s port %d", channel.peer, port)
                return channel
            except WrongSecret:
                problem = f"host 0 at {host} has another {SECRET_VARIABLE} than this host"
                raise StartupError(problem, "the same one on every host") from None
            except (OSError, UnicodeError, LinkLost) as error:
                why = f"the link {error}" if isinstance(error, LinkLost) else str(error) or "no answer"
            if time.monotonic() - began > patience:
                problem = f"host 0 did not answer at {host} port {port} in {patience:g} s ({why})"
                fix = "run the same command there with --node-rank 0, check --master-addr and the firewall"
                kind = StartupError if self._state == "starting" else EngineCrashError
                raise kind(problem, f"{fix}, or raise --distributed-timeout-seconds")
            if time.monotonic() - reminded > REMINDER_SECONDS:
                reminded = time.monotonic()
                log.info("waiting for host 0 at %s port %d (%s)", host, port, why)
            await asyncio.sleep(0.25)

    async def _obey(self, channel: Channel) -> None:
        while not isinstance(order := await channel.receive(), control.Dismiss):
            await self._halt("the engine of another host was lost")
            if isinstance(order, control.Launch):
                self._engine_life = asyncio.create_task(self._keep_engine(channel, order))
        if order.problem:
            raise (StartupError if self._state == "starting" else EngineCrashError)(order.problem, order.fix)
        log.info("host 0 has dismissed this host")

    async def _halt(self, cause: str) -> None:
        """Does not wait for the engine to go, which could take longer than the link may go unread."""
        if self._engine_life:
            self._engine_life.cancel()
            await asyncio.wait([self._engine_life])
            self._engine_life = None
        if self._engines.current:
            self._engines.current.kill()
        if self._state == "ready":
            self._state, self.cause = "recovering", cause

    async def _keep_engine(self, channel: Channel, order: control.Launch) -> None:
        rank, start = self.config.node_rank, order.start
        assert start.group
        try:
            engine = await self._engines.next()
        except SpawnError as error:
            refusal = StartupFailure(f"on host {rank}, {error.problem}", error.fix)
            return channel.send(control.Failed(order.generation, refusal))
        group = replace(start.group, own=channel.own, leader=channel.peer)
        with StartupProgress(engine.progress.phase) as stages:
            outcome = await self._engines.load(replace(start, group=group), stages.show)
        if isinstance(outcome, Ready):
            self._state, self.cause = "ready", None
            log_summary(outcome, start.config, engine.pid, stages.seconds)
            outcome = await self._engines.watch(lambda _: None, self.config.step_timeout)
            self._state = "recovering"
        if isinstance(outcome, EngineCrash):
            outcome = replace(outcome, host=rank)
            outcome.report()
            self.cause = outcome.cause
        else:
            assert isinstance(outcome, StartupFailure)
            outcome.problem = f"on host {rank}, {outcome.problem}"
        channel.send(control.Failed(order.generation, outcome))
