"""The Pallas kernels without a GPU: interpreted against dense attention, lowered, and broken on purpose."""

import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_kernels.attention import backends, paged
from jaxserve_kernels.attention.paged import AttentionShape
from jaxserve_kernels.attention.pallas.work import WorkItem
from jaxserve_kernels.quantised.weight_layout import PackedShape
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.gpus import GPUS
from tests.support import pallas
from tests.support.attention import TOLERANCES

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic's interpreter needs jax 0.12")
slow = pytest.mark.slow

BATCHES = {
    "mixed": (AttentionShape(2, 4, 128, 16, "bfloat16"), [(1, 200), (37, 294), (1, 1), (9, 9)], None, 48),
    "page-edges": (
        AttentionShape(1, 8, 64, 16, "float16"),
        [(1, n) for n in (15, 16, 17, 63, 64, 65, 128, 129)],
        None,
        8,
    ),
    "split": (AttentionShape(1, 16, 128, 64, "bfloat16"), [(1, 1100), (3, 300)], None, 8),
    "group-across-tiles": (AttentionShape(1, 3, 64, 64, "bfloat16"), [(21, 64), (1, 70), (90, 256), (2, 2)], None, 120),
    "window-big-pages": (AttentionShape(1, 1, 128, 128, "float16"), [(1, 300), (140, 520), (1, 129)], 50, 144),
    "window-small-pages": (AttentionShape(1, 7, 64, 8, "float16"), [(12, 540), (1, 592), (1, 5)], 300, 16),
    "window-of-one": (AttentionShape(1, 2, 128, 32, "bfloat16"), [(64, 64)], 1, 64),
    "long-among-many": (
        AttentionShape(1, 2, 64, 64, "float16"),
        [*((1, n) for n in range(1, 11)), (1, 1500), (2, 9)],
        None,
        16,
        16,
    ),
    "wide-group": (AttentionShape(1, 24, 64, 32, "float16"), [(1, 130), (1, 3)], None, 16),
}


