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
from jaxserve_kernels.attention.pallas.work import TokenResults, WorkItem
from jaxserve_kernels.delta_net import check as delta_net_check
from jaxserve_kernels.delta_net.check import Row
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.grouped.shapes import StackShape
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
    "group-across-tiles": (AttentionShape(1, 3, 64, 64, "bfloat16"), [(3, 64), (1, 70), (44, 256)], None, 48),
    "window-big-pages": (AttentionShape(1, 1, 128, 128, "float16"), [(1, 300), (70, 420), (1, 129)], 50, 72),
    "window-small-pages": (AttentionShape(1, 4, 64, 8, "float16"), [(12, 540), (1, 592), (1, 5)], 300, 33),
    "window-of-one": (AttentionShape(1, 2, 128, 32, "bfloat16"), [(33, 33)], 1, 40),
    "long-among-many": (
        AttentionShape(1, 2, 64, 64, "float16"),
        [*((1, n) for n in range(1, 11)), (1, 1500), (2, 9)],
        None,
        40,
        16,
    ),
    "wide-group": (AttentionShape(1, 24, 64, 32, "float16"), [(1, 130), (1, 3)], None, 16),
    "chunk-on-a-prefix": (AttentionShape(1, 2, 64, 64, "float16"), [(1, 9), (7, 1030)], None, 33),
    # With blocks of 64, the last queries see nothing of the first split.
    "splits-in-a-window": (AttentionShape(1, 1, 64, 64, "float16"), [(128, 767)], 577, 128),
    "fp8": (AttentionShape(1, 4, 128, 32, "bfloat16", fp8=True), [(1, 200), (9, 530), (3, 3)], None, 40),
    "fp8-window": (AttentionShape(2, 2, 64, 16, "float16", fp8=True), [(1, 150), (5, 300)], 100, 40),
    "sinks": (AttentionShape(2, 2, 64, 16, "bfloat16", sinks=True), [(1, 400), (1, 2), (9, 9)], 300, 40),
    "heads-of-96": (AttentionShape(1, 1, 96, 32, "float16"), [(1, 100), (9, 140)], 90, 40),
    "fp8-heads-of-96": (AttentionShape(1, 1, 96, 64, "float16", fp8=True), [(1, 100), (9, 140)], None, 40),
    "heads-of-256": (AttentionShape(1, 2, 256, 32, "float16"), [(1, 100), (20, 140)], 90, 40),
    "fp8-heads-of-256": (AttentionShape(1, 2, 256, 64, "float16", fp8=True), [(1, 70), (9, 140)], None, 40),
    "heads-of-512": (AttentionShape(1, 8, 512, 16, "float16"), [(1, 150), (5, 50)], 100, 40),
    "fp8-heads-of-512": (AttentionShape(1, 2, 512, 32, "float16", fp8=True), [(1, 40), (5, 50)], None, 40),
    "last-token-of-a-full-step": (AttentionShape(2, 1, 64, 16, "float16"), [(1, 20), (7, 9)], None, 8),
    "drafts": (AttentionShape(2, 4, 64, 16, "float16"), [(4, 322), (1, 70), (3, 3)], None, 8),
    "drafts-beside-a-prompt": (AttentionShape(1, 7, 64, 16, "float16"), [(6, 130), (7, 40), (1, 9)], 100, 40),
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
        ("hopper", "group-across-tiles", {}),
        ("ampere", "mixed", {}),
        ("hopper", "drafts", {"max_drafts": 3}),
        pytest.param("hopper", "drafts-beside-a-prompt", {"max_drafts": 5}, marks=slow),
        *(("hopper", name, {}) for name in ("chunk-on-a-prefix", "fp8", "last-token-of-a-full-step")),
        pytest.param("ampere-with-tma", "fp8-window", {}, marks=slow),
        pytest.param("hopper", "splits-in-a-window", {"prefill_block": 64, "prefill_stages": 3}, marks=slow),
        *(pytest.param("hopper", name, {}, marks=slow) for name in ("window-big-pages", "window-of-one", "wide-group")),
        pytest.param("hopper", "sinks", {}, marks=slow),
        *(pytest.param("hopper", name, {}, marks=slow) for name in BATCHES if name.startswith("heads-of")),
        *(pytest.param("hopper", name, {}, marks=pytest.mark.release) for name in BATCHES if "fp8-heads-of" in name),
        pytest.param("ampere", "heads-of-256", {}, marks=pytest.mark.release),
        pytest.param("ada-with-tma", "heads-of-512", {}, marks=slow),
        pytest.param("ada", "heads-of-256", {}, marks=pytest.mark.release),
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
PREFILL = AttentionShape(3, 4, 64, 16, "float16"), [(12, 40)], None, 33


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "batch"),
    [("mask", PREFILL), ("page", DECODE), ("tail", PREFILL), ("wait", DECODE), ("store-wait", PREFILL)],
)
def test_a_kernel_that_is_broken_on_purpose_fails_that_test(in_subprocess, fault, batch):
    difference, raced = in_subprocess(pallas.interpret, "hopper", *batch, fault=fault)
    assert not difference < TOLERANCES["float16"] and raced == ("wait" in fault)


