"""What an engine process does with the messages that it gets: it starts, and then runs steps until it is ended."""

import gc
import time

from jaxserve.checkpoint.held_files import WeightsChangedError
from jaxserve.engine import jax_hooks
from jaxserve.engine.core import EngineCore
from jaxserve.engine.devices.open import leave_cores_to_kernels
from jaxserve.engine.devices.self_test import run_self_test
from jaxserve.engine.kv_cache.host.commands import CopyCommands
from jaxserve.engine.kv_cache.host.copier import POLL_SECONDS, Copier
from jaxserve.engine.multihost.peers import FinishStep, LaunchStep, PeerMessage, Peers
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
    jax_hooks.check_compile_cache_entries()
    first_message = link.receive(wait=None)[0]  # Only aborts can follow it, and there is nothing to abort yet.
    try:
        if isinstance(first_message, SelfTest):
            link.send(run_self_test(first_message, link.send))
            return
        if isinstance(first_message, AotCompile):
            from jaxserve.engine.devices.aot_compile import aot_compile  # It imports Mosaic, which takes long.

            link.send(aot_compile(first_message, link.send))
            return
        assert isinstance(first_message, Start)
        start = first_message
        leave_cores_to_kernels(start, link.send)
        peers = Peers(start.group, link.send)
        engine, ready = start_engine(start, link.send, peers, link.descriptors)
    except StartupError as error:
        is_final = isinstance(error, WeightsChangedError)
        link.send(StartupFailure(error.problem, error.fix, final=is_final))
        return

    freeze_gc_heap()
    link.send(ready)
    heartbeat_seconds = min(start.config.step_timeout / 4, 1)
    if start.group and start.group.rank > 0:
        _run_as_follower(engine, peers, link, heartbeat_seconds)
    else:
        _run_busy_loop(engine, link, heartbeat_seconds)


def freeze_gc_heap() -> None:
    gc.freeze()  # Otherwise each full collection would walk all that tracing left behind, and stall a step.
    gc.enable()


def _run_busy_loop(engine: EngineCore, link: Link[ToEngine], heartbeat_seconds: float) -> None:
    """This is the busy loop of rank 0, or of the only host. Every pass sends a message, so silence means a hang."""
    engine.announce = link.send
    while True:
        was_idle = engine.idle
        commands = link.receive(wait=heartbeat_seconds if was_idle else 0)
        for command in commands:
            assert isinstance(command, Command)
            engine.handle(command)
        if was_idle and not commands:
            link.send(Heartbeat())
            if engine.scheduler.host_cache:
                engine.scheduler.host_cache.copier.trust_all()
        else:
            link.send(engine.step())


def _run_as_follower(engine: EngineCore, peers: Peers, link: Link[ToEngine], heartbeat_seconds: float) -> None:
    """A follower has no use for the tokens. It still waits for each step, because that is how a fault shows."""
    pipeline = engine.pipeline
    copier = engine.scheduler.host_cache.copier if engine.scheduler.host_cache else None
    last_heartbeat = 0.0
    while True:
        is_copying = copier is not None and copier.busy
        commands = peers.receive_commands(wait=POLL_SECONDS if is_copying else heartbeat_seconds)
        for command in commands:
            if isinstance(command, LaunchStep):
                pipeline.launch(command.step)
            elif isinstance(command, FinishStep):
                wait_for_step = pipeline.finish(command.masks)
                wait_for_step()
            elif isinstance(command, LoraAdapter | UnloadLora):
                pipeline.update_loras(command)
            if copier:
                _follow_copies(command, copier, peers)
        if copier and not commands:
            _follow_copies(None, copier, peers)
            if not is_copying:
                copier.trust_all()
        if time.monotonic() - last_heartbeat > heartbeat_seconds / 8:
            last_heartbeat = time.monotonic()
            link.send(Heartbeat())


def _follow_copies(command: PeerMessage | None, copier: Copier, peers: Peers) -> None:
    if isinstance(command, FinishStep):
        copier.finish_step()
    for answer in copier.collect():
        peers.answer(answer)
    if isinstance(command, CopyCommands):
        copier.run(command)
