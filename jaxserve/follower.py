"""What ranks above 0 run in place of a front end: it connects to rank 0, and starts and stops engines as told."""

import asyncio
import dataclasses
import logging
import math
import time
import uuid
from functools import partial

from msgspec.structs import replace

from jaxserve.config.settings import SECRET_VARIABLE, Config
from jaxserve.doctor import preflight
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.frontend.lifecycle import State
from jaxserve.ipc.messages import Ready, Start, StartupFailure
from jaxserve.supervisor.children import SpawnError
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import resolve_device
from jaxserve.supervisor.multihost import protocol
from jaxserve.supervisor.multihost.channel import Channel, LinkLost, WrongSecret, cluster_secret
from jaxserve.supervisor.multihost.fingerprint import Fingerprint, host_fingerprint
from jaxserve.supervisor.multihost.leader import REMINDER_SECONDS
from jaxserve.supervisor.process import EngineListener
from jaxserve.supervisor.progress import StartupProgress
from jaxserve.supervisor.shared_memory import SharedMemory
from jaxserve.supervisor.standby import LocalEngines
from jaxserve.supervisor.summary import log_summary
from jaxserve.supervisor.weight_files import WeightFiles
from jaxserve.threads import on_daemon_thread

log = logging.getLogger("jaxserve")

_CONNECT_TIMEOUT_SECONDS = 3


