"""Where the log goes and what it looks like: for a failed start, for a follower, and within another program."""

import contextlib
import json
import logging
import signal
import subprocess
import sys

import pytest

from jaxserve.frontend.reporting.log_formats import FORMATTERS
from tests.support.checkpoints import CHECKPOINTS
from tests.support.collector import Collector, attributes
from tests.support.servers import SMALL, in_engine, jaxserve, reserved_port, until

TINY = str(CHECKPOINTS / "llama3-tiny")
PORTS = ["--device=cpu", "--port=0", "--grpc-port=0"]


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_no_text_can_start_a_record_of_its_own_or_steer_a_terminal():
    text = "a\n2027-01-01T00:00:00.000+00:00 ERROR b\rc\x1b[2Jd\u2028e\udc80"
    record = logging.makeLogRecord({"msg": "%s", "args": (text,), "levelname": "INFO"})
    first, second = FORMATTERS["text"].format(record).splitlines()
    assert first.endswith(" INFO a") and second.startswith("  2027") and r"b\rc\x1b[2Jd\u2028e" in second
    [line] = FORMATTERS["json"].format(record).encode().splitlines()
    assert json.loads(line)["message"] == text


@pytest.mark.parametrize("mistake", [["--no-such-flag"], ["--port"], ["--dtype=int3"], ["--log-level=loud"], []])
def test_with_json_the_last_error_is_an_object_with_the_fix(tmp_path, mistake):
    done = jaxserve("serve", tmp_path, *PORTS, "--log_format", "json", *mistake)
    last = [json.loads(line) for line in done.stderr.splitlines()][-1]
    assert (done.returncode, done.stdout) == (2, "")
    assert (last["level"], last["event"], last["exit_status"]) == ("ERROR", "fatal", 2) and last["fix"]


def test_with_json_a_bug_that_ends_the_server_is_one_object(tmp_path):
    env = in_engine(tmp_path, "pass", "from jaxserve import open_files\nopen_files.allow_many_open_files = None")
    done = jaxserve("serve", TINY, *PORTS, "--log-format=json", env=env)
    assert done.returncode == 1 and "TypeError" in json.loads(done.stderr)["traceback"]


def test_a_follower_logs_json_too(serve):
    flags = ["--nnodes=2", "-tp=2", "--node-rank=1", f"--master-port={reserved_port()}", "--log-format=json"]
    follower = serve("llama3-tiny", *flags, "--master-addr=127.0.0.1", env={"JAXSERVE_CLUSTER_SECRET": "s"})
    until(lambda: any("waiting for host 0" in entry["message"] for entry in follower.entries()))
    follower.process.send_signal(signal.SIGINT)
    assert follower.process.wait(60) == 0 and follower.entries()


@pytest.mark.parametrize(
    ("set_up", "settings", "lines"),
    [
        ("", "", ["w"]),
        ("", "log_level='info'", [" INFO i", " WARNING w"]),
        ("logging.basicConfig(format='mine %(message)s')", "", ["mine w"]),
        ("logging.basicConfig(format='mine %(message)s')", "log_level='info'", ["mine i", "mine w"]),
        ("logging.basicConfig(format='mine %(message)s')", "log_format='json'", ['"i"}', '"w"}']),
    ],
)
def test_an_embedded_model_changes_only_its_own_logger_and_only_if_asked(set_up, settings, lines):
    done = python(
        f"import logging, jaxserve\n{set_up}\nroot = logging.root.level, list(logging.root.handlers)\n"
        f"for _ in range(2): jaxserve.AsyncLLM({TINY!r}, device='cpu', {settings})\n"
        "logging.getLogger('jaxserve').info('i')\nlogging.getLogger('jaxserve').warning('w')\n"
        "assert root == (logging.root.level, logging.root.handlers)"
    )
    assert all(line.endswith(end) for line, end in zip(done.stderr.splitlines(), lines, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["llm.close()", ""], ids=["closed", "left open"])
def test_an_embedded_models_spans_are_children_of_its_callers(ending):
    with contextlib.closing(Collector()) as collector:
        done = python(
            "from opentelemetry.sdk.trace import TracerProvider\nfrom jaxserve import LLM\n"
            f"llm = LLM({TINY!r}, log_format='json', otlp_traces_endpoint={collector.grpc_endpoint!r}, **{SMALL})\n"
            "with TracerProvider().get_tracer('mine').start_as_current_span('rollout') as span:\n"
            "    llm.generate('a', max_tokens=2, ignore_eos=True, request_id='r')\n"
            f"print(span.get_span_context().span_id)\n{ending}"
        )
    [span] = collector.spans_of("r")
    assert int.from_bytes(span.parent_span_id) == int(done.stdout) and attributes(span)["jaxserve.status"] == "OK"
    [line] = [json.loads(line) for line in done.stderr.splitlines() if '"request_id"' in line]
    assert (line["call"], line["completion_tokens"], line["trace_id"]) == ("generate", 2, span.trace_id.hex())
