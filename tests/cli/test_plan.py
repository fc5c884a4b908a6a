"""`jaxserve plan`. Llama-3.1-8B has 8,030,261,248 parameters, and 128 KiB of KV for each token."""

import json
import subprocess
import sys

import pytest

from jaxserve.cli import main
from tests.support.checkpoints import CHECKPOINTS

LLAMA_8B = str(CHECKPOINTS / "llama-3.1-8b-shape")


@pytest.fixture
def plan(capsys):
    def run(line, size="8b"):
        status = main.run(["plan", str(CHECKPOINTS / f"llama-3.1-{size}-shape"), "--json", *line.split()])
        made = json.loads(capsys.readouterr().out)
        assert status == (0 if made["fits"] else 1)
        return made

    return run


def test_llama_8b_on_an_h20_has_the_published_weights_and_about_vllms_pool(plan):
    made = plan("--gpu H20 --max-num-seqs 32 --max-model-len 32768 --swap-space 16")
    assert made["fits"] and made["weights_bytes_per_device"] == 2 * 8_030_261_248 and made["advice"] == []
    assert made["kv_cache_tokens"] == pytest.approx(574_400, rel=0.02)
    assert made["kv_cache_bytes_per_device"] == made["kv_cache_tokens"] * 128 * 1024
    parts = sum(made[f"{part}_bytes_per_device"] for part in ("weights", "working", "kv_cache"))
    assert 0.999 * 0.9 * 95 * 2**30 < parts <= 0.9 * 95 * 2**30


@pytest.mark.parametrize(
    ("line", "among"),
    [
        ("--gpu v100-16gb", "--tensor-parallel-size 2"),
        ("--gpu v100-32gb --max-model-len 100k", "--gpu a100-40gb"),
        ("--gpu a100-40gb --dtype float32 --max-model-len 32k", "--dtype auto"),
        ("--gpu h100 --gpu-memory-utilization 0.1", "--tensor-parallel-size 4"),
    ],
)
def test_each_piece_of_advice_makes_it_fit_and_a_smaller_change_would_not(plan, line, among):
    made = plan(line)
    assert not made["fits"] and among in made["advice"]
    for advice in made["advice"]:
        assert plan(f"{line} {advice}")["fits"]
        name, value = advice.split()
        less = {"--max-model-len": 64, "--gpu-memory-utilization": -0.01}.get(name)
        # With no length given, a context of under 4096 tokens is too short to advise. One that does not fit has none.
        assert not less or plan(f"{line} {name} {type(less)(value) + less}")["max_model_len"] < 4096


def test_a_context_that_is_shortened_is_told_with_what_would_restore_it(plan):
    made = plan("--gpu v100-32gb")
    assert made["dtype"] == "float16" and made["max_model_len"] == made["kv_cache_tokens"] < 131072
    whole = "would hold the model's whole 131072 tokens"
    assert made["advice"] == [
        f"--kv-cache-dtype fp8 {whole}",
        f"--tensor-parallel-size 2 {whole}, on 2 GPUs",
        f"--pipeline-parallel-size 2 {whole}, on 2 GPUs",
    ]
    assert plan("--gpu v100-32gb --kv-cache-dtype fp8")["max_model_len"] == 131072


def test_stages_hold_all_of_the_weights_once_and_the_fullest_decides_the_pool(plan):
    made = plan("--gpu a100-40gb -pp 3")
    stages = made["stages"]
    assert [stage["layers"] for stage in stages] == [11, 11, 10]
    assert sum(stage["weights_bytes_per_device"] for stage in stages) == 2 * 8_030_261_248
    assert made["weights_bytes_per_device"] == stages[0]["weights_bytes_per_device"]
    assert sum(stage["kv_cache_bytes_per_device"] for stage in stages) == made["kv_cache_tokens"] * 128 * 1024
    held = stages[0]["weights_bytes_per_device"] + stages[0]["kv_cache_bytes_per_device"]
    assert 0.999 < (held + made["working_bytes_per_device"]) / made["usable_bytes_per_device"] <= 1


def test_8b_on_eight_h100s_is_advised_into_replicas_and_70b_into_fewer(plan):
    one, wide, replicas = plan("--gpu h100"), plan("--gpu h100 -tp 8"), plan("--gpu h100 -dp 8")
    assert (replicas["devices"], replicas["replicas"], replicas["advice"]) == (8, 8, [])
    assert replicas["total_kv_cache_tokens"] == 8 * replicas["kv_cache_tokens"] == 8 * one["kv_cache_tokens"]
    [advice] = wide["advice"]
    assert advice.startswith("--data-parallel-size 8 --tensor-parallel-size 1 has no all-reduce")
    assert f"{replicas['total_kv_cache_tokens']:,} KV tokens in all, against {wide['kv_cache_tokens']:,}" in advice

    too_many = plan("--gpu h100 -dp 8", "70b")
    assert not too_many["fits"] and too_many["advice"][0] == "--data-parallel-size 2 --tensor-parallel-size 4"
    advised = plan(f"--gpu h100 {too_many['advice'][0]}", "70b")
    assert (advised["max_model_len"], advised["devices"], advised["advice"]) == (131072, 8, [])
    assert "need 16 GPUs in one host" in plan("--gpu h100 -dp 16")["advice"][0]


def test_the_host_cache_holds_as_many_tokens_as_the_published_shapes_give(plan):
    """A token has 128 KiB of KV in the 8B model, and 504 KiB in the 405B. Sixteen GPUs hold each of 8 heads twice."""
    assert plan("--gpu h100 -dp 4 -tp 2 --kv-offloading-size 100")["host_cache_tokens"] == 100 * 2**20 // 128
    assert plan("--gpu h20 -tp 16 --kv-offloading-size 63", "405b")["host_cache_tokens"] == 63 * 2**20 // 1008


