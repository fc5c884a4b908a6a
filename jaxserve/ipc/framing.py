"""Writes and reads the frames that carry messages between processes: a 4-byte length, then MessagePack."""

import asyncio
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

HEADER = struct.Struct("<I")
MAX_DESCRIPTORS_PER_SEND = 200  # Linux passes at most 253 in one call.
_READ_BYTES = 2**20


class LinkClosed(Exception):
    """The process at the other end has closed the link. For an engine, that process is its supervisor."""


class PeerLost(Exception):
    """The link to the engine of another host has closed."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"the engine of host {rank} has gone")


class FrameTooLarge(Exception):
    """A header announced more bytes than the reader accepts."""


def frame(message: msgspec.Struct | str) -> bytes:
    """Returns the encoded message behind its length."""
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body


async def read_frame(reader: asyncio.StreamReader, max_bytes: int | None = None) -> bytes:
    """Returns the body of the next frame. Raises `asyncio.IncompleteReadError` when the stream ends."""
    header = await reader.readexactly(HEADER.size)
    [size] = HEADER.unpack(header)
    if max_bytes is not None and size > max_bytes:
        raise FrameTooLarge
    return await reader.readexactly(size)


class BlockingReader(Generic[T]):
    """Reads messages from a pipe or a socket, in a process that has no event loop.

    `closed` makes the exception that is raised when the stream ends. `read` takes the place of `os.read`.
    """

    def __init__(
        self,
        descriptor: int,
        decode: Callable[[bytearray], T],
        closed: Callable[[], Exception] = LinkClosed,
        read: Callable[[], bytes] | None = None,
    ) -> None:
        self._decode = decode
        self._closed = closed
        self._read = read or partial(os.read, descriptor, _READ_BYTES)
        self._buffer = bytearray()
        self._messages: deque[T] = deque()
        self._poll = select.poll()  # select() cannot watch the high descriptors that a busy parent passes down.
        self._poll.register(descriptor, select.POLLIN)

    def receive(self, *, wait: float | None, limit: int | None = None) -> list[T]:
        """Returns the messages that have arrived, up to `limit` of them.

        If there is none, it waits `wait` seconds for one. With None, it waits for ever.
        """
        timeout_ms = None if wait is None else 1000 * wait
        while self._poll.poll(0 if self._messages else timeout_ms):
            try:
                data = self._read()
            except OSError:
                raise self._closed() from None
            if not data:
                raise self._closed()
            self._buffer += data
            self._decode_whole_frames()
        count = len(self._messages)
        if limit is not None:
            count = min(count, limit)
        return [self._messages.popleft() for _ in range(count)]

    def __iter__(self) -> Iterator[T]:
        """Yields each message until the stream ends."""
        try:
            while True:
                yield from self.receive(wait=None)
        except LinkClosed:
            yield from self._messages

    def _decode_whole_frames(self) -> None:
        while len(self._buffer) >= HEADER.size:
            [size] = HEADER.unpack_from(self._buffer)
            end = HEADER.size + size
            if len(self._buffer) < end:
                return
            self._messages.append(self._decode(self._buffer[HEADER.size : end]))
            del self._buffer[:end]


class Link(Generic[T]):
    """An engine's end of a socket: to its supervisor, or to the engine of another host."""

    def __init__(
        self,
        connection: socket.socket,
        decode: Callable[[bytearray], T],
        closed: Callable[[], Exception] = LinkClosed,
    ) -> None:
        self._socket = connection
        self._closed = closed
        self.descriptors: list[int] = []  # The open files that have come with messages.
        self.receive = BlockingReader(connection.fileno(), decode, closed, self._read).receive

    def send(self, message: msgspec.Struct) -> None:
        try:
            self._socket.sendall(frame(message))
        except OSError:
            raise self._closed() from None

    def _read(self) -> bytes:
        data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, MAX_DESCRIPTORS_PER_SEND)
        self.descriptors += descriptors
        return data
