"""A draft that is named by a Hugging Face id, against a stand-in Hub."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.support.checkpoints import CHECKPOINTS
from tests.support.hub import REPOSITORY, Hub
from tests.support.servers import environment, jaxserve

# All that `serve` does with the Hub, without the engine's start.
OPEN_MODEL = """
import json, sys
from jaxserve.config import speculative
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import open_model

config = Config(model=sys.argv[1], speculative_config=speculative.parse(sys.argv[2]), download_dir=sys.argv[3])
print(open_model(config).draft_tensors.files.folder)
"""


@pytest.fixture
def hub(tmp_path):
    with contextlib.closing(Hub(tmp_path / "hf")) as hub:
        yield hub


def files_of(checkpoint):
    return {path.name: path.read_bytes() for path in (CHECKPOINTS / checkpoint).iterdir()}


def speculation(**keys):
    return json.dumps({"model": REPOSITORY, "num_speculative_tokens": 2} | keys)


@pytest.mark.parametrize(
    ("files", "weights"),
    [
        (files_of("eagle3-original-tiny"), "pytorch_model.bin"),
        (files_of("eagle3-tiny") | {"pytorch_model.bin": b"unread"}, "model.safetensors"),
    ],
)
def test_a_heads_revision_is_downloaded_in_one_form_and_then_opens_offline(hub, tmp_path, files, weights):
    hub.publish(files_of("qwen2-tiny"))
    commit = hub.publish(files, branch="v2")
    command = [
        sys.executable,
        "-c",
        OPEN_MODEL,
        CHECKPOINTS / "llama3-tiny",
        speculation(revision="v2"),
        tmp_path / "to",
    ]
    for offline in ("0", "1"):
        env = environment(hub.env | {"HF_HUB_OFFLINE": offline})
        done = subprocess.run(command, capture_output=True, text=True, timeout=200, env=env)
        assert done.stdout.strip() == str(tmp_path / "to" / "models--team--tiny" / "snapshots" / commit), done.stderr
        assert hub.downloaded == {"config.json", weights}


@pytest.mark.parametrize(
    ("draft", "words"), [("mistral-tiny", "another tokenizer"), ("eagle3-qwen3-tiny", "hidden size")]
)
def test_a_mismatch_is_one_line_and_downloads_no_weights(hub, draft, words):
    hub.publish(files_of(draft))
    flags = ["-sc", speculation(), "--port=0", "--grpc-port=0"]
    done = jaxserve("serve", str(CHECKPOINTS / "llama3-tiny"), *flags, env=hub.env)
    assert done.returncode == 2
    assert words in done.stderr.splitlines()[-2] and "Traceback" not in done.stderr
    assert "model.safetensors" not in hub.downloaded


def test_plan_and_doctor_download_no_weights(hub):
    hub.publish(files_of("eagle3-original-tiny"))
    arguments = [str(CHECKPOINTS / "llama3-tiny"), "-sc", speculation()]
    assert "of which the draft" in jaxserve("plan", *arguments, "--gpu", "h100", env=hub.env).stdout
    assert "the draft matches the model" in jaxserve("doctor", *arguments, env=hub.env).stdout
    assert hub.downloaded == {"config.json"}
