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
