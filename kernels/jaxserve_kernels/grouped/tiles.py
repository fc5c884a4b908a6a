"""Sorts a step's (token, expert) pairs into tiles of rows, and defines the interface of a grouped matmul."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxserve_kernels.attention.paged import ceil_div, segment_ids, set_rows
from jaxserve_kernels.grouped.shapes import StackShape, max_tiles
from jaxserve_kernels.quantised.weight_layout import QuantisedWeight

Stack = jax.Array | QuantisedWeight  # The matrices of a device's experts. Each array has the experts as its first axis.


class Tiles(NamedTuple):
    """All rows of a tile belong to one expert. The tiles in use come first, in the order of their experts."""

    experts: jax.Array  # [tiles]. Even a tile that is not in use names a real expert.
    num_used: jax.Array  # [1]


class SortedPairs(NamedTuple):
    """Each pair of a token and an expert has a row of its own. Each expert's rows are padded to whole tiles."""

    tiles: Tiles
    tokens: jax.Array  # [tiles * tile_rows], the token of each row. A padding row has token 0.
    rows: jax.Array  # [tokens, top_k], the row of each pair. A pair that was left out has row 0.


class GroupedMatmul(Protocol):
    def tile_rows(self, num_pairs: int, num_experts: int) -> int:
        """Returns the height of a tile, for this many pairs among this many experts."""

    def __call__(self, x: jax.Array, stack: Stack, tiles: Tiles, shape: StackShape) -> jax.Array:
        """x is [tiles * tile_rows, in], and the result is [tiles * tile_rows, out] of the same type.

        Only the experts of the tiles in use are read. The result's other tiles may hold anything.
        """


def sort_pairs(experts: jax.Array, num_experts: int, tile_rows: int) -> SortedPairs:
    """`experts` is [tokens, top_k]. A pair whose expert is not in range(num_experts) is left out.

    This is a counting sort. No token has the same expert twice, so an expert's rows are in the order of its tokens.
    """
    num_tokens, top_k = experts.shape
    is_chosen = experts[:, :, None] == jnp.arange(num_experts)  # [tokens, top_k, experts]
    by_token = is_chosen.sum(1)
    rows_so_far = jnp.cumsum(by_token, axis=0)
    tiles_per_expert = ceil_div(rows_so_far[-1], tile_rows)
    first_row = (jnp.cumsum(tiles_per_expert) - tiles_per_expert) * tile_rows
    rows = jnp.where(is_chosen, (first_row + rows_so_far - 1)[:, None], 0).sum(2)

    num_tiles = max_tiles(experts.size, num_experts, tile_rows)
    tile_experts, _, _ = segment_ids(tiles_per_expert, jnp.arange(num_tiles))
    tiles = Tiles(tile_experts, tiles_per_expert.sum(keepdims=True))

    is_kept = (experts >= 0) & (experts < num_experts)
    pair_tokens = jnp.repeat(jnp.arange(num_tokens), top_k)
    tokens = set_rows(jnp.zeros(num_tiles * tile_rows, jnp.int32), rows.ravel(), pair_tokens, is_kept.ravel())
    return SortedPairs(tiles, tokens, rows)
