"""Engines that crash while serving, under real clients. Faults are put in by signals and a `sitecustomize`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from jaxserve import Client, DeadlineExceededError, UnavailableError
from jaxserve_client.replies import join
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.servers import SLOW_STEPS, Server, alive, until

CASES = expected("llama3-tiny")["cases"]

# Files in the server's folder steer these. With `hold`, a new engine waits before it is ready. With `broken`, every
# step aborts. A request with the salt "poison" aborts the step that admits it.
FAULTS = f"""{SLOW_STEPS}
    import os, pathlib, signal
    from jaxserve.engine import startup
    from jaxserve.engine.runner.pipeline import Pipeline
    here = pathlib.Path(__file__).parent
    def fail(*_): raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS in a secret place")
    signal.signal(signal.SIGUSR1, fail)
    def warm_up(*_, **__):
        while (here / "hold").exists(): time.sleep(0.02)
    def launch(self, step, launch=Pipeline.launch):
        if (here / "broken").exists() or any(each.request.cache_salt == "poison" for each in step.new_requests):
            os.abort()
        launch(self, step)
    startup.warm_up, Pipeline.launch = warm_up, launch
"""
QUICK = """
    from jaxserve.frontend import frontend
    from jaxserve.supervisor import restart_policy, standby
    frontend.TICK_SECONDS, standby.STANDBY_DELAY_SECONDS = 0.1, 0
    restart_policy.BACKOFF_SECONDS = tuple(pause / 10 for pause in restart_policy.BACKOFF_SECONDS)
