"""Rank 0's list of the other hosts: admits them, waits for them, starts their engines, and hears of their losses."""

import asyncio
import errno
import ipaddress
import logging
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
from jaxserve.supervisor.multihost import channel as control
from jaxserve.supervisor.multihost.channel import Channel, Dismiss, Facts, LinkLost, WrongSecret
from jaxserve.supervisor.multihost.fingerprint import mismatch
from jaxserve.supervisor.multihost.ports import reserve_port

log = logging.getLogger("jaxserve")

T = TypeVar("T")

REMINDER_SECONDS = 30
_HEARING_SECONDS = 0.5  # One engine's death brings down the others. This long is left for each to say why it ended.


@dataclass
class _Member:
    channel: Channel
    instance: str
    checkpoint: Facts | None = None
    leaving: bool = False


def listen(config: Config) -> socket.socket:
    """On the one address that the others were given."""
    host, port = config.master_addr, config.master_port
    try:
        family, _, _, _, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if it has one.
        return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            fix = "another --master-port; or if this is not the first host, its own --node-rank"
            raise StartupError(f"port {port} (--master-port) is in use on {host}", fix) from None
        fix = "an address of this machine; or if this is not the first host, its own --node-rank"
        raise StartupError(f"rank 0 cannot listen on --master-addr {host}, port {port}: {error}", fix) from None


