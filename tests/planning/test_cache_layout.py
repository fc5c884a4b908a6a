"""How layers are grouped into one pool of pages, and what that pool then holds. Expected values are worked by hand."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from jaxserve.config.settings import Config
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.registry import build_spec
from jaxserve.planning.cache_layout import candidate_layouts
from jaxserve.planning.memory import plan_memory
from jaxserve.planning.plan import make_plan
from jaxserve_sharding.gpus import GPUS
from jaxserve_sharding.stages import plan_stages
from tests.support.checkpoints import CHECKPOINTS

MISTRAL_7B = json.loads((CHECKPOINTS / "mistral-7b-shape" / "config.json").read_text())


def mistral(**changes):
    return ModelConfig(build_spec(ConfigJson(Path("config.json"), MISTRAL_7B | changes)))


def model_with(layers):
    """Each layer is given as its KV heads, its head size and its window."""
    specs = [
        mistral(num_hidden_layers=1, num_key_value_heads=kv_heads, head_dim=dim, sliding_window=window).spec
        for kv_heads, dim, window in layers
    ]
    return ModelConfig(replace(specs[0], layers=tuple(spec.layers[0] for spec in specs)))


def limits_of(model, **settings):
    return plan_memory(Config(**settings), model, "bfloat16", gpu=True, usable=70 * 2**30).limits


def test_plan_knows_that_a_window_holds_many_more_requests_in_the_same_bytes():
    full, _ = make_plan(Config(), mistral(), GPUS["h100"])
    windowed, _ = make_plan(Config(), mistral(sliding_window=4096), GPUS["h100"])
    assert windowed.kv_cache_tokens == full.kv_cache_tokens == full.kv_cache_bytes_per_device // (128 * 1024)
    assert full.max_concurrency == round(full.kv_cache_tokens / 32768, 2)
    # One request computes a chunk of 8,192 tokens. Each holds its window, which may straddle one more page.
    assert windowed.max_concurrency == round((full.kv_cache_tokens - 8192) / (4096 + 16), 2)


def test_a_window_and_one_chunk_are_enough_for_the_whole_context():
    enough = (4096 + 8192) // 16 + 1
    model = mistral(sliding_window=4096)
    assert limits_of(model, num_gpu_blocks_override=enough).max_model_len == 32768
    assert limits_of(model, num_gpu_blocks_override=enough - 1).max_model_len == 16 * (enough - 1)


def test_five_sliding_layers_to_one_full_make_equal_groups_and_pad_no_full_layer():
    """These are the 62 layers of Gemma 3 27B."""
    model = model_with([(8, 128, None if index % 6 == 5 else 1024) for index in range(62)])
    layout = candidate_layouts(model.spec, [stage := model.single_stage(1)], 16)[-1]
    assert layout.windows == (1024,) * 6 + (None,) and layout.num_arrays[stage] == 10


def test_layers_whose_pages_differ_strand_no_memory_under_short_requests_or_a_long_one():
    """As in Gemma 4, a full layer has half the bytes of a sliding one."""
    model = model_with([(2, 512, None) if index % 6 == 5 else (8, 256, 1024) for index in range(12)])
    pool_bytes = 2**30
    limits = limits_of(model, kv_cache_memory_bytes=pool_bytes, max_num_batched_tokens=512)
    sliding_token, full_token = 10 * 2 * 8 * 256 * 2, 2 * 2 * 2 * 512 * 2
    assert limits.kv_cache_tokens == pytest.approx(pool_bytes / (sliding_token + full_token), rel=0.001)
    assert limits.concurrency(256) == pytest.approx(limits.kv_cache_tokens / 256, rel=0.001)
    longest = limits.cache.longest_request(limits.num_pages, 10**6, 512)
    assert longest == pytest.approx((pool_bytes - (1024 + 512) * sliding_token) / full_token, rel=0.01)


layer_kinds = st.tuples(st.sampled_from([1, 2, 8]), st.sampled_from([64, 96, 128]), st.sampled_from([None, 64, 4096]))
mixed_layers = st.lists(layer_kinds, min_size=1, max_size=3).flatmap(
    lambda kinds: st.lists(st.sampled_from(kinds), min_size=3, max_size=20)
)


@settings(max_examples=60)
@given(layers=mixed_layers, tp=st.sampled_from([1, 3, 8]), pp=st.integers(1, 3))
def test_no_two_layers_share_a_place_and_each_has_its_own_window_and_size(layers, tp, pp):
    spec = model_with(layers).spec
    stages = plan_stages(len(layers), tp, pp)
    layout = candidate_layouts(spec, stages, 16)[-1]
    for stage in stages:
        blocks = {prefix: block.body.cache(tp) for prefix, block in spec.blocks(stage.layers) if block.body.cache(tp)}
        assert len({layout.places[prefix][:3] for prefix in blocks}) == len(stage.layers)
        for prefix, cache in blocks.items():
            place = layout.places[prefix]
            assert layout.windows[place.group] == cache.window
            assert place.array < layout.num_arrays[stage] and place.part < place.num_parts
            assert place.num_parts * cache.kv_heads * cache.head_dim == layout.array_width


@settings(max_examples=60)
@given(
    windows=st.lists(st.sampled_from([None, 1024]), min_size=3, max_size=40),
    pp=st.integers(1, 3),
    mib=st.integers(8, 999),
)
def test_windows_never_shorten_the_longest_request(windows, pp, mib):
    options = {"pipeline_parallel_size": pp, "kv_cache_memory_bytes": mib * 2**20}
    windowed = limits_of(model_with([(8, 128, window) for window in windows]), **options)
    full = limits_of(model_with([(8, 128, None)] * len(windows)), **options)
    assert windowed.max_model_len >= full.max_model_len