class Follower:
    """A host that runs its share of every step, and takes no requests. The leader is rank 0."""

    def __init__(self, config: Config) -> None:
        self.config = dataclasses.replace(resolve_device(config), api_key=(), lora_modules=(), lora_folder=None)
        self.cause: str | None = None  # Why this host is recovering, for the health routes.
        self._state: State = "starting"
        self._secret = cluster_secret(config)
        self._files = WeightFiles()
        self._engines = LocalEngines(self.config, 0, self._files, SharedMemory(self.config))
        self._channel: Channel | None = None
        self._engine_task: asyncio.Task[None] | None = None
        self._checkpoint: Fingerprint = {}  # It is empty until the checkpoint is open.
        self._leaving = False

    @property
    def state(self) -> State:
        return "draining" if self._leaving else self._state

    async def run(self) -> None:
        """Follows the leader until it dismisses this host. The checkpoint is opened meanwhile."""
        tasks: list[asyncio.Task[None]] = []
        try:
            await self._engines.spawn_standby()
            gpus = await preflight.check_gpus(self.config)
            following = asyncio.create_task(self._follow(host_fingerprint(self.config, gpus)))
            opening = asyncio.create_task(self._open_checkpoint())
            tasks = [following, opening]
            for next_to_end in asyncio.as_completed(tasks):
                await next_to_end  # An error of either task ends the follower.
                if following.done():
                    return following.result()
        finally:
            for task in tasks:
                task.cancel()
            if self._engine_task:
                self._engine_task.cancel()
            await self._engines.stop()
            self._files.close()

    def leave(self) -> bool:
        """Asks the leader to dismiss this host. Returns False if there is no leader to ask, or it was asked before."""
        if self._leaving or not self._channel:
            return False
        self._leaving = True
        log.info("this host keeps running steps until host 0 has finished its open streams")
        self._channel.send(protocol.Leaving())
        return True

    async def _open_checkpoint(self) -> None:
        try:
            model = await on_daemon_thread(partial(open_model, self.config))
            self._files.keep(model.tensors, model.draft_tensors)
            self._checkpoint = await on_daemon_thread(model.fingerprint)
        except StartupError as error:
            await self._tell_leader_of(error)
            raise
        if self._channel:
            self._channel.send(protocol.CheckpointOpened(self._checkpoint))

    async def _tell_leader_of(self, error: StartupError) -> None:
        """Sends the error to the leader, if that can be reached within two seconds."""
        for _ in range(20):
            if self._channel:
                self._channel.send(StartupFailure(error.problem, error.fix))
                await asyncio.sleep(0.2)  # The message must leave before this process exits.
                return
            await asyncio.sleep(0.1)

    async def _follow(self, fingerprint: Fingerprint) -> None:
        """Joins the leader and runs its commands, and joins again whenever the link is lost."""
        hello = protocol.Hello(rank=self.config.node_rank, instance=uuid.uuid4().hex, fingerprint=fingerprint)
        while not self._leaving:
            channel = await self._connect_with_retries()
            self._channel = channel
            channel.send(hello)
            if self._checkpoint:
                channel.send(protocol.CheckpointOpened(self._checkpoint))
            try:
                await self._run_commands(channel)
                return
            except LinkLost as lost:
                log.error("the link to host 0 %s", lost)
                await self._stop_engine(f"the link to host 0 {lost}")
            finally:
                self._channel = None
                channel.close()

    async def _connect_with_retries(self) -> Channel:
        host = self.config.master_addr
        port = self.config.master_port
        timeout = self.config.distributed_timeout_seconds
        start_time = time.monotonic()
        last_reminder = -math.inf
        while True:
            try:
                return await self._connect(host, port)
            except WrongSecret:
                problem = f"host 0 at {host} has another {SECRET_VARIABLE} than this host"
                raise StartupError(problem, "the same one on every host") from None
            except LinkLost as lost:
                reason = f"the link {lost}"
            except (OSError, UnicodeError) as error:
                reason = str(error) or "no answer"

            now = time.monotonic()
            if now - start_time > timeout:
                raise self._fatal_error(
                    f"host 0 did not answer at {host} port {port} in {timeout:g} s ({reason})",
                    "run the same command there with --node-rank 0, check --master-addr and the firewall, "
                    "or raise --distributed-timeout-seconds",
                )
            if now - last_reminder > REMINDER_SECONDS:
                last_reminder = now
                log.info("waiting for host 0 at %s port %d (%s)", host, port, reason)
            await asyncio.sleep(0.25)

    async def _connect(self, host: str, port: int) -> Channel:
        reader, writer = await asyncio.wait_for(asyncio.open_connection(host, port), _CONNECT_TIMEOUT_SECONDS)
        channel = Channel(reader, writer, self.config)
        try:
            await channel.handshake_as_follower(self._secret)
        except BaseException:
            channel.close()
            raise
        log.info("reached host 0 at %s port %d", channel.peer_address, port)
        return channel

    async def _run_commands(self, channel: Channel) -> None:
        """Starts and stops engines as the leader says, until it dismisses this host."""
        while True:
            command = await channel.receive()
            if isinstance(command, protocol.Dismiss):
                break
            await self._stop_engine("the engine of another host was lost")
            if isinstance(command, protocol.StartEngine):
                self._engine_task = asyncio.create_task(self._run_engine_and_report(channel, command))
        if command.problem:
            raise self._fatal_error(command.problem, command.fix)
        log.info("host 0 has dismissed this host")

    async def _stop_engine(self, cause: str) -> None:
        """Kills the engine and does not wait for it, since its exit could outlast the timeout of the link."""
        if self._engine_task:
            self._engine_task.cancel()
            await asyncio.wait([self._engine_task])
            self._engine_task = None
        if self._engines.current:
            self._engines.current.kill()
        if self._state == "ready":
            self._state = "recovering"
            self.cause = cause

    async def _run_engine_and_report(self, channel: Channel, command: protocol.StartEngine) -> None:
        """Runs one engine until it fails, and tells the leader why it did."""
        assert command.start.group
        # The addresses that this link uses are known to work from here.
        group = replace(command.start.group, own_address=channel.local_address, leader_address=channel.peer_address)
        failure = await self._run_engine(replace(command.start, group=group))

        rank = self.config.node_rank
        if isinstance(failure, EngineCrash):
            failure = replace(failure, host=rank)
            failure.report()
            self.cause = failure.cause
        else:
            failure.problem = f"on host {rank}, {failure.problem}"
        channel.send(protocol.EngineFailed(command.generation, failure))

    async def _run_engine(self, start: Start) -> EngineCrash | StartupFailure:
        try:
            engine = await self._engines.replace_current()
        except SpawnError as error:
            return StartupFailure(error.problem, error.fix)
        with StartupProgress(engine.progress.phase) as progress:
            result = await self._engines.load(start, progress.show)
        if not isinstance(result, Ready):
            assert isinstance(result, EngineCrash | StartupFailure)
            return result

        self._state = "ready"
        self.cause = None
        log_summary(result, start.config, start.model_config, engine.pid, progress.phase_seconds)
        crash = await self._engines.watch(EngineListener())
        self._state = "recovering"
        return crash

    def _fatal_error(self, problem: str, fix: str) -> StartupError:
        """Returns the error that ends this host. Once it has been ready, that is a crash, with another exit status."""
        if self._state == "starting":
            return StartupError(problem, fix)
        return EngineCrashError(problem, fix)
