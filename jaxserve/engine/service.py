"""What an engine process does with the messages that it gets."""

import gc

from jaxserve.engine.link import Link
from jaxserve.engine.startup import start_engine
from jaxserve.engine.trials import examine
from jaxserve.errors import StartupError
from jaxserve.messages import Abort, Add, Examine, Heartbeat, Refusal, Rehearse, Start


def serve(link: Link) -> None:
    gc.disable()  # Tracing makes many objects, and nearly all of them stay.
    first, *_ = link.receive(wait=None)  # Only aborts can follow it, and there is nothing yet to abort.
    try:
        if isinstance(first, Examine):
            link.send(examine(first, link.send))
            return
        if isinstance(first, Rehearse):
            from jaxserve.engine.rehearsal import rehearse  # Imports Mosaic, which a CPU engine is spared.

            link.send(rehearse(first, link.send))
            return
        assert isinstance(first, Start)
        engine, ready = start_engine(first, link.send)
    except StartupError as error:
        link.send(Refusal(error.problem, error.fix))
        return
    gc.freeze()  # Or each full collection would walk all that tracing left behind, and stall a step.
    gc.enable()
    link.send(ready)
    beat = min(first.config.step_timeout / 4, 1)
    while True:
        idle = engine.idle
        messages = link.receive(wait=beat if idle else 0)
        for message in messages:
            match message:
                case Add():
                    engine.scheduler.add(message)
                case Abort():
                    engine.scheduler.remove(message.id)
        link.send(Heartbeat() if idle and not messages else engine.turn())
