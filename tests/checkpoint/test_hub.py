"""Hugging Face ids, through the real client library against a stand-in Hub."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest

from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.hub import DROP, GATED, HANG, REPOSITORY, Hub
from tests.support.servers import as_stranger, environment, jaxserve, read_only


def files_of(checkpoint):
    return {path.name: path.read_bytes() for path in (CHECKPOINTS / checkpoint).iterdir()}


UNREAD = {"consolidated.safetensors": b"1", "original/tokenizer.model": b"2", "pytorch_model.bin": b"3"}
FILES = files_of("llama3-tiny") | UNREAD
NEEDED = FILES.keys() - UNREAD.keys() - {"expected.json", "expected-fp8-kv.json"}
NEWER_FILES = files_of("qwen2-tiny")
CASE = expected("llama3-tiny")["cases"][0]
OFFLINE = {"HF_HUB_OFFLINE": "1"}

# All that `serve` does with the Hub, without the engine's start, and with less patience.
OPEN_MODEL = """
import json, logging, os, sys
from jaxserve import StartupError
from jaxserve.checkpoint import hub
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import open_model

logging.basicConfig(level="INFO")
hub.SILENCE_WITH_FALLBACK_SECONDS = hub.SILENCE_WITHOUT_FALLBACK_SECONDS = float(sys.argv[2])
try:
    model = open_model(Config(**json.loads(sys.argv[1])))
    answer = {"commit": model.folder.name, "vocab": model.vocab_size, "has_template": bool(model.chat_prompts)}
except StartupError as error:
    answer = {"error": str(error)}
