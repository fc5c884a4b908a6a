"""Prometheus metrics: vLLM's, by its names and with its buckets, and ours beside them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from jaxserve.config.settings import Config
from jaxserve.ipc.messages import Ready, SchedulerStats

_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160]
_FIRST_TOKEN += [640, 2560]
_GAP = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_REQUEST = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


@dataclass(slots=True)
class Clock:
    """When the front end heard of each event of one stream. Zero is not yet."""

    arrived: float
    started: float = 0
    first_token: float = 0
    last_token: float = 0


class Metrics:
    def __init__(self, config: Config) -> None:
        self.registry, self._config = CollectorRegistry(), config
        ProcessCollector(registry=self.registry)
        self.load, self._pages, self.ready = SchedulerStats(), 1, False
        self.prompt_tokens = self.generated_tokens = 0
        self.adapters_in_use: Callable[[], tuple[set[str], set[str]]] = lambda: (set(), set())
        self.registry.register(self)

        def gauge(name: str, about: str, read: Any) -> None:
            self._make(Gauge, name, about).set_function(read)

        gauge("vllm:num_requests_running", "Requests in the engine's batch.", lambda: self.load.running)
        gauge("vllm:num_requests_waiting", "Requests waiting for the engine.", lambda: self.load.waiting)
        gauge("vllm:kv_cache_usage_perc", "Share of the KV pool in use, from 0 to 1.", lambda: self.kv_usage)
        gauge("vllm:gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", lambda: self.kv_usage)
        gauge("jaxserve:ready", "1 while an engine takes requests.", lambda: self.ready)
        self._prompt_total = self._make(Counter, "vllm:prompt_tokens", "Prompt tokens taken in, cached ones too.")
        self._generated_total = self._make(Counter, "vllm:generation_tokens", "Tokens generated.")
        self._preemptions = self._make(Counter, "vllm:num_preemptions", "Requests set back for lack of pages.")
        self._queries = self._make(Counter, "vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self._hits = self._make(Counter, "vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        self._drafts = self._make(Counter, "vllm:spec_decode_num_drafts", "Drafts, each of one request in one step.")
        self._drafted = self._make(Counter, "vllm:spec_decode_num_draft_tokens", "Tokens in those drafts.")
        self._accepted = self._make(Counter, "vllm:spec_decode_num_accepted_tokens", "Those that were right.")
        self._steps = self._make(Counter, "jaxserve:engine_turns", "Turns of the engine's loop.")
        self._finished = self._family(Counter, "vllm:request_success", "Requests ended.", "finished_reason")
        self._errors = self._family(Counter, "jaxserve:request_errors", "Requests refused or failed.", "error")
        self._deaths = self._make(Counter, "jaxserve:engine_deaths", "Engines that died or hung.")
        self._culprits = self._make(Counter, "jaxserve:killer_requests", "Requests failed for killing engines.")
        self._about_engine: list[Gauge] = []
        for reason in ("stop", "length", "abort"):
            self._finished(reason)

        def histogram(name: str, about: str, buckets: Sequence[float]) -> Any:
            return self._make(Histogram, f"vllm:{name}", about, buckets=buckets)

        self._first = histogram("time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN)
        self._gap = histogram("inter_token_latency_seconds", "From one token to the next.", _GAP)
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST)
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.", _REQUEST)
        self._prefill = histogram("request_prefill_time_seconds", "From the first step to the first token.", _REQUEST)
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.", _REQUEST)
        self._inference = histogram(
            "request_inference_time_seconds", "From the first step to the last token.", _REQUEST
        )
        self._longest = histogram("request_max_num_generation_tokens", "Tokens of a request's longest choice.", _TOKENS)
        self._prompt_sizes = histogram("request_prompt_tokens", "Prompt tokens of a request.", _TOKENS)
        self._reply_sizes = histogram("request_generation_tokens", "Tokens generated for a request.", _TOKENS)

    @property
    def kv_usage(self) -> float:
        return self.load.used_pages / self._pages

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The one metric whose labels change from scrape to scrape."""
        config, labels = self._config, ["model_name", "max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        family = GaugeMetricFamily(
            "vllm:lora_requests_info", "Adapters in use; the value is a time stamp.", labels=labels
        )
        names = (",".join(sorted(each)) for each in self.adapters_in_use())
        family.add_metric([config.model_names[0], str(config.adapter_slots), *names], time.time())
        yield family

    def on_ready(self, ready: Ready, stage_seconds: dict[str, float], *, safe_mode: bool) -> None:
        config, self._pages = self._config, ready.kv_tokens // self._config.block_size
        self.load = SchedulerStats()
        while self._about_engine:
            self.registry.unregister(self._about_engine.pop())

        def family(name: str, about: str, *labels: str) -> Gauge:
            self._about_engine.append(Gauge(name, about, ["model_name", *labels], registry=self.registry))
            return self._about_engine[-1]

        def info(name: str, about: str, value: float = 1, **labels: object) -> None:
            family(name, about, *labels).labels(config.model_names[0], *labels.values()).set(value)

        sizes = {"block_size": config.block_size, "num_gpu_blocks": self._pages}
        info("vllm:cache_config_info", "The KV pool.", 1, **sizes, enable_prefix_caching=config.enable_prefix_caching)
        about = {name: getattr(ready, name) for name in ("device", "devices", "dtype", "attention_backend")}
        info("jaxserve:engine_info", "What the engine runs on.", 1, **about)
        info("jaxserve:kernels_set_aside", "Kernels that failed their check at start-up.", len(ready.disabled_kernels))
        info("jaxserve:safe_mode", "1 while the engine runs in the slower safe mode, after crashes.", safe_mode)
        stages = family("jaxserve:startup_seconds", "Time in each stage of the engine's start.", "stage")
        for stage, seconds in stage_seconds.items():
            stages.labels(config.model_names[0], stage).set(seconds)

    def on_death(self) -> None:
        self._deaths.inc()
        self.load = SchedulerStats(waiting=self.load.running + self.load.waiting)

    def on_culprit(self) -> None:
        self._culprits.inc()

    def on_report(self, load: SchedulerStats, tokens: int) -> None:
        self._preemptions.inc(load.preemptions - self.load.preemptions)
        self._generated_total.inc(tokens)
        self._steps.inc()
        self.load, self.generated_tokens = load, self.generated_tokens + tokens

    def on_draft(self, drafted: int, accepted: int) -> None:
        self._drafts.inc()
        self._drafted.inc(drafted)
        self._accepted.inc(accepted)

    def on_start(self, clock: Clock, now: float, prompt_tokens: int, cached_tokens: int) -> None:
        clock.started = now
        self.prompt_tokens += prompt_tokens
        self._prompt_total.inc(prompt_tokens)
        if self._config.enable_prefix_caching:
            self._queries.inc(prompt_tokens)
            self._hits.inc(cached_tokens)

    def on_token(self, clock: Clock, now: float) -> None:
        if clock.first_token:
            self._gap.observe(now - clock.last_token)
        else:
            self._first.observe(now - clock.arrived)
        clock.first_token, clock.last_token = clock.first_token or now, now

    def on_end(self, clock: Clock, reason: str, prompt_tokens: int, reply_tokens: int) -> None:
        self._finished(reason).inc()
        if reason != "abort":
            self._whole.observe(clock.last_token - clock.arrived)
            self._queue.observe(clock.started - clock.arrived)
            self._prefill.observe(clock.first_token - clock.started)
            self._decode.observe(clock.last_token - clock.first_token)
            self._inference.observe(clock.last_token - clock.started)
            self._prompt_sizes.observe(prompt_tokens)
            self._reply_sizes.observe(reply_tokens)

    def on_answered(self, longest_choice: int) -> None:
        self._longest.observe(longest_choice)

    def on_error(self, error: Exception) -> None:
        self._errors(type(error).__name__).inc()

    def _family(self, kind: Any, name: str, about: str, *labels: str, **options: Any) -> Any:
        """A function from the values of `labels` to one series."""
        family = kind(name, about, ["model_name", *labels], registry=self.registry, **options)
        return lambda *values: family.labels(self._config.model_names[0], *values)

    def _make(self, kind: Any, name: str, about: str, **options: Any) -> Any:
        return self._family(kind, name, about, **options)()
