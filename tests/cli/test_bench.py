"""`jaxserve bench`, against our server and against one whose every reply is scripted."""

import asyncio
import json
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from jaxserve.bench import load, prompts, report
from jaxserve.bench.load import Timing
from jaxserve.cli.main import run
from jaxserve.errors import StartupError
from tests.support.servers import reserved_port


@pytest.fixture
def bench(capsys):
    def call(*words):
        status = run(["bench", *map(str, words)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in words and out else out, err

    return call


@pytest.fixture
def scripted():
    """Takes the events of every reply. Gives the URL, and the bodies that arrive."""
    events, bodies = [], []

    class ScriptedHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events:
                self.wfile.write(
                    f": ping\r\n\r\ndata:{event if event == '[DONE]' else json.dumps(event)}\r\n\r\n".encode()
                )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield lambda *given: events.extend(given) or (f"http://127.0.0.1:{server.server_port}", bodies)
        server.shutdown()


@pytest.mark.parametrize("address_flag", ["--base-url", "--server"])
def test_its_counts_are_those_of_the_servers_own_metrics(server, bench, address_flag):
    where, before = server.address if address_flag == "--server" else f"{server.http_address}/v1/", server.metrics()
    lengths = ["--input-len", 5, "--prefix-len", 32, "--output-len", 7, "--num-prompts", 6, "--max-concurrency", 4]
    status, summary, _ = bench(address_flag, where, *lengths, "--json")
    assert (status, summary["model"], summary["completed"], summary["notes"]) == (0, "tiny", 6, [])
    assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (6 * 37, 6 * 7)
    counted = server.metrics() - before
    assert counted["vllm:generation_tokens_total"] == 6 * 7 + 4  # And those of the warm-up.
    assert counted["vllm:prefix_cache_hits_total"] == 6 * 32
    assert 0 < summary["ttft_ms"]["p50"] <= summary["e2el_ms"]["p50"] <= 1e3 * summary["duration_s"]


@pytest.mark.parametrize("address_flag", ["--base-url", "--server"])
def test_a_file_of_prompts_at_a_rate_gives_a_table(server, bench, tmp_path, address_flag):
    lines = [{"messages": [{"role": "user", "content": "Hello\u2028"}]}, {"prompt": "Good day"}]
    (tmp_path / "prompts.jsonl").write_text(
        "\ufeff" + "\r\n\n".join(json.dumps(each, ensure_ascii=False) for each in lines)
    )
    where = server.address if address_flag == "--server" else server.http_address
    flags = ["--prompt-file", tmp_path / "prompts.jsonl", "--num-prompts", 5, "--request-rate", 200, "--output-len", 3]
    status, table, _ = bench(address_flag, where, *flags)
    assert status == 0 and "5 complete and 0 failed" in table and "15 out" in table and "time to first token" in table


def test_requests_that_fail_are_counted_with_the_servers_reason(server, bench, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": [5, 6]}\n{"prompt": [999999]}')
    flags = ["--prompt-file", tmp_path / "prompts.jsonl", "--output-len", 2, "--json"]
    status, summary, _ = bench("--base-url", server.http_address, *flags)
    [error] = summary["errors"]
    assert (status, summary["completed"], summary["failed"]) == (1, 1, 1) and "HTTP 400" in error and "999999" in error


def test_a_reply_with_no_text_is_timed_by_each_chunk_but_the_one_that_names_the_role(scripted, bench):
    deltas = [{"role": "assistant", "content": ""}, {"content": ""}, {"content": ""}]
    last = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": {"completion_tokens": 3}}
    url, _ = scripted(*({"choices": [{"delta": each}]} for each in deltas), last)
    flags = ["--endpoint", "/v1/chat/completions", "--model", "m", "--output-len", 3, "--num-prompts", 1]
    status, summary, _ = bench("--base-url", url, *flags, "--json")
    assert (status, summary["tokens_per_chunk"]) == (0, 1)
    assert summary["itl_ms"] and summary["tpot_ms"]


def test_a_server_that_reports_no_usage_is_counted_by_its_chunks_and_that_is_said(scripted, bench):
    deltas = [{"role": "assistant", "content": ""}, {"content": "a"}, {}, {"reasoning_content": "b"}]
    url, bodies = scripted(
        *({"choices": [{"delta": each}]} for each in deltas), {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    )
    flags = [
        "--endpoint",
        "/v1/chat/completions",
        "--no-ignore-eos",
        "--extra-body",
        '{"stream_options": null, "x": 1}',
    ]
    status, summary, _ = bench("--base-url", url, "--model", "m", "--num-prompts", 3, "--json", *flags)
    assert (status, summary["total_output_tokens"], summary["total_input_tokens"]) == (0, 6, None)
    assert "no usage" in summary["notes"][0] and "3 of 3 replies ended before 128" in summary["notes"][1]
    path, body = bodies[-1]
    assert path == "/v1/chat/completions" and len(body["messages"][0]["content"].split()) == 128
    assert body.keys() == {"messages", "max_tokens", "stream", "model", "temperature", "x"}


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ([], "cut off"),
        ([{"error": {"message": "it\x1b[2J broke"}}, "[DONE]"], "it[2J broke"),
        ([{"object": "error", "message": "no room"}, "[DONE]"], "error: no room"),
        ([{"choices": [{"finish_reason": "abort"}]}, "[DONE]"], "finish_reason abort"),
        ([7], "as OpenAI's"),
    ],
)
def test_a_stream_that_does_not_end_well_is_no_result(scripted, bench, ending, words):
    url, _ = scripted({"choices": [{"text": "a"}]}, *ending)
    status, summary, _ = bench("--base-url", url, "--model", "m", "--num-warmups", 0, "--num-prompts", 2, "--json")
    assert (status, summary["failed"], summary["output_throughput"]) == (1, 2, 0) and words in min(summary["errors"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--base-url 127.0.0.1:{closed}", "jaxserve serve MODEL"),
        ("--server 127.0.0.1:{closed}", "jaxserve serve MODEL"),
        ("--server {http}", "does not speak gRPC"),
        ("--server {http}", "try: --base-url for an HTTP port"),
        ("--server {grpc} --model other", "try: another --model"),
        ("--server {grpc} --input-len 100000", "try: a smaller --input-len"),
        ("--base-url {http} --input-len 100000", "try: a smaller --input-len"),
        ("--base-url {http}/elsewhere", "try: another --base-url"),
        ("--base-url {http} --model other", "another --model"),
        ("--base-url {http} --input-len 100000", "--input-len"),
        ("--base-url {http}/v1/completions", "ends in a route"),
        ("--base-url {http} --prompt-file absent", "cannot be read"),
        ("--base-url {http} --prompt-file absent --input-len 4", "give one"),
        ('--base-url {http} --extra-body {{"n":2}}', "--max-concurrency"),
        ("--base-url {http} --request-rate 0", "a number from"),
        ("--base-url {http} --server {http}", "not allowed with"),
    ],
)
def test_a_mistake_ends_with_its_cause_and_a_fix(server, bench, flags, words):
    status, out, err = bench(
        *flags.format(closed=reserved_port(), http=server.http_address, grpc=server.address).split()
    )
    assert (status, out) == (2, "") and words in err and "try:" in err


def test_the_fix_does_not_depend_on_the_words_of_the_servers_message(server, bench):
    status, _, err = bench("--base-url", server.http_address, "--model", "certificate is starting")
    assert status == 2 and "try: another --model" in err


def test_a_prompt_file_is_json_by_its_first_line_and_what_is_not_sent_is_said(tmp_path):
    (path := tmp_path / "prompts.txt").write_text('{"prompt": "a", "max_tokens": 3}\n"b"')
    warnings = []
    assert prompts.read(path, warnings.append) == ["a", "b"] and "max_tokens" in warnings[0]
    for text, words in [('{"messages": [{"from": "a"}]}', "line 1"), ('{"messages": [{"role": "a"}]}\n[1]', "both")]:
        path.write_text(text)
        with pytest.raises(StartupError, match=words):
            prompts.read(path, warnings.append)


def test_the_figures_of_known_timings():
    timings = [
        Timing(10, [10.5, 10.6, 11.0], 11, 4, 6),
        Timing(10, [11.5], 12, 2, 2),
        Timing(11, [11.1], 14, error="x"),
    ]
    summary = report.summarise(timings, 6)
    assert (summary["duration_s"], summary["output_throughput"], summary["tokens_per_chunk"]) == (4, 2, 2)
    assert summary["ttft_ms"] == {"mean": 1000, "p50": 1000, "p90": 1400, "p99": 1490, "max": 1500}
    assert (summary["itl_ms"]["p50"], summary["itl_ms"]["max"], summary["tpot_ms"]["mean"]) == (250, 400, 100)


def test_a_concurrency_is_reached_and_never_passed():
    open_now, most = set(), []

    async def send(prompt, output, timing):
        open_now.add(prompt)
        most.append(len(open_now))
        await asyncio.sleep(0)
        open_now.remove(prompt)

    asyncio.run(load.run(send, [*map(str, range(20))], 1, timeout=60, concurrency=3))
    assert (len(most), max(most)) == (20, 3)


def test_arrivals_at_a_rate_have_exponential_gaps(monkeypatch):
    waits = []

    async def wait(seconds):
        waits.append(seconds)

    monkeypatch.setattr(load.time, "perf_counter", lambda: 0)
    monkeypatch.setattr(load.asyncio, "sleep", wait)
    asyncio.run(load.run(lambda *_: asyncio.gather(), ["a"] * 4000, 1, timeout=60, rate=5))
    gaps = [later - earlier for earlier, later in pairwise(waits)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.2, 0.2], rel=0.1)
