"""Greedy tokens from the whole engine, in float32, against those of transformers."""

import jax
import pytest

from jaxserve.config import speculative
from jaxserve.ipc.messages import SamplingOptions
from tests.support import engines
from tests.support.checkpoints import (
    CHECKPOINTS,
    DENSE,
    GRANITE,
    SMOLLM2,
    WITH_EXPERTS,
    expected,
    granite_folder,
    smollm2_folder,
    variant,
)

slow, release = pytest.mark.slow, pytest.mark.release


def check_every_way(engine, cases, page_size, preempts):
    """Runs the cases all at once with an empty cache, then from the prefix cache, then alone, then resumed halfway."""
    wanted = [case["token_ids"] for case in cases]
    assert engines.run(engine, [engines.make_request(case) for case in cases])[0] == wanted
    assert engines.run(engine, [engines.make_request(case) for case in cases * 2])[0] == wanted * 2
    assert (engine.scheduler.stats.preemptions > 0) == preempts
    for case in cases:
        outputs, cached = engines.run(engine, [engines.make_request(case)])
        assert outputs == [case["token_ids"]]
        assert preempts or cached == [(len(case["prompt_token_ids"]) - 1) // page_size * page_size]
    resumed = [engines.make_request(case, num_generated=len(case["token_ids"]) // 2) for case in cases]
    assert engines.run(engine, resumed)[0] == wanted


# Every model meets every device count. A budget of 16 tokens or less takes prompts in small chunks, and one of more
# than 32 takes the other loop of XLA's attention. Budgets of 5, 13 and 48 run on XLA alone.
@pytest.mark.parametrize(
    ("name", "devices", "budget", "page_size", "small_pool"),
    [
        pytest.param("llama3-tiny", 1, 256, 16, False, marks=slow),
        ("llama3-tiny", 16, 7, 4, True),
        pytest.param("mistral-tiny", 3, 48, 4, True, marks=slow),
        ("mistral-tiny", 2, 13, 16, False),
        ("qwen2-tiny", 3, 16, 5, False),
        ("qwen3-tiny", 2, 48, 2, True),
        pytest.param("llama3-tiny", 2, 48, 4, True, marks=release),
        pytest.param("llama3-tiny", 3, 16, 32, False, marks=slow),
        pytest.param("mistral-tiny", 1, 5, 4, True, marks=slow),
        pytest.param("mistral-tiny", 16, 48, 16, False, marks=release),
        pytest.param("qwen2-tiny", 1, 48, 1, True, marks=slow),
        pytest.param("qwen2-tiny", 2, 256, 16, False, marks=release),
        pytest.param("qwen2-tiny", 16, 16, 4, True, marks=release),
        pytest.param("qwen3-tiny", 1, 3, 16, False, marks=slow),
        pytest.param("qwen3-tiny", 3, 16, 4, True, marks=release),
        pytest.param("qwen3-tiny", 16, 48, 8, False, marks=release),
    ],
)
def test_tiny_models_give_the_reference_tokens(name, devices, budget, page_size, small_pool):
    pool_tokens = 136 if name == "mistral-tiny" else 212  # Its requests hold only their windows.
    engine = engines.start(
        CHECKPOINTS / name,
        tensor_parallel_size=devices,
        max_num_batched_tokens=budget,
        block_size=page_size,
        num_gpu_blocks_override=pool_tokens // page_size if small_pool else None,
        **dict.fromkeys(("attention_backend", "linear_backend"), "xla" if budget in (5, 13, 48) else "native"),
    )
    check_every_way(engine, expected(name)["cases"], page_size, preempts=small_pool)


# Four layers in three stages and three in two are uneven. qwen2-tiny has tied embeddings, so both its stages hold them.
@pytest.mark.parametrize(
    ("name", "devices", "stages", "small_pool"),
    [
        pytest.param("llama3-tiny", 1, 3, True, marks=slow),
        pytest.param("mistral-tiny", 3, 2, False, marks=slow),
        pytest.param("qwen2-tiny", 1, 2, True, marks=slow),
    ],
)
def test_pipeline_stages_give_the_reference_tokens(name, devices, stages, small_pool):
    engine = engines.start(
        CHECKPOINTS / name,
        tensor_parallel_size=devices,
        pipeline_parallel_size=stages,
        max_num_batched_tokens=16,
        block_size=4,
        num_gpu_blocks_override=53 if small_pool else None,
    )
    check_every_way(engine, expected(name)["cases"], 4, preempts=small_pool)


def family_cases():
    """Each family meets one, three and four devices. CI takes one mesh of some, and the release check the rest."""
    in_ci = {"phi3-tiny": 3, "gemma4-e-tiny": 1, "glm4-moe-tiny": 4, "gpt-oss-tiny": 3, "qwen3-moe-tiny": 1}
    for name in DENSE + WITH_EXPERTS:
        for devices in (1, 3, 4):
            yield pytest.param(name, devices, marks=slow if in_ci.get(name) == devices else release)


@pytest.mark.parametrize(("name", "devices"), list(family_cases()))
def test_the_newer_families_give_the_reference_in_small_chunks_and_from_the_prefix_cache(name, devices):
    settings = {"max_model_len": 256, "max_num_batched_tokens": 8, "block_size": 4}
    engine = engines.start(
        CHECKPOINTS / name, tensor_parallel_size=devices, enable_expert_parallel=devices == 4, **settings
    )
    cases = expected(name)["cases"]
    check_every_way(engine, cases, 4, preempts=False)
    assert engines.largest_logprob_error(engine, cases) < 1e-3


@slow
def test_experts_in_pipeline_stages_with_prompt_lookup_give_the_reference_tokens():
    settings = {"max_num_batched_tokens": 8, "block_size": 4, "enable_expert_parallel": True}
    settings["speculative_config"] = speculative.parse({"method": "ngram", "num_speculative_tokens": 2})
    engine = engines.start(CHECKPOINTS / "gpt-oss-mxfp4", tensor_parallel_size=2, pipeline_parallel_size=2, **settings)
    check_every_way(engine, expected("gpt-oss-mxfp4")["cases"], 4, preempts=False)


@release
@pytest.mark.parametrize("devices", [1, 3, 4])
def test_granite_4_gives_the_reference_in_small_chunks_and_from_the_prefix_cache(devices):
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 400}
    engine = engines.start(granite_folder(), tensor_parallel_size=devices, **settings)
    cases = GRANITE["cases"]
    assert engines.largest_logprob_error(engine, cases) < 1e-3
    tokens, cached = engines.run(engine, [*map(engines.make_request, cases)])
    assert tokens == [case["token_ids"] for case in cases]
    assert cached == [(len(case["prompt_token_ids"]) - 1) // 16 * 16 for case in cases]


# With the test that serves them over gRPC on two devices, these chats meet each mesh and each way of running.
@slow
def test_smollm2_gives_the_reference_tokens_all_at_once_and_then_alone_from_the_cache():
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 400}
    engine = engines.start(smollm2_folder(), **settings)
    cases = SMOLLM2["cases"]
    assert engines.run(engine, [*map(engines.make_request, cases)])[0] == [case["token_ids"] for case in cases]
    for case in cases[::5] + cases[-1:]:
        cached = (len(case["prompt_token_ids"]) - 1) // 16 * 16
        assert engines.run(engine, [engines.make_request(case)]) == ([case["token_ids"]], [cached])


@release
def test_smollm2_gives_the_reference_tokens_on_three_devices_in_small_chunks_with_preemption():
    settings = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 24}
    engine = engines.start(smollm2_folder(), tensor_parallel_size=3, **settings)
    short = SMOLLM2["cases"][:-1]  # A pool that holds the long chat would hold all the others at once.
    assert engines.run(engine, [*map(engines.make_request, short)])[0] == [case["token_ids"] for case in short]
    assert engine.scheduler.stats.preemptions


@pytest.mark.slow
def test_a_window_on_some_layers_holds_with_chunks_and_the_prefix_cache(tmp_path):
    folder, case = variant("window-by-layer-types", tmp_path)
    check_every_way(engines.start(folder, max_num_batched_tokens=48), [case], 16, preempts=False)


@pytest.fixture(scope="module")
def cramped():
    settings = {
        "max_num_batched_tokens": 16,
        "block_size": 4,
        "num_gpu_blocks_override": 44,
        "enable_prefix_caching": False,
    }
    return engines.start(CHECKPOINTS / "llama3-tiny", **settings)


def test_a_seeded_request_gets_the_same_tokens_alone_in_a_full_batch_preempted_and_resumed(cramped):
    case = expected("llama3-tiny")["cases"][0]
    samplings = [SamplingOptions(1.0 + seed / 4, top_k=seed * 9, top_p=1 - seed / 30, seed=seed) for seed in range(8)]
    alone = [engines.run(cramped, [engines.make_request(case, sampling)])[0][0] for sampling in samplings]
    assert len({tuple(tokens) for tokens in [*alone, case["token_ids"]]}) == 9
    before = cramped.scheduler.stats.preemptions
    together, cached = engines.run(cramped, [engines.make_request(case, sampling) for sampling in samplings])
    assert together == alone
    assert cramped.scheduler.stats.preemptions > before and not any(cached)
    resumed = engines.make_request(case | {"token_ids": alone[3]}, samplings[3], num_generated=10)
    assert engines.run(cramped, [resumed])[0] == [alone[3]]


def test_serving_compiles_nothing(cramped):
    compiles = []

    def listen(event, seconds, **_):
        if "compile" in event:
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for count in (1, 2, 3, 9):
            cases = (expected("llama3-tiny")["cases"] * 3)[:count]
            sampling = SamplingOptions(count % 2, count, 0.9, 0.01)
            engines.run(cramped, [engines.make_request(case, sampling) for case in cases])
        assert compiles == []
        jax.jit(lambda x: x + 1)(0)
        assert compiles, "the listener does not hear compiles"
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


# On two devices, each has a single KV head.
@pytest.mark.parametrize(
    ("dtype", "devices"), [("bfloat16", 1), ("bfloat16", 2), ("float16", 1), ("float32", 1), ("float32", 2)]
)
def test_a_step_on_a_cpu_makes_no_copy_of_the_pool(dtype, devices):
    programs = engines.programs(CHECKPOINTS / "qwen2-tiny", dtype, devices=devices, pages=50_000)
    memory = programs.lower_forward(64).compile().memory_analysis()
    array = programs.state_shapes.buffers.kv_cache[0]
    layer = array.size * array.dtype.itemsize // devices
    assert memory.alias_size_in_bytes > 2 * layer
    assert memory.temp_size_in_bytes < layer / 20