"""

OPTIONS = [
    {"temperature": 0},
    {"temperature": 1.3, "seed": 1, "top_p": 0.9, "n": 2, "logprobs": 2},
    {"temperature": 0.8, "seed": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.7, "min_tokens": 50},
    {"temperature": 0, "presence_penalty": 1.5, "logit_bias": {7: 3}, "stop": ["e e e e e e", "the end"]},
    {"temperature": 1.1, "seed": 4, "guided_regex": "([a-z]{3} [0-9]{2};){99}", "ignore_eos": False},
]


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fragile") / "server"
    with Server(folder, "llama3-tiny", "--step-timeout=4", engine_code=FAULTS, server_code=QUICK) as server:
        server.folder = folder
        yield server.ready()


def streams_of(client):
    prompts = (case["prompt"] for case in CASES * 2)
    return [
        client.stream(prompt, max_tokens=60, **{"ignore_eos": True} | options)
        for prompt, options in zip(prompts, OPTIONS, strict=False)
    ]


def gist(chunks):
    reply = join(chunks)
    choices = [(each.token_ids, each.text, each.finish_reason, len(each.logprobs or ())) for each in reply.choices]
    return choices, reply.usage.prompt_tokens, reply.usage.completion_tokens


@pytest.fixture(scope="module")
def undisturbed(fragile):
    with ThreadPoolExecutor() as threads:
        gists = [*map(gist, threads.map(list, streams_of(fragile.client)))]
    assert gists[0][0][0][0][:24] == CASES[0]["token_ids"]
    return gists


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (signal.SIGKILL, "was killed by SIGKILL: something outside jaxserve ended it"),
        (signal.SIGABRT, "was killed by SIGABRT"),
        (signal.SIGUSR1, "exited with status 1: a GPU kernel made an illegal memory access"),
        (signal.SIGSTOP, "finished no step in 4 s (--step-timeout)"),
    ],
    ids=["killed", "aborts", "raises", "hangs"],
)
def test_streams_outlive_their_engine_with_the_tokens_of_an_undisturbed_run(fragile, undisturbed, fault, cause):
    before, old, cause = fragile.metrics(), fragile.engine_pid, f"while serving, the engine {cause}"
    events = fragile.openai.completions.create(
        model="", prompt=CASES[0]["prompt"], max_tokens=60, temperature=0, stream=True, extra_body={"ignore_eos": True}
    )
    streams = streams_of(fragile.client)
    firsts = [[next(stream), next(stream)] for stream in streams]
    (fragile.folder / "hold").touch()
    os.kill(old, fault)
    until(lambda: fragile.get("/ready")[0] != 200)
    assert fragile.get("/ready") == (503, {"state": "recovering", "cause": cause})
    assert fragile.get("/health") == (200, {"state": "recovering", "cause": cause})
    assert fragile.get("/live")[0] == 200 and fragile.grpc_health() == "NOT_SERVING"
    with ThreadPoolExecutor() as threads:
        newcomer = threads.submit(fragile.client.generate, CASES[1]["prompt"], temperature=0, max_tokens=24)
        until(newcomer.running)
        (fragile.folder / "hold").unlink()
        assert newcomer.result().token_ids == CASES[1]["token_ids"]
    assert [gist([*first, *stream]) for first, stream in zip(firsts, streams, strict=True)] == undisturbed
    assert "".join(event.choices[0].text for event in events) == undisturbed[0][0][0][1]

    assert fragile.get("/health") == (200, {"state": "ready"}) and not alive(old)
    assert cause in fragile.log and cause in fragile.termination_log.read_text()
    assert ("a secret place" in fragile.termination_log.read_text()) == (fault == signal.SIGUSR1)
    counted = fragile.metrics() - before
    assert counted["jaxserve:engine_deaths_total"] == 1 and counted["vllm:request_success_total"] == 8
    assert counted["vllm:generation_tokens_total"] == 60 + 24 + sum(made for _, _, made in undisturbed)


def test_a_frozen_engine_is_found_with_nothing_to_do_and_keep_alives_hold_both_apis(fragile):
    (fragile.folder / "hold").touch()
    os.kill(fragile.engine_pid, signal.SIGSTOP)
    until(lambda: fragile.get("/health")[1]["state"] == "recovering")
    options = {"temperature": 0, "max_tokens": 24}
    with (
        grpc.insecure_channel(fragile.address) as channel,
        fragile.openai.completions.with_streaming_response.create(
            model="", prompt=CASES[0]["prompt"], stream=True, extra_body={"return_token_ids": True}, **options
        ) as response,
    ):
        call = InferenceServiceStub(channel).Generate(pb.GenerateRequest(text=CASES[0]["prompt"], sampling=options))
        lines = filter(None, response.iter_lines())
        assert [next(call), next(call)] == [pb.GenerateResponse()] * 2
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        (fragile.folder / "hold").unlink()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert [token for event in events for token in event["choices"][0]["token_ids"]] == CASES[0]["token_ids"]
        assert [token for message in call for token in message.token_ids] == CASES[0]["token_ids"]


@pytest.mark.slow
def test_clients_that_leave_while_the_next_engine_imports_do_it_no_harm(fragile):
    before, old = fragile.metrics(), fragile.engine_pid
    for pid in sorted(fragile.children(), key=old.__eq__):  # The standby too, so that the next one starts from nothing.
        os.kill(pid, signal.SIGKILL)
        until(lambda pid=pid: not alive(pid))
    while fragile.engine_pid == old and fragile.process.poll() is None:
        with contextlib.suppress(DeadlineExceededError):
            fragile.client.generate("a", timeout=0.1)
    assert fragile.client.generate(CASES[0]["prompt"], temperature=0, max_tokens=24).token_ids == CASES[0]["token_ids"]
    assert (fragile.metrics() - before)["jaxserve:engine_deaths_total"] == 1


def test_a_prompt_that_was_half_scored_is_scored_once(fragile):
    options = {"prompt": [3 + index % 500 for index in range(480)], "prompt_logprobs": 1, "max_tokens": 1, "n": 2}
    whole = fragile.client.generate(**options).prompt_logprobs
    with ThreadPoolExecutor() as threads:
        turns = fragile.metrics()["jaxserve:engine_turns_total"]
        reply = threads.submit(fragile.client.generate, **options)
        until(lambda: fragile.metrics()["jaxserve:engine_turns_total"] > turns + 4)
        os.kill(fragile.engine_pid, signal.SIGKILL)
        for choice in reply.result().choices:
            assert [each.logprob for each in choice.prompt_logprobs[1:]] == pytest.approx(
                [each.logprob for each in whole[1:]], abs=1e-3
            )


@pytest.mark.slow
def test_a_request_that_keeps_crashing_engines_fails_alone_and_is_not_sent_again(fragile, undisturbed):
    before = fragile.metrics()
    streams = streams_of(fragile.client)
    firsts = [next(stream) for stream in streams]
    with pytest.raises(openai.InternalServerError, match=r"this request killed 4 engines in a row; last, .*SIGABRT"):
        fragile.openai.with_options(max_retries=2).completions.create(
            model="", prompt="a", extra_body={"cache_salt": "poison"}
        )
    assert [gist([first, *stream]) for first, stream in zip(firsts, streams, strict=True)] == undisturbed
    with pytest.raises(openai.InternalServerError, match="has killed engines, so this one is not run"):
        fragile.openai.completions.create(model="", prompt="a", stream=True, extra_body={"cache_salt": "poison"})
    counted = fragile.metrics() - before
    assert (counted["jaxserve:engine_deaths_total"], counted["jaxserve:killer_requests_total"]) == (4, 1)
    assert fragile.metrics()["jaxserve:safe_mode"] == 0


@pytest.mark.slow
def test_engines_that_crash_on_any_request_end_the_server_with_the_cause_and_no_request_is_blamed(serve):
    server = serve("llama3-tiny", engine_code=FAULTS, server_code=QUICK).ready()
    (server.termination_log.parent / "broken").touch()
    with Client(server.address, resume_timeout=0) as client, pytest.raises(UnavailableError, match="SIGABRT"):
        client.generate("a")
    assert server.process.wait(60) == 1
    problem = "gave up after 6 engines in a row crashed: while serving, the engine was killed by SIGABRT"
    assert problem in server.log.splitlines()[-2] and problem in server.termination_log.read_text()
    assert "another engine in 0.4 s" in server.log and not alive(server.engine_pid)


@pytest.mark.release
def test_a_short_soak_loses_nothing():
    soak = [
        sys.executable,
        CHECKPOINTS.parents[1] / "benchmarks" / "soak.py",
        "--requests=200",
        "--kills=3",
        "--long-requests=2",
        "--long-kills=1",
        "--replica-requests=1200",
        "--replica-kills=9",
        "--device=cpu",
    ]
    done = subprocess.run(soak, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("lost 0, wrong 0") == 3, done.stdout + done.stderr
