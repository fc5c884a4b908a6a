"""Serves a model over gRPC and HTTP."""

import argparse
import asyncio
import logging
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

from jaxserve.api.auth import load_tls
from jaxserve.api.grpc.server import open_grpc
from jaxserve.api.http.connections import listening
from jaxserve.api.http.health import follower_app
from jaxserve.api.http.server import open_http
from jaxserve.api.sockets import address
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config.settings import KEY_VARIABLES, Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.follower import Follower
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.lifecycle import SERVING
from jaxserve.open_files import allow_many_open_files
from jaxserve.supervisor.crash.report import write_termination_log
from jaxserve.supervisor.multihost.channel import is_loopback
from jaxserve_client.grpc_clients import DEFAULT_ADDRESS

log = logging.getLogger("jaxserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    allow_many_open_files()
    try:
        config = config_from(arguments)
        asyncio.run(_follow(config) if config.node_rank else _serve(config))
    except StartupError as error:
        write_termination_log(str(error), error.last_lines if isinstance(error, EngineCrashError) else ())
        raise
    return 0


async def _serve(config: Config) -> None:
    frontend = Frontend(config)
    drain, stop = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(
        signal.SIGTERM, lambda: (drain if frontend.state in SERVING and not frontend.stopping else stop).set()
    )
    frontend.on_state(lambda state: stop.set() if state == "failed" else None)

    async def live(http_port: int, grpc_port: int) -> None:
        log.info("starting %s, on ports %d (HTTP) and %d (gRPC)", config.model, http_port, grpc_port)
        await frontend.start()
        _welcome(config, http_port, grpc_port)
        await drain.wait()
        log.info("draining: open streams have %g s to finish", config.shutdown_timeout)
        await frontend.drain(config.shutdown_timeout)

    # The ports come first: a taken one is found at once, and probes get an answer all through a long start.
    async with (
        open_http(frontend, config.host, config.port) as http_port,
        open_grpc(frontend, config.host, config.grpc_port) as grpc_port,
    ):
        life = asyncio.create_task(live(http_port, grpc_port))
        life.add_done_callback(lambda _: stop.set())
        await stop.wait()
        life.cancel()
        await asyncio.wait([life])
        await frontend.close()
    if not life.cancelled():
        life.result()
    if frontend.failure:
        raise frontend.failure
    log.info("stopped")


async def _follow(config: Config) -> None:
    follower, loop = Follower(config), asyncio.get_running_loop()
    async with listening(follower_app(follower), config.host, config.port, load_tls(config)) as listener:
        where = address(config.host, listener.port)
        log.info("host %d of %d: /ready, /health and /live on %s", config.node_rank, config.nnodes, where)
        life = asyncio.create_task(follower.run())
        loop.add_signal_handler(signal.SIGINT, life.cancel)
        loop.add_signal_handler(signal.SIGTERM, lambda: follower.leave() or life.cancel())
        await asyncio.wait([life])
    if not life.cancelled():
        life.result()


def _welcome(config: Config, http_port: int, grpc_port: int) -> None:
    addresses = address(config.host, grpc_port), address(config.host, http_port)
    log.info("serving %s: gRPC on %s, HTTP on %s", config.model_names[0], *addresses)
    if is_loopback(config.host):
        log.info("listening on loopback only, so no other machine can connect; --host 0.0.0.0 changes that")
    elif not config.api_key:
        log.warning("anyone who can reach these ports may use the model; --api-key changes that")
    if blank := [name for name in KEY_VARIABLES if name in os.environ and not config.api_key]:
        log.warning("%s is empty, so no API key is asked for", blank[0])
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    grpc, http = address(host, grpc_port), address(host, http_port)
    ours = Path(sys.executable).with_name("jaxserve")
    chat = ["jaxserve" if shutil.which("jaxserve") == str(ours) else shlex.quote(str(ours)), "chat"]
    chat += [] if grpc == DEFAULT_ADDRESS else [f"--server {grpc}"]
    grpcurl, curl, scheme = ["grpcurl", "-plaintext"], ["curl"], "http"
    if config.ssl_certfile:
        trusted, scheme = shlex.quote(config.ssl_certfile), "https"
        chat, grpcurl, curl = [*chat, "--ca-file", trusted], ["grpcurl -cacert", trusted], ["curl --cacert", trusted]
    if config.api_key:
        header = '-H "Authorization: Bearer $KEY"'
        chat, grpcurl, curl = [*chat, '--api-key "$KEY"'], [*grpcurl, header], [*curl, header]
    request = '{"text": "Once upon a time", "sampling": {"max_tokens": 16}}'
    messages = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}'
    print(
        f"\nReady. In another terminal, try:\n"
        f'  {" ".join(chat)} "Why is the sea salty?"\n'
        f"  {' '.join(curl)} {scheme}://{http}/v1/chat/completions -d '{messages}'\n"
        f"  {' '.join(grpcurl)} -d '{request}' {grpc} jaxserve.v1.InferenceService/Generate\n",
        flush=True,
    )
