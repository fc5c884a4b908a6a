"""The paged KV pool and the description of a ragged batch, shared by every version of attention."""

from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Count = TypeVar("Count", int, jax.Array)

KEYS, VALUES = 0, 1
SPARE_PAGE = 0  # No request owns it. It stands for the page of a padding token, and is never written.

# The score of a hidden position. It is finite so that a block with nothing visible gives no NaN.
HIDDEN = -1e30


class Shapes(NamedTuple):
    """What attention looks like on one device."""

    kv_heads: int
    group: int
    dim: int
    page_size: int
    dtype: str


class Tuning(Protocol):
    """The sizes of the Pallas kernels on one kind of GPU. Blocks count tokens of context."""

    @property
    def decode_block(self) -> int: ...
    @property
    def decode_stages(self) -> int: ...
    @property
    def decode_items_per_core(self) -> int: ...
    @property
    def prefill_block(self) -> int: ...
    @property
    def prefill_stages(self) -> int: ...


class Rows(NamedTuple):
    """The requests of one step. Row r has the tokens offsets[r]:offsets[r + 1], which end its sequence."""

    offsets: jax.Array  # [rows + 1]; a padding row is empty
    lengths: jax.Array  # [rows], of the whole sequence, this step's tokens included
    slots: jax.Array  # [rows], which line of the page table is the row's
    page_table: jax.Array  # [slots, pages]

    @property
    def counts(self) -> jax.Array:
        return self.offsets[1:] - self.offsets[:-1]


class AttentionBackend(Protocol):
    """One version of attention. A step plans once, and each layer attends on each device's own heads.

    queries, attended   [tokens, kv_heads, group, dim]; padding tokens come back as zeros
    pool                [pages, kv_heads, 2, page_size, dim], keys then values, this step's among them
    window              a token sees itself and the `window - 1` before it; None for no limit

    Nothing in the pool past a row's length reaches a result, nor does any page before its first token's window, which
    may be another request's by now. No row's NaN reaches another row.
    """

    def pool_dtype(self, dtype: str) -> str:
        """The type to hold a pool's bits in."""

    def plan(self, rows: Rows, *, tokens: int, shapes: Shapes, window: int | None) -> Any: ...

    def attend(self, queries: jax.Array, pool: jax.Array, plan: Any, *, window: int | None) -> jax.Array: ...


def ceil_div(count: Count, size: Count | int) -> Count:
    return (count + size - 1) // size


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Plain indexing adds checks for negative indices, which XLA takes seconds to compile across all the layers."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def segment_ids(counts: jax.Array, items: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Row r owns the next counts[r] items. Returns each item's row, its number in that row, and whether it exists."""
    ends = jnp.cumsum(counts)
    row = jnp.minimum((items[:, None] >= ends).sum(1), len(counts) - 1)
    return row, items - (ends - counts)[row], items < ends[-1]


def first_visible(position: jax.Array, window: int | None) -> jax.Array:
    return jnp.zeros_like(position) if window is None else jnp.maximum(position - window + 1, 0)


def locate(rows: Rows, tokens: int, page_size: int) -> tuple[jax.Array, jax.Array]:
    """Each token's position in its sequence, and the page that takes its key and value."""
    row, number, real = segment_ids(rows.counts, jnp.arange(tokens))
    position = jnp.where(real, (rows.lengths - rows.counts)[row] + number, 0)
    return position, jnp.where(real, rows.page_table[rows.slots[row], position // page_size], SPARE_PAGE)


def write(pool: jax.Array, keys: jax.Array, values: jax.Array, pages: jax.Array, positions: jax.Array) -> jax.Array:
    """Stores keys and values, [tokens, kv_heads, dim], in place if the pool was donated."""
    _, kv_heads, _, page_size, dim = pool.shape
    new = lax.bitcast_convert_type(jnp.stack([keys, values], axis=2), pool.dtype)
    # A scatter of whole lines into a flat view: XLA transposes the pool for one that indexes inner axes.
    sheet = pages[:, None] * (2 * kv_heads) + jnp.arange(2 * kv_heads)
    line = sheet * page_size + lax.rem(positions, page_size)[:, None]
    wanted = jnp.broadcast_to(pages[:, None] != SPARE_PAGE, line.shape)
    lines = set_rows(pool.reshape(-1, dim), line.ravel(), new.reshape(-1, dim), wanted.ravel())
    return lines.reshape(pool.shape)


def set_rows(array: jax.Array, indices: jax.Array, rows: jax.Array, wanted: jax.Array) -> jax.Array:
    """Stores the `wanted` rows at their indices, which must all differ, and drops the other rows.

    On a GPU, a scatter of 16-bit numbers is a compare-and-swap loop unless XLA is promised that no two indices are
    equal. So each dropped row gets an index of its own past the end of the array.
    """
    past_the_end = len(array) + jnp.arange(len(rows))
    indices = jnp.where(wanted, indices, past_the_end)
    return array.at[indices].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)
