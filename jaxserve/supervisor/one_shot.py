"""Runs an engine process for a single job, a self-test or an ahead-of-time compile, and then ends it."""

from collections.abc import Mapping
from functools import partial

from jaxserve.ipc.messages import AotCompile, SelfTest, StartupReply
from jaxserve.supervisor.children import spawn_with_backoff
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.process import EngineProcess
from jaxserve.supervisor.progress import StartupProgress


async def run_one_shot(environment: Mapping[str, str], job: SelfTest | AotCompile) -> StartupReply | EngineCrash:
    """Returns the engine's reply to `job`, or its crash."""
    engine = await spawn_with_backoff("an engine", partial(EngineProcess.spawn, environment))
    try:
        engine.send(job)
        with StartupProgress(engine.progress.phase) as progress:
            return await engine.wait_for_startup(progress.show)
    finally:
        await engine.stop()
