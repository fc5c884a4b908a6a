"""The KV pool's size. Llama-3.1-8B has 8,030,261,248 parameters, and 128 KiB of KV for each token."""

import pytest

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.planning.advice import plan_limits
from tests.support.checkpoints import CHECKPOINTS

GIB, WEIGHTS, TOKEN = 2**30, 2 * 8_030_261_248, 128 * 1024
LLAMA_8B = read_model_config(CHECKPOINTS / "llama-3.1-8b-shape")


def plan(usable, gpu=True, working=GIB, **settings):
    config = Config(model="m", **settings)
    return plan_limits(config, LLAMA_8B, "bfloat16", gpu=gpu, usable=usable, measure=lambda limits: working)


@pytest.mark.parametrize("working", [GIB, 3 * GIB])
def test_a_gpu_gives_the_pool_all_that_the_weights_and_the_step_leave(working):
    limits, [budget] = plan(70 * GIB, working=working)
    assert budget.weights == WEIGHTS
    assert 0 <= 70 * GIB - WEIGHTS - working - limits.num_pages * 16 * TOKEN < 2 * 16 * TOKEN
    assert (limits.max_model_len, limits.max_num_seqs, limits.max_num_batched_tokens) == (131072, 256, 8192)


def test_with_no_length_given_it_takes_the_longest_that_fits():
    limits, _ = plan(20 * GIB)
    assert 32000 < limits.max_model_len == limits.num_pages * 16 < 33200


def test_a_length_that_was_given_is_never_cut_and_the_advice_works():
    with pytest.raises(StartupError, match=r"15\.0 GiB a device for weights.*4\.0 GiB for one 32768-token") as refusal:
        plan(int(19.5 * GIB), max_model_len=32768)
    advised = int(refusal.value.fix.split()[1].rstrip(","))
    assert plan(int(19.5 * GIB), max_model_len=advised)[0].max_model_len == advised
    assert "--tensor-parallel-size 2" in refusal.value.fix


def test_weights_that_do_not_fit_are_refused_before_anything_is_compiled():
    with pytest.raises(StartupError, match=r"14\.4 GiB is usable"):
        plan_limits(Config(model="m"), LLAMA_8B, "float16", gpu=True, usable=int(14.4 * GIB), measure=pytest.fail)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"max_num_seqs": 4, "max_model_len": 1024}, 4096),
        ({}, 2 * GIB // TOKEN),
        ({"max_model_len": 32768}, 32768),
        ({"kv_cache_memory_bytes": 3 * GIB}, 3 * GIB // TOKEN),
        ({"num_gpu_blocks_override": 7, "block_size": 32}, 224),
    ],
)
def test_a_cpu_takes_what_the_settings_can_use_up_to_a_cap(settings, tokens):
    limits, _ = plan(64 * GIB, gpu=False, **settings)
    assert limits.num_pages * limits.page_size == tokens


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_gpu_blocks_override": 4, "max_model_len": 100}, "64 tokens, too few for one request of 100"),
        ({"kv_cache_memory_bytes": 100}, "0 tokens, too few"),
        ({"kv_cache_memory_bytes": 60 * GIB}, "60.0 GiB for 30720 pages"),
    ],
)
def test_a_pool_size_that_cannot_work_is_refused(settings, words):
    with pytest.raises(StartupError, match=words):
        plan(70 * GIB, **settings)


# Qwen3.5-27B has 48 recurrent layers, each with 48 matrices of 128 x 128 and 3 inputs of 10,240 channels, in float32.
QWEN_27B = read_model_config(CHECKPOINTS / "qwen3.5-27b-shape")
STATE = 48 * (48 * 128 * 128 + 3 * 10_240) * 4


def plan_hybrid(usable, **settings):
    config = Config(model="m", **settings)
    return plan_limits(config, QWEN_27B, "bfloat16", gpu=True, usable=usable, measure=lambda limits: GIB)


@pytest.mark.parametrize(("settings", "share"), [({}, 1 / 2), ({"enable_prefix_caching": False}, 1 / 2)])
def test_states_and_pages_share_the_memory_and_the_states_limit_the_running_requests(settings, share):
    limits, [budget] = plan_hybrid(70 * GIB, **settings)
    room = 70 * GIB - budget.weights - GIB
    assert limits.num_states == int(share * room) // STATE
    kv_bytes = limits.num_pages * 16 * 16 * 2 * 4 * 256 * 2
    assert 0 <= room - (limits.num_states + 1) * STATE - kv_bytes < 2 * 2**20
    running_share = 3 / 4 if settings.get("enable_prefix_caching", True) else 1
    assert limits.max_num_seqs == int(running_share * limits.num_states)


def test_a_larger_max_num_seqs_never_runs_fewer_short_requests_and_a_small_one_leaves_the_whole_context():
    plans = [plan_hybrid(70 * GIB, max_num_seqs=slots)[0] for slots in (4, 32, 48, 64, 256)]
    running = [min(limits.max_num_seqs, int(limits.concurrency(2048))) for limits in plans]
    assert running == sorted(running) and running[:3] == [4, 32, 48]
    assert plans[0].max_model_len == 262144


def test_states_give_way_to_a_length_that_was_given_and_are_named_when_nothing_fits():
    limits, _ = plan_hybrid(70 * GIB, max_model_len=262144)
    assert limits.max_model_len == 262144 and 2 <= limits.num_states < 20
    with pytest.raises(
        StartupError, match=r"for recurrent states and 16\.0 GiB for one 262144-token request"
    ) as refusal:
        plan_hybrid(67 * GIB, max_model_len=262144)
    assert refusal.value.advice[0] == f"--max-model-len {plan_hybrid(67 * GIB)[0].max_model_len}"
