"""Groups of real servers on loopback, each with two CPU devices: what they serve, and what they outlive."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxserve import Client, UnavailableError
from jaxserve_client.replies import join
from tests.support.checkpoints import CHECKPOINTS, copy, expected, with_tokenizer
from tests.support.servers import SLOW_STEPS, Server, alive, jaxserve, reserved_port, until
from tests.support.spawns import REFUSES

pytestmark = pytest.mark.slow

CASES = expected("llama3-tiny")["cases"]
SAMPLED = {"temperature": 1.2, "seed": 3, "top_p": 0.9, "repetition_penalty": 1.3, "logprobs": 2, "prompt_logprobs": 1}
REQUESTS = [(case["prompt_token_ids"], {"temperature": 0}) for case in CASES] + [
    (CASES[0]["prompt_token_ids"], SAMPLED)
]
REQUESTS += [("a", {"temperature": 1.1, "seed": 4, "guided_regex": "([a-z]{3} [0-9]{2};){99}", "ignore_eos": False})]
NOTES_ITS_ENVIRONMENT = f"""{SLOW_STEPS}
    import os, pathlib
    pathlib.Path(__file__).with_name("environment").write_text(str(dict(os.environ)))
"""


class Group:
    def __init__(self, folder, *flags):
        self.folder, self.port, self.started = folder, reserved_port(), []
        self.leader = self.follower = None
        self._flags = *flags, "--nnodes=2", f"--master-port={self.port}"

    def host(self, rank, *flags, model="llama3-tiny", env=None, server_code=""):
        env = {"JAXSERVE_CLUSTER_SECRET": "hunter2\n", "NCCL_IB_HCA": "mlx5"} | (env or {})
        folder, flags = self.folder / str(len(self.started)), (*self._flags, f"--node-rank={rank}", *flags)
        self.started.append(
            Server(folder, model, *flags, engine_code=NOTES_ITS_ENVIRONMENT, server_code=server_code, env=env)
        )
        return self.started[-1].following() if rank else self.started[-1]

    def open_streams(self):
        """Each has its first chunk, and most of its tokens still to come."""
        client = self.leader.client
        streams = [
            client.stream(prompt, max_tokens=48, **{"ignore_eos": True} | options) for prompt, options in REQUESTS
        ]
        with ThreadPoolExecutor() as threads:
            return [*zip(threads.map(next, streams), streams, strict=True)]

    def is_serving(self):
        hosts = self.leader, self.follower
        return all(
            host and host.process.poll() is None and host.get("/health")[1]["state"] == "ready" for host in hosts
        )

    def close(self):
        for server in self.started:
            server.close()


def tokens_of(streams):
    return [join([first, *rest]).token_ids for first, rest in streams]


@pytest.fixture(scope="module")
def expected_tokens(server):
    """The tokens of a single host, which other tests check. The first 24 of each are the reference's."""
    replies = (
        server.client.generate(prompt, max_tokens=48, **{"ignore_eos": True} | options) for prompt, options in REQUESTS
    )
    tokens = [reply.token_ids for reply in replies]
    assert [each[:24] for each in tokens[:3]] == [case["token_ids"] for case in CASES]
    return tokens


@pytest.fixture(scope="module")
def groups():
    """Those that have been started, the latest last."""
    started = []
    yield started
    for group in started:
        group.close()


@pytest.fixture
def pipeline(groups, tmp_path):
    """Two stages on two hosts. Tests share the group for as long as they leave it serving."""
    if groups and groups[-1].is_serving():
        return groups[-1]
    if groups:
        groups[-1].close()
    groups.append(group := Group(tmp_path, "-tp=2", "-pp=2", "--kv-offloading-size=0.1"))
    group.follower = group.host(1)
    until(lambda: "waiting for host 0" in group.follower.log)
    assert group.follower.get("/health") == (503, {"state": "starting"})
    group.leader = group.host(0).ready()
    return group


def test_two_stages_on_two_hosts_give_the_reference_tokens_and_only_rank_0_serves(pipeline, expected_tokens):
    leader, follower = pipeline.leader, pipeline.follower
    assert tokens_of(pipeline.open_streams()) == expected_tokens
    info = leader.client.model_info()
    assert (info.tensor_parallel_size, info.pipeline_parallel_size, info.nnodes) == (2, 2, 2)
    assert follower.get("/health") == follower.get("/live") == (200, {"state": "ready"})
    status, body = follower.get("/v1/models")
    assert status == 503 and "send requests to rank 0" in body["error"]["message"]
    assert "the all-reduce between hosts runs at" in leader.log and "looks like plain TCP" in leader.log
    for host in (leader, follower):
        environment = host.termination_log.with_name("environment").read_text()
        assert "'NCCL_IB_HCA': 'mlx5'" in environment and "hunter2" not in environment + host.log


@pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
def test_hosts_that_meet_on_loopback_listen_on_nothing_else(pipeline):
    pids = [pid for host in (pipeline.leader, pipeline.follower) for pid in (host.process.pid, host.engine_pid)]
    lines = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout.splitlines()
    addresses = [line.split()[3] for line in lines if any(f"pid={pid}," in line for pid in pids)]
    assert len(addresses) >= 5 and all("127.0.0.1" in address for address in addresses)


def test_callers_that_do_not_belong_are_refused_and_harm_nobody(pipeline, expected_tokens):
    crashes = pipeline.leader.metrics()["jaxserve:engine_deaths_total"]
    for junk in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\x03\0\0\0abc", b"\xff" * 4096):
        with socket.create_connection(("127.0.0.1", pipeline.port)) as connection:
            connection.sendall(junk)
    callers = {
        "another JAXSERVE_CLUSTER_SECRET": pipeline.host(1, env={"JAXSERVE_CLUSTER_SECRET": ""}),
        "--block-size is 32 on host 1 (127.0.0.1), but 16 on host 0": pipeline.host(1, "--block-size=32"),
        "have --node-rank 1": pipeline.host(1),
    }
    for words, caller in callers.items():
        status, problem, _ = caller.error()
        assert status == 2 and words in problem
    assert tokens_of(pipeline.open_streams()) == expected_tokens
    assert (
        pipeline.leader.metrics()["jaxserve:engine_deaths_total"] == crashes and "Traceback" not in pipeline.leader.log
    )


@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        ("leader's engine", "the engine of host 0 was killed by SIGKILL"),
        ("follower's engine", "the engine of host 1 was killed by SIGKILL"),
        ("follower", "the engine lost host 1, whose link closed"),
    ],
)
def test_streams_outlive_any_engine_and_a_whole_follower_with_the_same_tokens(pipeline, expected_tokens, victim, cause):
    leader, follower = pipeline.leader, pipeline.follower
    engines = leader.engine_pid, follower.engine_pid
    pids = {"leader's engine": engines[0], "follower's engine": engines[1], "follower": follower.process.pid}
    streams = pipeline.open_streams()
    before = leader.metrics()
    os.kill(pids[victim], signal.SIGKILL)
    until(lambda: leader.get("/ready")[0] == 503)
    assert cause in leader.get("/health")[1]["cause"] and leader.get("/live")[0] == 200
    assert leader.metrics()["vllm:num_requests_waiting"] > 0, "the streams ended before the kill"
    if victim == "follower":
        pipeline.follower = pipeline.host(1)
    assert tokens_of(streams) == expected_tokens
    assert not any(map(alive, engines))
    # A new follower has a new host cache, and a hit needs the shards of every host.
    grown = leader.metrics() - before
    assert bool(grown["vllm:kv_offload_load_bytes_total"]) != bool(grown["jaxserve:host_cache_failed_loads_total"])
    assert bool(grown["jaxserve:host_cache_failed_loads_total"]) == (victim == "follower")
    assert leader.get("/ready")[0] == pipeline.follower.get("/ready")[0] == 200


def test_a_follower_that_is_told_to_stop_first_finishes_the_streams_and_is_then_waited_for(pipeline, expected_tokens):
    leader, streams = pipeline.leader, pipeline.open_streams()
    pipeline.follower.process.terminate()
    until(lambda: leader.get("/health")[1]["state"] == "draining")
    assert tokens_of(streams) == expected_tokens and pipeline.follower.process.wait(60) == 0
    until(lambda: leader.get("/health")[1]["state"] == "recovering")
    pipeline.follower = pipeline.host(1)
    assert tokens_of(pipeline.open_streams()) == expected_tokens


def test_on_sigterm_the_group_finishes_its_streams_and_ends_whole(pipeline, expected_tokens):
    hosts, streams = (pipeline.follower, pipeline.leader), pipeline.open_streams()
    children = [pid for host in hosts for pid in host.children()]
    for host in hosts:
        host.process.terminate()
        until(lambda host=host: host.get("/health") == (503, {"state": "draining"}))
    assert pipeline.leader.grpc_health() == "NOT_SERVING"  # This waits while the gRPC port changes servers.
    with Client(pipeline.leader.address, resume_timeout=0) as client, pytest.raises(UnavailableError, match="draining"):
        client.generate("a")
    assert tokens_of(streams) == expected_tokens
    assert [host.process.wait(60) for host in hosts] == [0, 0] and not any(map(alive, children))


