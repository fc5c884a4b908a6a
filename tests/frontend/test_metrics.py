"""Metrics, as a dashboard for vLLM reads them."""

import pytest
from prometheus_client import Histogram

from jaxserve.config.settings import Config
from jaxserve.frontend.metrics import _INTER_TOKEN_BUCKETS, ChoiceTimes, Metrics
from tests.support.drafts import with_draft


def test_accepted_drafts_are_counted_by_position_from_zero():
    metrics = Metrics(with_draft("llama3-tiny", "eagle3-tiny", served_model_name=("m",)))
    for num_drafted, num_accepted in [(3, 2), (3, 0), (1, 1)]:
        metrics.engines[0].on_draft(num_drafted, num_accepted)
    name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    labels = [{"model_name": "m", "engine": "0", "position": str(position)} for position in range(4)]
    assert [metrics.registry.get_sample_value(name, each) for each in labels] == [2, 1, 0, None]


def test_the_gaps_between_tokens_are_counted_as_prometheus_own_histogram_counts_them():
    name = "vllm:inter_token_latency_seconds"
    reference = Histogram(name, "", ["model_name", "engine"], registry=None, buckets=_INTER_TOKEN_BUCKETS)
    metrics = Metrics(Config(model="m", data_parallel_size=2))
    gaps = [0, 0.02, 0.02, 0.5, 0.5, 0.5, 3, 100]
    metrics.engines[1].on_tokens([ChoiceTimes(1, 1, 1, 128 - gap) for gap in gaps], now=128)
    for gap in gaps:
        reference.labels("m", "1").observe(gap)
    [family] = reference.collect()
    for sample in family.samples:
        assert metrics.registry.get_sample_value(sample.name, sample.labels) == pytest.approx(sample.value)
    assert metrics.registry.get_sample_value(f"{name}_count", {"model_name": "m", "engine": "0"}) == 0