@pytest.mark.slow
@pytest.mark.parametrize("span", [(1, 60), (12, 60)], ids=["decode", "prefill"])
def test_nan_in_released_pages_reaches_the_result_unless_the_values_before_the_window_are_zeroed(in_subprocess, span):
    batch = AttentionShape(1, 4, 64, 16, "float16"), [span], 20, 8 if span[0] == 1 else 40
    difference, _ = in_subprocess(pallas.interpret, "hopper", *batch)
    assert difference < TOLERANCES["float16"]
    difference, raced = in_subprocess(pallas.interpret, "hopper", *batch, fault="before-window")
    assert np.isnan(difference) and not raced


@slow
@pytest.mark.parametrize(
    ("gpu", "shapes", "window"),
    [
        ("h100", AttentionShape(2, 7, 64, 8, "float16", fp8=True), 100),
        ("h20", AttentionShape(1, 32, 128, 256, "bfloat16"), None),
        ("a100-40gb", AttentionShape(2, 3, 64, 16, "float16", fp8=True), 4096),
        ("a100-80gb", AttentionShape(1, 64, 128, 128, "bfloat16"), None),
    ],
)
def test_unusual_shapes_have_layouts_on_both_generations(in_subprocess, gpu, shapes, window):
    assert backends.unsupported_reason("pallas", shapes, KernelTarget(GPUS[gpu].capability[0], 1, None)) is None
    assert in_subprocess(pallas.lower, gpu, shapes, window) == 3


LLAMA = AttentionShape(8, 4, 128, 16, "bfloat16")


def planned(gpu, spans, shapes, window=None, tokens=8, rows=8, max_drafts=0):
    gpu = GPUS[gpu]
    attention = backends.load("pallas", KernelTarget(gpu.capability[0], gpu.cores, gpu.tuning, max_drafts=max_drafts))
    counts, lengths = np.pad(np.array(spans), ((0, rows - len(spans)), (0, 0))).T
    batch = paged.RaggedBatch(np.cumsum([0, *counts]), lengths, np.arange(rows), jnp.zeros((rows, 2048), jnp.int32))
    return _plan(attention, batch, tokens, shapes, window)


def work_items(work):
    return WorkItem(*np.asarray(work.items).T)


_plan = jax.jit(
    lambda attention, rows, tokens, shapes, window: attention.plan(rows, tokens=tokens, shapes=shapes, window=window),
    static_argnums=(0, 2, 3, 4),
)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["h100", "h20", "a100-80gb"])
@pytest.mark.parametrize(("kv_heads", "neighbours", "bucket"), [(1, 0, 8), (1, 0, 256), (8, 40, 256)])
def test_one_long_stream_fills_the_gpu_evenly_also_with_one_kv_head_or_in_a_large_batch(
    gpu, kv_heads, neighbours, bucket
):
    spans, shapes = [(1, 100)] * neighbours + [(1, 32768)], AttentionShape(kv_heads, 16, 128, 16, "bfloat16")
    items = work_items(planned(gpu, spans, shapes, tokens=bucket, rows=bucket).decode)
    blocks = items.num_blocks[(items.length == 32768) & (items.num_blocks > 0)]
    assert len(blocks) * kv_heads >= GPUS[gpu].cores and np.ptp(blocks) <= 1


