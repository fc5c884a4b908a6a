"""The streams that engines work on: sends their orders, hands them reports, and carries them over to a new engine."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from jaxserve.frontend.crash_isolation import CLEARING_TOKENS, CrashIsolation
from jaxserve.frontend.metrics import Clock, Metrics
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.ipc.messages import (
    NOT_A_NUMBER,
    Abort,
    Command,
    EngineOutput,
    EngineRequest,
    Ready,
    SamplingOptions,
    UnloadLora,
)
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve_client.errors import InternalError, InvalidRequestError, JaxserveError

log = logging.getLogger("jaxserve")

# The id of a harmless request that opens a trial. An engine that dies of it would die of any, so nobody is blamed.
CONTROL = -1

_NOT_FINITE = "the model's logits were not finite; in float16, try --dtype bfloat16 or float32"


class Live(NamedTuple):
    stream: ChoiceStream
    generation: RequestStream
    clock: Clock


class EngineClient:
    def __init__(self, send: Callable[[Command], None], metrics: Metrics) -> None:
        self._send, self._metrics = send, metrics
        self.live: dict[int, Live] = {}  # Oldest first.
        self._suspects = CrashIsolation(lambda key: len(self.live[key].stream.tokens) if key in self.live else None)
        self._held: set[int] | None = set()  # Not yet given to the engine. None while it gets every stream at once.
        self._launched: set[int] = set()  # The live streams that the present engine has put in a step.
        self._awaits_control = False
        self._adapters: set[str] = set()  # That the present engine has been given.
        self._gave_vocabulary = False
        self.made_tokens = False  # By the present engine.

    def add(self, generation: RequestStream, arrived: float) -> None:
        for stream in generation.streams:
            if stream.finish_reason:  # Its client has resumed it from its last token.
                generation.on_change(stream)
                continue
            self.live[stream.id] = Live(stream, generation, Clock(arrived))
            if self._held is None:
                self._order(generation, stream)
            else:
                self._held.add(stream.id)

    def on_death(self, death: EngineCrash, slots: int) -> int:
        """Holds every stream for the next engine. If a request is found to blame, returns how many it killed."""
        self._held, self._adapters, self._gave_vocabulary = set(self.live), set(), False
        suspected = self._suspected(slots)
        self._launched = set()
        if not (culprit := self._suspects.on_death(suspected, from_outside=death.from_outside)):
            return 0
        generation = self.live[culprit.id].generation
        log.error(
            "request %s has killed %d engines, and is failed so that others can go on", generation.id, culprit.deaths
        )
        self._metrics.on_culprit()
        self.fail(
            generation, InternalError(f"this request killed {culprit.deaths} engines in a row; last, {death.cause}")
        )
        return culprit.deaths

    def on_new_engine(self, ready: Ready) -> None:
        self.made_tokens, self._awaits_control = False, self._suspects.in_trial
        if self._awaits_control:
            log.warning("requests go to this engine one at a time, in case one of them kills engines")
            self._send(
                EngineRequest(
                    CONTROL, [0], [], min(CLEARING_TOKENS, ready.max_length - 1), frozenset(), SamplingOptions()
                )
            )
        else:
            self._release()

    def abort(self, generation: RequestStream) -> None:
        """Ends those of its streams that have not ended."""
        for stream in generation.streams:
            if live := self.live.get(stream.id):
                stream.end("abort")
                generation.on_change(stream)
                self._end(live)

    def fail(self, generation: RequestStream, error: JaxserveError) -> None:
        generation.fail(error)
        for stream in generation.streams:
            if self.live.pop(stream.id, None):
                self._launched.discard(stream.id)
                self._send(Abort(stream.id))

    def on_report(self, report: EngineOutput) -> None:
        if report.launching:
            self._launched.update(filter(self.live.__contains__, report.launching))
            return
        now = time.monotonic()
        tokens = sum(map(self.live.__contains__, report.ids))
        self._metrics.on_report(report.load, tokens)
        for drafted, accepted in report.drafts:
            self._metrics.on_draft(drafted, accepted)
        self.made_tokens |= tokens > 0
        for stream_id, cached in report.started.items():
            if (live := self.live.get(stream_id)) and not live.clock.started:
                prompt = len(live.stream.prompt)  # A resumed stream's output may be in the cache too.
                self._metrics.on_start(live.clock, now, prompt, min(cached, prompt))
                live.generation.on_start(live.stream, min(cached, prompt))
        for stream_id, scores in report.prompt_scores.items():
            if live := self.live.get(stream_id):
                live.generation.on_prompt_scores(live.stream, scores)
                if any(math.isnan(score.logprob) for score in scores):
                    self.fail(live.generation, InternalError(_NOT_FINITE))
        for stream_id, reason in report.grammar_errors.items():
            if live := self.live.get(stream_id):
                problem = f"the schema or grammar could not be followed after {len(live.stream.tokens)} tokens"
                self.fail(live.generation, InvalidRequestError(f"{problem}: {reason}"))
        for place, (stream_id, token) in enumerate(zip(report.ids, report.tokens, strict=True)):
            if not (live := self.live.get(stream_id)):
                continue
            if token == NOT_A_NUMBER:
                self.fail(live.generation, InternalError(_NOT_FINITE))
                continue
            live.stream.push(token, report.scores.get(place))
            live.generation.on_change(live.stream)
            self._metrics.on_token(live.clock, now)
            if live.stream.finish_reason:
                self._end(live)
        if self._held is not None:
            self._awaits_control &= CONTROL not in report.ids or report.load.running > 0
            if not self._awaits_control:
                self._release()

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """By name: those of streams that have begun, and those of streams that wait."""
        running, waiting = set[str](), set[str]()
        for _, generation, clock in self.live.values():
            if generation.adapter:
                (running if clock.started else waiting).add(str(generation.model))
        return running, waiting

    def forget_adapters(self, but: Collection[str]) -> None:
        """Frees the engine of every other that no open stream uses."""
        if unnamed := self._adapters.difference(but):
            used = {live.generation.adapter.key for live in self.live.values() if live.generation.adapter}
            for key in unnamed - used:
                self._adapters.remove(key)
                self._send(UnloadLora(key))

    def _suspected(self, slots: int) -> list[int]:
        """The streams that were in a step. The oldest others fill the slots, as one may kill before its first step."""
        others = (key for key in self.live if key not in self._launched)
        free_slots = max(slots - len(self._launched), 0)
        return [*sorted(self._launched), *itertools.islice(others, free_slots)]

    def _order(self, generation: RequestStream, stream: ChoiceStream) -> None:
        if (adapter := generation.adapter) and adapter.key not in self._adapters:
            self._adapters.add(adapter.key)
            self._send(adapter)
        if generation.vocabulary and not self._gave_vocabulary:
            self._gave_vocabulary = True
            self._send(generation.vocabulary)
        self._send(generation.order(stream))

    def _release(self) -> None:
        """Gives the engine the next suspect, or with no trial going on, every stream that waits."""
        assert self._held is not None
        called = self._suspects.call_next()
        if self._suspects.in_trial:
            keys = [] if called is None else [called]
            self._held.difference_update(keys)
        else:
            keys, self._held = [key for key in self.live if key in self._held], None
        for stream, generation, _ in map(self.live.__getitem__, keys):
            self._order(generation, stream)

    def _end(self, live: Live) -> None:
        stream = live.stream
        del self.live[stream.id]
        self._launched.discard(stream.id)
        self._send(Abort(stream.id))  # The engine knows of every end but a stop string's, and ignores a repeat.
        self._metrics.on_end(live.clock, str(stream.finish_reason), len(stream.prompt), len(stream.tokens))
