"""The log lines about requests and load. They never hold any of a request's text."""

import asyncio
import logging
import time

from jaxserve.frontend.generation import Generation
from jaxserve.frontend.metrics import Metrics

log = logging.getLogger("jaxserve")

LOG_LOAD_SECONDS = 5


def log_request(generation: Generation, seconds: float) -> None:
    usage, made = generation.usage, sum(len(stream.tokens) for stream in generation.streams)
    ending = generation.error or "/".join(sorted({str(stream.finish_reason) for stream in generation.streams}))
    log.info(
        "request %s: %d prompt tokens (%d cached), %d generated, %.2f s, %s",
        *(generation.id, usage.prompt_tokens, usage.cached_tokens, made, seconds, ending),
    )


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
