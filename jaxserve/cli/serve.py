"""Serves a model over gRPC and HTTP."""

import argparse
import asyncio

from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config.settings import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend.reporting import log_setup
from jaxserve.open_files import allow_many_open_files
from jaxserve.supervisor.crash.report import write_termination_log
from jaxserve.supervisor.replica_set import ReplicaSet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    allow_many_open_files()
    try:
        with log_setup.holding_records():  # Reading the settings logs, and a config file may set the level or format.
            config = config_from(arguments)
            log_setup.configure_process(config.log_level, config.log_format)
        if config.node_rank == 0:
            asyncio.run(_serve(config))
        else:
            asyncio.run(_follow(config))
    except StartupError as error:
        last_lines = error.last_lines if isinstance(error, EngineCrashError) else ()
        write_termination_log(str(error), last_lines)
        raise
    return 0


async def _serve(config: Config) -> None:
    """Starts the engine before it imports the front end, so that the two processes import their libraries at once."""
    replicas = ReplicaSet(config)
    try:
        await replicas.spawn()
        from jaxserve.cli import server_loop

        await server_loop.serve(config, replicas)
    finally:
        await replicas.stop()


async def _follow(config: Config) -> None:
    from jaxserve.cli import server_loop

    await server_loop.follow(config)
