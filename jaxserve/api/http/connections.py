"""Accepts HTTP connections up to a limit, and closes those whose clients have gone silent."""

import asyncio
import contextlib
import fcntl
import logging
import socket
import ssl
import termios
import time
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from jaxserve.api import connection_limits
from jaxserve.api.sockets import bind_all, cannot_listen
from jaxserve.api.tls import TlsSource

log = logging.getLogger("jaxserve")

_GRACE_SECONDS = 1  # A new connection has this long to send its request before it may be evicted.
_FLUSH_SECONDS = 1  # At shutdown, closed connections have this long to send their last bytes.
_RETRY_SECONDS = 0.05
_SWEEP_SECONDS = 1

OnMalformed = Callable[[Exception], web.Response]  # It answers a request that is not valid HTTP.


class _HttpConnection(web.RequestHandler):
    """aiohttp's handler of one connection, extended to record when the connection was last active."""

    def __init__(self, server: web.Server, accepted: socket.socket, on_malformed: OnMalformed) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # aiohttp accepts None, against its annotation.
            max_line_size=connection_limits.MAX_HEADER_BYTES,
            max_field_size=connection_limits.MAX_HEADER_BYTES,
        )
        self._socket = accepted
        self._on_malformed = on_malformed
        self._lost = asyncio.Event()
        self.request: web.Request | None = None  # The request that is being answered.
        self.idle_since = time.monotonic()  # When the connection opened, or its last request ended.
        self.last_active = self.idle_since  # Any bytes from the client also advance this.

    async def serve(self, tls: ssl.SSLContext | None) -> None:
        """Serves the connection until it ends. Cancelling the call aborts the connection."""
        timeout = connection_limits.HANDSHAKE_SECONDS if tls else None
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):  # A failed TLS handshake raises this.
            transport, _ = await loop.connect_accepted_socket(
                lambda: self, self._socket, ssl=tls, ssl_handshake_timeout=timeout
            )
            try:
                await self._lost.wait()
            finally:
                transport.abort()

    @property
    def is_answering(self) -> bool:
        """Whether the connection has a complete request to answer, or a reply that has not reached the client."""
        if self.request and self.request.content.is_eof():
            return True
        return self._has_unsent_bytes()

    def _has_unsent_bytes(self) -> bool:
        if self.transport is None:
            return False
        # The kernel's send queue is checked too, because with TLS asyncio does not report its whole buffer.
        with contextlib.suppress(OSError, ValueError):
            queue_size = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))  # An int, as four bytes.
            if queue_size != bytes(4):
                return True
        return self.transport.get_write_buffer_size() > 0

    def data_received(self, data: bytes) -> None:
        self.last_active = time.monotonic()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._lost.set()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Answers malformed HTTP. aiohttp would reply in plain text, and log a traceback with the client's bytes."""
        if status != 400 or not isinstance(exc, Exception):
            return super().handle_error(request, status, exc, message)
        response = self._on_malformed(exc)
        response.force_close()
        return response


@web.middleware
async def _track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Tells a connection when a request on it begins and ends."""
    connection = request.protocol
    assert isinstance(connection, _HttpConnection)
    connection.request = request
    try:
        return await handler(request)
    finally:
        connection.request = None
        connection.idle_since = time.monotonic()
        connection.last_active = connection.idle_since


class HttpListener:
    """Accepts connections on the HTTP port. At the limit, it evicts the one that has been idle longest."""

    def __init__(
        self, server: web.Server, sockets: list[socket.socket], tls: TlsSource | None, on_malformed: OnMalformed
    ):
        self._server = server
        self._sockets = sockets
        self._tls = tls
        self._on_malformed = on_malformed
        self._connections: dict[_HttpConnection, asyncio.Task[None]] = {}
        self._evictable: list[_HttpConnection] = []  # The one that has been idle longest comes last.
        self._warned = False
        self._tasks = [asyncio.create_task(self._accept(listening_socket)) for listening_socket in sockets]
        self._tasks.append(asyncio.create_task(self._close_silent_connections()))
        self.port: int = sockets[0].getsockname()[1]

    def is_answering(self) -> bool:
        return any(connection.is_answering for connection in self._connections)

    async def stop_accepting(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        for listening_socket in self._sockets:
            listening_socket.close()

    async def end_connections(self) -> None:
        """Gives closed connections a moment to send their last bytes, and then aborts them."""
        if tasks := list(self._connections.values()):
            await asyncio.wait(tasks, timeout=_FLUSH_SECONDS)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _accept(self, listening_socket: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, _ = await loop.sock_accept(listening_socket)
            except ConnectionError:
                continue
            except OSError:  # The process or the machine is out of descriptors or memory.
                await self._make_room()
                continue
            self._open(accepted)
            while len(self._connections) > connection_limits.max_http_connections():
                await self._make_room()

    def _open(self, accepted: socket.socket) -> None:
        connection = _HttpConnection(self._server, accepted, self._on_malformed)
        context = self._tls().context if self._tls else None
        task = asyncio.create_task(connection.serve(context))
        self._connections[connection] = task
        task.add_done_callback(lambda _: self._connections.pop(connection))

    async def _make_room(self) -> None:
        """Closes the connection that has been idle longest. If none is idle, new ones wait in the kernel's backlog."""
        if not self._warned:
            self._warned = True
            log.warning("%d HTTP connections are open, which is all that `ulimit -n` allows", len(self._connections))
        if not self._evictable:
            self._evictable = [connection for connection in self._connections if self._may_evict(connection)]
            self._evictable.sort(key=lambda connection: connection.idle_since, reverse=True)
        if not self._evictable:
            await asyncio.sleep(_RETRY_SECONDS)
            return
        oldest = self._evictable.pop()
        if self._may_evict(oldest):  # It may have become busy, or closed, since the list was made.
            task = self._connections[oldest]
            task.cancel()
            await asyncio.wait([task])

    def _may_evict(self, connection: _HttpConnection) -> bool:
        if connection not in self._connections:
            return False
        idle_seconds = time.monotonic() - connection.idle_since
        return idle_seconds > _GRACE_SECONDS and not connection.is_answering

    async def _close_silent_connections(self) -> None:
        """Closes connections whose clients have sent nothing for too long: idle ones, and stalled uploads."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection, task in self._connections.items():
                if now - connection.last_active <= connection_limits.IDLE_SECONDS:
                    continue
                if connection.is_answering:
                    connection.last_active = now
                else:
                    task.cancel()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops aiohttp's record of an unreadable body, which holds the client's bytes. The client already gets a 400."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, tls: TlsSource | None, on_malformed: OnMalformed
) -> AsyncIterator[HttpListener]:
    """Serves `app` until the block is left."""
    logging.getLogger("aiohttp.server").addFilter(_is_worth_logging)
    try:
        sockets = bind_all(host, port)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, "--port", error) from None
    app.middlewares.insert(0, _track_request)
    # When a client disconnects, its handler is cancelled, which aborts its request.
    runner = web.AppRunner(app, shutdown_timeout=1, handler_cancellation=True)
    await runner.setup()
    assert runner.server
    listener = HttpListener(runner.server, sockets, tls, on_malformed)
    try:
        yield listener
    finally:
        await listener.stop_accepting()
        await runner.cleanup()
        await listener.end_connections()
