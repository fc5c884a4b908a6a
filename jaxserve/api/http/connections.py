"""Accepts HTTP connections up to a limit, and closes those whose clients have gone silent."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import socket
import ssl
import termios
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from jaxserve.api import connection_limits
from jaxserve.api.auth import Tls
from jaxserve.api.http.openai.errors import error_response
from jaxserve.api.sockets import cannot_listen

log = logging.getLogger("jaxserve")

_GRACE_SECONDS = 1  # A new connection has this long to send its request before a newer one may take its place.
_RETRY_SECONDS = 0.05
_SWEEP_SECONDS = 1

OnMalformed = Callable[[Exception], web.Response]


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server, accepted: socket.socket, on_malformed: OnMalformed) -> None:
        size = connection_limits.MAX_HEADER_BYTES
        loop = asyncio.get_running_loop()
        options: dict[str, Any] = {"access_log": None, "max_line_size": size, "max_field_size": size}
        super().__init__(server, loop=loop, **options)
        self._socket = accepted
        self._on_malformed = on_malformed
        self._lost = asyncio.Event()
        self.request: web.Request | None = None  # The one that is being answered.
        self.idle_since = time.monotonic()
        self.last_heard = self.idle_since

    async def serve(self, tls: ssl.SSLContext | None) -> None:
        """Returns when the connection has ended. Cancelling this ends it."""
        timeout = connection_limits.HANDSHAKE_SECONDS if tls else None
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):  # A handshake that failed.
            transport, _ = await loop.connect_accepted_socket(
                lambda: self, self._socket, ssl=tls, ssl_handshake_timeout=timeout
            )
            try:
                await self._lost.wait()
            finally:
                transport.abort()

    @property
    def is_answering(self) -> bool:
        """Whether it has a whole request to answer, or a reply that has not reached the client."""
        return bool(self.request and self.request.content.is_eof()) or self._has_unsent_bytes()

    def _has_unsent_bytes(self) -> bool:
        if self.transport is None:
            return False
        with contextlib.suppress(OSError, ValueError):  # The kernel is asked too, since TLS hides asyncio's buffer.
            if any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))):
                return True
        return self.transport.get_write_buffer_size() > 0

    def data_received(self, data: bytes) -> None:
        self.last_heard = time.monotonic()
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._lost.set()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp would answer what is not HTTP in plain text, and log a traceback with the client's bytes."""
        if status != 400 or not isinstance(exc, Exception):
            return super().handle_error(request, status, exc, message)
        response = self._on_malformed(exc)
        response.force_close()
        return response


@web.middleware
async def _track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.protocol
    assert isinstance(connection, _Connection)
    connection.request = request
    try:
        return await handler(request)
    finally:
        connection.request = None
        connection.idle_since = connection.last_heard = time.monotonic()


class Listener:
    def __init__(self, server: web.Server, sockets: list[socket.socket], tls: Tls | None, on_malformed: OnMalformed):
        self._server = server
        self._sockets = sockets
        self._tls = tls.context if tls else None
        self._on_malformed = on_malformed
        self._connections: dict[_Connection, asyncio.Task[None]] = {}
        self._evictable: list[_Connection] = []  # The one that has been idle longest comes last.
        self._warned = False
        self._tasks = [asyncio.create_task(self._accept(each)) for each in sockets]
        self._tasks.append(asyncio.create_task(self._close_silent_connections()))
        self.port: int = sockets[0].getsockname()[1]

    def is_answering(self) -> bool:
        return any(connection.is_answering for connection in self._connections)

    async def stop_accepting(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        for each in self._sockets:
            each.close()

    async def end_connections(self) -> None:
        """Those that have been closed may still be sending their last bytes."""
        if tasks := list(self._connections.values()):
            await asyncio.wait(tasks, timeout=_GRACE_SECONDS)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _accept(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, _ = await loop.sock_accept(listening)
            except ConnectionError:
                continue
            except OSError:  # The process or the machine is out of descriptors or memory.
                await self._make_room()
                continue
            self._open(accepted)
            while len(self._connections) > connection_limits.max_http_connections():
                await self._make_room()

    def _open(self, accepted: socket.socket) -> None:
        connection = _Connection(self._server, accepted, self._on_malformed)
        task = asyncio.create_task(connection.serve(self._tls))
        self._connections[connection] = task
        task.add_done_callback(lambda _: self._connections.pop(connection))

    async def _make_room(self) -> None:
        """Closes the connection that has been idle longest. With none, new ones wait in the kernel's backlog."""
        if not self._warned:
            self._warned = True
            log.warning("%d HTTP connections are open, which is all that `ulimit -n` allows", len(self._connections))
        if not self._evictable:
            self._evictable = sorted(filter(self._may_evict, self._connections), key=lambda each: -each.idle_since)
        if not self._evictable:
            await asyncio.sleep(_RETRY_SECONDS)
        elif self._may_evict(oldest := self._evictable.pop()):
            task = self._connections[oldest]
            task.cancel()
            await asyncio.wait([task])

    def _may_evict(self, connection: _Connection) -> bool:
        had_its_chance = time.monotonic() - connection.idle_since > _GRACE_SECONDS
        return connection in self._connections and had_its_chance and not connection.is_answering

    async def _close_silent_connections(self) -> None:
        """That covers idle connections and stalled uploads alike."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection, task in self._connections.items():
                if now - connection.last_heard <= connection_limits.IDLE_SECONDS:
                    continue
                if connection.is_answering:
                    connection.last_heard = now
                else:
                    task.cancel()


def _bind(host: str, port: int) -> list[socket.socket]:
    """A name such as localhost may stand for several addresses, which all get the same port."""
    sockets: list[socket.socket] = []
    failure: OSError | None = None
    for family, _, _, _, address in dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
        try:
            sockets.append(socket.create_server((address[0], port, *address[2:]), family=family, backlog=2048))
        except OSError as error:
            failure = error
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):  # Such as ::1, where IPv6 is off.
                raise
        else:
            sockets[-1].setblocking(False)
            port = sockets[-1].getsockname()[1]
    if failure and not sockets:
        raise failure
    return sockets


def _is_news(record: logging.LogRecord) -> bool:
    """A body that cannot be read gets a 400. aiohttp would also log it, with a traceback and the client's bytes."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, host: str, port: int, tls: Tls | None, on_malformed: OnMalformed = error_response
) -> AsyncIterator[Listener]:
    logging.getLogger("aiohttp.server").addFilter(_is_news)
    try:
        sockets = _bind(host, port)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, "--port", error) from None
    app.middlewares.insert(0, _track_request)
    # Cancelling its handler is how a client that disconnects stops its request.
    runner = web.AppRunner(app, shutdown_timeout=1, handler_cancellation=True)
    await runner.setup()
    assert runner.server
    listener = Listener(runner.server, sockets, tls, on_malformed)
    try:
        yield listener
    finally:
        await listener.stop_accepting()
        await runner.cleanup()
        await listener.end_connections()
