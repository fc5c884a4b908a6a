"""The host cache of a real server: it outlives engines, moves streams between replicas, and ends with the server."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from jaxserve_client.replies import join
from tests.support.checkpoints import expected
from tests.support.servers import SLOW_STEPS, Server, alive, until

pytestmark = pytest.mark.slow

CASE = expected("llama3-tiny")["cases"][-1]  # Its prompt has 151 tokens.
QUICK = """
    from jaxserve.supervisor import standby
    standby.STANDBY_DELAY_SECONDS = 0
"""


def generate(server, **options):
    reply = server.client.generate(CASE["prompt_token_ids"], temperature=0, max_tokens=24, **options)
    assert reply.token_ids == CASE["token_ids"]
    return reply.usage.cached_tokens


def kill_engine(server):
    num_engines = len(server.engine_pids())
    os.kill(server.engine_pid, signal.SIGKILL)
    until(lambda: len(server.engine_pids()) > num_engines and server.get("/ready")[0] == 200)


def open_host_caches(pids):
    """Returns the inodes of the host caches that these processes have open."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):  # It has ended.
            links = Path(f"/proc/{pid}/fd").iterdir()
            inodes |= {link.stat().st_ino for link in links if "jaxserve-host-cache" in os.readlink(link)}
    return inodes


def test_the_cache_outlives_one_crash_but_not_two_in_a_row_nor_the_server(tmp_path):
    with Server(tmp_path / "server", "llama3-tiny", "--kv-offloading-size=0.05", server_code=QUICK) as server:
        server.ready()
        assert generate(server) == 0
        kill_engine(server)
        assert [generate(server), generate(server, cache_salt="another")] == [144, 0]
        metrics = server.metrics()
        assert metrics["vllm:external_prefix_cache_queries_total"] == 3 * 151
        assert (metrics["vllm:external_prefix_cache_hits_total"], metrics["vllm:prefix_cache_hits_total"]) == (144, 0)
        assert 0 < metrics["vllm:kv_offload_load_bytes_total"] < metrics["vllm:kv_offload_store_bytes_total"]

        kill_engine(server)
        kill_engine(server)
        assert generate(server) == 0 and "is dropped, after two crashes in a row" in server.log

        children = server.children()
        assert len(open_host_caches([server.pid, *children])) == 1
        os.kill(server.engine_pid, signal.SIGSTOP)  # It cannot notice that its parent is gone.
        server.process.kill()
        until(lambda: not any(map(alive, children)))


def test_a_stream_moves_to_another_replica_by_a_copy(tmp_path):
    flags = "--kv-offloading-size=0.05", "-dp=2"
    with Server(tmp_path / "server", "llama3-tiny", *flags, engine_code=SLOW_STEPS) as server:
        server.ready()
        stream = server.client.stream(CASE["prompt_token_ids"], temperature=0, max_tokens=100, ignore_eos=True)
        chunks = []
        while sum(len(chunk.token_ids) for chunk in chunks) < 10:
            chunks.append(next(stream))
        replica = server.by_replica("vllm:num_requests_running").index(1)
        os.kill(server.replica_pid(replica), signal.SIGKILL)
        assert join([*chunks, *stream]).token_ids[:24] == CASE["token_ids"]
        loaded = server.by_replica("vllm:kv_offload_load_bytes_total")
        assert loaded[replica] == 0 < loaded[1 - replica]


def test_a_size_that_the_machine_cannot_hold_is_refused_before_any_engine_starts(tmp_path):
    with Server(tmp_path / "server", "llama3-tiny", "--kv-offloading-size=1000000") as server:
        status, problem, fix = server.error()
    assert status == 2 and "--kv-offloading-size takes 1000000.0 GiB" in problem and "--kv-offloading-size " in fix
