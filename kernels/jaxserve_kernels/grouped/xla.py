"""The grouped matmul in plain XLA, as a loop over the tiles in use: the reference, and what runs on a V100.

`jax.lax.ragged_dot` would multiply every row by every expert, and mask the result.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels.grouped.shapes import MAX_TILE_ROWS, StackShape, choose_tile_rows
from jaxserve_kernels.grouped.tiles import Stack, Tiles
from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised.xla import weight_only_matmul


@dataclass(frozen=True)
class XlaGroupedMatmul:
    matmul: Matmul

    def tile_rows(self, num_pairs: int, num_experts: int) -> int:
        return choose_tile_rows(num_pairs, num_experts, 1, MAX_TILE_ROWS)

    def __call__(self, x: jax.Array, stack: Stack, tiles: Tiles, shape: StackShape) -> jax.Array:
        x_tiles = x.reshape(len(tiles.experts), -1, x.shape[1])

        def multiply_tile(tile: jax.Array, output: jax.Array) -> jax.Array:
            expert = _at(tiles.experts, tile)
            weight = jax.tree.map(lambda array: _at(array, expert), stack)
            if shape.packed:
                y = weight_only_matmul(_at(x_tiles, tile), weight, self.matmul, jnp.float32, shape.packed.floating)
            else:
                y = self.matmul(_at(x_tiles, tile), weight, jnp.float32)
            return lax.dynamic_update_index_in_dim(output, y, tile, 0, allow_negative_indices=False)

        output = jnp.zeros((*x_tiles.shape[:2], shape.out), jnp.float32)
        output = lax.fori_loop(0, tiles.num_used[0], multiply_tile, output)
        return output.reshape(len(x), shape.out).astype(x.dtype)


def _at(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
