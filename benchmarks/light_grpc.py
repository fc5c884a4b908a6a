"""Speaks just enough HTTP/2 to stream `Generate`.

Python's gRPC costs a client more for each message than it costs the server, so on one core it would measure itself.
"""

import asyncio
import contextlib
import itertools
import struct
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from jaxserve.bench.failures import RequestFailed
from jaxserve.bench.load import Send, Timing
from jaxserve_client.v1 import inference_pb2 as pb

# The types of frame.
DATA = 0
HEADERS = 1
RST_STREAM = 3
SETTINGS = 4
PING = 6
WINDOW_UPDATE = 8

# The flags of a frame.
END_STREAM = 1
ACK = 1
END_HEADERS = 4

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER = struct.Struct(">IBI")  # The length and the type share a word. The flags and the stream follow.
_INITIAL_WINDOW_SIZE = 4  # The id of that setting.
_WINDOW_BYTES = 2**30  # This is more than a run receives.
_MESSAGE_HEADER_BYTES = 5  # A gRPC message starts with a byte for compression, and four for its length.
_REQUEST_HEADERS = {
    ":path": "/jaxserve.v1.InferenceService/Generate",
    ":method": "POST",
    ":scheme": "http",
    ":authority": "localhost",
    "te": "trailers",
    "content-type": "application/grpc",
}
# HPACK's plainest form has each name and value as a literal, after its length.
_HEADER_BLOCK = "".join(
    f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in _REQUEST_HEADERS.items()
).encode()


def frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return _FRAME_HEADER.pack(len(body) << 8 | kind, flags, stream) + body


@dataclass
class _Call:
    timing: Timing
    unread: bytearray = field(default_factory=bytearray)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def receive(self, data: bytes, now: float) -> None:
        """Counts the tokens of each message that `data` completes."""
        unread = self.unread
        unread += data
        while True:
            end = _MESSAGE_HEADER_BYTES + int.from_bytes(unread[1:_MESSAGE_HEADER_BYTES])
            if len(unread) < end:
                return
            response = pb.GenerateResponse.FromString(bytes(unread[_MESSAGE_HEADER_BYTES:end]))
            del unread[:end]
            num_tokens = len(response.token_ids)
            if num_tokens:
                self.timing.output_tokens += num_tokens
                self.timing.arrivals.append(now)


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._unread = b""
        self._stream_ids = itertools.count(1, 2)
        self._calls: dict[int, _Call] = {}
        stream_window = frame(SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW_BYTES))
        connection_window = frame(WINDOW_UPDATE, 0, 0, _WINDOW_BYTES.to_bytes(4))
        transport.write(_PREFACE + stream_window + connection_window)

    async def send(self, prompt: list[int], output_len: int, timing: Timing) -> None:
        """Asks for this many tokens after a prompt."""
        sampling = {"max_tokens": output_len, "temperature": 0, "ignore_eos": True}
        await self.call(pb.GenerateRequest(token_ids={"ids": prompt}, sampling=sampling), timing)
        if timing.output_tokens != output_len:
            raise RequestFailed(f"the stream ended after {timing.output_tokens} tokens")

    async def call(self, request: pb.GenerateRequest, timing: Timing) -> None:
        """Makes one call, and records in `timing` when its tokens arrive."""
        body = request.SerializeToString()
        message = b"\0" + len(body).to_bytes(4) + body
        timing.output_tokens = 0
        call = _Call(timing)
        stream = next(self._stream_ids)
        self._calls[stream] = call
        headers = frame(HEADERS, END_HEADERS, stream, _HEADER_BLOCK)
        self._transport.write(headers + frame(DATA, END_STREAM, stream, message))
        await call.ended.wait()

    def data_received(self, data: bytes) -> None:
        data = self._unread + data
        now = time.perf_counter()
        offset = 0
        while offset + _FRAME_HEADER.size <= len(data):
            length_and_kind, flags, stream = _FRAME_HEADER.unpack_from(data, offset)
            length, kind = divmod(length_and_kind, 256)
            start = offset + _FRAME_HEADER.size
            end = start + length
            if end > len(data):
                break
            body = data[start:end]
            offset = end
            if kind == DATA:
                self._calls[stream].receive(body, now)
            elif kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
                self._calls[stream].ended.set()
            elif kind == SETTINGS and not flags & ACK:
                self._transport.write(frame(SETTINGS, ACK, 0))
            elif kind == PING and not flags & ACK:
                self._transport.write(frame(PING, ACK, 0, body))
        self._unread = data[offset:]


@contextlib.asynccontextmanager
async def connect(address: str) -> AsyncIterator[tuple[Connection, Send]]:
    """Connects for the length of the block. Leaving it cancels the calls that are still open."""
    host, port = address.split(":")
    transport, connection = await asyncio.get_running_loop().create_connection(Connection, host, int(port))
    try:
        yield connection, connection.send
    finally:
        transport.abort()
