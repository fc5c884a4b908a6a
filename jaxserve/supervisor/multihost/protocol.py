"""The messages on the control channel between the leader (rank 0) and a follower (any other rank).

Hosts of different versions must get far enough to name their difference. So the names and fields of the
messages from `Proof` to `Dismiss` never change on the wire.
"""

import msgspec

from jaxserve.ipc.messages import Start, StartupFailure
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.multihost.fingerprint import Fingerprint


class Proof(msgspec.Struct, tag="_Proof"):
    """One step of the handshake, in which both hosts show that they know the cluster secret."""

    nonce: bytes
    signature: bytes = b""


class HostHeartbeat(msgspec.Struct, tag="_Beat"):
    """Both hosts send it twice a second."""


class Hello(msgspec.Struct, tag=True):
    """A follower asks to join."""

    rank: int
    instance: str  # It tells a host that reconnects from a second host with the same rank.
    fingerprint: Fingerprint = msgspec.field(name="facts")


class Dismiss(msgspec.Struct, tag=True):
    """The leader tells a follower to exit: with an error if `problem` is set, or else cleanly."""

    problem: str = ""
    fix: str = ""


class CheckpointOpened(msgspec.Struct, tag=True):
    """A follower has found or downloaded its checkpoint."""

    fingerprint: Fingerprint


class StartEngine(msgspec.Struct, tag=True):
    """The leader tells a follower to start a new engine."""

    generation: int  # It counts the sets of engines, so that a late failure of an old one is ignored.
    start: Start


class StopEngine(msgspec.Struct, tag=True):
    """The leader tells a follower to end its engine, which is useless now that another one is lost."""


class EngineFailed(msgspec.Struct, tag=True):
    """A follower's engine has crashed, or could not start."""

    generation: int
    failure: EngineCrash | StartupFailure


class Leaving(msgspec.Struct, tag=True):
    """A follower has had SIGTERM. It keeps running steps until the leader dismisses it."""


# A bare `StartupFailure` says that a follower cannot open its checkpoint.
ControlMessage = Hello | Dismiss | StartupFailure | CheckpointOpened | StartEngine | StopEngine | EngineFailed | Leaving
WireMessage = ControlMessage | Proof | HostHeartbeat

decode_wire_message = msgspec.msgpack.Decoder(WireMessage).decode
