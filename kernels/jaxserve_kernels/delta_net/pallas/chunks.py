"""The chunked form of the gated delta rule on Hopper and Ampere, in one launch. `chunked.py` gives the arithmetic.

A thread block takes 64 rows of one value head's matrix, and keeps them in shared memory while it goes through a prompt.
Hopper multiplies with wgmma, and Ampere with mma. Every operand passes through shared memory in float16, whatever the
model's type: queries and keys have unit length, the state is as large as the values, and bfloat16 has three bits less.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels import mosaic
from jaxserve_kernels.delta_net.interface import NO_STATE
from jaxserve_kernels.delta_net.one_step import RuleInputs
from jaxserve_kernels.delta_net.work import CHUNK_SIZE, Chunk, Chunks
from jaxserve_kernels.mosaic import Ref, broadcast_column, swizzled

TILE = CHUNK_SIZE  # The tokens of a chunk, the matrix rows of a thread block, and the depth of one matmul.
_PROMPTS_AT_ONCE = 4  # Each has thread blocks of its own. Further prompts wait for those.
_LAYOUT = plgpu.Layout.WGMMA  # That of mma's sums too.
_SQUARE = TILE, TILE


class _SharedMemory(NamedTuple):
    state: list[Ref]  # In float32. These four have a tile for each 64 dimensions of a key.
    rounded_state: list[Ref]
    queries: list[Ref]
    keys: list[Ref]
    scores: Ref
    system: Ref  # The triangular system.
    inverse: Ref
    updates: Ref  # Before there are any, it serves the inversion.
    log_decays: Ref
    outputs: Ref


class _Head(NamedTuple):
    """What one thread block computes of each token."""

    key_head: jax.Array
    member: jax.Array
    dims: Any  # A slice of the value's dimensions.


@dataclass(frozen=True)
class PallasChunks:
    hopper: bool  # Otherwise the GPU is an Ampere.
    interpret: bool = False

    def __call__(
        self, inputs: RuleInputs, outputs: jax.Array, matrices: jax.Array, chunks: Chunks
    ) -> tuple[jax.Array, jax.Array]:
        """Does what `chunked.run_chunks` does."""
        num_tokens = len(outputs)
        if num_tokens < TILE:
            inputs, outputs = jax.tree.map(_pad_to_tile, (inputs, outputs))
        _, num_matrix_rows, key_dim = matrices.shape
        tile = swizzled(_SQUARE, jnp.float16)
        by_key_part = [tile] * (key_dim // TILE)
        shared = _SharedMemory(
            state=[swizzled(_SQUARE, jnp.float32)] * (key_dim // TILE),
            rounded_state=by_key_part,
            queries=by_key_part,
            keys=by_key_part,
            scores=tile,
            system=tile,
            inverse=tile,
            updates=tile,
            log_decays=plgpu.SMEM((TILE,), jnp.float32),
            outputs=plgpu.SMEM(_SQUARE, jnp.float32),
        )
        kernel = plgpu.kernel(
            self._body,
            scratch_types=[shared],
            grid=(_PROMPTS_AT_ONCE * num_matrix_rows // TILE,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=mosaic.interpreter() if self.interpret else None,
        )
        outputs_in_place = jax.new_ref(outputs)
        pool = jax.new_ref(matrices)
        with jax.named_scope("delta_net_chunks"):  # Profiles and compiled programs show this name.
            kernel(inputs, outputs_in_place, pool, chunks)
        return jax.freeze(outputs_in_place)[:num_tokens], jax.freeze(pool)

    def _body(self, inputs: Any, outputs: Ref, matrices: Ref, chunks: Chunks, shared: _SharedMemory) -> None:
        """`inputs` has a reference for each field of `RuleInputs`."""
        group, value_dim = outputs.shape[2:]
        num_matrix_rows, key_dim = matrices.shape[1:]
        blocks_per_state = num_matrix_rows // TILE
        first_prompt = lax.div(lax.axis_index("block"), blocks_per_state)
        first_matrix_row = lax.rem(lax.axis_index("block"), blocks_per_state) * TILE
        head = _Head(
            key_head=lax.div(first_matrix_row, group * value_dim),
            member=lax.rem(lax.div(first_matrix_row, value_dim), group),
            dims=pl.ds(lax.rem(first_matrix_row, value_dim), TILE),
        )

        def parts_of(entry: jax.Array) -> list[Ref]:
            rows = pl.ds(first_matrix_row, TILE)
            return [matrices.at[entry, rows, pl.ds(start, TILE)] for start in range(0, key_dim, TILE)]

        def run_chunk(index: jax.Array, _: None) -> None:
            chunk = mosaic.read_fields(Chunk, chunks.table, index)
            self._run_chunk(inputs, outputs, shared, head, chunk)

            @pl.when(chunk.ends_segment != 0)
            def store_state() -> None:
                for destination, part in zip(parts_of(chunk.destination), shared.state, strict=True):
                    mosaic.store_small(destination, plgpu.load(part, layout=_LAYOUT))

        def run_prompt(turn: jax.Array, _: None) -> None:
            prompt = first_prompt + turn * _PROMPTS_AT_ONCE
            first_chunk = chunks.prompt_starts[prompt]
            source = mosaic.read_fields(Chunk, chunks.table, first_chunk).source
            for stored, part in zip(parts_of(source), shared.state, strict=True):
                part[...] = lax.cond(source == NO_STATE, _zeros, partial(_load, stored))
            lax.fori_loop(first_chunk, chunks.prompt_starts[prompt + 1], run_chunk, None)

        num_turns = lax.div(chunks.num_prompts[0] - first_prompt + _PROMPTS_AT_ONCE - 1, _PROMPTS_AT_ONCE)
        lax.fori_loop(0, num_turns, run_prompt, None)

    def _run_chunk(self, inputs: Any, outputs: Ref, shared: _SharedMemory, head: _Head, chunk: Chunk) -> None:
        """Reads a whole tile of tokens, and zeroes those that are not the chunk's."""
        first_in_tile = jnp.minimum(chunk.first_token, len(outputs) - TILE)
        tokens = pl.ds(first_in_tile, TILE)
        start = chunk.first_token - first_in_tile
        stop = start + chunk.size
        rows, columns = _indices()

        def of_chunk(tile: jax.Array) -> jax.Array:
            return jnp.where((rows >= start) & (rows < stop), tile, 0.0)

        def load_gate(gates: Ref) -> jax.Array:
            column = _load(gates.at[tokens, head.key_head, head.member], _LAYOUT.reduce(1))
            return of_chunk(broadcast_column(column, TILE))

        for part, state_part in enumerate(shared.state):
            dims = pl.ds(part * TILE, TILE)
            _store(shared.queries[part], of_chunk(_load(inputs.queries.at[tokens, head.key_head, dims])))
            _store(shared.keys[part], of_chunk(_load(inputs.keys.at[tokens, head.key_head, dims])))
            _store(shared.rounded_state[part], plgpu.load(state_part, layout=_LAYOUT))

        own_log_decays = _load(inputs.log_decays.at[tokens, head.key_head, head.member], _LAYOUT.reduce(1))
        own_log_decays = jnp.where((columns >= start) & (columns < stop), _as_row(own_log_decays, shared), 0.0)
        log_from_start = jnp.where(columns <= rows, own_log_decays, 0.0).sum(1)
        log_of_chunk = own_log_decays.sum(1)
        log_between = broadcast_column(log_from_start, TILE) - _as_row(log_from_start, shared)
        between = jnp.where(columns <= rows, jnp.exp(log_between), 0.0)

        _store(shared.scores, between * self._dot_products(shared.queries, shared.keys))
        _store(shared.system, load_gate(inputs.betas) * between * self._dot_products(shared.keys, shared.keys))
        self._invert_system(shared)

        from_start = broadcast_column(jnp.exp(log_from_start), TILE)
        values = of_chunk(_load(inputs.values.at[tokens, head.key_head, head.member, head.dims]))
        errors = values - from_start * self._dot_products(shared.keys, shared.rounded_state)
        _store(shared.updates, load_gate(inputs.betas) * errors)
        updates = self._multiply(_zeros(), shared.inverse, shared.updates)
        _store(shared.updates, updates)

        results = from_start * self._dot_products(shared.queries, shared.rounded_state)
        results = self._multiply(results, shared.scores, shared.updates)
        _store_rows(outputs.at[tokens, head.key_head, head.member, head.dims], results, start, stop, shared)

        _store(shared.updates, updates * broadcast_column(jnp.exp(log_of_chunk - log_from_start), TILE))
        decay = broadcast_column(jnp.exp(log_of_chunk), TILE)
        by_dimension = shared.updates.transpose((1, 0))
        for state_part, keys in zip(shared.state, shared.keys, strict=True):
            state_part[...] = self._multiply(decay * plgpu.load(state_part, layout=_LAYOUT), by_dimension, keys)

    def _invert_system(self, shared: _SharedMemory) -> None:
        """Fills `shared.inverse`, in the way of `_invert_unit_lower` in `chunked.py`."""

        def between_blocks(level: jax.Array | int) -> jax.Array:
            """Returns the negated part of the system that joins pairs of blocks, each 2 ** level wide."""
            row_blocks, column_blocks = (indices >> level for indices in _indices())
            system = plgpu.load(shared.system, layout=_LAYOUT).astype(jnp.float32)
            return jnp.where((row_blocks & 1 == 1) & (column_blocks == row_blocks - 1), -system, 0.0)

        def join_blocks(level: jax.Array, inverse: jax.Array) -> jax.Array:
            _store(shared.inverse, inverse)
            _store(shared.updates, between_blocks(level))
            _store(shared.updates, self._multiply(_zeros(), shared.updates, shared.inverse))
            return self._multiply(inverse, shared.inverse, shared.updates)

        rows, columns = _indices()
        inverse = jnp.where(rows == columns, 1.0, between_blocks(0))
        _store(shared.inverse, lax.fori_loop(1, TILE.bit_length() - 1, join_blocks, inverse))

    def _dot_products(self, left: list[Ref], right: list[Ref]) -> jax.Array:
        """Multiplies each row of one with each row of the other. Their tiles lie side by side."""
        total = _zeros()
        for left_part, right_part in zip(left, right, strict=True):
            total = self._multiply(total, left_part, right_part.transpose((1, 0)))
        return total

    def _multiply(self, total: jax.Array, left: Ref, right: Ref) -> jax.Array:
        """Returns `total + left @ right`."""
        if self.hopper:
            plgpu.commit_smem()
            return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, left, right))(plgpu.ACC.init(total))
        layouts = mosaic.mma_layouts(left.dtype, m_warps=mosaic.NUM_WARPS)
        operands = plgpu.load(left, layout=layouts.lhs), plgpu.load(right, layout=layouts.rhs)
        return mosaic.mma(total, *operands, interpreted=self.interpret)


