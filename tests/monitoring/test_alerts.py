"""When each alert rule fires and when it stays silent, as promtool judges it."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

RULES = Path(__file__).parents[2] / "configs" / "monitoring" / "alerts.yaml"
ALERTS = [rule["alert"] for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]

READY = "jaxserve:ready"
DEATHS = "jaxserve:engine_deaths_total"
FINISHED = 'vllm:request_success_total{finished_reason="stop"'
QUEUE = "vllm:request_queue_time_seconds_bucket"


def errors(name):
    return f'jaxserve:request_errors_total{{error="{name}"'


def queue_times(within_10_seconds):
    """A hundred requests a minute, of which the others wait between 10 and 15 s."""
    counts = {"10.0": within_10_seconds, "15.0": 100, "+Inf": 100}
    return {f'{QUEUE}{{le="{bound}"': f"0+{count}x60" for bound, count in counts.items()}


# Each has an hour that ends with the alert firing, and then hours in which it never fires. A value lasts a minute, and
# `a+bxn` is promtool's notation for a, a + b, and so on, n times.
CASES = {
    "JaxserveDown": [
        {"up": "1x50 0x9", READY: "1x50 stale"},
        {"up": "1x50 0 1x8", READY: "1x50 stale 1x8"},
        {"up": "0x60"},  # Some other program.
    ],
    "JaxserveNotReady": [{READY: "0x60"}, {READY: "0x20 1x39"}],
    "JaxserveRecoveryStuck": [
        {READY: "1x50 0x9", DEATHS: "0x50 1x9"},
        {READY: "1x50 0 0 1x7", DEATHS: "0x50 1x9"},
        {READY: "0x60", DEATHS: "0x60"},  # A long start-up.
    ],
    "JaxserveRequestsFailing": [
        {errors("InternalError"): "0+10x60", FINISHED: "0+100x60"},
        {errors("InternalError"): "0+1x60", FINISHED: "0+100x60"},
        {errors("InvalidRequestError"): "0+100x60", FINISHED: "0+100x60"},
        {errors("InternalError"): "0x30 1x29", FINISHED: "0x60"},
    ],
    "JaxserveEngineCrashed": [{DEATHS: "0x55 1x4"}, {DEATHS: "2x30 0x29"}],  # The server was restarted.
    "JaxserveEngineCrashLoop": [{DEATHS: "0x45 1x4 2x4 3x4"}, {DEATHS: "0x45 1x4 2x9"}],
    "JaxserveKillerRequest": [
        {"jaxserve:killer_requests_total": "0x30 1x29"},
        {"jaxserve:killer_requests_total": "1x60"},
    ],
    "JaxserveReplicaLeftOut": [{"jaxserve:replica_left_out": "0x50 1x9"}, {"jaxserve:replica_left_out": "1 1 0x58"}],
    "JaxserveSafeMode": [{"jaxserve:safe_mode": "0x58 1 1"}, {"jaxserve:safe_mode": "0x60"}],
    "JaxserveKernelsSetAside": [{"jaxserve:kernels_set_aside": "2x60"}, {"jaxserve:kernels_set_aside": "0x60"}],
    "JaxserveOverloaded": [
        {errors("OverloadedError"): "0+1x60"},
        {errors("OverloadedError"): "0x30 500x29"},
        {errors("AuthenticationError"): "0+1x60"},
    ],
    "JaxserveLongQueue": [queue_times(90), queue_times(98)],
    "JaxservePreempting": [{"vllm:num_preemptions_total": "0+10x60"}, {"vllm:num_preemptions_total": "0+1x60"}],
    "JaxserveHostCacheLoadsFailing": [
        {"jaxserve:host_cache_failed_loads_total": "0+10x60"},
        {"jaxserve:host_cache_failed_loads_total": "0+1x60"},
    ],
}


def rule_test(series, query, expected):
    inputs = []
    for name, values in series.items():
        separator = ", " if "{" in name else "{"
        inputs.append({"series": f'{name}{separator}job="llm", instance="a:8000"}}', "values": values})
    check = {"expr": query, "eval_time": "60m", "exp_samples": [{"labels": "{}", "value": each} for each in expected]}
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_fires_for_its_fault_and_not_for_a_near_miss(alert, tmp_path):
    fault, *near_misses = CASES[alert]
    firing = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
    tests = [rule_test(fault, f"count({firing})", [1])]
    tests += [rule_test(series, f"count(count_over_time({firing}[2h]))", []) for series in near_misses]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yaml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
