"""Plain sockets from rank 0's engine to the others. They agree on values at start-up, and then carry every step."""

import contextlib
import hmac
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from jaxserve.engine.kv_cache.host.commands import CopyCommands, ReadDone
from jaxserve.engine.scheduler.step import GrammarMasks, Step
from jaxserve.ipc.framing import Link, PeerLost
from jaxserve.ipc.messages import HostGroup, LoraAdapter, Progress, UnloadLora

T = TypeVar("T")

CONNECT_SECONDS = 300  # The supervisors are connected already, so another engine has only to import JAX.
_MAX_UNKNOWN_CONNECTIONS = 256


class LaunchStep(msgspec.Struct, tag=True):
    step: Step


class FinishStep(msgspec.Struct, tag=True):
    """Samples the oldest step in flight."""

    masks: GrammarMasks | None


class _Gathered(msgspec.Struct, tag=True):
    values: list[Any]


RelayedCommand = LaunchStep | FinishStep | CopyCommands | LoraAdapter | UnloadLora
PeerMessage = RelayedCommand | ReadDone | _Gathered
_decode = msgspec.msgpack.Decoder(PeerMessage).decode


class Peers:
    """The engines of the other hosts. With one host there are none, and the methods send nothing."""

    def __init__(self, group: HostGroup | None, notify: Callable[[Progress], None]) -> None:
        self._notify = notify
        self._is_leader = group is None or group.rank == 0
        self._links: list[Link[PeerMessage]] = []
        if group is None:
            return
        notify(Progress("connecting to the other engines", deadline=CONNECT_SECONDS))
        connections = _accept_followers(group) if self._is_leader else {0: _connect_to_leader(group)}
        for rank, connection in sorted(connections.items()):
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._links.append(Link(connection, _decode, partial(PeerLost, rank)))

    @property
    def num_hosts(self) -> int:
        """Only rank 0 knows this."""
        return 1 + len(self._links)

    def gather(self, value: T) -> list[T]:
        """Returns each host's value, by rank. No host returns before all have called this."""
        if not self._is_leader:
            [leader] = self._links
            leader.send(_Gathered([value]))
            return self._receive_values(leader)
        values = [value]
        for link in self._links:
            values += self._receive_values(link)
        self.relay(_Gathered(values))
        return values

    def wait_for_all(self) -> None:
        """Call this before a first collective, which would give up on a host that is still reading or compiling."""
        self.gather(None)

    def relay(self, message: PeerMessage) -> None:
        for link in self._links:
            link.send(message)

    def receive_commands(self, wait: float) -> list[PeerMessage]:
        [leader] = self._links
        return leader.receive(wait=wait)

    def answer(self, message: ReadDone) -> None:
        [leader] = self._links
        leader.send(message)

    def receive_answers(self) -> list[ReadDone]:
        messages = [message for link in self._links for message in link.receive(wait=0)]
        return [message for message in messages if isinstance(message, ReadDone)]

    def _receive_values(self, link: Link[PeerMessage]) -> list[Any]:
        """Waits for as long as it takes. A host that hangs is noticed by its own supervisor."""
        while not (messages := link.receive(wait=2, limit=1)):
            self._notify(Progress("waiting for the other engines"))
        [message] = messages
        assert isinstance(message, _Gathered)
        return message.values


def _accept_followers(group: HostGroup) -> dict[int, socket.socket]:
    """Each follower first sends its token, which works once. Whoever else connects is dropped, and delays nobody."""
    family = socket.AF_INET6 if ":" in group.leader_address else socket.AF_INET
    token_size = len(group.tokens[1])
    followers: dict[int, socket.socket] = {}
    unknown: dict[socket.socket, bytes] = {}  # Connections, oldest first, with as much of a token as they have sent.
    with socket.create_server((group.leader_address, group.step_port), family=family) as listener:
        while len(followers) < len(group.tokens):
            connection = _wait_for_readable([*unknown, listener])
            if connection is listener:
                if len(unknown) > _MAX_UNKNOWN_CONNECTIONS:
                    del unknown[next(iter(unknown))]
                accepted, _ = listener.accept()
                unknown[accepted] = b""
                continue

            received = b""
            with contextlib.suppress(OSError):
                received = connection.recv(token_size - len(unknown[connection]))
            unknown[connection] += received
            if received and len(unknown[connection]) < token_size:
                continue
            token = unknown.pop(connection)
            for rank, expected in group.tokens.items():
                if rank not in followers and hmac.compare_digest(token, expected):
                    followers[rank] = connection
    return followers


def _wait_for_readable(sockets: list[socket.socket]) -> socket.socket:
    with selectors.PollSelector() as selector:
        for candidate in sockets:
            selector.register(candidate, selectors.EVENT_READ, data=candidate)
        key, _ = selector.select()[0]
    readable: socket.socket = key.data
    return readable


def _connect_to_leader(group: HostGroup) -> socket.socket:
    while True:
        try:
            connection = socket.create_connection((group.leader_address, group.step_port), timeout=5)
            connection.sendall(group.tokens[group.rank])
            return connection
        except OSError:  # Rank 0's engine is not listening yet.
            time.sleep(0.05)
