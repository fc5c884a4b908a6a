"""Has an engine process answer one question, and then ends it."""

from collections.abc import Mapping
from functools import partial

from jaxserve.messages import Answer, Examine, Rehearse
from jaxserve.supervisor.children import spawn_with_backoff
from jaxserve.supervisor.death import Death
from jaxserve.supervisor.process import EngineProcess
from jaxserve.supervisor.stages import Stages


async def run_errand(environment: Mapping[str, str], question: Examine | Rehearse) -> Answer | Death:
    engine = await spawn_with_backoff("an engine", partial(EngineProcess.spawn, environment))
    try:
        engine.send(question)
        with Stages(engine.progress.stage) as stages:
            return await engine.follow_start(stages.show)
    finally:
        await engine.stop()
