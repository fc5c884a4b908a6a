"""`jaxserve run-batch`, against the reference's tokens and the HTTP routes."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import tracemalloc

import numpy as np
import pytest

from jaxserve.batch.identity import identify_job
from jaxserve.batch.input_file import open_input
from jaxserve.batch.lines import MAX_LINE_BYTES
from jaxserve.cli import main
from jaxserve.config.settings import Config
from tests.support.checkpoints import CHECKPOINTS, copy, edit_tensors, embedding_model, expected
from tests.support.servers import JAXSERVE, SLOW_STEPS, SMALL, environment, in_engine, jaxserve, until

pytestmark = pytest.mark.slow

TINY, CASES = CHECKPOINTS / "llama3-tiny", expected("llama3-tiny")["cases"]
FLAGS = [*(f"--{name}={value}" for name, value in SMALL.items()), "--served-model-name=tiny"]
CHAT = [{"role": "user", "content": "one\u2028two 龙"}]
GREEDY = {"temperature": 0, "max_tokens": 24}
REQUESTS = {
    "slow": ("/v1/completions", {"prompt": "a", "temperature": 0, "max_tokens": 100, "ignore_eos": True}),
    "reference": ("/v1/completions", {"prompt": CASES[0]["prompt"], "return_token_ids": True, **GREEDY}),
    "echo": ("/v1/completions", {"prompt": ["a\u2028b", "c"], "echo": True, **GREEDY}),
    "chat": ("/v1/chat/completions", {"model": "tiny", "messages": CHAT, "n": 2, **GREEDY}),
    "response": ("/v1/responses", {"input": "Hi", "temperature": 0, "max_output_tokens": 16}),
    "too long": ("/v1/completions", {"prompt": "word " * 600}),
    "too long a response": ("/v1/responses", {"input": "word " * 600}),
    "misspelt": ("/v1/chat/completions", {"messages": CHAT, "temprature": 0}),
    "other model": ("/v1/completions", {"model": "other", "prompt": "a"}),
    "no object": ("/v1/completions", "a"),
    "no embedder": ("/v1/embeddings", {"input": "a"}),
}


def line(custom_id, url="/v1/completions", body=None, **fields):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": "a", "max_tokens": 1}}
    return json.dumps(request | fields, ensure_ascii=False).encode() + b"\n"


BAD_LINES = [  # Each has the custom_id and the code of its result.
    (b"{not json\n", None, "invalid_json_line"),
    (b"[1]\n", None, "invalid_json_line"),
    (b'{"body": ' + b"[" * 100_000 + b"\n", None, "invalid_json_line"),
    (line("latin").replace(b'"a"', b'"\xe9"'), "latin", "BadRequestError"),
    (line(None), None, "invalid_custom_id"),
    (line(7), None, "invalid_custom_id"),
    (line("chat"), "chat", "duplicate_custom_id"),
    (line("get", method="GET"), "get", "invalid_method"),
    (line("url", "/v1/images"), "url", "invalid_url"),
    (b'{"custom_id": "body", "url": "/v1/completions"}\n', "body", "missing_body"),
    (line("stream", body={"prompt": "a", "stream": True}), "stream", "BadRequestError"),
    (line("stream 2", "/v1/responses", {"input": "a", "stream": True}), "stream 2", "BadRequestError"),
]


def results(path):
    return [json.loads(text) for text in path.read_text(encoding="utf-8").splitlines()]


def without_varying_fields(value):
    if isinstance(value, list):
        return [without_varying_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = ("id", "created", "created_at", "completed_at", "cached_tokens")
    return {key: without_varying_fields(item) for key, item in value.items() if key not in varying}


def command(folder, model=TINY):
    return ["run-batch", "--model", str(model), *FLAGS, "-i", str(folder / "in"), "-o", str(folder / "out")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder of a job that has run to its end."""
    folder = tmp_path_factory.mktemp("job")
    good = [line(custom_id, *request) for custom_id, request in REQUESTS.items()]
    (folder / "in").write_bytes(b"".join([*good, *(data for data, _, _ in BAD_LINES), line("last")]))
    done = jaxserve(*command(folder), "--max-num-queued-reqs=4", env={"JAXSERVE_API_KEY": "for-servers"})
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert "has 24 of 24 results: 6 succeeded and 18 failed" in done.stdout
    return folder


@pytest.fixture
def job(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "job")


