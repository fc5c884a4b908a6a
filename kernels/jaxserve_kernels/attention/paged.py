"""Defines the paged KV pool, the ragged batch and the interface that all attention backends share."""

from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels.attention import fp8, rotary

Count = TypeVar("Count", int, jax.Array)

# The two entries along a pool's third axis.
KEYS = 0
VALUES = 1

NULL_PAGE = 0  # No request owns this page. It stands for the page of a padding token, and is never written.

# The score of a masked position. It is finite, so that a block in which a query sees nothing gives no NaN.
MASK_VALUE = -1e30


class AttentionShape(NamedTuple):
    """The sizes of an attention layer on one device."""

    kv_heads: int
    group: int  # The number of query heads for each KV head.
    dim: int  # The size of a head.
    page_size: int
    dtype: str
    fp8: bool = False  # Whether the pool holds fp8, as `fp8.py` describes it.
    sinks: bool = False


class RaggedBatch(NamedTuple):
    """The requests of one step, one in each row. Row r's new tokens are offsets[r]:offsets[r + 1] of the batch."""

    offsets: jax.Array  # [rows + 1]. A padding row has no tokens.
    lengths: jax.Array  # [rows], the length of each sequence, with this step's tokens.
    slots: jax.Array  # [rows], each request's index into `page_table`.
    page_table: jax.Array  # [slots, pages]

    @property
    def query_lengths(self) -> jax.Array:
        """The number of tokens that each row has in this step."""
        return self.offsets[1:] - self.offsets[:-1]


class SoftmaxState(NamedTuple):
    """The online softmax of each query, over the blocks of context that it has seen so far."""

    max_score: jax.Array  # It starts at MASK_VALUE. Weights are relative to it.
    weight_sum: jax.Array
    weighted_values: jax.Array


class AttentionInputs(NamedTuple):
    """What a layer's attention needs besides its own arrays. Layers share most of it."""

    positions: jax.Array  # [tokens]
    pages: jax.Array  # [tokens], the page that takes each token's key and value.
    plan: Any  # How the backend divides the work.
    rotation: rotary.Rotation | None
    kv_scales: jax.Array | None = None  # [2], for KEYS and VALUES. Only an fp8 pool has them.
    sinks: jax.Array | None = None  # [kv_heads, group] in float32: one more score for each head, whose value is zero.


class AttentionBackend(Protocol):
    """One implementation of attention. A step calls `plan` once, and each layer calls `attend` on a device's own heads.

    qkv       [tokens, kv_heads, group + 2, dim]: each KV head's queries, its key and its value, before RoPE.
    pool      [pages, kv_heads, 2, page_size, dim]: keys, then values. In fp8, the last axis is half as long.
    cache     The pool, in any shape. It keeps that shape, since XLA copies a reshaped array for a kernel to write.
    output    [tokens, kv_heads, group, dim]. That of a padding token is zero.
    window    A token sees itself and the `window - 1` before it. None is no limit.
    scale     The factor on the scores, before the softmax.

    Nothing in the pool past a row's length reaches the output. Nor does any page before the window of the row's first
    token, which may belong to another request by now. A NaN in one row reaches no other row.
    """

    def pool_dtype(self, dtype: str) -> str:
        """Returns the type in which a pool holds the bits of keys and values of this type."""

    def plan(self, batch: RaggedBatch, *, tokens: int, shapes: AttentionShape, window: int | None) -> Any:
        """Does the index arithmetic that all layers share. `tokens` is the size of the batch, with its padding."""

    def attend(
        self,
        qkv: jax.Array,
        cache: jax.Array,
        inputs: AttentionInputs,
        *,
        shapes: AttentionShape,
        window: int | None,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]:
        """Applies RoPE, stores the keys and values, and attends. Returns the output and the updated cache.

        The three are one call so that a backend can fuse them.
        """


def as_pool(cache: jax.Array, shapes: AttentionShape) -> jax.Array:
    """Returns a view of the cache with the axes of a pool."""
    width = shapes.dim // fp8.CODES_PER_WORD if shapes.fp8 else shapes.dim
    return cache.reshape(-1, shapes.kv_heads, 2, shapes.page_size, width)


def ceil_div(count: Count, size: Count | int) -> Count:
    return (count + size - 1) // size


def take(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `array[indices]` without the checks for negative indices, which take XLA seconds to compile."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def segment_ids(sizes: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Looks up indices in segments of these sizes, which lie end to end.

    Returns the segment of each index, its offset in that segment, and whether it is in any segment at all.
    """
    ends = jnp.cumsum(sizes)
    segment = jnp.minimum((indices[:, None] >= ends).sum(1), len(sizes) - 1)
    offset = indices - (ends - sizes)[segment]
    return segment, offset, indices < ends[-1]


def first_visible(position: jax.Array, window: int | None) -> jax.Array:
    """Returns the position of the first key that a query at this position sees."""
    if window is None:
        return jnp.zeros_like(position)
    return jnp.maximum(position - window + 1, 0)


def locate(batch: RaggedBatch, num_tokens: int, page_size: int) -> tuple[jax.Array, jax.Array]:
    """Returns each token's position in its sequence, and the page that takes its key and value."""
    row, offset, is_real = segment_ids(batch.query_lengths, jnp.arange(num_tokens))
    num_computed = batch.lengths - batch.query_lengths
    position = jnp.where(is_real, num_computed[row] + offset, 0)
    page = batch.page_table[batch.slots[row], position // page_size]
    return position, jnp.where(is_real, page, NULL_PAGE)


def write(pool: jax.Array, qkv: jax.Array, inputs: AttentionInputs) -> jax.Array:
    """Stores the rotated keys and the values, in place if the pool was donated."""
    _, kv_heads, _, page_size, dim = pool.shape
    pages = inputs.pages
    keys = rotary.rotate(qkv[:, :, -2], inputs.rotation)
    vectors = jnp.stack([keys, qkv[:, :, -1]], axis=2)
    if inputs.kv_scales is None:
        vectors = lax.bitcast_convert_type(vectors, pool.dtype)
    else:
        vectors = fp8.pack(vectors, inputs.kv_scales[:, None])
    # This scatters whole vectors into a view of [-1, dim]. For a scatter that indexes inner axes, XLA would transpose
    # the pool. `outer_index` is the flat index into the pool's first three axes.
    outer_index = pages[:, None] * (2 * kv_heads) + jnp.arange(2 * kv_heads)
    index = outer_index * page_size + lax.rem(inputs.positions, page_size)[:, None]
    is_real = jnp.broadcast_to(pages[:, None] != NULL_PAGE, index.shape)
    flat_pool = set_rows(pool.reshape(-1, dim), index.ravel(), vectors.reshape(-1, dim), is_real.ravel())
    return flat_pool.reshape(pool.shape)


def set_rows(array: jax.Array, indices: jax.Array, rows: jax.Array, wanted: jax.Array) -> jax.Array:
    """Stores the `wanted` rows at their indices, which must all differ, and drops the other rows.

    On a GPU, a scatter of 16-bit numbers is a compare-and-swap loop unless XLA is promised that no two indices are
    equal. So each dropped row gets an index of its own past the end of the array.
    """
    past_the_end = len(array) + jnp.arange(len(rows))
    indices = jnp.where(wanted, indices, past_the_end)
    return array.at[indices].set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)