class Leader:
    def __init__(self, config: Config, facts: Facts, on_leaving: Callable[[], None]) -> None:
        self._config, self._facts, self._on_leaving = config, facts, on_leaving
        self._secret = control.cluster_secret(config)
        self._listener = listen(config)
        self._address: str = self._listener.getsockname()[0]
        self._reserved: list[socket.socket] = []  # The ports on which the present engine will listen.
        self._server: asyncio.Server | None = None
        self._members: dict[int, _Member] = {}
        self._refused: dict[int, StartupError] = {}  # The last error of each rank that has not joined since.
        self._stranger: str | None = None  # The last caller with another secret.
        self._generation, self._launched = 0, False
        self._failures: asyncio.Queue[EngineCrash | StartupFailure] = asyncio.Queue()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._attend, sock=self._listener)
        named = self._config.master_addr
        if ipaddress.ip_address(self._address).is_loopback and named not in (self._address, "localhost"):
            log.warning("--master-addr %s is %s here, which no other machine can reach", named, self._address)

    async def close(self, error: StartupError | None) -> None:
        (self._server or self._listener).close()
        self._release_ports()
        farewell = Dismiss(f"host 0 has ended: {error.problem}", error.fix) if error else Dismiss()
        await asyncio.gather(*(self._dismiss(member.channel, farewell) for member in self._members.values()))

    async def complete(self, checkpoint: Facts, *, patient: bool) -> None:
        """Waits until every host is here with this checkpoint. Unless `patient`, one that is refused is an error.

        A host that is here may take as long as its download does.
        """
        waited, last, reminded = 0.0, time.monotonic(), -float("inf")
        while True:
            for rank, member in list(self._members.items()):
                if (
                    self._members.get(rank) is member
                    and member.checkpoint
                    and (error := mismatch(checkpoint, member.checkpoint, _name(rank, member.channel)))
                ):
                    del self._members[rank]
                    await self._refuse(rank, member.channel, error)
            absent = [rank for rank in range(1, self._config.nnodes) if rank not in self._members]
            loading = [rank for rank, member in self._members.items() if not member.checkpoint]
            if not absent and not loading:
                self._refused.clear()
                return
            if absent and self._refused and not patient:
                raise next(iter(self._refused.values()))
            now = time.monotonic()
            # It adds up, so that a host which keeps coming and being refused does not keep streams waiting for ever.
            waited, last = waited + (now - last) * bool(absent), now
            if absent and waited > self._config.distributed_timeout_seconds:
                raise self._absence(absent)
            if now - reminded > REMINDER_SECONDS:
                reminded, what = now, f"to join at {self._place}" if absent else "to fetch the checkpoint"
                log.info("waiting for %s %s", _hosts(absent or loading), what)
            await asyncio.sleep(0.05)

    def launch(self, start: Start) -> Start:
        """Has the followers start their engines. Returns the same order for rank 0's."""
        self._generation, self._launched, self._failures = self._generation + 1, True, asyncio.Queue()
        self._release_ports()
        self._reserved = [reserve_port(self._address), reserve_port(self._address)]
        ports = self._reserved[0].getsockname()[1], self._reserved[1].getsockname()[1]
        passes = {rank: secrets.token_bytes(32) for rank in range(1, self._config.nnodes)}
        for rank, own in passes.items():
            if member := self._members.get(rank):
                group = HostGroup(rank, member.channel.peer, self._address, *ports, {rank: own})
                member.channel.send(control.Launch(self._generation, replace(start, group=group)))
            else:
                self._lose(rank, "closed")
        return replace(start, group=HostGroup(0, self._address, self._address, *ports, passes))

    async def beside(self, own: Coroutine[Any, Any, T], stage: Callable[[], str]) -> T | EngineCrash | StartupFailure:
        """What becomes of rank 0's engine, unless any engine fails: then the failure that caused the others."""
        mine, theirs = asyncio.create_task(own), asyncio.create_task(self._failures.get())
        try:
            await asyncio.wait([mine, theirs], return_when=asyncio.FIRST_COMPLETED)
            if mine.done() and isinstance(mine.result(), Ready) and not theirs.done():
                return mine.result()
            await asyncio.sleep(_HEARING_SECONDS)
            failures: list[Any] = [task.result() for task in (mine, theirs) if task.done()]
        finally:
            mine.cancel()
            theirs.cancel()
        failures += [self._failures.get_nowait() for _ in range(self._failures.qsize())]
        self._launched = False
        for member in self._members.values():
            member.channel.send(control.Halt())
        return _root_cause([each for each in failures if isinstance(each, EngineCrash | StartupFailure)], stage())

    async def dismiss_leavers(self) -> bool:
        """Whether there were any."""
        leavers = {rank: member for rank, member in self._members.items() if member.leaving}
        for rank in leavers:
            del self._members[rank]
            self._lose(rank, "was closed after SIGTERM there")
        await asyncio.gather(*(self._dismiss(member.channel, Dismiss()) for member in leavers.values()))
        return bool(leavers)

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One caller, from its handshake until its link ends."""
        channel, rank = Channel(reader, writer, self._config), 0
        try:
            await channel.challenge(self._secret)
            if isinstance(hello := await channel.receive(), control.Hello) and await self._admit(channel, hello):
                rank, member = hello.rank, self._members[hello.rank]
                while True:
                    self._hear(rank, member, await channel.receive())
        except WrongSecret:
            if self._stranger != channel.peer:
                log.warning("a caller from %s was turned away: its %s differs", channel.peer, SECRET_VARIABLE)
            self._stranger = channel.peer
        except LinkLost as lost:
            if rank in self._members and self._members[rank].channel is channel:
                del self._members[rank]
                self._lose(rank, str(lost))
        except asyncio.CancelledError:  # At the exit. Before Python 3.13, asyncio would log it with a traceback.
            pass
        finally:
            channel.close()

    async def _admit(self, channel: Channel, hello: control.Hello) -> bool:
        rank, name = hello.rank, _name(hello.rank, channel)
        error = mismatch(self._facts, hello.facts, name)
        while not error and (holder := self._members.get(rank)):
            if holder.instance == hello.instance:
                holder.channel.close()
            # The holder may have vanished without a word, and this may be its successor. If it is alive, it beats.
            heard = holder.channel.heard
            await asyncio.sleep(3 * control.BEAT_SECONDS)
            if self._members.get(rank) is holder and holder.channel.heard > heard + 1:
                problem = f"two hosts, {holder.channel.peer} and {channel.peer}, have --node-rank {rank}"
                error = StartupError(problem, "a rank for each")
        if error:
            await self._refuse(rank, channel, error)
            return False
        self._members[rank] = _Member(channel, hello.instance)
        self._refused.pop(rank, None)
        log.info("%s has joined", name)
        return True

    def _hear(self, rank: int, member: _Member, message: control.Message) -> None:
        match message:
            case control.Loaded():
                member.checkpoint = message.facts
            case StartupFailure():
                self._refused[rank] = StartupError(f"host {rank} cannot start: {message.problem}", message.fix)
                log.error("%s", self._refused[rank].problem)
            case control.Failed() if message.generation == self._generation:
                self._failures.put_nowait(message.outcome)
            case control.Leaving():
                log.info("host %d has had SIGTERM", rank)
                member.leaving = True
                self._on_leaving()

    def _release_ports(self) -> None:
        while self._reserved:
            self._reserved.pop().close()

    def _lose(self, rank: int, how: str) -> None:
        if self._launched:
            self._failures.put_nowait(EngineCrash("", f"lost host {rank}, whose link {how}", signatures.HOST_LOST))

    async def _refuse(self, rank: int, channel: Channel, error: StartupError) -> None:
        log.error("host %d is refused: %s", rank, error.problem)
        await self._dismiss(channel, Dismiss(error.problem, error.fix))
        self._refused[rank] = error

    async def _dismiss(self, channel: Channel, farewell: Dismiss) -> None:
        """The follower closes first. With its beats unread, a close from this end could discard these last words."""
        channel.send(farewell)
        for _ in range(50):
            if not channel.closed:
                await asyncio.sleep(0.02)
        channel.close()

    @property
    def _place(self) -> str:
        return f"{self._address} port {self._config.master_port}"

    def _absence(self, absent: list[int]) -> StartupError:
        problem = f"{_hosts(absent)} did not join at {self._place} in {self._config.distributed_timeout_seconds:g} s"
        fix = f"run the same command there with --node-rank {absent[0]}, check the firewall"
        fix += ", or raise --distributed-timeout-seconds"
        if refusal := self._refused.get(absent[0]):
            return StartupError(f"{problem}; last, {refusal.problem}", refusal.fix)
        if self._stranger:
            fix = f"the same {SECRET_VARIABLE} on every host: a caller from {self._stranger} had another"
        elif ipaddress.ip_address(self._address).is_loopback:
            fix += "; other machines cannot reach a --master-addr that is loopback"
        return StartupError(problem, fix)


def _name(rank: int, channel: Channel) -> str:
    return f"host {rank} ({channel.peer})"


def _hosts(ranks: list[int]) -> str:
    return f"host{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _root_cause(failures: list[EngineCrash | StartupFailure], stage: str) -> EngineCrash | StartupFailure:
    def remoteness(failure: EngineCrash | StartupFailure) -> int:
        if isinstance(failure, StartupFailure):
            return 0
        return (
            4
            if failure.sign == signatures.PEER_LOST
            else 3
            if failure.hung
            else 1 + (failure.sign != signatures.HOST_LOST)
        )

    first = min(failures, key=remoteness)
    if isinstance(first, StartupFailure):
        return first
    if first.sign == signatures.HOST_LOST:
        return replace(first, stage=stage)
    if first.hung and sum(isinstance(each, EngineCrash) and each.hung for each in failures) > 1:
        return replace(first, host=None)  # They wait for each other, and none can say who stopped first.
    return replace(first, host=first.host or 0)
