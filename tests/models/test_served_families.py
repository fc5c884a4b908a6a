"""The newer families behind a real server."""

import json
import os
import re
import signal

import pytest

from jaxserve_client.replies import join
from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.servers import SLOW_STEPS, jaxserve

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


@pytest.mark.parametrize("name", ["qwen3.5-moe-tiny", pytest.param("qwen3.5-tiny", marks=pytest.mark.release)])
def test_a_converted_hybrid_serves_choices_and_grammars_from_snapshots_and_through_a_crash(serve, tmp_path, name):
    assert jaxserve("convert", CHECKPOINTS / name, tmp_path / "out").returncode == 0
    server, cases = serve(tmp_path / "out", engine_code=SLOW_STEPS).ready(), expected(name)["cases"]
    client, longest = server.client, cases[-1]
    greedy = {"temperature": 0, "max_tokens": 24, "logprobs": 0}
    guided = {"temperature": 1.1, "seed": 4, "max_tokens": 40, "n": 3, "guided_regex": "([a-z]{3} [0-9]{2};){99}"}

    choices = client.generate(longest["prompt"], **guided).choices
    assert len({choice.text for choice in choices}) == 3
    assert all(re.match("[a-z]{3} [0-9]{2};[a-z]", choice.text) for choice in choices)
    assert client.generate(longest["prompt"], **greedy).usage.cached_tokens == 128  # Of 150.
    scores = client.generate(longest["prompt"], prompt_logprobs=0, **greedy).prompt_logprobs
    assert [score.logprob for score in scores[1:]] == pytest.approx(longest["prompt_logprobs"][1:], abs=1e-3)
    assert "WARNING" not in server.log

    streams = [client.stream(case["prompt"], **greedy) for case in cases] + [client.stream(longest["prompt"], **guided)]
    firsts = [next(stream) for stream in streams]
    os.kill(server.engine_pid, signal.SIGKILL)
    *replies, resumed = (join([first, *rest]) for first, rest in zip(firsts, streams, strict=True))
    assert server.metrics()["jaxserve:engine_deaths_total"] == 1
    assert [choice.token_ids for choice in resumed.choices] == [choice.token_ids for choice in choices]
    for reply, case in zip(replies, cases, strict=True):
        assert reply.token_ids == case["token_ids"]
        assert [score.logprob for score in reply.logprobs] == pytest.approx(case["logprobs"], abs=1e-3)
