"""What an operator learns of each request: one line in a JSON log, and one span at a collector."""

import contextlib
import http.client
import json
import os
import signal
import socket
from datetime import datetime

import grpc
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from jaxserve import InvalidRequestError
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.collector import Collector, attributes
from tests.support.servers import SLOW_STEPS, Server, in_engine, jaxserve, until

CASE = expected("llama3-tiny")["cases"][2]
CHAT = [{"role": "user", "content": "The harbour"}]
# The example in the W3C's Trace Context.
TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"

ENGINE = f"""{SLOW_STEPS}
    print("a line from the engine", flush=True)
"""
# The request with the id "bug" meets a bug. SIGUSR1 makes the noises that libraries make.
FRONT_END = """
    import os, signal, warnings
    from jaxserve.frontend.inputs.processor import InputProcessor
    def encode(self, request, real=InputProcessor.encode):
        if request.request_id == "bug": raise KeyError("oops")
        return real(self, request)
    InputProcessor.encode = encode
    def make_noise(*_):
        os.write(2, b"E0000 a native library \\xff\\n")
        warnings.warn("a library's warning")
    signal.signal(signal.SIGUSR1, make_noise)
"""


@pytest.fixture(scope="module")
def collector():
    with contextlib.closing(Collector()) as started:
        yield started


@pytest.fixture(scope="module")
def watched(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("watched")
    (folder / "config.yaml").write_text("swap-space: 4\nlog-format: json\nlog-level: debug\nroot-path: /llm\n")
    flags = [f"--config={folder}/config.yaml", "--served-model-name=m", "--otlp-traces-endpoint"]
    options = {"engine_code": ENGINE, "server_code": FRONT_END, "env": {"OTEL_BSP_SCHEDULE_DELAY": "20"}}
    with Server(folder / "server", "llama3-tiny", *flags, collector.grpc_endpoint, **options) as server:
        yield server.ready()


def line_of(server, request_id):
    """Waits for the one line of a request."""
    until(lambda: server.entries(request_id=request_id))
    server.get("/live")  # A second line would have been written by now.
    [line] = server.entries(request_id=request_id)
    return line


def post(server, route, body, request_id, **headers):
    return server.http("POST", route, body, {"X-Request-Id": request_id, **headers})


def test_every_line_is_json_whoever_wrote_it(watched):
    os.kill(watched.pid, signal.SIGUSR1)
    [native] = until(lambda: watched.entries(logger="stderr"))
    assert native["message"] == "E0000 a native library \ufffd"
    [warning] = until(lambda: watched.entries(logger="py.warnings"))
    assert "a library's warning" in warning["message"]
    assert watched.entries(event="engine_output", message="engine: a line from the engine", level="WARNING")
    assert "swap-space" in watched.entries()[0]["message"]  # It was logged before the format was known.
    [ready] = watched.entries(event="ready")
    assert (ready["http_address"], ready["grpc_address"]) == (watched.http_address, watched.address)
    assert all(datetime.fromisoformat(entry["time"]).tzinfo for entry in watched.entries())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "The harbour", "max_tokens": 3}),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 3}),
        ("/v1/responses", {"input": CHAT, "max_output_tokens": 3}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 3}),
    ],
)
def test_each_http_api_reports_a_request_once_within_its_callers_trace(watched, collector, route, body, stream):
    request_id = f"{route}-{stream}"
    body = body | {"temperature": 0, "stream": stream}
    assert post(watched, route, body, request_id, traceparent=TRACEPARENT, tracestate="a=b")[0] == 200
    line = line_of(watched, request_id)
    wanted = {"call": f"POST {route}", "status": "200", "completion_tokens": 3, "model": "m", "trace_id": TRACE_ID}
    assert wanted.items() <= line.items() and line["error"] is None
    assert 0 < line["queue_seconds"] <= line["first_token_seconds"] < line["total_seconds"]
    span = collector.span(request_id)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE_ID, PARENT_ID, "a=b")
    assert "harbour" not in watched.log + str(span)


