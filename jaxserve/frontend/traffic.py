"""The streams that the engine works on: sends their orders, hands them its reports, and keeps count."""

import time
from collections.abc import Callable
from typing import NamedTuple

from jaxserve.frontend.generation import Generation
from jaxserve.frontend.metrics import Clock, Metrics
from jaxserve.frontend.stream import Stream
from jaxserve.messages import NOT_A_NUMBER, Abort, Add, Report
from jaxserve_client.errors import InternalError, JaxserveError


class Live(NamedTuple):
    stream: Stream
    generation: Generation
    clock: Clock


class Traffic:
    def __init__(self, send: Callable[[Add | Abort], None], metrics: Metrics) -> None:
        self._send, self._metrics = send, metrics
        self.live: dict[int, Live] = {}

    def add(self, generation: Generation, arrived: float) -> None:
        for stream in generation.streams:
            self.live[stream.id] = Live(stream, generation, Clock(arrived))
            self._send(stream.order)

    def abort(self, generation: Generation) -> None:
        """Ends those of its streams that have not ended."""
        for stream in generation.streams:
            if live := self.live.get(stream.id):
                stream.end("abort")
                generation.on_change(stream)
                self._end(live)

    def fail(self, generation: Generation, error: JaxserveError) -> None:
        generation.fail(error)
        for stream in generation.streams:
            if self.live.pop(stream.id, None):
                self._send(Abort(stream.id))

    def on_report(self, report: Report) -> None:
        now = time.monotonic()
        self._metrics.on_report(report.load, sum(map(self.live.__contains__, report.ids)))
        for stream_id, cached in report.started.items():
            if live := self.live.get(stream_id):
                self._metrics.on_start(live.clock, now, len(live.stream.prompt), cached)
                live.generation.on_start(live.stream, cached)
        for stream_id, scores in report.prompt_scores.items():
            if live := self.live.get(stream_id):
                live.generation.on_prompt_scores(live.stream, scores)
        for stream_id, token in zip(report.ids, report.tokens, strict=True):
            if not (live := self.live.get(stream_id)):
                continue
            if token == NOT_A_NUMBER:
                cause = "the model's logits were not finite; in float16, try --dtype bfloat16 or float32"
                self.fail(live.generation, InternalError(cause))
                continue
            live.stream.push(token, report.scores.get(stream_id))
            live.generation.on_change(live.stream)
            self._metrics.on_token(live.clock, now)
            if live.stream.finish_reason:
                self._end(live)

    def _end(self, live: Live) -> None:
        stream = live.stream
        del self.live[stream.id]
        self._send(Abort(stream.id))  # The engine knows of every end but a stop string's, and ignores a repeat.
        self._metrics.on_end(live.clock, str(stream.finish_reason), len(stream.prompt), len(stream.tokens))