def test_one_mesh_across_two_hosts_gives_the_reference_tokens_from_either_format_and_any_state_of_the_caches(
    tmp_path, expected_tokens
):
    assert jaxserve("convert", CHECKPOINTS / "llama3-tiny", tmp_path / "converted").returncode == 0
    cache = tmp_path / "cache"
    with contextlib.closing(Group(tmp_path, "-tp=4", "--kv-offloading-size=0.1")) as group:
        group.leader = group.host(0)
        until(lambda: "waiting for host 1" in group.leader.log)
        follower = group.host(
            1, model=tmp_path / "converted", env={"JAX_COMPILATION_CACHE_DIR": str(cache)}, server_code=REFUSES
        )
        group.leader.ready()
        streams = group.open_streams()
        # Rank 0 now loads a program that the follower must compile again.
        forwards = sorted(cache.glob("*forward*"))
        assert len(forwards) == 2, "a follower must keep what it compiles"
        forwards[0].unlink()
        shutil.rmtree(tmp_path / "converted")  # The follower's next engine reads the files that it had opened.
        os.kill(follower.engine_pid, signal.SIGABRT)
        assert tokens_of(streams) == expected_tokens
        assert "while serving, the engine of host 1 was killed by SIGABRT" in group.leader.log
        assert follower.log.count("an engine could not be started") == 1
        assert group.leader.metrics()["vllm:kv_offload_load_bytes_total"] > 0


def test_a_followers_weights_that_are_overwritten_end_the_group_at_the_next_crash(tmp_path):
    model = copy("llama3-tiny", tmp_path)
    shard = model / "model-00001-of-00003.safetensors"
    with contextlib.closing(Group(tmp_path, "-tp=2", "-pp=2")) as group:
        follower = group.host(1, model=model)
        leader = group.host(0).ready()
        until(lambda: "engine ready" in follower.log)
        content = shard.read_bytes()
        weights_start = 8 + int.from_bytes(content[:8], "little")
        shard.write_bytes(content[:weights_start].ljust(len(content), b"\0"))
        os.kill(leader.engine_pid, signal.SIGKILL)
        for host in (leader, follower):
            status, problem, _ = host.error()
            assert status != 0 and f"on host 1, {shard} was overwritten" in problem
        assert leader.log.count("engine ready") == 1


def test_whole_experts_on_two_hosts_give_the_reference_tokens_through_a_crash(tmp_path):
    folder, case = with_tokenizer("gpt-oss-mxfp4", tmp_path), expected("gpt-oss-mxfp4")["cases"][1]
    with contextlib.closing(Group(tmp_path, "-tp=2", "-ep")) as group:
        follower = group.host(1, model=folder)
        leader = group.host(0, model=folder).ready()
        assert "each device holds 3 of a layer's 5 experts whole" in leader.log and "experts in fp4" in leader.log
        stream = leader.client.stream(case["prompt_token_ids"], temperature=0, max_tokens=24)
        first = next(stream)
        os.kill(until(follower.engine_pids)[-1], signal.SIGKILL)
        assert join([first, *stream]).token_ids == case["token_ids"]
        assert leader.metrics()["jaxserve:engine_deaths_total"] == 1


@pytest.mark.release
@pytest.mark.parametrize(("name", "layout"), [("qwen3.5-tiny", "-tp=2 -pp=2"), ("qwen3.5-moe-tiny", "-tp=4")])
def test_recurrent_layers_on_two_hosts_give_the_reference_tokens_from_snapshots_and_through_a_crash(
    tmp_path, name, layout
):
    case = expected(name)["cases"][-1]
    with contextlib.closing(Group(tmp_path, *layout.split())) as group:
        follower = group.host(1, model=name)
        leader = group.host(0, model=name).ready()
        for cached in (0, 128):
            reply = leader.client.generate(case["prompt_token_ids"], temperature=0, max_tokens=24)
            assert (reply.token_ids, reply.usage.cached_tokens) == (case["token_ids"], cached)
        stream = leader.client.stream(case["prompt_token_ids"], temperature=0, max_tokens=24)
        first = next(stream)
        os.kill(until(follower.engine_pids)[-1], signal.SIGKILL)
        assert join([first, *stream]).token_ids == case["token_ids"]
        assert leader.metrics()["jaxserve:engine_deaths_total"] == 1
