"""Mistral in a KV cache of a few windows, with NaN in every page that is released, on each attention backend."""

import multiprocessing

import jax
import numpy as np
import pytest

from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from jaxserve.supervisor.environment import INTERPRETER_ENVIRONMENT
from tests.support import engines, models
from tests.support.checkpoints import CHECKPOINTS, edit_json, expected, variant

WINDOW = 48  # That of mistral-tiny.


def run_with_poison(engine, requests):
    """Returns each request's output. After every step, all pages that no request holds are filled with NaN."""
    [runner] = engine.pipeline.runners
    pool = engine.scheduler._cache._pool
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.handle(request)
    while not engine.idle:
        output = engine.step()
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            outputs[request_id].append(token)
        kv_cache = runner._buffers.kv_cache
        for index, array in enumerate(kv_cache):
            poisoned = np.array(array)
            poisoned.view(np.uint8)[[0, *pool._free]] = 0xFF  # That is NaN in every type.
            kv_cache[index] = jax.device_put(poisoned, array.sharding)
    return list(outputs.values())


# A budget of more than 32 tokens takes the other loop of XLA's attention.
@pytest.mark.parametrize(
    ("backend", "budget", "page_size"),
    [("native", 16, 4), ("xla", 48, 4), pytest.param("xla", 13, 16, marks=pytest.mark.slow)],
)
def test_a_request_of_ten_windows_runs_in_a_pool_of_two_windows_and_a_chunk(backend, budget, page_size):
    settings = {"attention_backend": backend, "max_num_batched_tokens": budget, "block_size": page_size}
    num_pages = (2 * WINDOW + budget) // page_size
    folder = CHECKPOINTS / "mistral-tiny"
    small = engines.start(folder, num_gpu_blocks_override=num_pages, enable_prefix_caching=False, **settings)
    cases = expected("mistral-tiny")["cases"]
    assert run_with_poison(small, [*map(engines.make_request, cases)]) == [case["token_ids"] for case in cases]

    # The reference for the long one is the model alone, in one pass over a cache that keeps every page.
    prompt = cases[-1]["prompt_token_ids"] * 2
    request = EngineRequest(-1, prompt, [], 10 * WINDOW - len(prompt), frozenset(), SamplingOptions())
    [output] = run_with_poison(small, [request])
    assert models.logprobs(folder, prompt + output)[len(prompt) - 1 : -1].argmax(1).tolist() == output


@pytest.mark.slow
def test_full_and_windowed_layers_share_a_pool_that_could_not_hold_the_request_in_both(tmp_path):
    folder, case = variant("window-by-layer-types", tmp_path)
    settings = {"max_num_batched_tokens": 16, "block_size": 4, "enable_prefix_caching": False}
    engine = engines.start(folder, num_gpu_blocks_override=28, tensor_parallel_size=2, **settings)
    assert len(case["prompt_token_ids"]) > 28 * 4
    assert run_with_poison(engine, [engines.make_request(case), engines.make_request(case)]) == [case["token_ids"]] * 2
    assert engine.scheduler.stats.used_pages == 0


def interpreted_output(folder, case):
    jax.config.update("jax_platforms", "cpu")
    settings = {"attention_backend": "pallas-interpret", "dtype": "float16", "enable_prefix_caching": False}
    engine = engines.start(folder, max_num_batched_tokens=64, max_num_seqs=2, num_gpu_blocks_override=7, **settings)
    assert engine.scheduler._limits.cache.windows == (20,)
    return run_with_poison(engine, [engines.make_request(case)])


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic's interpreter needs jax 0.12")
def test_the_pallas_kernels_in_mosaics_interpreter_do_the_same(tmp_path, monkeypatch):
    """They need heads of 64, which only the tiny Qwen3 has. It runs apart, since the interpreter can hang."""
    folder, case = variant("window-by-layer-types", tmp_path)
    edit_json(folder / "config.json", {"layer_types": ["sliding_attention"] * 2})
    for name, value in INTERPRETER_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        job = pool.apply_async(interpreted_output, (folder, case | {"token_ids": [0] * 4}))
        [output] = job.get(timeout=400)
    prompt = case["prompt_token_ids"]
    assert models.logprobs(folder, prompt + output)[len(prompt) - 1 : -1].argmax(1).tolist() == output