def test_a_grpc_calls_span_has_vllms_name_and_attributes(watched, collector):
    sampling = {"max_tokens": 5, "temperature": 0.5, "top_p": 0.75, "n": 2, "ignore_eos": True}
    request = pb.GenerateRequest(text=CASE["prompt"], sampling=sampling, request_id="grpc")
    with grpc.insecure_channel(watched.address) as channel:
        list(InferenceServiceStub(channel).Generate(request, metadata=[("traceparent", TRACEPARENT)]))
    span = collector.span("grpc")
    assert (span.name, span.kind, span.parent_span_id.hex()) == ("llm_request", Span.SPAN_KIND_SERVER, PARENT_ID)
    assert (span.status.code, collector.resource["service.name"]) == (Status.STATUS_CODE_UNSET, "jaxserve")
    found = {name.removeprefix("gen_ai."): value for name, value in attributes(span).items()}
    wanted = {f"request.{name}": sampling[name] for name in ("max_tokens", "temperature", "top_p", "n")}
    wanted |= {"usage.prompt_tokens": len(CASE["prompt_token_ids"]), "usage.completion_tokens": 10}
    assert wanted.items() <= found.items()
    queue, prefill, decode, inference = (
        found[f"latency.time_in_{name}"] for name in ("queue", "model_prefill", "model_decode", "model_inference")
    )
    assert queue + prefill == pytest.approx(found["latency.time_to_first_token"])
    assert prefill + decode == pytest.approx(inference) and queue + inference < found["latency.e2e"]
    assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 == pytest.approx(found["latency.e2e"], abs=1e-5)
    line = line_of(watched, "grpc")
    assert (line["status"], line["finish_reason"], line["completion_tokens"]) == ("OK", "length", 10)
    assert line["queue_seconds"] == pytest.approx(queue, abs=1e-6)


def test_the_sdk_sends_a_traceparent_with_a_prompt_a_list_and_texts_to_embed(watched, collector):
    watched.client.generate("a", max_tokens=1, request_id="sdk-one", traceparent=TRACEPARENT)
    watched.client.generate(["a"], max_tokens=1, request_id="sdk-list", traceparent=TRACEPARENT)
    with pytest.raises(InvalidRequestError, match="generates text"):
        watched.client.embed("a", request_id="sdk-embed", traceparent=TRACEPARENT)
    for request_id in ("sdk-one", "sdk-list", "sdk-embed"):
        assert collector.span(request_id).parent_span_id.hex() == PARENT_ID


def test_a_broken_traceparent_starts_a_new_trace_and_an_unsampled_one_gets_no_span(watched, collector):
    for request_id, traceparent in [("unsampled", TRACEPARENT.removesuffix("01") + "00"), ("broken", "00-nonsense")]:
        body = {"prompt": "a", "max_tokens": 1}
        assert post(watched, "/v1/completions", body, request_id, traceparent=traceparent, tracestate="x y")[0] == 200
    assert "x y" not in watched.log
    span = collector.span("broken")
    assert (span.parent_span_id, span.trace_id.hex()) == (b"", line_of(watched, "broken")["trace_id"])
    assert not collector.spans_of("unsampled") and line_of(watched, "unsampled")["trace_id"] is None


def test_refusals_and_faults_are_reported_once_and_without_the_requests_text(watched, collector):
    before = watched.metrics()
    post(watched, "/v1/completions", {"prompt": "a", "max_tokens": "harbour"}, "wrong-type")
    post(watched, "/v1/completions", {"prompt": "a", "model": "harbour\n"}, "wrong-model")
    post(watched, "/v1/responses", {"input": "harbour " * 900, "stream": True}, "too-long")
    post(watched, "/v1/completions", {"prompt": "a"}, "bug")
    with pytest.raises(InvalidRequestError):
        watched.client.generate("harbour " * 900, request_id="too-long-grpc")
    for request_id, status, error, level in [
        ("wrong-type", "400", "InvalidRequestError", "INFO"),
        ("wrong-model", "404", "ModelNotFoundError", "INFO"),
        ("too-long", "200", "InvalidRequestError", "INFO"),
        ("bug", "500", "KeyError", "WARNING"),
        ("too-long-grpc", "INVALID_ARGUMENT", "InvalidRequestError", "INFO"),
    ]:
        line = line_of(watched, request_id)
        assert (line["status"], line["error"], line["level"], line["queue_seconds"]) == (status, error, level, None)
        span = collector.span(request_id)
        assert (span.status.code, attributes(span)["error.type"]) == (Status.STATUS_CODE_ERROR, error)
    assert (
        "KeyError: 'oops'"
        in watched.entries(level="ERROR", message="a request met a fault in the server")[0]["traceback"]
    )
    assert (watched.metrics() - before)["jaxserve:request_errors_total"] == 5
    assert "harbour" not in watched.log + str(collector.spans)


def test_other_calls_get_a_line_and_no_span_and_probes_are_at_the_debug_level(watched, collector):
    levels = {"/v1/models": "INFO", "/ready": "DEBUG", "/metrics": "DEBUG"}
    levels |= {f"/llm{route}": level for route, level in levels.items()}
    for route, level in levels.items():
        watched.http("GET", route, headers={"X-Request-Id": route})
        line = line_of(watched, route)
        assert (line["status"], line["level"], line["trace_id"]) == ("200", level, None)


