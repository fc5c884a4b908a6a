"""The engine's end of its socket to the front end."""

import select
import socket

from jaxserve import messages
from jaxserve.messages import HEADER, FromEngine, ToEngine


class LinkClosed(Exception):
    """The front end has gone."""


class Link:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._buffer = bytearray()
        self._poll = select.poll()  # select() cannot watch the high descriptors that a busy parent hands down.
        self._poll.register(self._socket, select.POLLIN)

    def send(self, message: FromEngine) -> None:
        try:
            self._socket.sendall(messages.frame(message))
        except ConnectionError:
            raise LinkClosed from None

    def receive(self, *, wait: float | None) -> list[ToEngine]:
        """The messages that have arrived. If there is none, it waits this many seconds for one, or for ever."""
        received: list[ToEngine] = []
        while self._poll.poll(0 if received else None if wait is None else 1000 * wait):
            try:
                data = self._socket.recv(1 << 20)
            except ConnectionError:
                data = b""
            if not data:
                raise LinkClosed
            self._buffer += data
            while len(self._buffer) >= HEADER.size:
                end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
                if len(self._buffer) < end:
                    break
                received.append(messages.decode_to_engine(self._buffer[HEADER.size : end]))
                del self._buffer[:end]
        return received
