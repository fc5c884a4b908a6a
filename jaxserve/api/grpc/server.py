"""Serves `jaxserve.v1` on a port, with the standard health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from jaxserve.api import connection_limits
from jaxserve.api.auth import Keys, load_tls
from jaxserve.api.grpc.service import SERVICE, Inference, KeyCheck
from jaxserve.api.sockets import address, cannot_listen, check_free
from jaxserve.errors import StartupError
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.lifecycle import SERVING, State
from jaxserve_client import wire
from jaxserve_client.v1 import inference_pb2_grpc

_UNTIL_CALLS_END = 1e9  # Seconds. The front end decides how long streams may take.


class _Port:
    """Listens with one gRPC server at a time.

    Clients keep a connection until the server sends GOAWAY, which gRPC does only when a server stops or a connection is
    too old. So when a drain begins, the server stops, finishing its calls. Another takes the port, to answer probes and
    to refuse new calls, and it keeps no connection for long.
    """

    def __init__(self, frontend: Frontend, host: str, port: int) -> None:
        self._frontend = frontend
        self._host = host
        self._tls = load_tls(frontend.config)
        self._keys = Keys(frontend.config.api_key)
        self._inference = Inference(frontend, self._keys)
        self._statuses = health.aio.HealthServicer()
        self._server: grpc.aio.Server | None = None
        self._stopping: dict[grpc.aio.Server, asyncio.Task[None]] = {}
        self._draining = False
        self.number = port

    async def publish(self, state: State) -> None:
        answer = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            await self._statuses.set(service, answer.SERVING if state == "ready" else answer.NOT_SERVING)
        if state in SERVING and self._draining != (state == "draining"):
            self._draining = state == "draining"
            await self._replace_server()

    async def listen(self) -> None:
        check_free(self._host, self.number, "--grpc-port")
        server = grpc.aio.server(
            interceptors=[KeyCheck(self._frontend, self._keys)] if self._frontend.config.api_key else [],
            options=_server_options(draining=self._draining),
        )
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(self._inference, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._statuses, server)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        where = address(self._host, self.number)
        try:
            if self._tls:
                credentials = grpc.ssl_server_credentials([(self._tls.key, self._tls.chain)])
                self.number = server.add_secure_port(where, credentials)
            else:
                self.number = server.add_insecure_port(where)
        except RuntimeError as error:
            raise cannot_listen(self._host, self.number, "--grpc-port", error) from None
        self._server = server
        await server.start()

    async def close(self) -> None:
        """The grace is long enough for streams that have just failed to say why."""
        servers = [*self._stopping, self._server]
        await asyncio.gather(*(server.stop(grace=1) for server in servers if server))

    async def _replace_server(self) -> None:
        old = self._server
        assert old
        self._stopping[old] = asyncio.create_task(old.stop(grace=_UNTIL_CALLS_END))
        self._stopping[old].add_done_callback(lambda _: self._stopping.pop(old))
        while True:  # The old one lets go of the port on a thread of its own.
            await asyncio.sleep(0.005)
            with contextlib.suppress(StartupError):
                return await self.listen()


def _server_options(*, draining: bool) -> list[tuple[str, int]]:
    options = [
        ("grpc.so_reuseport", 0),  # Or a second server on the same port would quietly take half of the calls.
        ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
        ("grpc.max_metadata_size", connection_limits.MAX_HEADER_BYTES),
        ("grpc.max_allowed_incoming_connections", connection_limits.max_grpc_connections()),
        ("grpc.max_connection_idle_ms", int(connection_limits.IDLE_SECONDS * 1000)),
        ("grpc.server_handshake_timeout_ms", connection_limits.HANDSHAKE_SECONDS * 1000),
        # gRPC cancels calls at random once 1000 wait for Python. The front end's own limit answers with a reason.
        ("grpc.server.max_pending_requests", 2**20),
        ("grpc.server.max_pending_requests_hard_limit", 2**20),
        # Pings find a client that has vanished without closing its connection. Clients may ping too.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
    ]
    return [*options, ("grpc.max_connection_age_ms", 250)] if draining else options


@contextlib.asynccontextmanager
async def open_grpc(frontend: Frontend, host: str, port: int) -> AsyncIterator[int]:
    """Listens until the block is left. Gives the port."""
    listener = _Port(frontend, host, port)
    states: asyncio.Queue[State] = asyncio.Queue()
    frontend.on_state(states.put_nowait)

    async def follow_state() -> None:
        while True:
            await listener.publish(await states.get())

    await listener.publish(frontend.state)
    await listener.listen()
    follower = asyncio.create_task(follow_state())
    try:
        yield listener.number
    finally:
        await asyncio.sleep(0)  # Watchers hear of the last state.
        follower.cancel()
        await listener.close()
