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

from jaxserve.api.listening import address, is_loopback
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve_client.grpc_clients import DEFAULT_ADDRESS

log = logging.getLogger("jaxserve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    config = config_from(arguments)
    for name in ("VLLM_API_KEY", "JAXSERVE_API_KEY"):
        if os.environ.get(name):  # A server that was guarded must never come up open.
            raise StartupError(f"{name} is set, but jaxserve cannot check API keys", "unset it, and guard the ports")
    asyncio.run(_serve(config))
    return 0


async def _serve(config: Config) -> None:
    # Imported here, so that `jaxserve chat` and `--help` do not wait for them.
    from jaxserve.api.grpc_door import open_grpc
    from jaxserve.api.http_door import open_http
    from jaxserve.frontend.frontend import Frontend

    frontend = Frontend(config)
    drain, stop = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, lambda: (drain if frontend.state == "ready" else stop).set())
    frontend.on_state(lambda state: stop.set() if state == "failed" else None)

    async def live(http_port: int, grpc_port: int) -> None:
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
        raise EngineCrashError(frontend.failure, "start the server again; the engine's own lines, if any, are above")


def _welcome(config: Config, http_port: int, grpc_port: int) -> None:
    listening = address(config.host, grpc_port), address(config.host, http_port)
    log.info("serving %s: gRPC on %s, HTTP on %s", config.model_names[0], *listening)
    if is_loopback(config.host):
        log.info("listening on loopback only, so no other machine can connect; --host 0.0.0.0 changes that")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    grpc, http = address(host, grpc_port), address(host, http_port)
    server = "" if grpc == DEFAULT_ADDRESS else f" --server {grpc}"
    ours = Path(sys.executable).with_name("jaxserve")
    command = "jaxserve" if shutil.which("jaxserve") == str(ours) else shlex.quote(str(ours))
    request = '{"text": "Once upon a time", "sampling": {"max_tokens": 16}}'
    chat = '{"messages": [{"role": "user", "content": "Hello"}]}'
    print(
        f"\nReady. In another terminal, try:\n"
        f'  {command} chat{server} "Why is the sea salty?"\n'
        f"  grpcurl -plaintext -d '{request}' {grpc} jaxserve.v1.InferenceService/Generate\n"
        f"  curl http://{http}/v1/chat/completions -d '{chat}'\n",
        flush=True,
    )
