"""Writes the log lines about requests and throughput. They never hold any of a request's text."""

import asyncio
import logging
import time
from collections import Counter
from typing import Any

from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.reporting.request_record import RequestRecord

log = logging.getLogger("jaxserve")

STATS_INTERVAL_SECONDS = 5
REFUSAL_WINDOW_SECONDS = 10
REFUSAL_LINES_PER_WINDOW = 20

_LOAD_LINE = (
    "load: {prompt_tokens_per_second} prompt and {output_tokens_per_second} output tokens/s, "
    "{running} running, {waiting} waiting, KV {kv_cache_usage:.0%}, {preemptions} preempted"
)


class RequestLog:
    """Logs one line for each request. In a flood of refusals, most lines drop to the debug level and are counted."""

    def __init__(self) -> None:
        self._num_refusal_lines = 0  # In the current window.
        self._unlogged: Counter[str] = Counter()  # By status.

    def add(self, record: RequestRecord, model: str | None, trace_id: str | None) -> None:
        level = self._choose_level(record)
        if log.isEnabledFor(level):
            fields = _request_fields(record) | {"model": model, "trace_id": trace_id}
            log.log(level, "%s", _describe_request(fields), extra={"fields": fields})

    def _choose_level(self, record: RequestRecord) -> int:
        level = logging.WARNING if record.server_at_fault else logging.INFO
        if not record.error:
            return logging.DEBUG if record.is_probe else level
        if record.live or not log.isEnabledFor(level):
            return level
        if self._num_refusal_lines == 0:
            asyncio.get_running_loop().call_later(REFUSAL_WINDOW_SECONDS, self.flush)
        if self._num_refusal_lines < REFUSAL_LINES_PER_WINDOW:
            self._num_refusal_lines += 1
            return level
        self._unlogged[record.status] += 1
        return logging.DEBUG

    def flush(self) -> None:
        """Logs the counts of the refusals that got no line, and starts a new window."""
        if self._unlogged:
            counts = ", ".join(f"{count} with {status}" for status, count in self._unlogged.most_common())
            fields = {"event": "refusals", "counts": dict(self._unlogged)}
            log.warning("%d more requests were refused: %s", self._unlogged.total(), counts, extra={"fields": fields})
        self._num_refusal_lines = 0
        self._unlogged.clear()


def _request_fields(record: RequestRecord) -> dict[str, Any]:
    """An error's message is left out, because it may quote the request."""
    tokens = record.token_counts()
    timings = record.timings()
    param = getattr(record.error, "param", None)
    return {
        "event": "request",
        "request_id": record.request_id,
        "call": record.call[:128],
        "status": record.status,
        "error": type(record.error).__name__ if record.error else None,
        "param": param[:64] if param else None,
        "finish_reason": "/".join(record.finish_reasons) or None,
        "prompt_tokens": tokens.prompt,
        "cached_tokens": tokens.cached,
        "completion_tokens": tokens.completion,
        "queue_seconds": _rounded(timings.first_step),
        "first_token_seconds": _rounded(timings.first_token),
        "total_seconds": _rounded(record.seconds),
        "recoveries": record.num_recoveries,
    }


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)


def _describe_request(fields: dict[str, Any]) -> str:
    """Puts the fields in words. The id has been checked, and the client's other texts are quoted."""
    parts = ["request {request_id}: {status} for {call!a}"]
    if fields["error"]:
        parts.append("{error}")
    if fields["param"]:
        parts.append("because of {param!a}")
    if fields["prompt_tokens"]:
        parts.append("{prompt_tokens} prompt tokens ({cached_tokens} cached), {completion_tokens} generated")
    if fields["finish_reason"]:
        parts.append("{finish_reason}")
    if fields["queue_seconds"] is not None:
        parts.append("queue {queue_seconds:.3f} s")
    if fields["first_token_seconds"] is not None:
        parts.append("first token {first_token_seconds:.3f} s")
    parts.append("total {total_seconds:.3f} s")
    if fields["recoveries"]:
        parts.append("recoveries {recoveries}")
    if fields["trace_id"]:
        parts.append("trace {trace_id}")
    return ", ".join(parts).format_map(fields)


async def log_stats_forever(metrics: Metrics) -> None:
    """Logs the throughput and the scheduler's state at intervals, unless the server is idle."""
    while True:
        start_time = time.monotonic()
        prompt_tokens_before = metrics.prompt_tokens
        generated_tokens_before = metrics.generated_tokens
        await asyncio.sleep(STATS_INTERVAL_SECONDS)

        seconds = time.monotonic() - start_time
        num_prompt_tokens = metrics.prompt_tokens - prompt_tokens_before
        num_generated = metrics.generated_tokens - generated_tokens_before
        stats = metrics.stats
        if not stats.running and not num_generated:
            continue
        fields = {
            "event": "load",
            "prompt_tokens_per_second": round(num_prompt_tokens / seconds),
            "output_tokens_per_second": round(num_generated / seconds),
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_cache_usage": metrics.kv_usage,
            "preemptions": stats.preemptions,
        }
        log.info("%s", _LOAD_LINE.format_map(fields), extra={"fields": fields})
