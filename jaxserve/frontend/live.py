"""The front end's records of the requests, prompts and choices that have not finished."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxserve.frontend.metrics import ChoiceTimes
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.ipc.messages import EngineRequest

RecoveryStep = Literal[
    "engine_crashed",  # The request was on the replica when its engine's crash was diagnosed.
    "engine_replaced",  # The engine that it was waiting for is ready.
    "moved",  # It left a replica that had crashed or stalled.
]


class RecoveryEvent(NamedTuple):
    """A part of a recovery that a request lived through."""

    name: RecoveryStep
    time: float
    replica: int
    cause: str | None = None


@dataclass(eq=False, slots=True)
class LiveRequest:
    """A client's request. Its prompts may run on different replicas."""

    stream: RequestStream
    num_placed: int = 0  # How many of its choices are on a replica.
    last_replica: int = 0  # The metrics of the whole request get this one's label.
    # With several replicas, one prompt runs first, and these wait for its first token. Otherwise a request whose
    # options crash engines would reach every replica at once.
    deferred: dict["LivePrompt", None] = field(default_factory=dict)
    # These two outlast its choices, for its log line and its span.
    choice_times: list[ChoiceTimes] = field(default_factory=list)
    recovery_events: list[RecoveryEvent] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class LivePrompt:
    """One prompt, with its unfinished choices. They share its KV, so they are placed and moved together."""

    request: LiveRequest
    params: EngineRequest  # Those of its first choice.
    choices: dict[int, "LiveChoice"] = field(default_factory=dict)  # By their ids.
    replica: int | None = None  # It is None in the queue.
    arrival: int = 0  # Its request's place in the queue when it last left it.
    chunk_hashes: list[int] | None = None  # For the prefix map, once that has needed them.
    fingerprint: bytes | None = None  # It tells repeats of a prompt, once a crash has made that necessary.
    times_passed: int = 0  # How many prompts have overtaken it in the queue.
    times_rerouted: int = 0  # How often it was taken out of an engine's backlog.
    # The replicas that crashed while it may have been running, unless no request can have been the cause.
    crashed_replicas: list[int] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class LiveChoice:
    """A choice. To the engine, each choice is a request of its own."""

    stream: ChoiceStream
    prompt: LivePrompt
    times: ChoiceTimes
    # Its id in the engine that has it now, if one does. Each sending gets a new id, so that the outputs which an engine
    # had on their way when the choice left it are never taken for new ones.
    engine_id: int | None = None
    num_tokens_when_sent: int = 0
    sent_time: float = 0
