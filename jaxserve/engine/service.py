"""What an engine process does with the messages that it gets."""

import gc
import time

from jaxserve.checkpoint.held_files import WeightsChangedError
from jaxserve.engine.cache_repair import replace_damaged_entries
from jaxserve.engine.devices import leave_cores_to_kernels
from jaxserve.engine.link import Link
from jaxserve.engine.loop import Engine
from jaxserve.engine.peers import Finish, Launch, Peers
from jaxserve.engine.pipeline import Pipeline
from jaxserve.engine.startup import start_engine
from jaxserve.engine.trials import examine
from jaxserve.errors import StartupError
from jaxserve.messages import Adapter, Examine, Forget, Heartbeat, Order, Refusal, Rehearse, Start, ToEngine


def serve(link: Link[ToEngine]) -> None:
    gc.disable()  # Tracing makes many objects, and nearly all of them stay.
    replace_damaged_entries()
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
        leave_cores_to_kernels(first, link.send)
        peers = Peers(first.group, link.send)
        engine, ready = start_engine(first, link.send, peers, link.descriptors)
    except StartupError as error:
        link.send(Refusal(error.problem, error.fix, final=isinstance(error, WeightsChangedError)))
        return
    settle_garbage()
    link.send(ready)
    beat = min(first.config.step_timeout / 4, 1)
    if first.group and first.group.rank:
        _follow(engine.pipeline, peers, link, beat)
    else:
        _lead(engine, link, beat)


def settle_garbage() -> None:
    gc.freeze()  # Or each full collection would walk all that tracing left behind, and stall a step.
    gc.enable()


def _lead(engine: Engine, link: Link[ToEngine], beat: float) -> None:
    engine.announce = link.send
    while True:
        idle = engine.idle
        messages = link.receive(wait=beat if idle else 0)
        for message in messages:
            assert isinstance(message, Order)
            engine.take(message)
        link.send(Heartbeat() if idle and not messages else engine.turn())


def _follow(pipeline: Pipeline, peers: Peers, link: Link[ToEngine], beat: float) -> None:
    """It waits for each step as rank 0 does, although it has no use for the tokens: that is how a fault comes out."""
    last_beat = 0.0
    while True:
        for order in peers.orders(wait=beat):
            if isinstance(order, Launch):
                pipeline.launch(order.step)
            elif isinstance(order, Adapter | Forget):
                pipeline.keep(order)
            elif isinstance(order, Finish):
                pipeline.finish(order.masks)()
        if time.monotonic() - last_beat > beat / 8:
            last_beat = time.monotonic()
            link.send(Heartbeat())