@pytest.mark.parametrize("gpu", ["h100", "a100-80gb"])
def test_every_long_context_of_a_large_batch_is_split(gpu):
    spans = [(1, 100)] * 200 + [(1, 32000)] * 20
    items = work_items(planned(gpu, spans, LLAMA, tokens=256, rows=256).decode)
    even_share = items.num_blocks.sum() * LLAMA.kv_heads / GPUS[gpu].cores
    assert items.num_blocks.max() < even_share / 3


@pytest.mark.parametrize("gpu", ["h100", "h20", "a100-80gb"])
@pytest.mark.parametrize(("chunk", "prefix"), [(20, 8000), (100, 30000), (300, 16000), (540, 16000)])
def test_a_short_chunk_on_a_long_cached_prefix_is_split_across_the_sms(gpu, chunk, prefix):
    spans = [(1, 500)] * 5 + [(chunk, prefix + chunk)]
    blocks = work_items(planned(gpu, spans, LLAMA, tokens=768, rows=8).prefill).num_blocks
    even_share = blocks.sum() * LLAMA.kv_heads / GPUS[gpu].cores
    assert blocks.max() <= 0.8 * even_share


def test_rows_with_drafts_take_the_decode_kernel_which_splits_their_context_and_reads_it_once():
    plan = planned("h100", [(4, 32000), (4, 64), (1, 64), (5, 5)], LLAMA, tokens=48, max_drafts=3)
    blocks = work_items(plan.decode).num_blocks
    assert blocks.sum() == (32000 + 64 + 64) // 64 and np.count_nonzero(blocks) * LLAMA.kv_heads >= GPUS["h100"].cores
    assert plan.prefill.num_items == 1


def test_a_new_prompt_is_not_split():
    results = TokenResults(*np.asarray(planned("h100", [(700, 700)], LLAMA, tokens=768).prefill.results).T)
    assert set(results.num_splits[:700]) == {1}


