"""The metrics of speculative decoding, as a dashboard for vLLM reads them."""

from jaxserve.frontend.metrics import Metrics
from tests.support.drafts import with_draft


def test_accepted_drafts_are_counted_by_position_from_zero():
    metrics = Metrics(with_draft("llama3-tiny", "eagle3-tiny", served_model_name=("m",)))
    for num_drafted, num_accepted in [(3, 2), (3, 0), (1, 1)]:
        metrics.engines[0].on_draft(num_drafted, num_accepted)
    name = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    labels = [{"model_name": "m", "engine": "0", "position": str(position)} for position in range(4)]
    assert [metrics.registry.get_sample_value(name, each) for each in labels] == [2, 1, 0, None]
