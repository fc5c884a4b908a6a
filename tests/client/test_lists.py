"""`generate` with a list of prompts, through the gRPC clients."""

import asyncio
import os
import pty
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxserve import AsyncClient, Client, DeadlineExceededError, InvalidRequestError, UnavailableError
from tests.support.checkpoints import expected
from tests.support.servers import SLOW_STEPS, Server, reserved_port, until

CASES = expected("llama3-tiny")["cases"]
PROMPTS = [case["prompt"] for case in CASES]
GREEDY = {"temperature": 0, "max_tokens": 6}
TOKENS = [case["token_ids"][:6] for case in CASES]
CHAT = [{"role": "user", "content": "Hello"}]


def tokens(replies):
    return [reply.token_ids for reply in replies]


def num_open(server):
    metrics = server.metrics()
    return metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]


@pytest.fixture(scope="module")
def small_queue(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists") / "server"
    with Server(folder, "llama3-tiny", "--max-num-queued-reqs=6", engine_code=SLOW_STEPS) as started:
        yield started.ready()


def test_a_list_of_any_prompts_in_any_container_gets_the_references_replies_in_order(server):
    client = server.client
    ids = client.tokenize(PROMPTS[0])
    mixed = [*PROMPTS, ids, np.array(ids), CHAT]
    wanted = [*TOKENS, TOKENS[0], TOKENS[0], client.generate(CHAT, **GREEDY).token_ids]
    for container in (list, tuple, iter):
        assert tokens(client.generate(container(mixed), **GREEDY)) == wanted
    assert tokens(client.generate(np.array([ids, ids]), **GREEDY)) == [TOKENS[0]] * 2
    assert tokens(client.generate(np.array(PROMPTS), **GREEDY)) == TOKENS
    assert client.generate(iter(ids), **GREEDY).token_ids == TOKENS[0]
    assert client.generate([]) == []

    async def use():
        async with AsyncClient(server.address) as client:
            return await client.generate(mixed, **GREEDY)

    assert tokens(asyncio.run(use())) == wanted


def test_a_seed_is_that_of_every_prompt_and_without_one_equal_prompts_differ(server):
    asked = {"max_tokens": 8, "ignore_eos": True, "temperature": 1.5, "n": 2}
    alone = [choice.token_ids for choice in server.client.generate("a", seed=5, **asked).choices]
    for reply in server.client.generate(["a"] * 3, seed=5, **asked):
        assert [choice.token_ids for choice in reply.choices] == alone
    assert len({tuple(reply.token_ids) for reply in server.client.generate(["a"] * 5, **asked)}) == 5


@pytest.mark.parametrize(
    ("bad", "words"), [(None, "must be"), ([], "is empty"), ("word " * 600, "context length"), ([10**6], "ids end")]
)
def test_a_bad_prompt_at_the_end_of_a_long_list_is_named_before_the_rest_has_run(server, bad, words):
    before = server.metrics()["vllm:generation_tokens_total"]
    with pytest.raises(InvalidRequestError, match=rf"^prompt\[20000\]: .*{words}") as raised:
        server.client.generate(["a"] * 20_000 + [bad], max_tokens=1)
    assert raised.value.prompt_index == 20_000
    until(lambda: not num_open(server))
    assert server.metrics()["vllm:generation_tokens_total"] - before < 1000


def test_a_bad_keyword_is_not_blamed_on_a_prompt(server):
    with pytest.raises(InvalidRequestError, match=r"^logprobs"):
        server.client.generate(PROMPTS, logprobs=500)


def test_threads_run_lists_at_once_with_one_more_thread_each_and_no_noise(server, caplog):
    before = threading.active_count()
    with ThreadPoolExecutor(2) as threads:
        lists = [threads.submit(server.client.generate, PROMPTS[:1] * 100, **GREEDY) for _ in range(2)]
        counts = []
        until(lambda: counts.append(threading.active_count()) or all(each.done() for each in lists))
    assert [tokens(each.result()) for each in lists] == [TOKENS[:1] * 100] * 2
    assert max(counts) < before + 10 and not caplog.records


@pytest.mark.slow
def test_a_small_queue_slows_a_list_and_does_not_fail_it(small_queue):
    assert tokens(small_queue.client.generate(PROMPTS[:1] * 30, **GREEDY)) == TOKENS[:1] * 30
    assert "RESOURCE_EXHAUSTED" in small_queue.log


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["timeout", "ctrl-c", "close"])
def test_a_list_that_is_ended_leaves_no_request_running(small_queue, ending):
    client = Client(small_queue.address)
    finished_before = small_queue.metrics()["vllm:generation_tokens_total"]
    error, end = {
        "timeout": (DeadlineExceededError, lambda: None),
        "ctrl-c": (KeyboardInterrupt, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)),
        "close": (UnavailableError, client.close),
    }[ending]
    with client, ThreadPoolExecutor(1) as threads:
        if ending != "timeout":
            threads.submit(lambda: until(lambda: num_open(small_queue) > 1) and end())
        with pytest.raises(error):
            client.generate(["a"] * 50, max_tokens=500, ignore_eos=True, timeout=0.5 if ending == "timeout" else None)
        until(lambda: not num_open(small_queue))
    assert small_queue.metrics()["vllm:generation_tokens_total"] - finished_before < 500


@pytest.mark.slow
def test_a_list_outlives_its_only_server_and_repeats_under_the_servers_seed(serve, caplog):
    flags = ["llama3-tiny", f"--grpc-port={reserved_port()}", "--seed=3", "--max-num-queued-reqs=16"]
    asked = {"max_tokens": 12, "ignore_eos": True, "temperature": 1.5}
    first = serve(*flags, engine_code=SLOW_STEPS).ready()
    with ThreadPoolExecutor(1) as threads, Client(first.address) as client:
        interrupted = threads.submit(client.generate, ["a"] * 60, **asked)
        until(lambda: first.metrics()["vllm:generation_tokens_total"] > 150)
        first.close()
        second = serve(*flags).ready()
        replies = interrupted.result()
    assert caplog.text.count("trying to resume") == 1
    second.close()
    assert tokens(serve(*flags).ready().client.generate(["a"] * 60, **asked)) == tokens(replies)


def test_lists_that_time_out_leave_no_noise_for_the_next(server, caplog):
    for _ in range(5):
        with pytest.raises(DeadlineExceededError, match="of 3000 replies"):
            server.client.generate(["a"] * 3000, ignore_eos=True, timeout=0.1)
    assert tokens(server.client.generate(PROMPTS, **GREEDY)) == TOKENS
    assert not caplog.records


def test_a_list_fails_at_once_if_no_server_has_ever_answered():
    with Client(f"127.0.0.1:{reserved_port()}", resume_timeout=1e6) as client, pytest.raises(UnavailableError):
        client.generate(PROMPTS)


def test_progress_is_drawn_on_a_terminal_only_and_only_if_it_is_wanted(server):
    script = (
        f"from jaxserve_client import Client\nclient = Client({server.address!r})\n"
        "client.generate(['a'] * 3, max_tokens=1)\nclient.generate(['a'] * 4, max_tokens=1, use_tqdm=False)"
    )
    piped = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert piped.stdout + piped.stderr == b""
    reader, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=terminal, check=True)
    drawn = os.read(reader, 2**16)
    os.close(reader)
    os.close(terminal)
    assert b" 3/3 " in drawn and b"/4" not in drawn