def test_clients_that_leave_are_reported_as_such_and_not_as_errors(watched):
    before = watched.metrics()
    with contextlib.closing(http.client.HTTPConnection(watched.http_address)) as connection:
        body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 400}
        connection.request("POST", "/v1/completions", json.dumps(body), {"X-Request-Id": "left"})
        connection.getresponse().readline()
    line = line_of(watched, "left")
    assert (line["status"], line["finish_reason"], line["error"]) == ("499", "abort", None)
    with grpc.insecure_channel(watched.address) as channel:
        for index in range(20):
            request = pb.GenerateRequest(text="a", sampling={"ignore_eos": True, "n": 8}, request_id=f"left-{index}")
            call = InferenceServiceStub(channel).Generate(request)
            next(call)
            call.cancel()
    assert {line_of(watched, f"left-{index}")["status"] for index in range(20)} == {"CANCELLED"}
    assert (watched.metrics() - before)["jaxserve:request_errors_total"] == 0


@pytest.mark.slow
def test_a_recovery_shows_on_the_request_that_lived_through_it(watched, collector):
    stream = watched.client.stream("a", max_tokens=100, ignore_eos=True, request_id="survivor")
    next(stream)
    os.kill(watched.engine_pid, signal.SIGKILL)
    list(stream)
    line = line_of(watched, "survivor")
    assert (line["status"], line["recoveries"], line["completion_tokens"]) == ("OK", 1, 100)
    span = collector.span("survivor")
    crashed, replaced = span.events
    assert (crashed.name, replaced.name) == ("engine_crashed", "engine_replaced")
    assert span.start_time_unix_nano < crashed.time_unix_nano < replaced.time_unix_nano < span.end_time_unix_nano
    [crash] = watched.entries(event="engine_crash")
    assert "SIGKILL" in crash["cause"] and attributes(crashed)["jaxserve.cause"] == crash["cause"]


@pytest.mark.slow
def test_a_move_and_a_reply_that_shutdown_cuts_off_are_flushed_over_http(serve, collector):
    flags = ["-dp=2", "--log-format=json", "--log-level=warning", "--otlp-traces-endpoint", collector.http_endpoint]
    env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "3600000"}
    notes_pid = f"""{SLOW_STEPS}
    import os, pathlib
    from jaxserve.engine.scheduler.scheduler import Scheduler
    def update(self, *arguments, real=Scheduler.update_from_output):
        pathlib.Path(__file__).with_name(f"stepped-{{os.getpid()}}").touch()
        return real(self, *arguments)
    Scheduler.update_from_output = update
    """
    server = serve("llama3-tiny", *flags, env=env | {"OTEL_SERVICE_NAME": "mine"}, engine_code=notes_pid)
    [ready] = until(lambda: server.entries(event="ready"))
    server.http_address = ready["http_address"]
    folder = server.log_path.parent
    for path in folder.glob("stepped-*"):
        path.unlink()
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 500}
    with contextlib.closing(http.client.HTTPConnection(server.http_address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"X-Request-Id": "cut"})
        reply = connection.getresponse()
        reply.readline()
        [stepped] = folder.glob("stepped-*")
        os.kill(int(stepped.name.removeprefix("stepped-")), signal.SIGKILL)
        [crash] = until(lambda: server.entries(event="engine_crash"))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0

    [span] = collector.spans_of("cut")
    assert [event.name for event in span.events] == ["engine_crashed", "moved"]
    assert attributes(span.events[1]) == {"jaxserve.replica": crash["replica"]}
    assert span.status.message == "UnavailableError: the server shut down before the reply was complete"
    assert collector.resource["service.name"] == "mine"
    assert server.entries(request_id="cut", status="200", error="UnavailableError", level="WARNING", recoveries=1)
    assert server.entries(level="INFO") == [ready]


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_neither_requests_nor_shutdown(serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "1"}
        env["OTEL_EXPORTER_OTLP_TIMEOUT"] = "3600"
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}/v1/traces"
        server = serve("llama3-tiny", "--otlp-traces-endpoint", endpoint, env=env).ready()
        for _ in range(3):
            assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
        server.process.terminate()
        assert server.process.wait(120) == 0
    assert "the collector did not take the last spans" in server.log


@pytest.mark.parametrize(
    ("code", "protocol", "words"),
    [
        ("sys.modules['opentelemetry.sdk'] = None", "grpc", "[otel]"),
        ("pass", "http/json", "grpc or http/protobuf"),
        ("pass", "http/protobuf", "/v1/traces"),
    ],
)
def test_tracing_that_cannot_work_is_refused_with_the_fix(tmp_path, collector, code, protocol, words):
    env = in_engine(tmp_path, "pass", code) | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol}
    flags = ["--device=cpu", "--port=0", "--grpc-port=0", "--otlp-traces-endpoint", collector.grpc_endpoint]
    done = jaxserve("serve", CHECKPOINTS / "llama3-tiny", *flags, env=env)
    problem, fix = done.stderr.splitlines()
    assert done.returncode == 2 and problem.startswith("error: ") and words in fix
