"""What dashboards, load balancers and logs see."""

import re

from tests.support.checkpoints import expected
from tests.support.servers import SLOW_STEPS, until

CASE = expected("llama3-tiny")["cases"][2]


def test_vllms_metrics_count_what_happened_and_the_log_holds_no_prompt(serve):
    server = serve("llama3-tiny", "--served-model-name=m", engine_code=SLOW_STEPS).ready()
    server.client.generate(CASE["prompt"], temperature=0, max_tokens=24, request_id="first")
    server.openai.completions.create(
        model="m", prompt=CASE["prompt"], temperature=0, extra_body={"stop_token_ids": CASE["token_ids"][:1]}
    )
    server.http("POST", "/v1/completions", {})
    counted = {
        "prompt_tokens_total": 302,
        "generation_tokens_total": 25,
        "prefix_cache_queries_total": 302,
        "prefix_cache_hits_total": 144,
        "num_preemptions_total": 0,
        "inter_token_latency_seconds_count": 23,
        "request_prompt_tokens_sum": 302,
        "request_generation_tokens_sum": 25,
        "request_max_num_generation_tokens_sum": 25,
        "request_time_per_output_token_seconds_count": 2,
        **{f"{name}_seconds_count": 2 for name in ("time_to_first_token", "e2e_request_latency")},
        **{f"request_{name}_time_seconds_count": 2 for name in ("queue", "prefill", "decode", "inference")},
    }
    totals = dict(server.metrics())
    assert {name: totals[f"vllm:{name}"] for name in counted} == counted
    parts = sum(totals[f"vllm:request_{name}_time_seconds_sum"] for name in ("queue", "prefill", "decode"))
    assert abs(parts - totals["vllm:e2e_request_latency_seconds_sum"]) < 1e-6
    # Both prompts, less the cached tokens, and each token of the first reply but its last. The step after the second
    # reply's stop token was launched before that token was known, and may have been reported by now.
    assert totals["vllm:iteration_tokens_total_sum"] - (302 - 144 + 23) in (0, 1)
    mean_gap = totals["vllm:inter_token_latency_seconds_sum"] / 23
    assert abs(totals["vllm:request_time_per_output_token_seconds_sum"] - mean_gap) < 1e-6
    assert (totals["jaxserve:ready"], totals["jaxserve:request_errors_total"]) == (1, 1)

    streams = [server.client.stream([1] * 16, n=5, ignore_eos=True) for _ in range(2)]
    for stream in streams:
        next(stream)
    until(lambda: [server.metrics()[f"vllm:num_requests_{state}"] for state in ("running", "waiting")] == [8, 2])
    assert 0 < server.metrics()["vllm:kv_cache_usage_perc"] < 1
    until(lambda: re.search(r"load: .* 8 running, 2 waiting", server.log))
    for stream in streams:
        stream.close()
    until(lambda: server.metrics()["vllm:kv_cache_usage_perc"] == 0)

    samples = server.samples()
    ended = {
        each.labels["finished_reason"]: each.value for each in samples if each.name == "vllm:request_success_total"
    }
    assert ended == {"stop": 1, "length": 1, "abort": 10}
    labels = {each.name: each.labels for each in samples}
    cache_settings = {"model_name": "m", "block_size": "16", "cache_dtype": "auto", "num_gpu_blocks": "256"}
    assert cache_settings.items() <= labels["vllm:cache_config_info"].items()
    assert set(labels["vllm:lora_requests_info"]) == {
        "model_name",
        "max_lora",
        "running_lora_adapters",
        "waiting_lora_adapters",
    }
    assert re.search(
        r"^\d{4}-\d\d-\d\dT\S+ INFO request first: OK for 'Generate', 151 prompt tokens \(0 cached\), 24 generated, "
        r"length, queue \S+ s, first token \S+ s, total \S+ s$",
        server.log,
        re.MULTILINE,
    )
    assert "harbour" in CASE["prompt"] and "harbour" not in server.log
