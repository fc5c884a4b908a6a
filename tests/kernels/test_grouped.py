"""Sorting pairs into tiles, and the grouped matmuls of XLA and the CPU, against NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_kernels import matmul
from jaxserve_kernels.grouped import check
from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.grouped.tiles import Tiles, sort_pairs
from jaxserve_kernels.grouped.xla import XlaGroupedMatmul
from jaxserve_kernels.native import library
from jaxserve_kernels.native.calls import NativeGroupedMatmul
from jaxserve_kernels.quantised.weight_layout import PackedShape

sort = jax.jit(sort_pairs, static_argnums=(1, 2))


@pytest.mark.parametrize("tile_rows", [1, 4])
@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(-2, 6), min_size=3, max_size=3, unique=True), min_size=9, max_size=9))
def test_each_pair_of_a_device_gets_a_row_of_its_own_in_a_tile_of_its_expert(tile_rows, choices):
    experts = np.array(choices)
    tiles, tokens, rows = jax.tree.map(np.asarray, sort(experts, 5, tile_rows))
    is_here = (experts >= 0) & (experts < 5)
    own_rows = rows[is_here]
    assert len(set(own_rows)) == len(own_rows)
    assert tokens[own_rows].tolist() == np.nonzero(is_here)[0].tolist()
    assert tiles.experts[own_rows // tile_rows].tolist() == experts[is_here].tolist()
    assert set(own_rows // tile_rows) == set(range(tiles.num_used[0]))
    assert tiles.num_used[0] == sum(-(-count // tile_rows) for count in np.bincount(experts[is_here]))
    assert set(tiles.experts) <= set(range(5))


@pytest.mark.parametrize(
    "packed",
    [
        None,
        PackedShape(40, 128, 4, 32, False, True),
        PackedShape(40, 128, 8, 64, False, True),
        PackedShape(40, 128, 4, 16, True),
    ],
)
def test_xlas_loop_matches_numpy(packed):
    assert check.disagreement(XlaGroupedMatmul(matmul.on_cpu), StackShape(40, 128, packed), "float16", (1, 4)) is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_native_kernel_takes_few_and_many_rows_at_once_and_reads_no_other_expert(dtype):
    assert library.unsupported_reason() is None
    rng = np.random.default_rng(0)
    counts = [1, 0, 40, 5, 16, 0, 17, 2]
    experts = np.repeat(np.arange(8, dtype=np.int32), counts)
    stack = rng.integers(-2, 3, (8, 101, 70)).astype(dtype)
    stack[np.equal(counts, 0)] = np.nan
    x = rng.integers(-2, 3, (len(experts) + 3, 70)).astype(dtype)
    tiles = Tiles(np.append(experts, np.int32([1, 1, 1])), np.int32([len(experts)]))
    actual = NativeGroupedMatmul()(x, stack, tiles, StackShape(101, 70))
    wanted = np.einsum("ri,roi->ro", x[:-3].astype(np.float64), stack[experts].astype(np.float64))
    np.testing.assert_array_equal(np.asarray(actual[:-3], np.float64), wanted)


def test_the_check_at_start_up_finds_a_kernel_that_takes_the_wrong_expert():
    def confused(x, stack, tiles, shape):
        return XlaGroupedMatmul(matmul.on_cpu)(x, stack, tiles._replace(experts=tiles.experts // 2), shape)

    assert "off by" in check.disagreement(confused, StackShape(40, 128), "float16", (4,))
