"""The engine's end of its socket to the front end."""

import select
import socket

from jaxserve import messages
from jaxserve.messages import HEADER, FromEngine, ToEngine


class Link:
    """Raises ConnectionError once the front end has gone."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._buffer = bytearray()
        self._poll = select.poll()  # select() cannot watch the high descriptors that a busy parent hands down.
        self._poll.register(self._socket, select.POLLIN)

    def send(self, message: FromEngine) -> None:
        self._socket.sendall(messages.frame(message))

    def receive(self, *, wait: bool) -> list[ToEngine]:
        """The messages that have arrived; with `wait`, at least one."""
        received: list[ToEngine] = []
        while self._poll.poll(None if wait and not received else 0):
            if not (data := self._socket.recv(1 << 20)):
                raise ConnectionResetError("the front end closed the link")
            self._buffer += data
            while len(self._buffer) >= HEADER.size:
                end = HEADER.size + HEADER.unpack_from(self._buffer)[0]
                if len(self._buffer) < end:
                    break
                received.append(messages.decode_to_engine(self._buffer[HEADER.size : end]))
                del self._buffer[:end]
        return received
