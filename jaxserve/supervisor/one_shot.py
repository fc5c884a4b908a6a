"""Has an engine process answer one question, and then ends it."""

from collections.abc import Mapping
from functools import partial

from jaxserve.ipc.messages import AotCompile, SelfTest, StartupReply
from jaxserve.supervisor.children import spawn_with_backoff
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.process import EngineProcess
from jaxserve.supervisor.progress import StartupProgress


async def run_errand(environment: Mapping[str, str], question: SelfTest | AotCompile) -> StartupReply | EngineCrash:
    engine = await spawn_with_backoff("an engine", partial(EngineProcess.spawn, environment))
    try:
        engine.send(question)
        with StartupProgress(engine.progress.phase) as stages:
            return await engine.follow_start(stages.show)
    finally:
        await engine.stop()