@pytest.fixture(scope="module")
def in_subprocess():
    """Calls a function in another process, with a limit: the interpreter hangs on a barrier that never fires."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda function, *arguments, **options: pool.apply_async(function, arguments, options).get(timeout=200)


@pytest.mark.parametrize(
    ("version", "batch", "tiles"),
    [
        *(("hopper", name, {}) for name in ("mixed", "page-edges", "split", "window-small-pages")),
        ("ampere-with-tma", "group-across-tiles", {}),
        ("ampere", "mixed", {}),
        *(pytest.param("hopper", name, {}, marks=slow) for name in ("window-big-pages", "window-of-one", "wide-group")),
        pytest.param("hopper", "group-across-tiles", {"prefill_block": 64, "prefill_stages": 3}, marks=slow),
        pytest.param("hopper", "long-among-many", {}, marks=slow),
        pytest.param("ampere-with-tma", "window-big-pages", {}, marks=slow),
        pytest.param("ampere", "split", {"decode_block": 128, "decode_stages": 3}, marks=slow),
    ],
)
def test_the_kernels_match_dense_attention_without_a_race(in_subprocess, version, batch, tiles):
    difference, raced = in_subprocess(pallas.interpret, version, *BATCHES[batch], **tiles)
    assert difference < TOLERANCES[BATCHES[batch][0].dtype]
    assert not raced


DECODE = AttentionShape(1, 4, 64, 16, "float16"), [(1, 40)], None, 8
PREFILL = AttentionShape(3, 4, 64, 16, "float16"), [(12, 40)], None, 16


@pytest.mark.parametrize(
    ("fault", "batch"),
    [("mask", PREFILL), ("page", DECODE), ("tail", PREFILL), ("wait", DECODE), ("store-wait", PREFILL)],
)
def test_a_kernel_that_is_broken_on_purpose_fails_that_test(in_subprocess, fault, batch):
    difference, raced = in_subprocess(pallas.interpret, "hopper", *batch, fault=fault)
    assert not difference < TOLERANCES["float16"] and raced == ("wait" in fault)


@pytest.mark.parametrize("span", [(1, 60), (12, 60)], ids=["decode", "prefill"])
def test_nan_in_released_pages_reaches_the_result_unless_the_values_before_the_window_are_zeroed(in_subprocess, span):
    batch = AttentionShape(1, 4, 64, 16, "float16"), [span], 20, 16
    difference, _ = in_subprocess(pallas.interpret, "hopper", *batch)
    assert difference < TOLERANCES["float16"]
    difference, raced = in_subprocess(pallas.interpret, "hopper", *batch, fault="before-window")
    assert np.isnan(difference) and not raced


@slow
@pytest.mark.parametrize(
    ("gpu", "shapes", "window"),
    [
        ("h100", AttentionShape(2, 7, 64, 8, "float16"), 100),
        ("h20", AttentionShape(1, 32, 128, 256, "bfloat16"), None),
        ("a100-40gb", AttentionShape(2, 3, 64, 16, "float16"), 4096),
        ("a100-80gb", AttentionShape(1, 64, 128, 128, "bfloat16"), None),
    ],
)
def test_unusual_shapes_have_layouts_on_both_generations(in_subprocess, gpu, shapes, window):
    assert backends.unsupported_reason("pallas", shapes, KernelTarget(GPUS[gpu].capability[0], 1, None)) is None
    assert in_subprocess(pallas.lower, gpu, shapes, window) == 2


def planned(gpu, spans, shapes, window=None, tokens=8, rows=8):
    gpu = GPUS[gpu]
    attention = backends.load("pallas", KernelTarget(gpu.capability[0], gpu.cores, gpu.tiles))
    counts, lengths = np.pad(np.array(spans), ((0, rows - len(spans)), (0, 0))).T
    batch = paged.RaggedBatch(np.cumsum([0, *counts]), lengths, np.arange(rows), jnp.zeros((rows, 2048), jnp.int32))
    return _plan(attention, batch, tokens, shapes, window)


def work_items(work):
    return WorkItem(*np.asarray(work.items).T)


_plan = jax.jit(
    lambda attention, rows, tokens, shapes, window: attention.plan(rows, tokens=tokens, shapes=shapes, window=window),
    static_argnums=(0, 2, 3, 4),
)


@pytest.mark.parametrize("gpu", ["h100", "h20", "a100-80gb"])
@pytest.mark.parametrize(("kv_heads", "neighbours", "bucket"), [(1, 0, 8), (1, 0, 256), (8, 40, 256)])
def test_one_long_stream_fills_the_gpu_evenly_also_with_one_kv_head_or_in_a_large_batch(
    gpu, kv_heads, neighbours, bucket
):
    spans, shapes = [(1, 100)] * neighbours + [(1, 32768)], AttentionShape(kv_heads, 16, 128, 16, "bfloat16")
    items = work_items(planned(gpu, spans, shapes, tokens=bucket, rows=bucket).decode)
    blocks = items.num_blocks[(items.length == 32768) & (items.num_blocks > 0)]
    assert len(blocks) * kv_heads >= GPUS[gpu].cores and np.ptp(blocks) <= 1


@pytest.mark.parametrize("window", [None, 1000])
@settings(max_examples=60)
@given(st.lists(st.tuples(st.just(1) | st.integers(1, 32), st.integers(0, 32000)), min_size=1, max_size=16))
def test_any_batch_reads_each_block_that_it_sees_once_for_each_tile_and_no_other(window, samples):
    spans, group = [(count, count + before) for count, before in samples], 7
    plan = planned("h100", spans, AttentionShape(2, group, 128, 16, "bfloat16"), window, tokens=512, rows=64)
    splits, tiles, token = work_items(plan.decode), work_items(plan.prefill), 0
    merged = [items[real] for merge in plan.decode.merges for items, real in zip(*map(np.asarray, merge), strict=True)]
    assert np.count_nonzero(tiles.num_blocks) == plan.prefill.num_items
    for row, (count, length) in enumerate(spans):
        items = merged[int(plan.decode_result_index[token])]
        read = [splits.first_block[item] + step for item in items for step in range(splits.num_blocks[item])]
        first_seen = max(length - window, 0) if window else 0
        assert read == (list(range(first_seen // 64, (length - 1) // 64 + 1)) if count == 1 else [])
        if count > 1:
            item, query = np.divmod(np.asarray(plan.prefill.result_index)[token : token + count].ravel(), 128)
            positions = length - count + np.arange(count * group) // group
            assert ((tiles.sequence_index[item] + query) // group == positions).all()
            assert (tiles.slot[item] == row).all()
            for index in set(item):
                own, first, blocks = positions[item == index], tiles.first_block[index], tiles.num_blocks[index]
                assert (first, first + blocks - 1) == (
                    (max(own[0] + 1 - window, 0) if window else 0) // 128,
                    own[-1] // 128,
                )
        token += count


@pytest.mark.parametrize(
    ("version", "shape", "dtype", "rows"),
    [
        ("hopper", PackedShape(256, 256 * 9, 4, 128, False), "bfloat16", 5),
        ("hopper", PackedShape(64, 512, 8, 32, True), "bfloat16", 70),
        ("ampere", PackedShape(128, 256, 4, 16, True), "float16", 24),
        ("ampere", PackedShape(64, 256, 8, 128, False), "float16", 16),
    ],
)
def test_the_linear_kernel_matches_numpy_without_a_race(in_subprocess, version, shape, dtype, rows):
    assert in_subprocess(pallas.multiply, version, shape, dtype, rows) == (None, False)


def test_a_linear_kernel_that_waits_too_late_fails_that_test(in_subprocess):
    assert in_subprocess(pallas.multiply, "hopper", PackedShape(64, 256, 4, 128, False), "float16", 8, "wait") != (
        None,
        False,
    )
