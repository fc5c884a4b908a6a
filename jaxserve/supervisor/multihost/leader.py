"""Rank 0's side of a group of hosts: admits the followers, starts their engines, and hears of their failures."""

import asyncio
import ipaddress
import logging
import math
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace

from jaxserve.config.settings import SECRET_VARIABLE, Config
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import HostGroup, Ready, Start, StartupFailure
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.multihost import protocol
from jaxserve.supervisor.multihost.channel import HEARTBEAT_SECONDS, Channel, LinkLost, WrongSecret, cluster_secret
from jaxserve.supervisor.multihost.fingerprint import Fingerprint, find_mismatch
from jaxserve.supervisor.multihost.ports import listen_for_followers, reserve_port
from jaxserve.supervisor.multihost.root_cause import EngineFailure, find_root_cause

log = logging.getLogger("jaxserve")

T = TypeVar("T")

REMINDER_SECONDS = 30  # How often a host logs that it is still waiting for another.
# One engine's crash brings down the others. Each host has this long to say why its engine ended.
_FAILURE_GRACE_SECONDS = 0.5


@dataclass
class _JoinedHost:
    channel: Channel
    instance: str
    checkpoint: Fingerprint | None = None  # It is None until the host has opened its checkpoint.
    leaving: bool = False


class Leader:
    """Keeps a control channel to each follower. `on_leaving` is called when one of them gets SIGTERM."""

    def __init__(self, config: Config, fingerprint: Fingerprint, on_leaving: Callable[[], None]) -> None:
        self._config = config
        self._fingerprint = fingerprint
        self._on_leaving = on_leaving
        self._secret = cluster_secret(config)
        self._listener = listen_for_followers(config)
        self._address: str = self._listener.getsockname()[0]
        self._server: asyncio.Server | None = None

        self._followers: dict[int, _JoinedHost] = {}  # By rank.
        self._refusals: dict[int, StartupError] = {}  # The last error of each rank that has not joined since.
        self._wrong_secret_address: str | None = None  # The last caller that had another secret.

        self._generation = 0  # It counts the sets of engines that have been started.
        self._engines_started = False
        self._reserved_ports: list[socket.socket] = []  # Rank 0's current engine will listen on these.
        self._failures: asyncio.Queue[EngineFailure] = asyncio.Queue()  # Those of the followers' current engines.

    async def open(self) -> None:
        """Starts to accept followers."""
        self._server = await asyncio.start_server(self._handle_connection, sock=self._listener)
        master_addr = self._config.master_addr
        if self._on_loopback and master_addr not in (self._address, "localhost"):
            log.warning("--master-addr %s is %s here, which no other machine can reach", master_addr, self._address)

    async def close(self, error: StartupError | None) -> None:
        """Stops listening, and tells every follower to exit, with `error` if there is one."""
        if self._server:
            self._server.close()
        else:
            self._listener.close()
        self._release_ports()
        message = protocol.Dismiss()
        if error:
            message = protocol.Dismiss(f"host 0 has ended: {error.problem}", error.fix)
        dismissals = [_dismiss(follower.channel, message) for follower in self._followers.values()]
        await asyncio.gather(*dismissals)

    async def wait_for_hosts(self, checkpoint: Fingerprint, *, recovering: bool) -> None:
        """Waits until every follower has joined and has opened this checkpoint. Raises `StartupError`.

        A host that has joined may take as long as its download does. A refused host is an error at once
        in the first start, but in a recovery the leader waits for a better one.
        """
        # The time with a host absent adds up, so that one which keeps joining and being refused
        # cannot keep streams waiting for ever.
        absent_seconds = 0.0
        last_check = time.monotonic()
        last_reminder = -math.inf
        while True:
            await self._refuse_other_checkpoints(checkpoint)
            absent = [rank for rank in range(1, self._config.nnodes) if rank not in self._followers]
            loading = [rank for rank, follower in self._followers.items() if not follower.checkpoint]
            if not absent and not loading:
                self._refusals.clear()
                return

            now = time.monotonic()
            if absent:
                if self._refusals and not recovering:
                    raise next(iter(self._refusals.values()))
                absent_seconds += now - last_check
                if absent_seconds > self._config.distributed_timeout_seconds:
                    raise self._absence_error(absent)
            last_check = now

            if now - last_reminder > REMINDER_SECONDS:
                last_reminder = now
                if absent:
                    log.info("waiting for %s to join at %s", _name_hosts(absent), self._endpoint)
                else:
                    log.info("waiting for %s to fetch the checkpoint", _name_hosts(loading))
            await asyncio.sleep(0.05)

    def start_followers(self, start: Start) -> Start:
        """Has each follower start an engine, and returns the matching `Start` for rank 0's engine."""
        self._generation += 1
        self._engines_started = True
        self._failures = asyncio.Queue()
        self._release_ports()
        group = HostGroup(
            rank=0,
            own_address=self._address,
            leader_address=self._address,
            coordinator_port=self._reserve_port(),
            step_port=self._reserve_port(),
            tokens={rank: secrets.token_bytes(32) for rank in range(1, self._config.nnodes)},
        )
        for rank, token in group.tokens.items():
            follower = self._followers.get(rank)
            if not follower:
                self._on_host_lost(rank, "closed")
                continue
            follower_group = replace(group, rank=rank, own_address=follower.channel.peer_address, tokens={rank: token})
            follower_start = replace(start, group=follower_group)
            follower.channel.send(protocol.StartEngine(self._generation, follower_start))
        return replace(start, group=group)

    async def watch_hosts(self, local_work: Coroutine[Any, Any, T], get_phase: Callable[[], str]) -> T | EngineFailure:
        """Awaits `local_work`, which loads or watches rank 0's engine, and watches the followers meanwhile.

        It returns `Ready` if no engine has failed. Otherwise it stops the followers' engines, and
        returns the failure that caused the others.
        """
        local = asyncio.create_task(local_work)
        remote = asyncio.create_task(self._failures.get())
        try:
            await asyncio.wait([local, remote], return_when=asyncio.FIRST_COMPLETED)
            if local.done() and isinstance(local.result(), Ready) and not remote.done():
                return local.result()
            await asyncio.sleep(_FAILURE_GRACE_SECONDS)
            results: list[object] = [task.result() for task in (local, remote) if task.done()]
        finally:
            local.cancel()
            remote.cancel()
        failures = [result for result in results if isinstance(result, EngineFailure)]
        while not self._failures.empty():
            failures.append(self._failures.get_nowait())

        self._engines_started = False
        for follower in self._followers.values():
            follower.channel.send(protocol.StopEngine())
        return find_root_cause(failures, get_phase())

    async def dismiss_leavers(self) -> bool:
        """Lets the followers that have had SIGTERM exit, and returns whether there were any."""
        leavers = {rank: follower for rank, follower in self._followers.items() if follower.leaving}
        for rank in leavers:
            del self._followers[rank]
            self._on_host_lost(rank, "was closed after SIGTERM there")
        dismissals = [_dismiss(follower.channel, protocol.Dismiss()) for follower in leavers.values()]
        await asyncio.gather(*dismissals)
        return bool(leavers)

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serves one caller, from its handshake until its link ends."""
        channel = Channel(reader, writer, self._config)
        try:
            await channel.handshake_as_leader(self._secret)
            hello = await channel.receive()
            if isinstance(hello, protocol.Hello) and await self._admit(channel, hello):
                await self._listen_to_follower(hello.rank)
        except WrongSecret:
            if self._wrong_secret_address != channel.peer_address:
                log.warning("a caller from %s was refused: its %s differs", channel.peer_address, SECRET_VARIABLE)
            self._wrong_secret_address = channel.peer_address
        except LinkLost:
            pass  # The caller never joined.
        except asyncio.CancelledError:
            pass  # This happens at exit. Before Python 3.13, asyncio would log it with a traceback.
        finally:
            channel.close()

    async def _admit(self, channel: Channel, hello: protocol.Hello) -> bool:
        """Adds the caller to the followers or refuses it, and returns whether it was added."""
        name = _name_host(hello.rank, channel)
        error = find_mismatch(self._fingerprint, hello.fingerprint, name)
        if not error:
            error = await self._wait_for_free_rank(channel, hello)
        if error:
            await self._refuse(hello.rank, channel, error)
            return False
        self._followers[hello.rank] = _JoinedHost(channel, hello.instance)
        self._refusals.pop(hello.rank, None)
        log.info("%s has joined", name)
        return True

    async def _wait_for_free_rank(self, channel: Channel, hello: protocol.Hello) -> StartupError | None:
        """Waits until no other host holds the caller's rank. Returns an error if a live one does.

        The holder may have vanished without closing its link, and the caller may be its replacement.
        A holder that is alive keeps sending heartbeats.
        """
        while holder := self._followers.get(hello.rank):
            if holder.instance == hello.instance:
                holder.channel.close()  # The same process has reconnected.
            received_before = holder.channel.num_received
            await asyncio.sleep(3 * HEARTBEAT_SECONDS)
            is_alive = holder.channel.num_received > received_before + 1
            if is_alive and self._followers.get(hello.rank) is holder:
                addresses = f"{holder.channel.peer_address} and {channel.peer_address}"
                return StartupError(f"two hosts, {addresses}, have --node-rank {hello.rank}", "a rank for each")
        return None

    async def _listen_to_follower(self, rank: int) -> None:
        follower = self._followers[rank]
        try:
            while True:
                message = await follower.channel.receive()
                self._on_message(rank, follower, message)
        except LinkLost as lost:
            if self._followers.get(rank) is follower:
                del self._followers[rank]
                self._on_host_lost(rank, str(lost))

    def _on_message(self, rank: int, follower: _JoinedHost, message: protocol.ControlMessage) -> None:
        match message:
            case protocol.CheckpointOpened():
                follower.checkpoint = message.fingerprint
            case StartupFailure():
                error = StartupError(f"host {rank} cannot start: {message.problem}", message.fix)
                self._refusals[rank] = error
                log.error("%s", error.problem)
            case protocol.EngineFailed() if message.generation == self._generation:
                self._failures.put_nowait(message.failure)
            case protocol.Leaving():
                log.info("host %d has had SIGTERM", rank)
                follower.leaving = True
                self._on_leaving()

    def _on_host_lost(self, rank: int, link_state: str) -> None:
        if self._engines_started:
            how = f"lost host {rank}, whose link {link_state}"
            # `find_root_cause` fills in the phase.
            self._failures.put_nowait(EngineCrash(phase="", how=how, signature=signatures.HOST_LOST))

    async def _refuse_other_checkpoints(self, checkpoint: Fingerprint) -> None:
        for rank, follower in list(self._followers.items()):
            # A follower can leave while an earlier one is being refused.
            if self._followers.get(rank) is not follower or not follower.checkpoint:
                continue
            error = find_mismatch(checkpoint, follower.checkpoint, _name_host(rank, follower.channel))
            if error:
                del self._followers[rank]
                await self._refuse(rank, follower.channel, error)

    async def _refuse(self, rank: int, channel: Channel, error: StartupError) -> None:
        log.error("host %d is refused: %s", rank, error.problem)
        await _dismiss(channel, protocol.Dismiss(error.problem, error.fix))
        self._refusals[rank] = error

    def _absence_error(self, absent: list[int]) -> StartupError:
        timeout = self._config.distributed_timeout_seconds
        problem = f"{_name_hosts(absent)} did not join at {self._endpoint} in {timeout:g} s"
        refusal = self._refusals.get(absent[0])
        if refusal:
            return StartupError(f"{problem}; last, {refusal.problem}", refusal.fix)
        if self._wrong_secret_address:
            fix = f"the same {SECRET_VARIABLE} on every host: a caller from {self._wrong_secret_address} had another"
            return StartupError(problem, fix)
        fix = (
            f"run the same command there with --node-rank {absent[0]}, check the firewall, "
            "or raise --distributed-timeout-seconds"
        )
        if self._on_loopback:
            fix += "; other machines cannot reach a --master-addr that is loopback"
        return StartupError(problem, fix)

    def _reserve_port(self) -> int:
        reservation = reserve_port(self._address)
        self._reserved_ports.append(reservation)
        return reservation.getsockname()[1]

    def _release_ports(self) -> None:
        while self._reserved_ports:
            self._reserved_ports.pop().close()

    @property
    def _endpoint(self) -> str:
        return f"{self._address} port {self._config.master_port}"

    @property
    def _on_loopback(self) -> bool:
        return ipaddress.ip_address(self._address).is_loopback


async def _dismiss(channel: Channel, message: protocol.Dismiss) -> None:
    """Sends the message, and gives the follower a second to close the link first.

    If this end closed while heartbeats lay unread, TCP would reset the link and could discard the message.
    """
    channel.send(message)
    for _ in range(50):
        if channel.closed:
            break
        await asyncio.sleep(0.02)
    channel.close()


def _name_host(rank: int, channel: Channel) -> str:
    return f"host {rank} ({channel.peer_address})"


def _name_hosts(ranks: list[int]) -> str:
    noun = "hosts" if len(ranks) > 1 else "host"
    numbers = ", ".join(str(rank) for rank in ranks)
    return f"{noun} {numbers}"
