"""Streams a reply as server-sent events. Every HTTP API uses this loop, and supplies only the events."""

import time
from collections.abc import Callable, Iterable
from typing import Protocol

from aiohttp import web

from jaxserve.api.http.body import JsonObject, json_line
from jaxserve.api.http.caller import caller_of
from jaxserve.api.http.errors import ErrorInfo, describe_error
from jaxserve.frontend.frontend import TICK_SECONDS
from jaxserve.frontend.outputs.request_stream import KEEP_ALIVE, RequestStream, count_logprobs
from jaxserve.threads import off_loop_if_long
from jaxserve_client.errors import JaxserveError
from jaxserve_client.replies import Chunk

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # This stops nginx from buffering the stream.
}


class EventEncoder(Protocol):
    """Encodes one reply in the events of one API. The bytes that it returns hold whole events."""

    def opening_events(self) -> Iterable[bytes]:
        """Returns the events before the first token. They are written one at a time, since each may be large."""

    def chunk_events(self, chunk: Chunk) -> bytes:
        """Returns the events of one chunk. For a chunk with many logprobs, it is called on a thread."""

    def keep_alive_events(self) -> bytes:
        """Returns what shows a client that a stream with nothing to send is alive."""

    def closing_events(self) -> bytes:
        """Returns what ends a complete reply."""

    def error_events(self, error: ErrorInfo) -> bytes:
        """Returns what ends a reply that has failed."""


async def stream_events(request: web.Request, stream: RequestStream, encoder: EventEncoder) -> web.StreamResponse:
    """Writes the whole response. The status has been sent by the time of any error, so that becomes an event."""
    response = web.StreamResponse(headers=_HEADERS)
    await response.prepare(request)
    try:
        for event in encoder.opening_events():
            await response.write(event)
        last_write = time.monotonic()
        async for chunk in stream:
            events = b""
            if chunk is not KEEP_ALIVE:
                events = await off_loop_if_long(count_logprobs(chunk), encoder.chunk_events, chunk)
            if not events:  # Tokens may go on for long with no event, as hidden reasoning does.
                is_overdue = time.monotonic() - last_write > 2 * TICK_SECONDS
                if chunk is KEEP_ALIVE or is_overdue:
                    events = encoder.keep_alive_events()
            if events:
                await response.write(events)
                last_write = time.monotonic()
        ending = encoder.closing_events()
    except JaxserveError as error:
        caller_of(request).record.error = error
        ending = encoder.error_events(describe_error(error))
    await response.write_eof(ending)
    return response


def finished_stream(events: Iterable[bytes]) -> web.Response:
    """Returns a response whose events are all known."""
    return web.Response(body=b"".join(events), headers=_HEADERS)


def disconnector(request: web.Request) -> Callable[[], None] | None:
    """Returns the function with which the front end drops a client that has stopped reading its stream."""
    return request.transport.abort if request.transport else None


def named_event(content: JsonObject) -> bytes:
    """Returns an event that is named after the `type` of its data."""
    return b"event: " + content["type"].encode() + b"\n" + data_event(content)


def data_event(content: JsonObject) -> bytes:
    """Returns an event whose data is `content`, as JSON on one line."""
    return b"data: " + json_line(content) + b"\n\n"
