"""Opens the ports of `jaxserve serve`, and runs the server until a signal or a failure ends it."""

import asyncio
import logging
import signal

from jaxserve.api.grpc.server import open_grpc
from jaxserve.api.http.server import open_follower_http, open_http
from jaxserve.api.sockets import address
from jaxserve.cli.welcome import announce_ready
from jaxserve.config.settings import Config
from jaxserve.follower import Follower
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.lifecycle import SERVING, State
from jaxserve.supervisor.replica_set import ReplicaSet

log = logging.getLogger("jaxserve")


async def serve(config: Config, replicas: ReplicaSet) -> None:
    """Runs rank 0. SIGTERM drains a server that is serving. SIGINT, or any other SIGTERM, stops it at once."""
    frontend = Frontend(config, replicas)
    drain = asyncio.Event()
    stop = asyncio.Event()

    def on_sigterm() -> None:
        if frontend.state in SERVING and not frontend.stopping:
            drain.set()
        else:
            stop.set()

    def stop_if_failed(state: State) -> None:
        if state == "failed":
            stop.set()

    async def serve_until_drained(http_port: int, grpc_port: int) -> None:
        log.info("starting %s, on ports %d (HTTP) and %d (gRPC)", config.model, http_port, grpc_port)
        await frontend.start()
        announce_ready(
            config, http_port, grpc_port, embeds=frontend.makes_embeddings, has_tokenizer=frontend.has_tokenizer
        )
        await drain.wait()
        log.info("draining: open streams have %g s to finish", config.shutdown_timeout)
        await frontend.drain(config.shutdown_timeout)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, on_sigterm)
    frontend.on_state(stop_if_failed)

    # The ports open first: one that is in use is found at once, and probes get answers all through a long start-up.
    async with (
        open_http(frontend, config.host, config.port) as http_port,
        open_grpc(frontend, config.host, config.grpc_port) as grpc_port,
    ):
        task = asyncio.create_task(serve_until_drained(http_port, grpc_port))
        task.add_done_callback(lambda _: stop.set())
        await stop.wait()
        task.cancel()
        await asyncio.wait([task])
        await frontend.close()
    await frontend.reporter.close()
    if not task.cancelled():
        task.result()  # Raises the error of a failed start-up.
    if frontend.failure:
        raise frontend.failure
    log.info("stopped")


async def follow(config: Config) -> None:
    """Runs a rank above 0, whose HTTP port answers only the health probes."""
    follower = Follower(config)
    async with open_follower_http(follower, config.host, config.port) as http_port:
        http_address = address(config.host, http_port)
        log.info("host %d of %d: /ready, /health and /live on %s", config.node_rank, config.nnodes, http_address)
        task = asyncio.create_task(follower.run())

        def on_sigterm() -> None:
            if not follower.leave():
                task.cancel()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        loop.add_signal_handler(signal.SIGTERM, on_sigterm)
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()
