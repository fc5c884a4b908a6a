"""Writes the log lines about requests and throughput. They never hold any of a request's text."""

import asyncio
import logging
import time
from collections import Counter

from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.outputs.request_stream import RequestStream

log = logging.getLogger("jaxserve")

STATS_INTERVAL_SECONDS = 5
REFUSAL_WINDOW_SECONDS = 10
REFUSAL_LINES_PER_WINDOW = 20


def log_request(request: RequestStream, seconds: float) -> None:
    """Logs a request that has ended."""
    usage = request.usage
    num_generated = sum(len(choice.tokens) for choice in request.choices)
    finish_reasons = {str(choice.finish_reason) for choice in request.choices}
    outcome = request.error or "/".join(sorted(finish_reasons))
    log.info(
        "request %s: %d prompt tokens (%d cached), %d generated, %.2f s, %s",
        request.id,
        usage.prompt_tokens,
        usage.cached_tokens,
        num_generated,
        seconds,
        outcome,
    )


class RefusalLog:
    """Logs a line for each refused request, and only counts for the rest of a flood.

    An error's message is never logged, because it may quote the request.
    """

    def __init__(self) -> None:
        self._num_lines = 0  # In the current window.
        self._unlogged: Counter[str] = Counter()  # By status.

    def add(self, request_id: str, call: str, status: str, param: str | None) -> None:
        if self._num_lines == 0:
            asyncio.get_running_loop().call_later(REFUSAL_WINDOW_SECONDS, self.flush)
        if self._num_lines < REFUSAL_LINES_PER_WINDOW:
            self._num_lines += 1
            reason = f", because of {param[:64]!a}" if param else ""
            log.info("request %s: %s for %a%s", request_id, status, call[:128], reason)
        else:
            self._unlogged[status] += 1

    def flush(self) -> None:
        """Logs the counts of the refusals that got no line, and starts a new window."""
        if self._unlogged:
            counts = ", ".join(f"{count} with {status}" for status, count in self._unlogged.most_common())
            log.info("%d more requests were refused: %s", self._unlogged.total(), counts)
        self._num_lines = 0
        self._unlogged.clear()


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
        if metrics.stats.running or num_generated:
            log.info(
                "load: %.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV %.0f%%, %d preempted",
                num_prompt_tokens / seconds,
                num_generated / seconds,
                metrics.stats.running,
                metrics.stats.waiting,
                100 * metrics.kv_usage,
                metrics.stats.preemptions,
            )
