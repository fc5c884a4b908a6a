"""Compares a grouped matmul with NumPy, on random experts. This is the start-up self-test."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.grouped.tiles import GroupedMatmul, Tiles
from jaxserve_kernels.quantised.check import random_matrix

# Results are about unit normals, which reach 5. A kernel rounds each weight and each result to 16 bits, and bfloat16
# steps by 1/32 there. A wrong expert, scale or block of columns moves a result by ten times this.
TOLERANCE = 0.04


class GroupedCase(NamedTuple):
    x: Any
    stack: Any
    tiles: Tiles
    expected: np.ndarray  # For the tiles in use.


def tile_heights(kernel: GroupedMatmul) -> tuple[int, ...]:
    """Lists every height of tile that the kernel chooses."""
    return tuple(sorted({kernel.tile_rows(num_pairs=2**power, num_experts=1) for power in range(10)}))


def shrunk(shape: StackShape) -> StackShape:
    """Returns a small shape for which the Pallas kernel has the same blocks, and enough of them to fill its stages."""
    out = 256 if shape.out % 128 == 0 else 192
    columns = 7 * math.gcd(shape.columns, 128)
    return StackShape(out, columns, shape.packed and shape.packed._replace(out=out, columns=columns))


def random_case(shape: StackShape, dtype: str, tile_rows: int) -> GroupedCase:
    """One expert has two tiles, another has none, and the last tile is not in use."""
    tile_experts = np.array([0, 2, 2, 2], np.int32)
    num_used = 3
    matrices = [_random_expert(shape, dtype, seed) for seed in range(3)]
    stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(weight for weight, _ in matrices))
    x = np.random.default_rng(tile_rows).standard_normal((len(tile_experts), tile_rows, shape.columns)).astype(dtype)
    expected = [x[tile].astype(np.float32) @ matrices[tile_experts[tile]][1].T for tile in range(num_used)]
    tiles: Any = Tiles._make((tile_experts, np.array([num_used], np.int32)))
    return GroupedCase(x.reshape(-1, shape.columns), stack, tiles, np.concatenate(expected))


def disagreement(kernel: GroupedMatmul, shape: StackShape, dtype: str, heights: tuple[int, ...]) -> str | None:
    """Returns how the kernel differs from NumPy on the default device, with tiles of these heights, or None."""
    for tile_rows in heights:
        x, stack, tiles, expected = random_case(shape, dtype, tile_rows)
        actual = np.asarray(jax.jit(kernel, static_argnums=3)(x, stack, tiles, shape), np.float32)
        error = float(np.abs(actual[: len(expected)] - expected).max())
        if not error <= TOLERANCE:  # NaN fails too.
            return f"its result for experts is off by {error:.3g}, and {TOLERANCE} is allowed"
    return None


def _random_expert(shape: StackShape, dtype: str, seed: int) -> tuple[Any, np.ndarray]:
    """Returns a matrix, and its weights in float32."""
    if shape.packed:
        return random_matrix(shape.packed, dtype, seed)
    weights = np.random.default_rng(seed).normal(0, shape.columns**-0.5, (shape.out, shape.columns)).astype(dtype)
    return weights, weights.astype(np.float32)
