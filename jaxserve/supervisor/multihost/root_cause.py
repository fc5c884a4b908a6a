"""Picks, from the failures of several hosts' engines, the one that caused the others."""

from collections.abc import Sequence

from msgspec.structs import replace

from jaxserve.ipc.messages import StartupFailure
from jaxserve.supervisor.crash import signatures
from jaxserve.supervisor.crash.report import EngineCrash

EngineFailure = EngineCrash | StartupFailure


def find_root_cause(failures: Sequence[EngineFailure], leader_phase: str) -> EngineFailure:
    """Returns the likeliest cause, with its host filled in. `leader_phase` is what rank 0's engine was doing."""
    cause = min(failures, key=_distance_from_cause)
    if isinstance(cause, StartupFailure):
        return cause
    if cause.signature == signatures.HOST_LOST:
        return replace(cause, phase=leader_phase)
    num_hung = sum(isinstance(failure, EngineCrash) and failure.hung for failure in failures)
    if cause.hung and num_hung > 1:
        return replace(cause, host=None)  # They wait for each other, and none can say which stopped first.
    return replace(cause, host=cause.host or 0)


def _distance_from_cause(failure: EngineFailure) -> int:
    """Ranks a failure. The higher the number, the likelier it is only the effect of another failure."""
    if isinstance(failure, StartupFailure):
        return 0
    if failure.signature == signatures.PEER_LOST:
        return 4
    if failure.hung:
        return 3
    if failure.signature == signatures.HOST_LOST:
        return 1
    return 2
