"""The engine's end of a socket: to its supervisor, or to the engine of another host."""

import select
import socket
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from jaxserve.ipc import messages
from jaxserve.ipc.messages import DESCRIPTORS_A_SEND, HEADER

T = TypeVar("T")


class LinkClosed(Exception):
    """The supervisor has gone."""


class PeerLost(Exception):
    def __init__(self, rank: int) -> None:
        super().__init__(f"the engine of host {rank} has gone")


class Link(Generic[T]):
    def __init__(
        self, connection: socket.socket, decode: Callable[[bytearray], T], closed: Callable[[], Exception] = LinkClosed
    ) -> None:
        self._socket, self._decode, self._closed = connection, decode, closed
        self.descriptors: list[int] = []  # Of the open files that have come with messages.
        self._buffer = bytearray()
        self._arrived: deque[T] = deque()
        self._poll = select.poll()  # select() cannot watch the high descriptors that a busy parent hands down.
        self._poll.register(self._socket, select.POLLIN)

    def send(self, message: msgspec.Struct) -> None:
        try:
            self._socket.sendall(messages.frame(message))
        except OSError:
            raise self._closed() from None

    def receive(self, *, wait: float | None, most: int | None = None) -> list[T]:
        """The messages that have arrived. If there is none, it waits this many seconds for one, or for ever."""
        while self._poll.poll(0 if self._arrived else None if wait is None else 1000 * wait):
            try:
                data, descriptors, _, _ = socket.recv_fds(self._socket, 1 << 20, DESCRIPTORS_A_SEND)
            except OSError:
                raise self._closed() from None
            self.descriptors += descriptors
            if not data:
                raise self._closed()
            self._buffer += data
            while len(self._buffer) >= HEADER.size:
                end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
                if len(self._buffer) < end:
                    break
                self._arrived.append(self._decode(self._buffer[HEADER.size : end]))
                del self._buffer[:end]
        return [self._arrived.popleft() for _ in range(min(len(self._arrived), most or len(self._arrived)))]
