"""The dashboard's and the alerts' queries, run by a real Prometheus that scrapes a real server."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import yaml

from tests.support.servers import Server, reserved_port, until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")]

CONFIGS = Path(__file__).parents[2] / "configs" / "monitoring"
DASHBOARD = json.loads((CONFIGS / "grafana-dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
RULES = [rule for group in yaml.safe_load((CONFIGS / "alerts.yaml").read_text())["groups"] for rule in group["rules"]]
VARIABLES = {"$model_name": "m", "$instance": ".*", "$__rate_interval": "5m", "$__range": "1h"}

# What grafana.json, performance_statistics.json and query_statistics.json in vLLM's examples/observability query.
VLLM_HISTOGRAMS = [
    "e2e_request_latency_seconds",
    "inter_token_latency_seconds",
    "iteration_tokens_total",
    "request_decode_time_seconds",
    "request_generation_tokens",
    "request_max_num_generation_tokens",
    "request_prefill_time_seconds",
    "request_prompt_tokens",
    "request_queue_time_seconds",
    "request_time_per_output_token_seconds",
    "time_to_first_token_seconds",
]
VLLM_OTHERS = [
    "generation_tokens_total",
    "kv_cache_usage_perc",
    "num_requests_running",
    "num_requests_waiting",
    "prompt_tokens_total",
    "request_success_total",
]


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, route, **parameters):
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", f"{route}?{urllib.parse.urlencode(parameters)}")
            reply = connection.getresponse()
            return reply.status, reply.read()

    def is_ready(self):
        with contextlib.suppress(ConnectionError):
            return self.get("/-/ready")[0] == 200

    def query(self, expression):
        for name, value in VARIABLES.items():
            expression = expression.replace(name, value)
        status, body = self.get("/api/v1/query", query=expression)
        assert status == 200, body
        return json.loads(body)["data"]["result"]

    def unmatched(self, expression):
        """Returns the selectors of a query that match no series."""
        bare = re.sub(r"\[.*?\]|\b(?:by|on) \(.*?\)|\band\b|\b\w+\(", " ", expression)
        selectors = re.findall(r"\b[a-zA-Z_][\w:]*(?:\{.*?\})?", re.sub(r"\b(?:sum|max) ", " ", bare))
        assert selectors
        return [selector for selector in selectors if not self.query(selector)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--served-model-name=m", "-dp=2", "--kv-offloading-size=0.01"]
    with Server(tmp_path_factory.mktemp("scraped") / "server", "llama3-tiny", *flags) as started:
        yield started.ready()


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": [str(CONFIGS / "alerts.yaml")],
        "scrape_configs": [{"job_name": "llm", "static_configs": [{"targets": [server.http_address]}]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    prometheus = Prometheus(f"127.0.0.1:{reserved_port()}")
    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={prometheus.address}"]
    process = subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=folder)
    try:
        until(lambda: prometheus.is_ready() and prometheus.query("jaxserve:ready"))
        server.client.generate([1] * 40, max_tokens=8, ignore_eos=True)
        until(lambda: prometheus.query("rate(vllm:request_max_num_generation_tokens_count[5m]) > 0"))
        yield prometheus
    finally:
        process.kill()
        process.wait()


def test_every_metric_of_vllms_dashboards_is_there(prometheus):
    names = [f"{name}_{part}" for name in VLLM_HISTOGRAMS for part in ("bucket", "sum", "count")] + VLLM_OTHERS
    assert [name for name in names if not prometheus.query(f'vllm:{name}{{model_name="m"}}')] == []
    assert [name for name in VLLM_HISTOGRAMS if not prometheus.query(f"vllm:{name}_count > 0")] == []


def test_every_query_names_only_series_that_exist(prometheus):
    misspelt = 'sum by (le) (rate(vllm:prompt_token_total[5m])) / up{job="other"} and on (job) up'
    assert prometheus.unmatched(misspelt) == ["vllm:prompt_token_total", 'up{job="other"}']
    assert [selector for each in TARGETS + RULES for selector in prometheus.unmatched(each["expr"])] == []


def test_every_panel_and_variable_of_the_dashboard_has_data_with_the_labels_that_it_shows(prometheus):
    for target in TARGETS:
        series = prometheus.query(target["expr"])
        shown = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert series and all(shown <= each["metric"].keys() for each in series), target
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in prometheus.query(selector)[0]["metric"]


def test_a_healthy_server_raises_no_alert_and_a_killed_engine_raises_one(server, prometheus):
    assert prometheus.query("ALERTS") == []
    os.kill(server.replica_pid(1), signal.SIGKILL)
    [alert] = until(lambda: prometheus.query('ALERTS{alertstate="firing"}'))
    assert (alert["metric"]["alertname"], alert["metric"]["engine"]) == ("JaxserveEngineCrashed", "1")
    groups = json.loads(prometheus.get("/api/v1/rules")[1])["data"]["groups"]
    assert [rule["health"] for group in groups for rule in group["rules"]] == ["ok"] * len(RULES)
    until(lambda: server.by_replica("jaxserve:replica_ready") == [1, 1])
