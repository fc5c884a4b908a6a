"""Just enough HTTP/2 to stream `Generate`. Python's gRPC costs a client more for each message than it costs the server,
so on one core it would measure itself."""

import asyncio
import contextlib
import itertools
import struct
import time
from collections.abc import AsyncIterator

from jaxserve.bench.failures import RequestFailed
from jaxserve.bench.load import Send, Timing
from jaxserve_client.v1 import inference_pb2 as pb

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
_FRAME = struct.Struct(">IBI")  # Length and kind, flags, stream.
_WINDOW = 2**30  # More than a run receives.
_FIELDS = {":method": "POST", ":scheme": "http", ":authority": "localhost", "te": "trailers"}
_FIELDS = {":path": "/jaxserve.v1.InferenceService/Generate", **_FIELDS, "content-type": "application/grpc"}
_BLOCK = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in _FIELDS.items()).encode()


def frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return _FRAME.pack(len(body) << 8 | kind, flags, stream) + body


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self._unread, self._ids = transport, b"", itertools.count(1, 2)
        self._calls: dict[int, tuple[Timing, bytearray, asyncio.Event]] = {}
        windows = frame(SETTINGS, 0, 0, struct.pack(">HI", 4, _WINDOW)) + frame(
            WINDOW_UPDATE, 0, 0, _WINDOW.to_bytes(4)
        )
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + windows)

    async def send(self, prompt: list[int], output: int, timing: Timing) -> None:
        sampling = {"max_tokens": output, "temperature": 0, "ignore_eos": True}
        body = pb.GenerateRequest(token_ids={"ids": prompt}, sampling=sampling).SerializeToString()
        stream, ended = next(self._ids), asyncio.Event()
        self._calls[stream], timing.output_tokens = (timing, bytearray(), ended), 0
        message = b"\0" + len(body).to_bytes(4) + body
        self.transport.write(frame(HEADERS, END_HEADERS, stream, _BLOCK) + frame(DATA, END_STREAM, stream, message))
        await ended.wait()
        if timing.output_tokens != output:
            raise RequestFailed(f"the stream ended after {timing.output_tokens} tokens")

    def data_received(self, data: bytes) -> None:
        data, at, now = self._unread + data, 0, time.perf_counter()
        while at + _FRAME.size <= len(data):
            word, flags, stream = _FRAME.unpack_from(data, at)
            kind, end = word & 255, at + _FRAME.size + (word >> 8)
            if end > len(data):
                break
            body, at = data[at + _FRAME.size : end], end
            if kind == DATA:
                self._read(*self._calls[stream][:2], body, now)
            elif kind == RESET or (kind == HEADERS and flags & END_STREAM):
                self._calls[stream][2].set()
            elif kind in (SETTINGS, PING) and not flags & ACK:
                self.transport.write(frame(kind, ACK, 0, body if kind == PING else b""))
        self._unread = data[at:]

    def _read(self, timing: Timing, unread: bytearray, body: bytes, now: float) -> None:
        unread += body
        while len(unread) >= (end := 5 + int.from_bytes(unread[1:5])):
            if count := len(pb.GenerateResponse.FromString(bytes(unread[5:end])).token_ids):
                timing.output_tokens += count
                timing.arrivals.append(now)
            del unread[:end]


@contextlib.asynccontextmanager
async def connect(address: str) -> AsyncIterator[tuple[None, Send]]:
    """Leaving cancels the calls that are open."""
    host, port = address.split(":")
    transport, connection = await asyncio.get_running_loop().create_connection(Connection, host, int(port))
    try:
        yield None, connection.send
    finally:
        transport.abort()
