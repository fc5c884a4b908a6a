"""The log lines about requests and load. They never hold any of a request's text."""

import asyncio
import logging
import time
from collections import Counter

from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.outputs.request_stream import RequestStream

log = logging.getLogger("jaxserve")

LOG_LOAD_SECONDS = 5
REFUSAL_WINDOW_SECONDS = 10
REFUSAL_LINES_PER_WINDOW = 20


def log_request(generation: RequestStream, seconds: float) -> None:
    usage, made = generation.usage, sum(len(stream.tokens) for stream in generation.streams)
    ending = generation.error or "/".join(sorted({str(stream.finish_reason) for stream in generation.streams}))
    log.info(
        "request %s: %d prompt tokens (%d cached), %d generated, %.2f s, %s",
        *(generation.id, usage.prompt_tokens, usage.cached_tokens, made, seconds, ending),
    )


class RefusalLog:
    """Gives each refused request a line, and sums up the rest of a flood. An error's message may quote the request."""

    def __init__(self) -> None:
        self._lines = 0
        self._unlogged: Counter[str] = Counter()

    def add(self, request_id: str, call: str, status: str, param: str | None) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(REFUSAL_WINDOW_SECONDS, self.sum_up)
        if self._lines < REFUSAL_LINES_PER_WINDOW:
            self._lines += 1
            field = f", because of {param[:64]!a}" if param else ""
            log.info("request %s: %s for %a%s", request_id, status, call[:128], field)
        else:
            self._unlogged[status] += 1

    def sum_up(self) -> None:
        if self._unlogged:
            counts = ", ".join(f"{count} with {status}" for status, count in self._unlogged.most_common())
            log.info("%d more requests were refused: %s", self._unlogged.total(), counts)
        self._lines = 0
        self._unlogged.clear()


async def log_load(metrics: Metrics) -> None:
    while True:
        since, prompt, generated = time.monotonic(), metrics.prompt_tokens, metrics.generated_tokens
        await asyncio.sleep(LOG_LOAD_SECONDS)
        if metrics.load.running or metrics.generated_tokens > generated:
            seconds = time.monotonic() - since
            log.info(
                "load: %.0f prompt and %.0f output tokens/s, %d running, %d waiting, KV %.0f%%, %d pre-empted",
                *((metrics.prompt_tokens - prompt) / seconds, (metrics.generated_tokens - generated) / seconds),
                *(metrics.load.running, metrics.load.waiting, 100 * metrics.kv_usage, metrics.load.preemptions),
            )