@pytest.fixture
def run_here(capsys, monkeypatch):
    """Runs a command in this process, where it cannot start an engine, and returns its status and what it printed."""
    monkeypatch.setattr("jaxserve.cli.run_batch.Frontend", None)
    monkeypatch.setattr("jaxserve.frontend.reporting.log_setup.configure_process", lambda *_: None)
    return lambda *arguments: (main.run(list(map(str, arguments))), "".join(capsys.readouterr()))


def test_results_come_in_order_with_the_bodies_and_errors_of_http(finished, server):
    written = results(finished / "out")
    assert written[1]["response"]["body"]["choices"][0]["token_ids"] == CASES[0]["token_ids"]
    for result, (custom_id, (url, body)) in zip(written, REQUESTS.items(), strict=False):
        status, _, reply = server.http("POST", url, json.dumps(body))
        wanted = json.loads(reply.replace(b"tiny, alias", b"tiny"))
        assert (result["custom_id"], result["response"]["status_code"]) == (custom_id, status)
        assert without_varying_fields(result["response"]["body"]) == without_varying_fields(wanted)
        assert (result["error"] is None) == (status == 200)


def test_a_bad_line_gets_an_error_and_harms_no_other(finished):
    *bad, last = results(finished / "out")[len(REQUESTS) :]
    assert [(result["custom_id"], result["error"]["code"]) for result in bad] == [each[1:] for each in BAD_LINES]
    assert bad[6]["error"]["message"] == "line 18 has the custom_id of line 4"
    assert (last["custom_id"], last["error"]) == ("last", None)


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b" \n\n").rstrip(),
    ],
)
def test_a_finished_job_needs_no_engine_however_its_input_was_saved(job, run_here, save):
    before = (job / "out").read_bytes()
    (job / "in").write_bytes(save((job / "in").read_bytes()))
    status, printed = run_here(*command(job), "-tp=2")
    assert status == 0 and "6 succeeded and 18 failed. Nothing was left" in printed
    assert (job / "out").read_bytes() == before


def test_the_input_may_be_a_pipe(job):
    piped = subprocess.run([*JAXSERVE, *command(job), "-i", "-"], input=(job / "in").read_bytes(), capture_output=True)
    assert b"Nothing was left" in piped.stdout, piped.stderr


