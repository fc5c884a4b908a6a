"""Whole servers with --speculative-config. That for prompt lookup is on a machine with no C++ compiler."""

import json
import os
import signal

import pytest

from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.servers import SLOW_STEPS, Server

pytestmark = pytest.mark.slow

CONFIG = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}'
# With two tokens to choose from, a reply repeats itself often enough for drafts, and not always.
ASKED = {"max_tokens": 120, "seed": 3, "temperature": 2.0, "logit_bias": {300: 60, 301: 58}, "logprobs": 1}


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    folder, options = (
        tmp_path_factory.mktemp("drafting") / "server",
        {"env": {"CXX": "absent"}, "engine_code": SLOW_STEPS},
    )
    with Server(folder, "llama3-tiny", "--speculative-config", CONFIG, **options) as started:
        yield started.ready()


def test_without_a_compiler_it_gives_the_reference_tokens_and_says_that_it_is_slower(drafting):
    first_start = drafting.log.partition("Ready.")[0]  # An engine that another test restarts says it again.
    [line, _] = [line for line in first_start.splitlines() if "no C++ compiler" in line]
    assert "install g++" in line and "slower" in line and drafting.client.model_info().attention_backend == "xla"
    for case in expected("llama3-tiny")["cases"]:
        assert drafting.client.generate(case["prompt"], temperature=0, max_tokens=24).token_ids == case["token_ids"]


def test_a_reply_is_that_of_a_server_without_drafts_through_a_crash_and_up_to_a_stop(server, drafting):
    wanted, tokens, logprobs = server.client.generate("Once", **ASKED), [], []
    for number, chunk in enumerate(drafting.client.stream("Once", **ASKED)):
        tokens += chunk.token_ids
        logprobs += [each.logprob for each in chunk.logprobs or ()]
        if number == 15:
            os.kill(drafting.engine_pid, signal.SIGKILL)
    assert tokens == wanted.token_ids and logprobs == pytest.approx(
        [each.logprob for each in wanted.logprobs], abs=1e-3
    )
    counted = drafting.metrics()
    assert counted["jaxserve:engine_deaths_total"] == 1
    assert (
        0 < counted["vllm:spec_decode_num_accepted_tokens_total"] < counted["vllm:spec_decode_num_draft_tokens_total"]
    )
    for start in range(40, 46):
        stopped = [
            each.client.generate("Once", stop=wanted.text[start : start + 30], **ASKED) for each in (server, drafting)
        ]
        assert len({(each.text, each.usage.completion_tokens, each.finish_reason) for each in stopped}) == 1


def test_with_a_draft_model_a_reply_is_the_same_through_a_crash_and_up_to_a_stop(server, tmp_path):
    settings = {"model": str(CHECKPOINTS / "llama3-tiny-w4a16"), "num_speculative_tokens": 3}
    settings["num_speculative_tokens_per_batch_size"] = [[1, 8, 3]]
    asked = {"max_tokens": 120, "seed": 3, "temperature": 0.8, "presence_penalty": 0.1, "ignore_eos": True}
    wanted = server.client.generate("Once", **asked)
    flags = "--speculative-config", json.dumps(settings)
    with Server(tmp_path / "server", "llama3-tiny", *flags, engine_code=SLOW_STEPS) as started:
        drafting = started.ready()
        tokens = []
        for number, chunk in enumerate(drafting.client.stream("Once", **asked)):
            tokens += chunk.token_ids
            if number == 5:
                os.kill(drafting.engine_pid, signal.SIGKILL)
        assert tokens == wanted.token_ids
        for start in range(40, 46):
            stop = wanted.text[start : start + 30]
            stopped = [each.client.generate("Once", stop=stop, **asked) for each in (server, drafting)]
            assert len({(each.text, each.usage.completion_tokens, each.finish_reason) for each in stopped}) == 1

        counted = drafting.metrics()
        by_position = [each.value for each in drafting.samples() if each.name.endswith("tokens_per_pos_total")]
        assert counted["jaxserve:engine_deaths_total"] == 1
        assert counted["vllm:spec_decode_num_drafts_total"] > by_position[0] > by_position[1] > by_position[2] > 0
