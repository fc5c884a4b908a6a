"""Serves `jaxserve.v1` on a port, with the standard health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve.api import connection_limits
from jaxserve.api.auth import ApiKeys
from jaxserve.api.grpc.service import SERVICE_NAME, ApiKeyInterceptor, InferenceService
from jaxserve.api.sockets import address, cannot_listen, check_free
from jaxserve.api.tls import TlsSource, load_tls
from jaxserve.errors import StartupError
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.lifecycle import SERVING, State
from jaxserve_client import wire
from jaxserve_client.v1 import inference_pb2_grpc

_UNLIMITED_GRACE_SECONDS = 1e9  # The front end, not gRPC, decides how long open streams may take.
_CLOSING_GRACE_SECONDS = 1  # This is long enough for streams that have just failed to send their status.
_REBIND_SECONDS = 0.005


class _GrpcListener:
    """Listens on the gRPC port, with one gRPC server at a time.

    Clients keep a connection until the server sends GOAWAY, which gRPC does only when a server stops or a connection is
    too old. So when a drain begins, the server stops gracefully and finishes its calls. A second server takes the port
    to answer health checks and refuse new calls, and it keeps connections only briefly.
    """

    def __init__(self, frontend: Frontend, host: str, port: int) -> None:
        self.port = port
        self._frontend = frontend
        self._host = host
        self._tls = load_tls(frontend.config)
        self._keys = ApiKeys(frontend.config.api_key)
        self._inference = InferenceService(frontend, self._keys)
        self._health = health.aio.HealthServicer()
        self._server: grpc.aio.Server | None = None
        self._old_servers: dict[grpc.aio.Server, asyncio.Task[None]] = {}  # These are still finishing their calls.
        self._draining = False

    async def on_state(self, state: State) -> None:
        """Updates the health service, and replaces the server when a drain begins or ends."""
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if state == "ready" else statuses.NOT_SERVING
        for service in ("", SERVICE_NAME):
            await self._health.set(service, status)
        draining = state == "draining"
        if state in SERVING and draining != self._draining:
            self._draining = draining
            await self._replace_server()

    async def listen(self) -> None:
        check_free(self._host, self.port, "--grpc-port")
        interceptors = []
        if self._frontend.config.api_key:
            interceptors.append(ApiKeyInterceptor(self._frontend, self._keys))
        server = grpc.aio.server(interceptors=interceptors, options=_server_options(draining=self._draining))
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self._inference, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        bind_address = address(self._host, self.port)
        try:
            if self._tls:
                self.port = server.add_secure_port(bind_address, _credentials(self._tls))
            else:
                self.port = server.add_insecure_port(bind_address)
        except RuntimeError as error:
            raise cannot_listen(self._host, self.port, "--grpc-port", error) from None
        self._server = server
        await server.start()

    async def close(self) -> None:
        servers = list(self._old_servers)
        if self._server:
            servers.append(self._server)
        await asyncio.gather(*(server.stop(grace=_CLOSING_GRACE_SECONDS) for server in servers))

    async def _replace_server(self) -> None:
        old_server = self._server
        assert old_server
        stopping = asyncio.create_task(old_server.stop(grace=_UNLIMITED_GRACE_SECONDS))
        self._old_servers[old_server] = stopping
        stopping.add_done_callback(lambda _: self._old_servers.pop(old_server))
        while True:  # The old server releases the port on another thread, so binding may take several tries.
            await asyncio.sleep(_REBIND_SECONDS)
            with contextlib.suppress(StartupError):
                await self.listen()
                return


def _credentials(source: TlsSource) -> grpc.ServerCredentials:
    """gRPC calls `fetch_new` before each handshake, and keeps its certificate if that returns None."""
    in_use = source()

    def fetch_new() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        tls = source()
        if tls is in_use:
            return None
        in_use = tls
        return grpc.ssl_server_certificate_configuration([(tls.key, tls.chain)])

    first = grpc.ssl_server_certificate_configuration([(in_use.key, in_use.chain)])
    return grpc.dynamic_ssl_server_credentials(first, fetch_new)  # type: ignore[arg-type]  # Its stub lacks None.


def _server_options(*, draining: bool) -> list[tuple[str, int]]:
    options = [
        ("grpc.so_reuseport", 0),  # With reuse, a second server on this port would silently take half of the calls.
        ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
        ("grpc.max_metadata_size", connection_limits.MAX_HEADER_BYTES),
        ("grpc.max_allowed_incoming_connections", connection_limits.max_grpc_connections()),
        ("grpc.max_connection_idle_ms", int(connection_limits.IDLE_SECONDS * 1000)),
        ("grpc.server_handshake_timeout_ms", connection_limits.HANDSHAKE_SECONDS * 1000),
        # gRPC cancels calls at random once 1000 are waiting for Python. The front end's own limit gives a reason.
        ("grpc.server.max_pending_requests", 2**20),
        ("grpc.server.max_pending_requests_hard_limit", 2**20),
        ("grpc.server_max_unrequested_time_in_server", 3600),  # It also cancels a call that has waited for 30 s.
        # Pings detect a client that has vanished without closing its connection. Clients may ping too.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
    if draining:
        options.append(("grpc.max_connection_age_ms", 250))
    return options


@contextlib.asynccontextmanager
async def open_grpc(frontend: Frontend, host: str, port: int) -> AsyncIterator[int]:
    """Serves gRPC until the block is left, and yields the port that was bound."""
    listener = _GrpcListener(frontend, host, port)
    states: asyncio.Queue[State] = asyncio.Queue()
    frontend.on_state(states.put_nowait)

    async def follow_state() -> None:
        while True:
            state = await states.get()
            await listener.on_state(state)

    await listener.on_state(frontend.state)
    await listener.listen()
    state_task = asyncio.create_task(follow_state())
    try:
        yield listener.port
    finally:
        await asyncio.sleep(0)  # This lets clients that watch the health service see the last state.
        state_task.cancel()
        await listener.close()
