"""An engine fills the host cache, and the next one gives the tokens of transformers from it."""

import dataclasses

import pytest

from jaxserve.checkpoint.lora.peft import read_adapter
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import SamplingOptions
from jaxserve.planning import advice
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, copy, edit_json, edit_tensors, expected
from tests.support.simulated_copies import shared_memory
from tests.support.speculation import replies

slow = pytest.mark.slow
release = pytest.mark.release
SMALL = {"max_num_batched_tokens": 16, "max_model_len": 256}


@pytest.fixture
def memory():
    with shared_memory(2**25) as file:
        yield file.fileno()


def long_case(name):
    return expected(name)["cases"][-1]


@pytest.mark.parametrize(
    ("name", "settings", "num_cached"),
    [
        ("llama3-tiny", {}, 144),
        pytest.param("gemma3-tiny", {"tensor_parallel_size": 3, "block_size": 4}, 148, marks=slow),
        pytest.param("qwen3.5-tiny", {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, 128, marks=slow),
        pytest.param("llama3-tiny", {"pipeline_parallel_size": 3, "attention_backend": "xla"}, 144, marks=release),
        pytest.param("gemma4-e-tiny", {}, 144, marks=release),
        pytest.param("gemma4-tiny", {"tensor_parallel_size": 4}, 144, marks=release),
        pytest.param("gpt-oss-tiny", {"pipeline_parallel_size": 2}, 144, marks=release),
        pytest.param("qwen3-next-tiny", {"tensor_parallel_size": 3}, 128, marks=release),
    ],
)
def test_the_next_engine_goes_on_from_the_pages_and_snapshots_of_the_last(memory, name, settings, num_cached):
    case = long_case(name)
    first = engines.start(CHECKPOINTS / name, memory, **SMALL, **settings)
    assert engines.run(first, [engines.make_request(case)]) == ([case["token_ids"]], [0])

    second = engines.start(CHECKPOINTS / name, memory, **SMALL, **settings)
    assert engines.run(second, [engines.make_request(case)]) == ([case["token_ids"]], [num_cached])
    assert engines.largest_logprob_error(second, [case]) < 1e-3


@slow
def test_fp8_pages_come_back_bit_for_bit_and_are_not_taken_for_wider_ones(memory):
    folder = CHECKPOINTS / "llama3-tiny"
    results = []
    for kv_cache_dtype in ("fp8", "fp8", "auto"):
        engine = engines.start(folder, memory, kv_cache_dtype=kv_cache_dtype, **SMALL)
        request = engines.make_request(long_case("llama3-tiny"), SamplingOptions(logprobs=0))
        tokens, logprobs, _ = replies(engine, [request])
        results.append((tokens, logprobs, engine.scheduler.stats.host_cache.loaded_bytes > 0))
    assert [loaded for _, _, loaded in results] == [False, True, False]
    assert results[0][:2] == results[1][:2]


@slow
def test_an_adapters_pages_come_back_for_that_adapter_alone(memory):
    folder = CHECKPOINTS / "mistral-tiny"
    adapter = read_adapter(CHECKPOINTS / "mistral-tiny-lora-all", engines.opened(folder, Config(enable_lora=True))[1])
    case = long_case("mistral-tiny-lora-all")
    base_case = long_case("mistral-tiny")
    assert case["prompt_token_ids"] == base_case["prompt_token_ids"]
    for num_cached in (0, 144):
        engine = engines.start(folder, memory, enable_lora=True, **SMALL)
        engine.handle(adapter)
        request = engines.make_request(case, lora_key=adapter.key)
        assert engines.run(engine, [request]) == ([case["token_ids"]], [num_cached])
    assert engines.run(engine, [engines.make_request(base_case)]) == ([base_case["token_ids"]], [0])


@slow
def test_an_eagle_head_drafts_from_loaded_pages_as_it_does_from_its_own(memory):
    case = long_case("llama3-tiny")
    drafter = engines.drafter(CHECKPOINTS / "eagle3-tiny", 3)
    drafts = []
    for _ in range(2):
        engine = engines.start(CHECKPOINTS / "llama3-tiny", memory, speculative_config=drafter, **SMALL)
        update = engine.scheduler.update_from_output
        drafts.append([])

        def note_drafts(step, step_output, output, update=update):
            drafts[-1] += step_output.drafts
            update(step, step_output, output)

        engine.scheduler.update_from_output = note_drafts
        tokens, [num_cached] = engines.run(engine, [engines.make_request(case)])
        assert tokens == [case["token_ids"]]
    assert num_cached == 144 and drafts[0] and drafts[0] == drafts[1]


@slow
def test_other_weights_or_another_config_find_nothing(memory, tmp_path):
    folder = copy("qwen2-tiny", tmp_path)
    case = long_case("qwen2-tiny")

    def count_cached():
        return engines.run(engines.start(folder, memory, **SMALL), [engines.make_request(case)])[1]

    def change_one_weight(tensors):
        tensors["model.layers.0.self_attn.k_proj.weight"][3, 5] += 1

    assert [count_cached(), count_cached()] == [[0], [144]]
    edit_tensors(folder / "model.safetensors", change_one_weight)
    assert count_cached() == [0]
    edit_json(folder / "config.json", {"rms_norm_eps": 0.01})
    assert count_cached() == [0]


@slow
def test_a_gpus_warm_up_of_the_copies_leaves_no_trace(memory, monkeypatch):
    def plan_limits(*arguments, real=advice.plan_limits, **options):
        limits, budgets = real(*arguments, **options)
        return dataclasses.replace(limits, gpu=True), budgets

    monkeypatch.setattr(advice, "plan_limits", plan_limits)
    case = long_case("qwen3.5-tiny")
    for num_cached in (0, 128):
        engine = engines.start(CHECKPOINTS / "qwen3.5-tiny", memory, **SMALL)
        assert engine.scheduler.stats.host_cache.stored_bytes == 0
        assert engines.run(engine, [engines.make_request(case)]) == ([case["token_ids"]], [num_cached])
        engine.scheduler.host_cache.copier.trust_all()


def test_a_size_that_holds_no_page_is_refused():
    with shared_memory(5000) as file, pytest.raises(StartupError, match="and the shortest prefix takes"):
        engines.start(CHECKPOINTS / "llama3-tiny", file.fileno(), **SMALL)
