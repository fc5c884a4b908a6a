"""Hosts that cannot form a group each say why in one line, before any engine has started."""

import pytest

from jaxserve import LLM
from jaxserve.config.settings import Config
from jaxserve.engine.devices.collectives import judge_bandwidth
from jaxserve.errors import StartupError
from jaxserve.loopback import resolves_to_loopback
from jaxserve.supervisor.multihost.fingerprint import find_mismatch, host_fingerprint
from tests.support.checkpoints import copy, edit_json, edit_tensors
from tests.support.servers import reserved_port, until

OLDER = "from jaxserve_client import _version; import jaxserve_client; jaxserve_client.__version__ = '0.0.9'"
# The host takes its --master-addr for another machine's. Even without the check, it would call only this one.
NOTHING_IS_LOOPBACK = "from jaxserve import loopback; loopback.resolves_to_loopback = lambda host: False"


def retrained(folder):
    def edit(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 1

    edit_tensors(folder / "model.safetensors", edit)


@pytest.fixture
def host(serve):
    flags = "-tp=2", "--nnodes=2", f"--master-port={reserved_port()}"
    return lambda rank, *more, model="qwen2-tiny", **options: serve(model, *flags, f"-r={rank}", *more, **options)


@pytest.mark.parametrize(
    ("flags", "code", "edit", "words"),
    [
        (["--max-model-len=64"], "", None, "--max-model-len is 64 on host 1 (127.0.0.1), but not given on host 0"),
        ([], OLDER, None, "the version of jaxserve is 0.0.9 on host 1"),
        ([], "", lambda folder: edit_json(folder / "config.json", {"rms_norm_eps": 0.5}), "norm_eps is 0.5 on host 1"),
        (["--hf-overrides.rope_theta=7"], "", None, "the model's RoPE is [RopeSpec(kind='default', theta=7.0"),
        ([], "", retrained, "the digest of the checkpoint's model.layers.1.mlp.up_proj.weight is"),
    ],
    ids=["setting", "version", "config", "overrides", "weights"],
)
def test_a_difference_ends_both_hosts_with_its_name(host, tmp_path, flags, code, edit, words):
    folder = copy("qwen2-tiny", tmp_path)
    if edit:
        edit(folder)
    for each in (host(0), host(1, *flags, model=folder, server_code=code)):
        status, problem, fix = each.error()
        assert status == 2 and words in problem and fix.startswith("  try: ")
        assert "opening the devices" not in each.log and "Traceback" not in each.log


def test_a_follower_that_cannot_start_tells_rank_0_why(host, tmp_path):
    folder, leader = tmp_path / "absent", host(0)
    until(lambda: "waiting for host 1" in leader.log)
    assert host(1, model=folder).error()[0] == 2
    status, problem, _ = leader.error()
    assert status == 2 and "host 1 cannot start" in problem and "there is no folder" in problem


@pytest.mark.parametrize(("rank", "words"), [(0, "host 1 did not join at 127.0.0.1"), (1, "host 0 did not answer")])
def test_an_absent_host_is_named(host, rank, words):
    status, problem, fix = host(rank, "--distributed-timeout-seconds=1").error()
    assert status == 2 and words in problem and f"--node-rank {1 - rank}" in fix


@pytest.mark.parametrize("rank", [0, 1])
def test_off_loopback_there_must_be_a_secret(host, rank):
    alone = host(rank, env={"JAXSERVE_CLUSTER_SECRET": " "}, server_code=NOTHING_IS_LOOPBACK)
    status, problem, _ = alone.error()
    assert status == 2 and "JAXSERVE_CLUSTER_SECRET is not set" in problem


def test_only_loopback_addresses_count_as_loopback():
    assert all(resolves_to_loopback(host) for host in ("127.0.0.1", "127.0.1.1", "::1", "localhost"))
    assert not any(resolves_to_loopback(host) for host in ("0.0.0.0", "::", "192.0.2.1"))  # They are only parsed.


def test_hosts_may_differ_in_where_they_listen_and_keep_the_model_but_not_in_their_gpus():
    group = {"device": "cuda", "tensor_parallel_size": 2, "nnodes": 2}
    leader = host_fingerprint(Config(model="a", served_model_name=("x",), **group), ["NVIDIA H20"])
    follower = Config(model="/b", node_rank=1, port=1, master_addr="other-name", **group)
    assert find_mismatch(leader, host_fingerprint(follower, ["NVIDIA H20"]), "host 1") is None
    error = find_mismatch(leader, host_fingerprint(follower, ["NVIDIA H200"]), "host 1")
    assert error.problem == "the kind of device is NVIDIA H200 on host 1, but NVIDIA H20 on host 0"


def test_only_a_bandwidth_that_tcp_could_give_is_a_warning():
    slow, fast = (
        judge_bandwidth(figure, Config(device="cuda", tensor_parallel_size=2, nnodes=2)) for figure in (2.5, 45)
    )
    assert slow.warning and "2.5 GB/s" in slow.text and "NCCL_DEBUG=INFO" in slow.text
    assert not fast.warning and "45 GB/s" in fast.text


def test_an_embedded_model_cannot_be_a_follower():
    with pytest.raises(StartupError, match="jaxserve serve"):
        LLM("m", tensor_parallel_size=2, nnodes=2, node_rank=1)