@pytest.mark.parametrize(
    ("name", "edit", "flags", "words"),
    [
        ("in", lambda data: data + line("new"), [], "another input"),
        ("in", lambda data: data.decode("latin1").encode("utf-16"), [], "not UTF-16"),
        ("in", gzip.compress, [], "holds no batch request"),
        ("in", lambda _: line("a", body={"model": "gpt-4o"}), [], "try: --served-model-name gpt-4o"),
        ("out", lambda _: b"my notes", [], "is not an output of run-batch"),
        ("out", lambda data: data + b"my notes", [], "line 25 of"),
        ("out", lambda data: data.split(b"\n", 1)[1], [], "line 1 of"),
        ("out", bytes, ["--model", CHECKPOINTS / "qwen3-tiny"], "another model"),
        ("out", bytes, ["--seed=1"], "other flags"),
        ("out", bytes, ["-o", "in"], "the input itself"),
        ("out", bytes, ["-o", "/dev/null"], "not a regular file"),
        ("out", bytes, ["-o", "absent/out"], "cannot be written"),
        ("out", bytes, ["-i", "absent"], "cannot be read"),
        ("out", bytes, ["--port=1"], "listens on nothing"),
        ("out", bytes, ["--enable-metrics"], "opens no port"),
        ("out", bytes, ["--max-inflight=0"], "at least 1"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(job, run_here, monkeypatch, name, edit, flags, words):
    monkeypatch.chdir(job)
    (job / name).write_bytes(edit((job / name).read_bytes()))
    before = {path: path.read_bytes() for path in job.iterdir()}
    status, printed = run_here(*command(job), *flags)
    assert (status, len(printed.splitlines())) == (2, 2) and words in printed, printed
    assert {path: path.read_bytes() for path in job.iterdir()} == before


def test_a_newer_checkpoint_in_the_same_folder_is_another_model(tmp_path):
    folder = copy("llama3-tiny", tmp_path)
    before = identify_job("input", Config(model=str(folder)))
    assert identify_job("input", Config(model=f"{folder}/")) == before
    shard = next(folder.glob("*.safetensors"))
    edit_tensors(shard, lambda tensors: tensors.update({name: -tensor for name, tensor in tensors.items()}))
    assert identify_job("input", Config(model=str(folder))) != before


def test_a_huge_line_is_never_held_whole(tmp_path):
    with (tmp_path / "in").open("wb") as file:
        file.seek(20 * MAX_LINE_BYTES)
        file.write(b"\n" + line("next"))
    tracemalloc.start()
    try:
        with open_input(str(tmp_path / "in"), None) as input_file:
            assert [each.data for each in input_file.lines()][1:] == [line("next").strip()]
        assert tracemalloc.get_traced_memory()[1] < 8 * MAX_LINE_BYTES
    finally:
        tracemalloc.stop()


def test_a_job_that_is_killed_torn_and_stopped_ends_like_one_that_was_not(tmp_path, run_here):
    bodies = [{"prompt": "a", "max_tokens": 2 + index % 13, "temperature": 1.5} for index in range(200)]
    lines = [line(str(index), body=body) for index, body in enumerate(bodies)]
    (tmp_path / "in").write_bytes(b"".join([*lines, line("0")]))
    out = tmp_path / "out"
    arguments = [*command(tmp_path), "--seed=1"]
    slow = environment(in_engine(tmp_path / "slow", SLOW_STEPS))
    for num_lines, stop, status in ((10, signal.SIGKILL, -9), (60, signal.SIGTERM, 143), (100, signal.SIGINT, 130)):
        with subprocess.Popen([*JAXSERVE, *arguments], env=slow, start_new_session=True) as process:
            until(lambda count=num_lines: out.exists() and out.read_bytes().count(b"\n") > count)
            assert "another run-batch" in run_here(*arguments)[1]
            os.killpg(process.pid, stop)
        assert process.returncode == status
        os.truncate(out, out.stat().st_size - 30)
    kept = out.read_bytes().rpartition(b"\n")[0]
    assert jaxserve(*arguments).returncode == 0 and out.read_bytes().startswith(kept)
    assert jaxserve(*arguments, "-o", tmp_path / "whole").returncode == 0

    *resumed, duplicate = results(out)
    choices = [result["response"]["body"]["choices"] for result in resumed]
    assert [result["custom_id"] for result in resumed] == [str(index) for index in range(200)]
    assert choices == [result["response"]["body"]["choices"] for result in results(tmp_path / "whole")[:-1]]
    assert len({each[0]["text"] for each in choices}) > 150 and duplicate["error"]["code"] == "duplicate_custom_id"


def test_no_line_is_recorded_as_failed_by_an_engine_that_is_given_up(tmp_path):
    """The first request is blamed for the crashes, and the engine is given up at the next one."""
    lines = [line(prompt, body={"prompt": prompt, "cache_salt": "poison"}) for prompt in ("a", "b", "c")]
    (tmp_path / "in").write_bytes(b"".join(lines))
    crashes = """
        import os
        from jaxserve.engine.runner.pipeline import Pipeline
        def launch(self, step, *rest, launch=Pipeline.launch):
            if any(each.request.cache_salt.endswith("poison") for each in step.new_requests):
                os.abort()
            return launch(self, step, *rest)
        Pipeline.launch = launch
    """
    impatient = """
        from jaxserve.supervisor import restart_policy
        restart_policy.MAX_BLAMED_REQUESTS = 0
        restart_policy.BACKOFF_SECONDS = (0, 0, 0, 0)
    """
    done = jaxserve(*command(tmp_path), "--max-inflight=1", env=in_engine(tmp_path / "code", crashes, impatient))
    assert done.returncode == 1 and "is failed so that others can go on" in done.stderr, done.stderr
    assert not (tmp_path / "out").exists()


def test_embeddings_are_the_references_beside_a_line_that_is_too_long(tmp_path):
    cases = expected("qwen3-tiny-embedding")["cases"]
    lines = [line(str(index), "/v1/embeddings", {"input": case["text"]}) for index, case in enumerate(cases)]
    (tmp_path / "in").write_bytes(b"".join([line("huge", body={"input": "a" * MAX_LINE_BYTES}), *lines]))
    done = jaxserve(*command(tmp_path, embedding_model("qwen3-tiny-embedding", tmp_path)))
    assert done.returncode == 0, done.stderr
    huge, *rest = results(tmp_path / "out")
    assert (huge["custom_id"], huge["error"]["code"]) == ("huge", "line_too_long")
    vectors = [result["response"]["body"]["data"][0]["embedding"] for result in rest]
    np.testing.assert_allclose(vectors, [case["embedding"] for case in cases], atol=1e-4)
