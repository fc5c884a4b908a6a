"""The newer families behind a real server."""

import json

import pytest

from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.servers import jaxserve

pytestmark = pytest.mark.slow


def test_a_converted_multimodal_checkpoint_has_only_its_text_model_and_refuses_an_image(serve, tmp_path):
    assert jaxserve("convert", CHECKPOINTS / "gemma4-moe-tiny", tmp_path / "out").returncode == 0
    assert "vision" not in (tmp_path / "out" / "jaxserve.json").read_text()
    server, reference = serve(tmp_path / "out", "--language-model-only").ready(), expected("gemma4-moe-tiny")
    for case in reference["cases"]:
        assert server.client.generate(case["prompt"], temperature=0, max_tokens=24).token_ids == case["token_ids"]
    chat = reference["tokenizer"]["chat"]
    assert server.client.tokenize(chat["messages"]) == chat["token_ids"]

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    status, _, body = server.http("POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]})
    assert status == 400 and "image_url" in json.loads(body)["error"]["message"]
    assert "WARNING" not in server.log
