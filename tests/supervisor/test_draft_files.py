"""Every engine of a server is given the draft's files that were opened at the start."""

import json
import os
import shutil
import signal

import pytest

from tests.support.checkpoints import CHECKPOINTS, copy, expected
from tests.support.servers import reserved_port

CASE = expected("llama3-tiny")["cases"][0]


@pytest.mark.slow
def test_a_new_engine_drafts_with_a_head_whose_folder_is_gone(serve, tmp_path):
    head = copy("eagle3-original-tiny", tmp_path)
    speculation = {
        "model": str(head),
        "num_speculative_tokens": 3,
        "num_speculative_tokens_per_batch_size": [[1, 1, 3]],
    }
    server = serve("llama3-tiny", "--speculative-config", json.dumps(speculation)).ready()
    assert f"the EAGLE-3 head {head} proposes up to 3 tokens a step" in server.log

    shutil.rmtree(head)
    os.kill(server.engine_pid, signal.SIGKILL)
    assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
    assert server.metrics()["vllm:spec_decode_num_draft_tokens_total"] > 0


@pytest.mark.slow
def test_each_host_loads_the_draft_from_its_own_folder(serve, tmp_path):
    group = ["-tp=2", "--nnodes=2", f"--master-port={reserved_port()}"]
    hosts = []
    for rank, head in enumerate([CHECKPOINTS / "eagle3-tiny", copy("eagle3-tiny", tmp_path)]):
        speculation = json.dumps({"model": str(head), "num_speculative_tokens": 2})
        hosts.append(serve("llama3-tiny", *group, f"-r={rank}", "--speculative-config", speculation))
    leader = hosts[0].ready()
    assert leader.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
