"""Keeps the Prometheus metrics: vLLM's, with its names and buckets, and jaxserve's own."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from jaxserve.config.settings import Config
from jaxserve.ipc.messages import Ready, SchedulerStats

# fmt: off
_FIRST_TOKEN_BUCKETS = [
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
]
_INTER_TOKEN_BUCKETS = [
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
]
_LATENCY_BUCKETS = [
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
]
_TOKEN_COUNT_BUCKETS = [
    1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000, 500_000,
]
# fmt: on


@dataclass(slots=True)
class ChoiceTimes:
    """The monotonic times at which the front end heard of one choice's events. Zero means not yet."""

    arrival: float
    first_step: float = 0
    first_token: float = 0
    last_token: float = 0


class Metrics:
    """Records the server's events in a Prometheus registry. Every series has the label `model_name`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._model_name = config.model_names[0]
        self.ready = False
        self.stats = SchedulerStats()
        self.prompt_tokens = 0
        self.generated_tokens = 0
        # This returns the names of the LoRA adapters of running requests, and those of waiting requests.
        self.loras_in_use: Callable[[], tuple[set[str], set[str]]] = lambda: (set(), set())
        self._num_pages = 1
        self._engine_gauges: list[Gauge] = []  # These describe the current engine, and are replaced with it.

        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)
        self._add_gauges()
        self._add_counters()
        self._add_histograms()

    def _add_gauges(self) -> None:
        def gauge(name: str, description: str, read: Callable[[], float]) -> None:
            family = Gauge(name, description, ["model_name"], registry=self.registry)
            family.labels(self._model_name).set_function(read)

        gauge("vllm:num_requests_running", "Requests in the engine's batch.", lambda: self.stats.running)
        gauge("vllm:num_requests_waiting", "Requests waiting for the engine.", lambda: self.stats.waiting)
        gauge("vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.", lambda: self.kv_usage)
        gauge("vllm:gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", lambda: self.kv_usage)
        gauge("jaxserve:ready", "1 while an engine takes requests.", lambda: self.ready)

    def _add_counters(self) -> None:
        def family(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, ["model_name", *labels], registry=self.registry)

        def counter(name: str, description: str) -> Counter:
            return family(name, description).labels(self._model_name)

        self._prompt_total = counter("vllm:prompt_tokens", "Prompt tokens, including cached ones.")
        self._generated_total = counter("vllm:generation_tokens", "Tokens generated.")
        self._preemptions = counter("vllm:num_preemptions", "Requests preempted for lack of KV pages.")
        self._prefix_queries = counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self._prefix_hits = counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        self._drafts = counter("vllm:spec_decode_num_drafts", "Drafts, each of one request in one step.")
        self._draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Draft tokens proposed.")
        self._accepted_tokens = counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        by_position = family(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted, by position.", "position"
        )
        positions = range(self._config.max_drafts)
        self._accepted_by_position = [by_position.labels(self._model_name, str(position)) for position in positions]
        self._steps = counter("jaxserve:engine_turns", "Iterations of the engine's loop.")
        self._finished = family("vllm:request_success", "Requests finished.", "finished_reason")
        self._errors = family("jaxserve:request_errors", "Requests refused or failed.", "error")
        self._crashes = counter("jaxserve:engine_deaths", "Engines that crashed or hung.")
        self._killer_requests = counter("jaxserve:killer_requests", "Requests failed for crashing engines.")
        for reason in ("stop", "length", "abort"):  # These series exist from the start, at 0.
            self._finished.labels(self._model_name, reason)

    def _add_histograms(self) -> None:
        def histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
            family = Histogram(name, description, ["model_name"], registry=self.registry, buckets=buckets)
            return family.labels(self._model_name)

        self._time_to_first_token = histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_BUCKETS
        )
        self._inter_token_latency = histogram(
            "vllm:inter_token_latency_seconds", "From one token to the next.", _INTER_TOKEN_BUCKETS
        )
        self._e2e_latency = histogram(
            "vllm:e2e_request_latency_seconds", "From arrival to the last token.", _LATENCY_BUCKETS
        )
        self._queue_time = histogram(
            "vllm:request_queue_time_seconds", "From arrival to the first step.", _LATENCY_BUCKETS
        )
        self._prefill_time = histogram(
            "vllm:request_prefill_time_seconds", "From the first step to the first token.", _LATENCY_BUCKETS
        )
        self._decode_time = histogram(
            "vllm:request_decode_time_seconds", "From the first token to the last.", _LATENCY_BUCKETS
        )
        self._inference_time = histogram(
            "vllm:request_inference_time_seconds", "From the first step to the last token.", _LATENCY_BUCKETS
        )
        self._longest_choice = histogram(
            "vllm:request_max_num_generation_tokens", "Tokens of a request's longest choice.", _TOKEN_COUNT_BUCKETS
        )
        self._prompt_lengths = histogram(
            "vllm:request_prompt_tokens", "Prompt tokens of a request.", _TOKEN_COUNT_BUCKETS
        )
        self._output_lengths = histogram(
            "vllm:request_generation_tokens", "Tokens generated for a request.", _TOKEN_COUNT_BUCKETS
        )

    @property
    def kv_usage(self) -> float:
        return self.stats.used_pages / self._num_pages

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yields the one metric whose labels change from scrape to scrape. The registry calls this."""
        running, waiting = self.loras_in_use()
        labels = {
            "model_name": self._model_name,
            "max_lora": str(self._config.lora_slots),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        description = "LoRA adapters in use; the value is a time stamp."
        family = GaugeMetricFamily("vllm:lora_requests_info", description, labels=list(labels))
        family.add_metric(list(labels.values()), time.time())
        yield family

    def on_engine_ready(self, ready: Ready, phase_seconds: dict[str, float], *, safe_mode: bool) -> None:
        """Replaces the gauges that describe the engine."""
        config = self._config
        self._num_pages = ready.kv_pages
        self.stats = SchedulerStats()
        while self._engine_gauges:
            self.registry.unregister(self._engine_gauges.pop())

        def family(name: str, description: str, *labels: str) -> Gauge:
            gauge = Gauge(name, description, ["model_name", *labels], registry=self.registry)
            self._engine_gauges.append(gauge)
            return gauge

        def constant(name: str, description: str, value: float = 1, **labels: object) -> None:
            gauge = family(name, description, *labels)
            gauge.labels(self._model_name, *labels.values()).set(value)

        constant(
            "vllm:cache_config_info",
            "The KV cache's settings.",
            block_size=config.block_size,
            cache_dtype="fp8" if ready.kv_quantization else config.kv_cache_dtype,
            num_gpu_blocks=self._num_pages,
            enable_prefix_caching=config.enable_prefix_caching,
        )
        constant(
            "jaxserve:engine_info",
            "What the engine runs on.",
            device=ready.device,
            devices=ready.devices,
            dtype=ready.dtype,
            attention_backend=ready.attention_backend,
        )
        num_disabled = len(ready.disabled_kernels)
        constant("jaxserve:kernels_set_aside", "Kernels disabled by their self-test at start-up.", num_disabled)
        constant("jaxserve:safe_mode", "1 while the engine runs in the slower safe mode, after crashes.", safe_mode)
        startup = family("jaxserve:startup_seconds", "Time in each phase of the engine's start-up.", "stage")
        for phase, seconds in phase_seconds.items():
            startup.labels(self._model_name, phase).set(seconds)

    def on_crash(self) -> None:
        self._crashes.inc()
        self.stats = SchedulerStats(waiting=self.stats.running + self.stats.waiting)

    def on_killer_request(self) -> None:
        self._killer_requests.inc()

    def on_step(self, stats: SchedulerStats, num_tokens: int) -> None:
        self._preemptions.inc(stats.preemptions - self.stats.preemptions)
        self._generated_total.inc(num_tokens)
        self._steps.inc()
        self.stats = stats
        self.generated_tokens += num_tokens

    def on_draft(self, num_drafted: int, num_accepted: int) -> None:
        self._drafts.inc()
        self._draft_tokens.inc(num_drafted)
        self._accepted_tokens.inc(num_accepted)
        for counter in self._accepted_by_position[:num_accepted]:
            counter.inc()

    def on_first_step(self, times: ChoiceTimes, now: float, num_prompt_tokens: int, num_cached: int) -> None:
        times.first_step = now
        self.prompt_tokens += num_prompt_tokens
        self._prompt_total.inc(num_prompt_tokens)
        if self._config.enable_prefix_caching:
            self._prefix_queries.inc(num_prompt_tokens)
            self._prefix_hits.inc(num_cached)

    def on_token(self, times: ChoiceTimes, now: float) -> None:
        if times.first_token:
            self._inter_token_latency.observe(now - times.last_token)
        else:
            self._time_to_first_token.observe(now - times.arrival)
            times.first_token = now
        times.last_token = now

    def on_finish(self, times: ChoiceTimes, reason: str, num_prompt_tokens: int, num_output_tokens: int) -> None:
        """Records the end of one choice."""
        self._finished.labels(self._model_name, reason).inc()
        if reason == "abort":
            return
        self._e2e_latency.observe(times.last_token - times.arrival)
        self._queue_time.observe(times.first_step - times.arrival)
        self._prefill_time.observe(times.first_token - times.first_step)
        self._decode_time.observe(times.last_token - times.first_token)
        self._inference_time.observe(times.last_token - times.first_step)
        self._prompt_lengths.observe(num_prompt_tokens)
        self._output_lengths.observe(num_output_tokens)

    def on_request_done(self, longest_choice_tokens: int) -> None:
        """Records the end of a client's request, with all of its choices."""
        self._longest_choice.observe(longest_choice_tokens)

    def on_error(self, error: Exception) -> None:
        self._errors.labels(self._model_name, type(error).__name__).inc()
