"""Hugging Face ids, through the real client library against a small hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.servers import jaxserve

COMMIT = "a" * 40
FILES = {path.name: path.read_bytes() for path in (CHECKPOINTS / "llama3-tiny").iterdir()}
FILES |= {"consolidated.safetensors": b"1", "original/tokenizer.model": b"2", "pytorch_model.bin": b"3"}
NEEDED = FILES.keys() - {"consolidated.safetensors", "original/tokenizer.model", "pytorch_model.bin", "expected.json"}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path = self.path.partition("?")[0]
        if "/team/tiny" not in path:
            return (
                401 if "gated" in path else 404,
                {"X-Error-Code": "GatedRepo" if "gated" in path else "RepoNotFound"},
                b"",
            )
        if "/no-such-branch" in path:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if match := re.fullmatch(r"/team/tiny/resolve/\w+/(.+)", path):
            self.server.asked.add(match[1])
            return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(FILES[match[1]]).hexdigest()}, FILES[match[1]]
        if "/tree/" in path:
            entry = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in FILES.items()
            ]
            return 200, {}, json.dumps(entry).encode()
        about = {"id": "team/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        return 200, {}, json.dumps(about).encode()

    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked = set()
        hub.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def test_an_id_downloads_only_what_is_read_and_then_serves_offline(hub, serve):
    case = expected("llama3-tiny")["cases"][0]
    for env in (hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
        server = serve("team/tiny", env=env).ready()
        assert server.client.generate(case["prompt"], temperature=0, max_tokens=24).token_ids == case["token_ids"]
        assert hub.asked == NEEDED


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["team/gated"], "team/gated is gated"),
        (["team/tinny"], "team/tinny is neither a folder nor a model"),
        (["team/tiny", "--revision", "no-such-branch"], "no revision no-such-branch"),
        (["team/tiny", "--max-model-len", "1M"], "the model allows 512"),
    ],
)
def test_a_mistake_is_one_line_and_downloads_no_weights(hub, arguments, words):
    done = jaxserve("serve", *arguments, "--port=0", "--grpc-port=0", env=hub.env)
    assert done.returncode == 2
    assert words in done.stderr.splitlines()[-2] and "Traceback" not in done.stderr
    assert not any(name.endswith(".safetensors") for name in hub.asked)