@pytest.mark.parametrize("window", [None, 1000])
@settings(max_examples=40)
@given(st.lists(st.tuples(st.just(1) | st.integers(1, 32), st.integers(0, 32000)), min_size=1, max_size=16))
def test_the_splits_that_a_query_is_merged_from_read_each_block_that_it_sees_once(window, samples):
    spans, group = [(count, count + before) for count, before in samples], 7
    plan = planned("h100", spans, AttentionShape(2, group, 128, 16, "bfloat16"), window, tokens=512, rows=64)
    tokens = [(row, count, length - count + at) for row, (count, length) in enumerate(spans) for at in range(count)]
    for work, tile_size, block_size in ((plan.decode, 16, 64), (plan.prefill, 128, 128)):
        items, results = work_items(work), np.asarray(work.results)
        assert np.count_nonzero(items.num_blocks) == work.num_items and not results[len(tokens) :, 2].any()
        item_of_tile = {tile: index for index, tile in enumerate(items.result_tile[: int(work.num_items)])}
        assert len(item_of_tile) == work.num_items and max(item_of_tile, default=0) < len(items.slot)
        for (row, count, position), (first_row, stride, num_splits) in zip(tokens, results, strict=False):
            assert bool(num_splits) == ((count == 1) == (work is plan.decode))
            first_seen = max(position + 1 - window, 0) if window else 0
            seen = range(first_seen // block_size, position // block_size + 1)
            for head in (0, group - 1) if num_splits else ():
                tiles, [query, *_] = np.divmod(first_row + head + stride * np.arange(num_splits), tile_size)
                own = [item_of_tile[tile] for tile in tiles]
                assert (items.sequence_index[own] + query == position * group + head).all()
                assert (items.slot[own] == row).all()
                starts, ends = items.first_block[own], items.first_block[own] + items.num_blocks[own]
                assert (starts[1:] == ends[:-1]).all()
                # A tile's other tokens may see one block more, on either side.
                slack = count > 1
                assert seen.start - slack <= starts[0] <= seen.start and seen.stop <= ends[-1] <= seen.stop + slack


def packed_stack(*sizes, **options):
    return StackShape(*sizes[:2], PackedShape(*sizes, **options))


@pytest.mark.parametrize(
    ("version", "shape", "dtype", "rows"),
    [
        ("hopper", PackedShape(256, 256 * 9, 4, 128, False), "bfloat16", 5),
        ("hopper", PackedShape(64, 512, 8, 32, True), "bfloat16", 70),
        ("ampere", PackedShape(128, 256, 4, 16, True), "float16", 24),
        ("ampere", PackedShape(64, 256, 8, 128, False), "float16", 16),
        ("hopper", PackedShape(64, 512, 8, 128, False, floating=True), "float16", 8),
        ("hopper", StackShape(128, 7 * 64), "bfloat16", 8),
        ("hopper", packed_stack(64, 7 * 128, 4, 32, False, floating=True), "bfloat16", 8),
        ("ampere", packed_stack(64, 3 * 64, 8, 64, False, floating=True), "float16", 16),
        pytest.param("hopper", packed_stack(128, 3 * 128, 8, 128, False, floating=True), "bfloat16", 128, marks=slow),
        pytest.param("hopper", packed_stack(64, 256, 4, 128, True), "float16", 32, marks=slow),
        pytest.param("ada", PackedShape(64, 9 * 256, 8, 128, False), "float16", 64, marks=slow),
        pytest.param("ampere", StackShape(128, 7 * 32), "float16", 64, marks=slow),
        pytest.param("ampere", packed_stack(64, 128, 8, 16, True), "bfloat16", 8, marks=slow),
    ],
)
def test_the_linear_kernel_matches_numpy_without_a_race(in_subprocess, version, shape, dtype, rows):
    assert in_subprocess(pallas.multiply, version, shape, dtype, rows) == (None, False)


@pytest.mark.parametrize("shape", [PackedShape(64, 256, 4, 128, False), packed_stack(64, 128, 4, 128, False)])
def test_a_linear_kernel_that_waits_too_late_fails_that_test(in_subprocess, shape):
    assert in_subprocess(pallas.multiply, "hopper", shape, "float16", 8, "wait") != (None, False)


ONE_HEAD = DeltaNetShape(key_heads=1, group=1, key_dim=64, value_dim=64, conv_size=4)
# Each is the steps, and the size of their batch.
DELTA_NET_STEPS = {
    "mixed": ([[Row(0, [(66, 1), (3, 2)]), Row(0, [(1, 3), (1, 4)])], [Row(1, [(2, 5)]), Row(4, [(1, 4)])]], 72),
    "five-prompts": ([[Row(0, [(2 + row, row)]) for row in range(1, 6)], [Row(5, [(1, 5)])]], 40),
    "no-chunks": ([[Row(0, [(3, 1), (2, 2)])], [Row(1, [(1, 3)]), Row(2, [(1, 2)])]], 8),
    "self-test": (delta_net_check.STEPS, 96),
}


@pytest.mark.parametrize(
    ("version", "shape", "steps"),
    [
        pytest.param("hopper", ONE_HEAD._replace(key_dim=128), "mixed", marks=slow),
        pytest.param("ampere", ONE_HEAD, "five-prompts", marks=slow),
        ("hopper", DeltaNetShape(2, 2, 64, 64, 4), "no-chunks"),
        pytest.param("hopper", DeltaNetShape(2, 2, 64, 128, 4), "self-test", marks=pytest.mark.release),
        pytest.param("ampere", DeltaNetShape(1, 3, 128, 128, 4), "self-test", marks=pytest.mark.release),
    ],
)
def test_the_delta_net_kernels_match_numpy_without_a_race(in_subprocess, version, shape, steps):
    difference, raced = in_subprocess(pallas.delta_net, version, shape, *DELTA_NET_STEPS[steps])
    assert difference < delta_net_check.TOLERANCES["float16"] and not raced


@pytest.mark.release
def test_a_delta_net_kernel_that_stores_past_its_prompt_fails_that_test(in_subprocess):
    difference, _ = in_subprocess(pallas.delta_net, "hopper", ONE_HEAD, *DELTA_NET_STEPS["five-prompts"], "whole-tile")
    assert not difference < delta_net_check.TOLERANCES["float16"]