def _pad_to_tile(array: jax.Array) -> jax.Array:
    return jnp.pad(array, [(0, TILE - len(array))] + [(0, 0)] * (array.ndim - 1))


def _zeros() -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(_SQUARE, jnp.float32), _LAYOUT)


def _indices() -> list[jax.Array]:
    """Returns the row and the column of each place in a tile."""
    return [plgpu.broadcasted_iota(jnp.int32, _SQUARE, axis, layout=_LAYOUT) for axis in range(2)]


def _load(source: Ref, layout: Any = _LAYOUT) -> jax.Array:
    return plgpu.load(source, layout=layout, optimized=False)


def _store(operand: Ref, tile: jax.Array) -> None:
    operand[...] = tile.astype(operand.dtype)


def _as_row(column: jax.Array, shared: _SharedMemory) -> jax.Array:
    """Takes a number for each row of a tile, and returns a tile with all of them in every row."""
    mosaic.store_small(shared.log_decays, column)
    return lax.broadcast_in_dim(_load(shared.log_decays, _LAYOUT.reduce(0)), _SQUARE, [1])


def _store_rows(destination: Ref, tile: jax.Array, start: jax.Array, stop: jax.Array, shared: _SharedMemory) -> None:
    """Stores only these rows, since the others are another thread block's. There is no store with a mask."""
    pl.when(stop - start == TILE)(partial(mosaic.store_small, destination, tile))

    @pl.when(stop - start < TILE)
    def _() -> None:
        mosaic.store_small(shared.outputs, tile)

        def copy_row(row: jax.Array, _: None) -> None:
            mosaic.store_small(destination.at[row], _load(shared.outputs.at[row], _LAYOUT.reduce(0)))

        lax.fori_loop(start, stop, copy_row, None)
