"""The chunked form of the gated delta rule, in XLA: the reference for the Pallas kernel. It takes 64 tokens at a time.

Within a chunk, token i adds outer(u_i, key_i) to the state. With S as the state before the chunk, and decay(i, j) as
the product of the decays after token j up to token i:

    u_i = beta_i * (value_i - decay(i, start) * S @ key_i - sum over j < i of decay(i, j) * (key_i . key_j) * u_j)

That is a triangular system, whose inverse does not depend on S. So several chunks are prepared at once, and only two
matmuls for each have to wait for the chunk before it.

In the einsums, c is a chunk, h a key head, g a value head in its group, i and j are tokens, and k and v are the
dimensions of a key and of a value.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxserve_kernels.attention.paged import ceil_div, set_rows, take
from jaxserve_kernels.delta_net.interface import NO_STATE
from jaxserve_kernels.delta_net.one_step import RuleInputs
from jaxserve_kernels.delta_net.work import CHUNK_SIZE, Chunk, Chunks

_MAX_CHUNKS_AT_ONCE = 16

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class _Prepared(NamedTuple):
    """All that can be computed of a chunk without its state. The first three axes are c, h and g."""

    values: jax.Array  # [..., i, v]. This would be u if the state were zero.
    readers: jax.Array  # [..., 2 * i, k]. Times the state, they give what it takes from u, and what it adds to outputs.
    scores: jax.Array  # [..., i, j], the share of u_j in output i.
    writers: jax.Array  # [..., i, k], the keys, decayed to the chunk's end.
    decays: jax.Array  # [...], over the whole chunk.


def run_chunks(
    inputs: RuleInputs, outputs: jax.Array, matrices: jax.Array, chunks: Chunks
) -> tuple[jax.Array, jax.Array]:
    """Fills in the outputs of the chunks' tokens, and updates the matrices. It loops only over the chunks in use."""
    size = min(1 << (len(outputs) - 1).bit_length(), CHUNK_SIZE)  # The inversion needs a power of two.
    at_once = min(ceil_div(len(outputs), size), _MAX_CHUNKS_AT_ONCE)
    table = jnp.pad(chunks.table, ((0, -len(chunks.table) % at_once), (0, 0)))
    batches = Chunk(*(column.reshape(-1, at_once) for column in table.T))

    def run_batch(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        outputs, matrices = carry
        batch = Chunk._make(_at(array, index) for array in batches)
        tokens = batch.first_token[:, None] + jnp.arange(size)
        is_real = jnp.arange(size) < batch.size[:, None]
        prepared = _prepare(RuleInputs._make(_gather(array, tokens, is_real) for array in inputs))

        readings, matrices = _pass_states_on(prepared, matrices, batch)
        updates = prepared.values - readings[..., :size, :]
        results = readings[..., size:, :] + _einsum("chgij,chgjv->chgiv", prepared.scores, updates)
        by_token = jnp.moveaxis(results, 3, 1).reshape(-1, *outputs.shape[1:])
        return set_rows(outputs, tokens.ravel(), by_token, is_real.ravel()), matrices

    num_batches = jnp.count_nonzero(batches.size[:, 0])
    return lax.fori_loop(0, num_batches, run_batch, (outputs, matrices))


def _gather(array: jax.Array, tokens: jax.Array, is_real: jax.Array) -> jax.Array:
    """Padding gets zeros, with which a token neither decays the state nor writes to it."""
    gathered = take(array, tokens)
    return jnp.where(jnp.expand_dims(is_real, range(2, gathered.ndim)), gathered, 0)


def _prepare(inputs: RuleInputs) -> _Prepared:
    """The first two axes of the inputs are c and i."""
    queries = jnp.moveaxis(inputs.queries, 1, 2)
    keys = jnp.moveaxis(inputs.keys, 1, 2)
    values = jnp.moveaxis(inputs.values, 1, 3)
    betas = jnp.moveaxis(inputs.betas, 1, 3)[..., None]
    log_decays = jnp.cumsum(jnp.moveaxis(inputs.log_decays, 1, 3), axis=3)[..., None]  # From the chunk's start.

    is_causal = np.tri(keys.shape[2], dtype=bool)
    decays_between = jnp.exp(jnp.where(is_causal, log_decays - log_decays.mT, -jnp.inf))
    decays_from_start = jnp.exp(log_decays)
    decays_to_end = jnp.exp(log_decays[..., -1:, :] - log_decays)
    key_products = _einsum("chik,chjk->chij", keys, keys)[:, :, None]
    query_products = _einsum("chik,chjk->chij", queries, keys)[:, :, None]
    inverse = _invert_unit_lower(betas * decays_between * key_products)

    keys = keys[:, :, None]
    key_readers = _einsum("chgij,chgjk->chgik", inverse, betas * decays_from_start * keys)
    return _Prepared(
        values=_einsum("chgij,chgjv->chgiv", inverse, betas * values),
        readers=jnp.concatenate([key_readers, decays_from_start * queries[:, :, None]], axis=3),
        scores=decays_between * query_products,
        writers=decays_to_end * keys,
        decays=decays_from_start[..., -1, 0],
    )


def _invert_unit_lower(matrix: jax.Array) -> jax.Array:
    """Returns the inverse of I + L, where L is the part of the matrix below its diagonal.

    Each round joins pairs of inverted blocks on the diagonal. A power series would take as many matmuls, but its terms
    overflow if a token repeats. A library's triangular solver cannot be part of a CUDA graph.
    """
    size = matrix.shape[-1]
    rows, columns = np.indices((size, size))

    def between_blocks(width: int) -> jax.Array:
        return jnp.where((rows // width % 2 == 1) & (columns // width == rows // width - 1), matrix, 0)

    inverse = jnp.eye(size, dtype=jnp.float32) - between_blocks(1)
    width = 2
    while width < size:
        right = _einsum("...ij,...jk->...ik", between_blocks(width), inverse)
        inverse -= _einsum("...ij,...jk->...ik", inverse, right)
        width *= 2
    return inverse


def _pass_states_on(prepared: _Prepared, matrices: jax.Array, batch: Chunk) -> tuple[jax.Array, jax.Array]:
    """Takes the chunks in order. Returns what their readers find in their states, and the updated matrices."""
    _, key_heads, group, size, value_dim = prepared.values.shape

    def run_chunk(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        readings, matrices = carry
        source = _at(batch.source, index)
        # Without the barrier, XLA reads the pool in the kernel that writes it, and so copies all of it first.
        state = lax.optimization_barrier(jnp.where(source != NO_STATE, _at(matrices, source), 0))
        state = state.reshape(key_heads, group, value_dim, -1)

        reading = _einsum("hgik,hgvk->hgiv", _at(prepared.readers, index), state)
        updates = _at(prepared.values, index) - reading[:, :, :size]
        state *= _at(prepared.decays, index)[..., None, None]
        state += _einsum("hgiv,hgik->hgvk", updates, _at(prepared.writers, index))
        matrices = _set(matrices, _at(batch.destination, index), state.reshape(matrices.shape[1:]))
        return _set(readings, index, reading), matrices

    readings = jnp.zeros((*prepared.readers.shape[:-1], value_dim), jnp.float32)
    return lax.fori_loop(0, jnp.count_nonzero(batch.size), run_chunk, (readings, matrices))


def _at(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _set(array: jax.Array, index: jax.Array, entry: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, entry, index, 0, allow_negative_indices=False)
