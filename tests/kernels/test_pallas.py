"""The Pallas kernels without a GPU: interpreted against dense attention, lowered, and broken on purpose."""

import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_kernels.attention import backends, paged
from jaxserve_kernels.attention.paged import Shapes
from jaxserve_kernels.quantised.form import Shape
from jaxserve_sharding.gpus import GPUS
from tests.support import pallas
from tests.support.attention import TOLERANCES

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic's interpreter needs jax 0.12")
slow = pytest.mark.slow

BATCHES = {
    "mixed": (Shapes(2, 4, 128, 16, "bfloat16"), [(1, 200), (37, 294), (1, 1), (9, 9)], None, 48),
    "page-edges": (Shapes(1, 8, 64, 16, "float16"), [(1, n) for n in (15, 16, 17, 63, 64, 65, 128, 129)], None, 8),
    "split": (Shapes(1, 16, 128, 64, "bfloat16"), [(1, 1100), (3, 300)], None, 8),
    "group-across-tiles": (Shapes(1, 3, 64, 64, "bfloat16"), [(21, 64), (1, 70), (90, 256), (2, 2)], None, 120),
    "window-big-pages": (Shapes(1, 1, 128, 128, "float16"), [(1, 300), (140, 520), (1, 129)], 50, 144),
    "window-small-pages": (Shapes(1, 7, 64, 8, "float16"), [(12, 540), (1, 592), (1, 5)], 300, 16),
    "window-of-one": (Shapes(1, 2, 128, 32, "bfloat16"), [(64, 64)], 1, 64),
    "long-among-many": (
        Shapes(1, 2, 64, 64, "float16"),
        [*((1, n) for n in range(1, 11)), (1, 1500), (2, 9)],
        None,
        16,
        16,
    ),
    "wide-group": (Shapes(1, 24, 64, 32, "float16"), [(1, 130), (1, 3)], None, 16),
}


@pytest.fixture(scope="module")
def apart():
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
def test_the_kernels_match_dense_attention_without_a_race(apart, version, batch, tiles):
    difference, raced = apart(pallas.interpret, version, *BATCHES[batch], **tiles)
    assert difference < TOLERANCES[BATCHES[batch][0].dtype]
    assert not raced


DECODE = Shapes(1, 4, 64, 16, "float16"), [(1, 40)], None, 8
PREFILL = Shapes(3, 4, 64, 16, "float16"), [(12, 40)], None, 16


@pytest.mark.parametrize(
    ("fault", "batch"),
    [("mask", PREFILL), ("page", DECODE), ("tail", PREFILL), ("wait", DECODE), ("store-wait", PREFILL)],
)
def test_a_kernel_that_is_broken_on_purpose_fails_that_test(apart, fault, batch):
    difference, raced = apart(pallas.interpret, "hopper", *batch, fault=fault)
    assert not difference < TOLERANCES["float16"] and raced == ("wait" in fault)


@slow
@pytest.mark.parametrize(
    ("gpu", "shapes", "window"),
    [
        ("h100", Shapes(2, 7, 64, 8, "float16"), 100),
        ("h20", Shapes(1, 32, 128, 256, "bfloat16"), None),
        ("a100-40gb", Shapes(2, 3, 64, 16, "float16"), 4096),
        ("a100-80gb", Shapes(1, 64, 128, 128, "bfloat16"), None),
    ],
)
def test_unusual_shapes_have_layouts_on_both_generations(apart, gpu, shapes, window):
    assert backends.unsupported_reason("pallas", shapes, backends.Target(GPUS[gpu].capability[0], 1, None)) is None
    assert apart(pallas.lower, gpu, shapes, window) == 2


def planned(gpu, spans, shapes, window=None, tokens=8, rows=8):
    gpu = GPUS[gpu]
    attention = backends.load("pallas", backends.Target(gpu.capability[0], gpu.cores, gpu.tiles))
    counts, lengths = np.pad(np.array(spans), ((0, rows - len(spans)), (0, 0))).T
    described = paged.Rows(np.cumsum([0, *counts]), lengths, np.arange(rows), jnp.zeros((rows, 2048), jnp.int32))
    return _plan(attention, described, tokens, shapes, window)


