"""Plain sockets from rank 0's engine to the others', for what they agree on at the start and then for every step."""

import contextlib
import hmac
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from jaxserve.engine.scheduler.step import GrammarMasks, Step
from jaxserve.ipc.framing import Link, PeerLost
from jaxserve.ipc.messages import HostGroup, LoraAdapter, Progress, UnloadLora

T = TypeVar("T")

MEETING_SECONDS = 300  # The supervisors have met, so another engine has only to import JAX.


class Launch(msgspec.Struct, tag=True):
    step: Step


class Finish(msgspec.Struct, tag=True):
    """The oldest step in flight."""

    masks: GrammarMasks | None


class _Values(msgspec.Struct, tag=True):
    values: list[Any]


Replayed = Launch | Finish | LoraAdapter | UnloadLora
Command = Replayed | _Values
_decode = msgspec.msgpack.Decoder(Command).decode


class Peers:
    """With no group there are none, and all that follows does nothing."""

    def __init__(self, group: HostGroup | None, notify: Callable[[Progress], None]) -> None:
        self._tell, self._leads = notify, group is None or group.rank == 0
        self._links: list[Link[Command]] = []
        if group:
            notify(Progress("meeting the other engines", deadline=MEETING_SECONDS))
            for rank, connection in sorted(_accept(group).items()) if self._leads else [(0, _connect(group))]:
                connection.settimeout(None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._links.append(Link(connection, _decode, partial(PeerLost, rank)))

    def gather(self, value: T) -> list[T]:
        """Each host's value, by rank. No host returns before all have called."""
        if not self._leads:
            self._links[0].send(_Values([value]))
            return self._await(self._links[0])
        values = [value, *(self._await(link)[0] for link in self._links)]
        self.relay(_Values(values))
        return values

    def wait_for_all(self) -> None:
        """Comes before a first collective, which would give up on a host that is still reading or compiling."""
        self.gather(None)

    def relay(self, order: Command) -> None:
        for link in self._links:
            link.send(order)

    def orders(self, wait: float) -> list[Command]:
        return self._links[0].receive(wait=wait)

    def _await(self, link: Link[Command]) -> list[Any]:
        """For as long as it takes: a host that hangs is found by its own supervisor."""
        while not (arrived := link.receive(wait=2, limit=1)):
            self._tell(Progress("waiting for the other engines"))
        assert isinstance(arrived[0], _Values)
        return arrived[0].values


def _accept(group: HostGroup) -> dict[int, socket.socket]:
    """Each engine opens with its pass, which works once. Whoever else connects is dropped, and delays nobody."""
    family = socket.AF_INET6 if ":" in group.leader else socket.AF_INET
    joined: dict[int, socket.socket] = {}
    callers: dict[socket.socket, bytes] = {}
    size = len(group.passes[1])
    with socket.create_server((group.leader, group.step_port), family=family) as listener:
        while len(joined) < len(group.passes):
            with selectors.PollSelector() as selector:
                for each in (*callers, listener):
                    selector.register(each, selectors.EVENT_READ, each)
                ready = selector.select()[0][0].data
            if ready is listener:
                if len(callers) > 256:
                    callers.pop(next(iter(callers)))
                callers[listener.accept()[0]] = b""
                continue
            more = b""
            with contextlib.suppress(OSError):
                more = ready.recv(size - len(callers[ready]))
            callers[ready] += more
            if not more or len(callers[ready]) == size:
                shown = callers.pop(ready)
                for rank, expected in group.passes.items():
                    if rank not in joined and hmac.compare_digest(shown, expected):
                        joined[rank] = ready
    return joined


def _connect(group: HostGroup) -> socket.socket:
    while True:
        try:
            connection = socket.create_connection((group.leader, group.step_port), timeout=5)
            connection.sendall(group.passes[group.rank])
            return connection
        except OSError:  # Rank 0's engine does not listen yet.
            time.sleep(0.05)
