"""What an engine process does with the messages that it gets."""

import gc
import time

from jaxserve.checkpoint.held_files import WeightsChangedError
from jaxserve.engine.core import EngineCore
from jaxserve.engine.devices.open import leave_cores_to_kernels
from jaxserve.engine.devices.self_test import run_self_test
from jaxserve.engine.jax_hooks import replace_damaged_entries
from jaxserve.engine.multihost.peers import Finish, Launch, Peers
from jaxserve.engine.runner.pipeline import Pipeline
from jaxserve.engine.startup import start_engine
from jaxserve.errors import StartupError
from jaxserve.ipc.framing import Link
from jaxserve.ipc.messages import (
    AotCompile,
    Command,
    Heartbeat,
    LoraAdapter,
    SelfTest,
    Start,
    StartupFailure,
    ToEngine,
    UnloadLora,
)


def serve(link: Link[ToEngine]) -> None:
    gc.disable()  # Tracing makes many objects, and nearly all of them stay.
    replace_damaged_entries()
    first, *_ = link.receive(wait=None)  # Only aborts can follow it, and there is nothing yet to abort.
    try:
        if isinstance(first, SelfTest):
            link.send(run_self_test(first, link.send))
            return
        if isinstance(first, AotCompile):
            from jaxserve.engine.devices.aot_compile import aot_compile  # Imports Mosaic, which a CPU engine is spared.

            link.send(aot_compile(first, link.send))
            return
        assert isinstance(first, Start)
        leave_cores_to_kernels(first, link.send)
        peers = Peers(first.group, link.send)
        engine, ready = start_engine(first, link.send, peers, link.descriptors)
    except StartupError as error:
        link.send(StartupFailure(error.problem, error.fix, final=isinstance(error, WeightsChangedError)))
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


def _lead(engine: EngineCore, link: Link[ToEngine], beat: float) -> None:
    engine.announce = link.send
    while True:
        idle = engine.idle
        messages = link.receive(wait=beat if idle else 0)
        for message in messages:
            assert isinstance(message, Command)
            engine.take(message)
        link.send(Heartbeat() if idle and not messages else engine.step())


def _follow(pipeline: Pipeline, peers: Peers, link: Link[ToEngine], beat: float) -> None:
    """It waits for each step as rank 0 does, although it has no use for the tokens: that is how a fault comes out."""
    last_beat = 0.0
    while True:
        for order in peers.orders(wait=beat):
            if isinstance(order, Launch):
                pipeline.launch(order.step)
            elif isinstance(order, LoraAdapter | UnloadLora):
                pipeline.keep(order)
            elif isinstance(order, Finish):
                pipeline.finish(order.masks)()
        if time.monotonic() - last_beat > beat / 8:
            last_beat = time.monotonic()
            link.send(Heartbeat())