_plan = jax.jit(
    lambda attention, rows, tokens, shapes, window: attention.plan(rows, tokens=tokens, shapes=shapes, window=window),
    static_argnums=(0, 2, 3, 4),
)


@pytest.mark.parametrize("gpu", ["h100", "h20", "a100-80gb"])
@pytest.mark.parametrize(("kv_heads", "neighbours", "bucket"), [(1, 0, 8), (1, 0, 256), (8, 40, 256)])
def test_one_long_stream_fills_the_gpu_evenly_also_with_one_kv_head_or_in_a_large_batch(
    gpu, kv_heads, neighbours, bucket
):
    spans, shapes = [(1, 100)] * neighbours + [(1, 32768)], Shapes(kv_heads, 16, 128, 16, "bfloat16")
    items = np.asarray(planned(gpu, spans, shapes, tokens=bucket, rows=bucket).splits.items)
    blocks = items[(items[:, 4] == 32768) & (items[:, 3] > 0), 3]
    assert len(blocks) * kv_heads >= GPUS[gpu].cores and np.ptp(blocks) <= 1


@pytest.mark.parametrize("window", [None, 1000])
@settings(max_examples=60)
@given(st.lists(st.tuples(st.just(1) | st.integers(1, 32), st.integers(0, 32000)), min_size=1, max_size=16))
def test_any_batch_reads_each_block_that_it_sees_once_for_each_tile_and_no_other(window, drawn):
    spans, group = [(count, count + before) for count, before in drawn], 7
    plan = planned("h100", spans, Shapes(2, group, 128, 16, "bfloat16"), window, tokens=512, rows=64)
    splits, tiles, token = np.asarray(plan.splits.items), np.asarray(plan.tiles.items), 0
    merged = [parts[used] for merge in plan.splits.merges for parts, used in zip(*map(np.asarray, merge), strict=True)]
    assert np.count_nonzero(tiles[:, 3]) == plan.tiles.total
    for row, (count, length) in enumerate(spans):
        parts = splits[merged[int(plan.row[token])]]
        read = [block for _, _, first, blocks, _, _ in parts for block in range(first, first + blocks)]
        first_seen = max(length - window, 0) if window else 0
        assert read == (list(range(first_seen // 64, (length - 1) // 64 + 1)) if count == 1 else [])
        if count > 1:
            item, line = np.divmod(np.asarray(plan.tiles.places)[token : token + count].ravel(), 128)
            positions = length - count + np.arange(count * group) // group
            assert ((tiles[item, 1] + line) // group == positions).all() and (tiles[item, 5] == row).all()
            for index in set(item):
                own, (first, blocks) = positions[item == index], tiles[index, 2:4]
                assert (first, first + blocks - 1) == (
                    (max(own[0] + 1 - window, 0) if window else 0) // 128,
                    own[-1] // 128,
                )
        token += count


@pytest.mark.parametrize(
    ("version", "shape", "dtype", "rows"),
    [
        ("hopper", Shape(256, 256 * 9, 4, 128, False), "bfloat16", 5),
        ("hopper", Shape(64, 512, 8, 32, True), "bfloat16", 70),
        ("ampere", Shape(128, 256, 4, 16, True), "float16", 24),
        ("ampere", Shape(64, 256, 8, 128, False), "float16", 16),
    ],
)
def test_the_linear_kernel_matches_numpy_without_a_race(apart, version, shape, dtype, rows):
    assert apart(pallas.multiply, version, shape, dtype, rows) == (None, False)


def test_a_linear_kernel_that_waits_too_late_fails_that_test(apart):
    assert apart(pallas.multiply, "hopper", Shape(64, 256, 4, 128, False), "float16", 8, "wait") != (None, False)
