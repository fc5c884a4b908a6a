"""An engine that starts from wrong weights gives the reference's tokens once it has been given the right ones."""

import contextlib

import pytest

from jaxserve.checkpoint.updates import updatable_tensors
from jaxserve.config.settings import Config
from jaxserve.supervisor.shared_weights import SharedWeights
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, all_tensors, expected, spoilt
from tests.support.drafts import original_layout

slow = pytest.mark.slow


@pytest.fixture
def shared():
    with contextlib.closing(SharedWeights()) as shared_weights:
        yield shared_weights


def update(engine, shared, name, only="", **settings):
    checkpoint, model = engines.opened(CHECKPOINTS / name, Config(**settings))
    arrays = all_tensors(CHECKPOINTS / name)
    updatable = updatable_tensors(model, checkpoint, "float32")
    shared.commit(shared.write({key: arrays[key] for key in updatable if only in key}, updatable))
    engine.handle(shared.current)


@pytest.mark.parametrize(
    ("name", "only", "settings"),
    [
        ("llama3-tiny", "k_proj", {"tensor_parallel_size": 2}),
        pytest.param("qwen2-tiny", "", {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("phi3-tiny", "", {"max_model_len": 256}, marks=slow),
        pytest.param("gpt-oss-tiny", "", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("mixtral-tiny", "experts.1.", {}, marks=slow),
        pytest.param("qwen3.5-moe-tiny", "", {"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=slow),
    ],
    ids=str,
)
def test_every_layout_of_tensors_is_updated_in_place_and_loaded_by_the_next_engine(
    tmp_path, shared, name, only, settings
):
    cases = expected(name)["cases"]
    folder = spoilt(name, tmp_path, only)
    settings |= {"shared_weights": shared, "enable_prefix_caching": False}
    engine = engines.start(folder, **settings)
    with pytest.raises(AssertionError):
        assert engines.largest_logprob_error(engine, cases) < 1e-3
    update(engine, shared, name, only)
    assert engines.largest_logprob_error(engine, cases) < 1e-3
    assert engines.largest_logprob_error(engines.start(folder, **settings), cases) < 1e-3


@slow
def test_an_update_is_quantised_as_the_checkpoint_would_be(tmp_path, shared):
    requests = [engines.make_request(case) for case in expected("llama3-tiny")["cases"]]
    engine = engines.start(spoilt("llama3-tiny", tmp_path), shared_weights=shared, quantization="int8")
    update(engine, shared, "llama3-tiny", quantization="int8")
    fresh = engines.start(CHECKPOINTS / "llama3-tiny", quantization="int8")
    assert engines.run(engine, requests) == engines.run(fresh, requests)


@slow
def test_a_head_that_borrows_the_embedding_drafts_on_after_an_update(tmp_path, shared):
    drafter = engines.drafter(original_layout(tmp_path), 2)
    engine = engines.start(spoilt("llama3-tiny", tmp_path), shared_weights=shared, speculative_config=drafter)
    update(engine, shared, "llama3-tiny")
    assert engines.largest_logprob_error(engine, expected("llama3-tiny")["cases"]) < 1e-3