def test_405b_is_advised_onto_two_hosts_and_there_into_a_stage_for_each(plan):
    advice = plan("--gpu h20 -tp 8", "405b")["advice"]
    assert advice[:2] == ["--tensor-parallel-size 16 --nnodes 2", "--pipeline-parallel-size 2 --nnodes 2"]
    wide, staged = (plan(f"--gpu h20 -tp 8 {each}", "405b") for each in advice[:2])
    assert wide["fits"] and wide["hosts"] == 2 and staged["advice"] == []
    assert wide["advice"][0].startswith("--tensor-parallel-size 8 --pipeline-parallel-size 2 keeps every all-reduce")
    # Sixteen devices hold each of the 8 KV heads twice.
    assert staged["kv_cache_tokens"] == pytest.approx(2 * wide["kv_cache_tokens"], rel=0.03)
    assert [each["kv_cache_tokens"] for each in wide["layouts"][:2]] == [
        each["kv_cache_tokens"] for each in (wide, staged)
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "--gpu with one of"),
        ("--gpu a100", "a100-40gb"),
        ("--gpu v100-16gb --dtype bfloat16", "--dtype float16"),
        ("--gpu h100 --max-model-len 1M", "the model allows"),
        ("--gpu h100 -pp 33", "only 32 layers"),
        ("--gpu h100 -dp 2 -tp 16 --nnodes 2", "a server on each host"),
    ],
)
def test_a_mistake_is_exit_2(capsys, line, words):
    assert main.run(["plan", LLAMA_8B, *line.split()]) == 2 and words in capsys.readouterr().err


def test_the_table_needs_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxserve", "plan", LLAMA_8B, "--gpu", "h20"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "jaxlib" not in done.stderr
    assert all(words in done.stdout for words in ("14.96 GiB", "working memory", "KV pool", "131,072", "at once"))


def test_a_hybrid_has_its_states_counted_and_is_told_how_many_requests_fit(capsys):
    line = ["plan", str(CHECKPOINTS / "qwen3.5-27b-shape"), "--gpu", "a100-80gb", "-tp", "2"]
    assert main.run([*line, "--json"]) == 0
    made = json.loads(capsys.readouterr().out)
    assert 2 * made["recurrent_state_bytes_per_device"] == 48 * (48 * 128 * 128 + 3 * 10_240) * 4
    parts = sum(made[f"{part}_bytes_per_device"] for part in ("weights", "working", "kv_cache", "state_pool"))
    assert 0.999 * made["usable_bytes_per_device"] < parts <= made["usable_bytes_per_device"]
    assert main.run(line) == 0
    assert f"{3 * made['recurrent_states'] // 4}   the recurrent states are the limit" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--gpu h100", "--gpu a100-40gb -q int8"])
def test_the_advice_for_a_hybrids_whole_context_works(capsys, flags):
    def plan(more=""):
        main.run(["plan", str(CHECKPOINTS / "qwen3.5-27b-shape"), "--json", *flags.split(), *more.split()])
        return json.loads(capsys.readouterr().out)

    made = plan()
    assert made["max_model_len"] < 262144 and made["advice"]
    assert all(plan(advice.partition(" would hold")[0])["max_model_len"] == 262144 for advice in made["advice"])


def test_a_draft_adds_its_weights_and_its_kv(plan, tmp_path):
    """The head has one of Llama's layers, whose Q, K and V have twice the inputs, and 32,000 of its tokens."""
    config = json.loads((CHECKPOINTS / "llama-3.1-8b-shape" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "draft_vocab_size": 32000}))
    speculation = json.dumps({"model": str(tmp_path), "num_speculative_tokens": 3}, separators=(",", ":"))
    plain = plan("--gpu h100")
    made = plan(f"--gpu h100 -sc {speculation}")
    num_parameters = 4096 * (3 * 4096 + 2 * 6144 + 4096 + 3 * 14336 + 32000 + 4)
    assert made["draft_weights_bytes_per_device"] == 2 * num_parameters + 4 * 32000
    assert (
        made["weights_bytes_per_device"] == plain["weights_bytes_per_device"] + made["draft_weights_bytes_per_device"]
    )
    assert made["kv_cache_bytes_per_device"] == made["kv_cache_tokens"] * (128 + 4) * 1024
    assert plain["draft_weights_bytes_per_device"] == 0


# The MiB are the total memory that PyTorch has printed for these cards. It varies a little with the driver.
@pytest.mark.parametrize(
    ("gpu", "mib"), [("a10g", 22587), ("l4", 22563), ("l40s", 45589), ("rtx4090", 24207), ("h100-pcie", 81008)]
)
def test_a_pcie_card_has_the_memory_that_cuda_reports_and_is_advised_stages(plan, gpu, mib):
    made = plan(f"--gpu {gpu} -tp 2 --max-model-len 8k")
    assert made["fits"] and made["usable_bytes_per_device"] == pytest.approx(0.9 * mib * 2**20, rel=0.005)
    assert any("--pipeline-parallel-size 2" in line and "no NVLink" in line for line in made["advice"])
    assert not any("NVLink" in line for line in plan(f"--gpu {gpu} -pp 2 --max-model-len 8k")["advice"])


def test_hf_overrides_change_the_plan(plan):
    made = plan("--gpu h100 --hf-overrides.num_hidden_layers 16 --hf-overrides.max_position_embeddings 8K")
    assert made["max_model_len"] == 8192
    assert made["kv_cache_bytes_per_device"] == made["kv_cache_tokens"] * 64 * 1024
