"""Streams a reply as server-sent events. Every HTTP API uses this loop, and supplies only the events."""

from collections.abc import Iterable
from functools import partial
from typing import Protocol

import msgspec
from aiohttp import web

from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.errors import ErrorInfo, describe_error
from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.outputs.request_stream import KEEP_ALIVE, RequestStream, count_logprobs
from jaxserve.threads import off_loop_if_long
from jaxserve_client.errors import JaxserveError
from jaxserve_client.replies import Chunk

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # This stops nginx from buffering the stream.
}
_KEEP_ALIVE_COMMENT = b": keep-alive\n\n"
# Some clients split lines as Python's `splitlines` does, which breaks at these characters too.
_UNICODE_LINE_BREAKS = "\x85\u2028\u2029"


class EventEncoder(Protocol):
    """Encodes one reply in the events of one API. The bytes that it returns hold whole events."""

    def opening_events(self) -> Iterable[bytes]:
        """Returns the events before the first token. They are written one at a time, since each may be large."""

    def chunk_events(self, chunk: Chunk) -> bytes:
        """Returns the events of one chunk. For a chunk with many logprobs, it is called on a thread."""

    def closing_events(self) -> bytes:
        """Returns what ends a complete reply."""

    def error_events(self, error: ErrorInfo) -> bytes:
        """Returns what ends a reply that has failed."""


async def stream_events(
    request: web.Request, stream: RequestStream, encoder: EventEncoder, metrics: Metrics
) -> web.StreamResponse:
    """Writes the whole response. The status has been sent by the time of any error, so that becomes an event."""
    response = web.StreamResponse(headers=_HEADERS)
    await response.prepare(request)
    try:
        for event in encoder.opening_events():
            await response.write(event)
        async for chunk in stream:
            if chunk is KEEP_ALIVE:
                events = _KEEP_ALIVE_COMMENT
            else:
                events = await off_loop_if_long(count_logprobs(chunk), partial(encoder.chunk_events, chunk))
            await response.write(events)
        ending = encoder.closing_events()
    except JaxserveError as error:
        metrics.on_error(error)
        ending = encoder.error_events(describe_error(error))
    await response.write_eof(ending)
    return response


def data_event(content: JsonObject) -> bytes:
    """Returns an event whose data is `content`, as JSON on one line."""
    data = msgspec.json.encode(content)
    if not data.isascii():
        for character in _UNICODE_LINE_BREAKS:
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"
