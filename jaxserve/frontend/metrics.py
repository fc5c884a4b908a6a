"""Keeps the Prometheus metrics: vLLM's, with its names and buckets, and jaxserve's own."""

import collections
import itertools
import math
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric

from jaxserve.config.settings import Config
from jaxserve.ipc.messages import HostCacheStats, Ready, SchedulerStats
from jaxserve_client.errors import InternalError, JaxserveError, OverloadedError, UnavailableError

Family = TypeVar("Family", Counter, Gauge, Histogram)

SERVER_ERRORS = (InternalError, OverloadedError, UnavailableError)  # No mistake of a client causes these.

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
_STEP_TOKEN_BUCKETS = [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384]
# fmt: on


@dataclass(slots=True)
class ChoiceTimes:
    """The monotonic times at which the front end heard of one choice's events. Zero means not yet."""

    arrival: float
    first_step: float = 0
    first_token: float = 0
    last_token: float = 0
    num_resumed_tokens: int = 0  # The output that the choice arrived with, which has no times.


class Metrics:
    """Records the server's events in a Prometheus registry. Every series has the label `model_name`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._model_name = config.model_names[0]
        self.ready = False
        # This returns the names of the LoRA adapters of running requests, and those of waiting requests.
        self.loras_in_use: Callable[[], tuple[set[str], set[str]]] = lambda: (set(), set())
        # This returns how many of the choices that wait in the front end are counted for a replica.
        self.count_unsent: Callable[[int], int] = lambda replica: 0

        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        families = _Families(self.registry)
        self.engines = [
            EngineMetrics(config, replica, families, lambda replica: self.count_unsent(replica))
            for replica in range(config.data_parallel_size)
        ]
        self.registry.register(self)

        ready = families.get(Gauge, "jaxserve:ready", "1 while an engine takes requests.", ["model_name"])
        ready.labels(self._model_name).set_function(lambda: self.ready)
        self._errors = families.get(
            Counter, "jaxserve:request_errors", "Requests refused or failed.", ["model_name", "error"]
        )
        # An alert cannot see the first increase of a series that did not exist at 0.
        for kind in SERVER_ERRORS:
            self._errors.labels(self._model_name, kind.__name__)
        refusals = families.get(
            Counter, "jaxserve:killer_requests_refused", "Repeats of requests that crashed engines.", ["model_name"]
        )
        self._killers_refused = refusals.labels(self._model_name)

    @property
    def stats(self) -> SchedulerStats:
        """The sums over all replicas."""
        return SchedulerStats(
            running=sum(engine.stats.running for engine in self.engines),
            waiting=sum(engine.num_waiting for engine in self.engines),
            used_pages=sum(engine.stats.used_pages for engine in self.engines),
            preemptions=sum(engine.stats.preemptions for engine in self.engines),
        )

    @property
    def kv_usage(self) -> float:
        return sum(engine.kv_usage for engine in self.engines) / len(self.engines)

    @property
    def prompt_tokens(self) -> int:
        return sum(engine.prompt_tokens for engine in self.engines)

    @property
    def generated_tokens(self) -> int:
        return sum(engine.generated_tokens for engine in self.engines)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that are put together for each scrape. The registry calls this."""
        running, waiting = self.loras_in_use()
        labels = {
            "model_name": self._model_name,
            "max_lora": str(self._config.lora_slots),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
        description = "LoRA adapters in use; the value is a time stamp."
        loras = GaugeMetricFamily("vllm:lora_requests_info", description, labels=list(labels))
        loras.add_metric(list(labels.values()), time.time())
        yield loras

        gaps = HistogramMetricFamily("vllm:inter_token_latency_seconds", "From one token to the next.")
        for engine in self.engines:
            engine.inter_token_latency.add_samples(gaps, engine.labels)
        yield gaps

    def on_killer_refused(self) -> None:
        self._killers_refused.inc()

    def on_error(self, kind: type[JaxserveError]) -> None:
        self._errors.labels(self._model_name, kind.__name__).inc()


class _Families:
    """Makes each family of series once, for all replicas to share."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        self._by_name: dict[str, Any] = {}

    def get(self, kind: type[Family], name: str, description: str, labels: Iterable[str], **options: Any) -> Family:
        if name not in self._by_name:
            self._by_name[name] = kind(name, description, list(labels), registry=self._registry, **options)
        family: Family = self._by_name[name]
        return family


class _BulkHistogram:
    """A histogram that takes many equal values in one call, which Prometheus's own cannot."""

    def __init__(self, buckets: Sequence[float]) -> None:
        self._bounds = [*buckets, math.inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0
        self._created = time.time()

    def observe(self, value: float, count: int) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def add_samples(self, family: Metric, labels: dict[str, str]) -> None:
        for bound, count in zip(self._bounds, itertools.accumulate(self._counts), strict=True):
            limit = "+Inf" if bound == math.inf else str(float(bound))
            family.add_sample(f"{family.name}_bucket", labels | {"le": limit}, count)
        family.add_sample(f"{family.name}_count", labels, sum(self._counts))
        family.add_sample(f"{family.name}_sum", labels, self._sum)
        family.add_sample(f"{family.name}_created", labels, self._created)


class EngineMetrics:
    """The series of one replica, which have its index as the label `engine`. They outlive each engine process."""

    def __init__(self, config: Config, replica: int, families: _Families, count_unsent: Callable[[int], int]) -> None:
        self._config = config
        self._replica = replica
        self._families = families
        self._count_unsent = count_unsent
        self.labels = {"model_name": config.model_names[0], "engine": str(replica)}
        self.stats = SchedulerStats()
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self._num_pages = 1
        # These series describe the current engine, and are replaced with it. Each is a family and its labels' values.
        self._engine_series: list[tuple[Gauge, list[str]]] = []
        self._add_gauges()
        self._add_counters()
        self._add_histograms()
        if config.kv_offloading_size:
            self._add_host_cache_counters()

    def _add_gauges(self) -> None:
        def gauge(name: str, description: str) -> Gauge:
            return self._families.get(Gauge, name, description, self.labels).labels(**self.labels)

        def computed(name: str, description: str, read: Callable[[], float]) -> None:
            gauge(name, description).set_function(read)

        computed("vllm:num_requests_running", "Requests in the engine's batch.", lambda: self.stats.running)
        computed("vllm:num_requests_waiting", "Requests waiting for the engine.", lambda: self.num_waiting)
        computed("vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.", lambda: self.kv_usage)
        computed("vllm:gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", lambda: self.kv_usage)
        self._is_ready = gauge("jaxserve:replica_ready", "1 while this replica has an engine that is ready.")
        self._is_left_out = gauge("jaxserve:replica_left_out", "1 while this replica is left out, as it keeps failing.")

    def _counter(self, name: str, description: str, **more_labels: str) -> Counter:
        labels = self.labels | more_labels
        return self._families.get(Counter, name, description, labels).labels(**labels)

    def _add_counters(self) -> None:
        counter = self._counter
        self._prompt_total = counter("vllm:prompt_tokens", "Prompt tokens, including cached ones.")
        self._generated_total = counter("vllm:generation_tokens", "Tokens generated.")
        self._preemptions = counter("vllm:num_preemptions", "Requests preempted for lack of KV pages.")
        self._prefix_queries = counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.")
        self._prefix_hits = counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        self._drafts = counter("vllm:spec_decode_num_drafts", "Drafts, each of one request in one step.")
        self._draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Draft tokens proposed.")
        self._accepted_tokens = counter("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._accepted_by_position = [
            counter("vllm:spec_decode_num_accepted_tokens_per_pos", "Draft tokens accepted, by position.", position=at)
            for at in map(str, range(self._config.max_drafts))
        ]
        self._steps = counter("jaxserve:engine_turns", "Iterations of the engine's loop.")
        self._crashes = counter("jaxserve:engine_deaths", "Engines that crashed or hung.")
        self._killer_requests = counter("jaxserve:killer_requests", "Requests failed for crashing engines.")
        self._moved = counter("jaxserve:requests_moved", "Requests that left this replica when it crashed or stalled.")
        for reason in ("stop", "length", "abort"):  # These series exist from the start, at 0.
            self._finished(reason)

    def _add_host_cache_counters(self) -> None:
        counter = self._counter
        self._host_queries = counter("vllm:external_prefix_cache_queries", "Tokens that the prefix cache lacked.")
        self._host_hits = counter("vllm:external_prefix_cache_hits", "Tokens that came from the host cache.")
        self._stored_bytes = counter("vllm:kv_offload_store_bytes", "Bytes copied to this host's host cache.")
        self._loaded_bytes = counter("vllm:kv_offload_load_bytes", "Bytes copied from this host's host cache.")
        self._dropped = counter("jaxserve:host_cache_dropped", "Pages and snapshots evicted before they were stored.")
        self._failed_loads = counter("jaxserve:host_cache_failed_loads", "Loads that met a lost or damaged entry.")

    def _finished(self, reason: str) -> Counter:
        return self._counter("vllm:request_success", "Requests finished.", finished_reason=reason)

    def _add_histograms(self) -> None:
        def histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
            family = self._families.get(Histogram, name, description, self.labels, buckets=buckets)
            return family.labels(**self.labels)

        self._time_to_first_token = histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_BUCKETS
        )
        self.inter_token_latency = _BulkHistogram(_INTER_TOKEN_BUCKETS)
        self._time_per_output_token = histogram(
            "vllm:request_time_per_output_token_seconds", "A request's mean time between tokens.", _INTER_TOKEN_BUCKETS
        )
        self._step_tokens = histogram("vllm:iteration_tokens_total", "Tokens computed in a step.", _STEP_TOKEN_BUCKETS)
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

    @property
    def num_waiting(self) -> int:
        return self.stats.waiting + self._count_unsent(self._replica)

    def on_ready(self, ready: Ready, phase_seconds: dict[str, float], *, safe_mode: bool) -> None:
        """Replaces the gauges that describe the engine."""
        config = self._config
        self._num_pages = ready.kv_pages
        self.stats = SchedulerStats()
        self._is_ready.set(1)
        self._is_left_out.set(0)
        while self._engine_series:
            family, label_values = self._engine_series.pop()
            family.remove(*label_values)

        def constant(name: str, description: str, value: float = 1, **more_labels: object) -> None:
            labels = self.labels | {label: str(text) for label, text in more_labels.items()}
            family = self._families.get(Gauge, name, description, labels)
            family.labels(**labels).set(value)
            self._engine_series.append((family, list(labels.values())))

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
        for phase, seconds in phase_seconds.items():
            constant("jaxserve:startup_seconds", "Time in each phase of the engine's start-up.", seconds, stage=phase)

    def on_crash(self) -> None:
        self._crashes.inc()
        self._is_ready.set(0)
        self.stats = SchedulerStats()

    def on_left_out(self) -> None:
        self._is_left_out.set(1)

    def on_moved(self, num_choices: int) -> None:
        self._moved.inc(num_choices)

    def on_killer_request(self) -> None:
        self._killer_requests.inc()

    def on_step(self, stats: SchedulerStats, num_tokens: int, num_step_tokens: int) -> None:
        """`num_tokens` were generated, and `num_step_tokens` computed. The second is 0 if no step has ended."""
        if num_step_tokens:
            self._step_tokens.observe(num_step_tokens)
        self._preemptions.inc(stats.preemptions - self.stats.preemptions)
        self._generated_total.inc(num_tokens)
        self._steps.inc()
        if stats.host_cache and stats.host_cache != self.stats.host_cache:
            self._count_copies(stats.host_cache, self.stats.host_cache or HostCacheStats())
        self.stats = stats
        self.generated_tokens += num_tokens

    def _count_copies(self, now: HostCacheStats, before: HostCacheStats) -> None:
        self._stored_bytes.inc(now.stored_bytes - before.stored_bytes)
        self._loaded_bytes.inc(now.loaded_bytes - before.loaded_bytes)
        self._dropped.inc(now.dropped - before.dropped)
        self._failed_loads.inc(now.failed_loads - before.failed_loads)

    def on_draft(self, num_drafted: int, num_accepted: int) -> None:
        self._drafts.inc()
        self._draft_tokens.inc(num_drafted)
        self._accepted_tokens.inc(num_accepted)
        for counter in self._accepted_by_position[:num_accepted]:
            counter.inc()

    def on_first_step(
        self, times: ChoiceTimes, now: float, num_prompt_tokens: int, num_on_device: int, num_loaded: int
    ) -> None:
        """The last two count the prompt's tokens that were in the prefix cache, and those from the host cache."""
        times.first_step = now
        self.prompt_tokens += num_prompt_tokens
        self._prompt_total.inc(num_prompt_tokens)
        if self._config.enable_prefix_caching:
            self._prefix_queries.inc(num_prompt_tokens)
            self._prefix_hits.inc(num_on_device)
        if self._config.kv_offloading_size:
            self._host_queries.inc(num_prompt_tokens - num_on_device)
            self._host_hits.inc(num_loaded)

    def on_tokens(self, choices: Sequence[ChoiceTimes], now: float) -> None:
        """Records one token for each entry. Most of a step's choices got their last token at the same time."""
        last_token_times = []
        for times in choices:
            if times.first_token:
                last_token_times.append(times.last_token)
            else:
                self._time_to_first_token.observe(now - times.arrival)
                times.first_token = now
            times.last_token = now
        for last_token, count in collections.Counter(last_token_times).items():
            self.inter_token_latency.observe(now - last_token, count)

    def on_finish(self, times: ChoiceTimes, reason: str, num_prompt_tokens: int, num_output_tokens: int) -> None:
        """Records the end of one choice."""
        self._finished(reason).inc()
        if reason == "abort":
            return
        self._e2e_latency.observe(times.last_token - times.arrival)
        self._queue_time.observe(times.first_step - times.arrival)
        self._prefill_time.observe(times.first_token - times.first_step)
        decode_seconds = times.last_token - times.first_token
        self._decode_time.observe(decode_seconds)
        num_gaps = num_output_tokens - times.num_resumed_tokens - 1
        self._time_per_output_token.observe(decode_seconds / max(num_gaps, 1))  # As in vLLM, one token counts as 0.
        self._inference_time.observe(times.last_token - times.first_step)
        self._prompt_lengths.observe(num_prompt_tokens)
        self._output_lengths.observe(num_output_tokens)

    def on_request_done(self, longest_choice_tokens: int) -> None:
        """Records the end of a client's request, with all of its choices."""
        self._longest_choice.observe(longest_choice_tokens)