print(json.dumps(answer), flush=True)
os._exit(0)
"""


@pytest.fixture
def hub(tmp_path):
    with contextlib.closing(Hub(tmp_path / "hf")) as hub:
        hub.first = hub.publish(FILES)
        hub.repository = tmp_path / "hf" / "hub" / "models--team--tiny"
        yield hub


def python(hub, code, *arguments, env=None, prefix=()):
    command = [*prefix, sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment(hub.env | (env or {})))
    assert done.returncode == 0, done.stderr
    return done


def opened(hub, env=None, prefix=(), patience=100, **settings):
    settings = json.dumps({"model": REPOSITORY} | settings)
    done = python(hub, OPEN_MODEL, settings, str(patience), env=env, prefix=prefix)
    return json.loads(done.stdout) | {"log": done.stderr}


def assert_fell_back(result, hub):
    assert (result.get("commit"), result.get("has_template")) == (hub.first, True), result
    assert result["vocab"] == json.loads(FILES["config.json"])["vocab_size"]
    assert result["log"].count(f"using the cached commit {hub.first}") == 1


@pytest.mark.slow
def test_a_mirror_that_names_the_wrong_commit_serves_only_what_is_read_and_then_serves_offline(hub, serve):
    hub.is_mirror = True
    for env in (hub.env, hub.env | OFFLINE):
        server = serve(REPOSITORY, env=env).ready()
        assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
        assert hub.downloaded == NEEDED


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["team/gated"], "team/gated is gated"),
        (["team/tinny"], "team/tinny is neither a folder nor a model"),
        (["team/tiny", "--revision", "no-such-branch"], "no revision no-such-branch"),
        (["team/tiny", "--revision", "0" * 40], f"no revision {'0' * 40}"),
        (["team/tiny", "--max-model-len", "1M"], "the model allows 512"),
    ],
)
def test_a_mistake_is_one_line_and_downloads_no_weights(hub, arguments, words):
    done = jaxserve("serve", *arguments, "--port=0", "--grpc-port=0", env=hub.env)
    assert done.returncode == 2
    assert words in done.stderr.splitlines()[-2] and "Traceback" not in done.stderr
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)


def test_a_new_commit_replaces_the_cached_one_and_a_pinned_one_needs_no_hub(hub):
    assert opened(hub)["commit"] == hub.first
    newer = hub.publish(NEWER_FILES)
    assert opened(hub)["commit"] == opened(hub, OFFLINE)["commit"] == newer
    assert (hub.repository / "refs" / "main").read_text() == newer
    hub.requests.clear()
    assert opened(hub, revision=hub.first)["commit"] == hub.first and hub.requests == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_line", "answer", "words"),
    [
        ("", HANG, "sent nothing"),
        ("/tree/", HANG, "sent nothing"),
        ("GET .*safetensors$", HANG, "sent nothing"),
        ("", 503, "503"),
        ("/resolve/", GATED, "is gated"),
        ("safetensors$", GATED, "is gated"),
        ("tokenizer_config", 404, "404"),
    ],
)
def test_the_cached_commit_serves_if_a_newer_one_cannot_be_had_and_also_offline(hub, request_line, answer, words):
    opened(hub)
    hub.publish(NEWER_FILES)
    hub.fail(request_line, answer)
    result = opened(hub, patience=2 if answer == HANG else 100)
    assert_fell_back(result, hub)
    assert words in result["log"]
    assert_fell_back(opened(hub, OFFLINE), hub)


@pytest.mark.slow
def test_a_silent_hub_delays_a_cached_model_only_for_a_while(hub, serve):
    opened(hub)
    hub.fail("", HANG)
    server = serve(REPOSITORY, env=hub.env | {"HF_HUB_ETAG_TIMEOUT": "9999"}).ready()
    assert f"using the cached commit {hub.first}" in server.log
    assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]


def test_a_read_only_cache_serves_what_it_has_and_says_why_it_has_no_more(hub, tmp_path):
    opened(hub)
    with read_only(tmp_path / "hf"):
        assert opened(hub, prefix=as_stranger())["commit"] == hub.first
        hub.publish(NEWER_FILES)
        hub.publish(NEWER_FILES, "other")
        assert_fell_back(opened(hub, prefix=as_stranger()), hub)
        assert "--download-dir" in opened(hub, prefix=as_stranger(), revision="other")["error"]


@pytest.mark.parametrize("program", ["plan", "another"])
def test_offline_the_last_complete_commit_serves_after_a_look_at_a_newer_one(hub, program):
    opened(hub)
    hub.publish(NEWER_FILES)
    if program == "plan":
        assert jaxserve("plan", REPOSITORY, "--gpu=h100", env=hub.env).returncode == 0
    else:
        python(hub, f"import huggingface_hub; huggingface_hub.hf_hub_download({REPOSITORY!r}, 'config.json')")
    assert_fell_back(opened(hub, OFFLINE), hub)


def test_a_commit_of_another_branch_is_never_the_fallback(hub):
    other = hub.publish(NEWER_FILES, "other")
    assert opened(hub, revision=other)["commit"] == opened(hub, revision="other")["commit"] == other
    for _ in range(2):
        assert "HF_HUB_OFFLINE is set" in opened(hub, OFFLINE)["error"]
        assert jaxserve("plan", REPOSITORY, "--gpu=h100", env=hub.env).returncode == 0
    assert jaxserve("plan", REPOSITORY, "--gpu=h100", env=hub.env | OFFLINE).returncode == 0


def test_a_cache_that_hf_download_filled_serves_offline(hub):
    python(hub, f"import huggingface_hub; huggingface_hub.snapshot_download({REPOSITORY!r})")
    assert_fell_back(opened(hub, OFFLINE), hub)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_line", "answer", "after"),
    [
        ("HEAD .*/main/", 429, 0),
        ("HEAD .*/main/", DROP, 0),
        ("/tree/", 503, 0),
        ("/tree/", 429, 1),
        ("HEAD .*tokenizer.json", 503, 0),
        ("GET .*tokenizer.json", 503, 0),
        ("GET .*safetensors$", 429, 0),
        ("GET .*safetensors$", 502, 0),
    ],
)
def test_with_an_empty_cache_one_failed_request_is_tried_again(hub, request_line, answer, after):
    hub.fail(request_line, answer, after=after, times=1)
    assert opened(hub).get("commit") == hub.first and hub.downloaded == NEEDED


@pytest.mark.parametrize("request_line", ["", "/tree/"])
def test_with_an_empty_cache_a_silent_hub_is_an_error(hub, request_line):
    hub.fail(request_line, HANG)
    assert "team/tiny could not be downloaded (the Hub sent nothing" in opened(hub, patience=1)["error"]


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["snapshots/*/generation_config.json", "snapshots/*/tokenizer_config.json", "trees"])
def test_a_cache_that_lacks_a_file_or_its_listing_is_an_error_until_the_hub_is_back(hub, lost):
    opened(hub)
    [path] = hub.repository.glob(lost)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "could not be downloaded" in opened(hub, OFFLINE)["error"]
    hub.fail("", 403, times=1)
    assert "403" in opened(hub)["error"]
    assert opened(hub)["commit"] == opened(hub, OFFLINE)["commit"] == hub.first


def test_a_tokenizer_may_come_from_a_repository_that_has_only_its_files(hub):
    hub.is_mirror = True
    files = files_of("mistral-tiny")
    hub.publish({name: files[name] for name in files if name.startswith("tokenizer") and name != "tokenizer.json"})
    result = opened(hub, model=str(CHECKPOINTS / "mistral-tiny"), tokenizer=REPOSITORY)
    assert "error" not in result and "tokenizer.model" in hub.downloaded


@pytest.mark.slow
def test_a_user_without_a_home_serves_from_a_private_temporary_folder(hub, serve, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (working := tmp_path / "working").mkdir()
    unset = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "HF_HOME", "JAX_COMPILATION_CACHE_DIR"))
    env = hub.env | unset | {"TMPDIR": str(temporary)}
    server = serve(REPOSITORY, "--max-num-batched-tokens=2", env=env, prefix=as_stranger(), cwd=working).ready()
    assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
    [private] = temporary.iterdir()
    assert private.stat().st_mode & 0o777 == 0o700 and [*working.iterdir()] == []
    assert [*private.rglob("*.safetensors")] and [*private.rglob("kernels-*.so")] and [*private.rglob("*.xla")]
