"""The grouped matmul on Hopper and Ampere, for 16-bit and packed weights. It dequantises in registers.

A warpgroup takes one tile of rows and one run of its expert's outputs, and keeps several blocks of columns in flight.
It computes the transposed result, so that the weights are the left operand, which can come from registers, and a tile
may have as few as eight rows. Hopper multiplies with wgmma, and Ampere with mma. Several thread blocks share an SM, so
that one unpacks or waits while another multiplies. A thread block whose tile is not in use ends at once.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels import mosaic
from jaxserve_kernels.grouped.shapes import MAX_TILE_ROWS, MIN_TILE_ROWS, StackShape, choose_tile_rows
from jaxserve_kernels.grouped.tiles import Stack, Tiles
from jaxserve_kernels.mosaic import Ref, broadcast_column, swizzled
from jaxserve_kernels.quantised.unpacking import Unpacker
from jaxserve_kernels.quantised.weight_layout import MMA_DEPTH, QuantisedWeight

_SWIZZLED_WORDS = 64  # The 16-bit numbers in the widest swizzled row of shared memory.
_MAX_BLOCK_COLUMNS = 128
_MAX_STAGES = 6
# The stages of one thread block take at most this much shared memory, so that at least two fit on an SM.
_HOPPER_STAGE_BYTES = 96 * 1024
_AMPERE_STAGE_BYTES = 80 * 1024


class _GroupedTiling(NamedTuple):
    tile_rows: int
    tile_outputs: int
    block_columns: int
    stages: int


class _GroupFactors(NamedTuple):
    """What the outputs of one tile have for one quantisation group."""

    scales: jax.Array
    zero_points: jax.Array | None


@dataclass(frozen=True)
class PallasGroupedMatmul:
    hopper: bool  # Otherwise the GPU is an Ampere.
    interpret: bool = False

    def tile_rows(self, num_pairs: int, num_experts: int) -> int:
        # With mma, a tile's rows pass through registers too.
        return choose_tile_rows(num_pairs, num_experts, MIN_TILE_ROWS, MAX_TILE_ROWS if self.hopper else 64)

    def __call__(self, x: jax.Array, stack: Stack, tiles: Tiles, shape: StackShape) -> jax.Array:
        num_tiles = len(tiles.experts)
        tiling = self._choose_tiling(shape, len(x) // num_tiles)
        weight = stack if isinstance(stack, QuantisedWeight) else QuantisedWeight(stack, None)
        block_words = tiling.block_columns * shape.bits // 16
        x_width = min(tiling.block_columns, _SWIZZLED_WORDS)
        if not self.hopper:  # cp.async gives each of the four warps its own swizzle tiles, which have eight rows.
            x_width = min(x_width, tiling.block_columns * tiling.tile_rows // 32)
        scratch_types = [
            swizzled((tiling.stages, tiling.tile_rows, tiling.block_columns), x.dtype, width=2 * x_width),
            swizzled((tiling.stages, tiling.tile_outputs, block_words), weight.values.dtype, width=2 * block_words),
        ]
        if self.hopper:
            scratch_types.append(plgpu.Barrier(num_arrivals=2, num_barriers=tiling.stages))
        kernel = plgpu.kernel(
            partial(self._body, shape, tiling),
            out_type=jax.ShapeDtypeStruct((len(x), shape.out), x.dtype),
            scratch_types=scratch_types,
            # Neighbouring thread blocks share a tile of x, and the next tile mostly has the same weights, from L2.
            grid=(num_tiles * (shape.out // tiling.tile_outputs),),
            grid_names=("block",),
            interpret=mosaic.interpreter() if self.interpret else None,
        )
        with jax.named_scope("grouped_matmul"):  # Profiles and compiled programs show this name.
            return kernel(x, weight, tiles)

    def _choose_tiling(self, shape: StackShape, tile_rows: int) -> _GroupedTiling:
        """Few rows are bound by memory, and get many small thread blocks. Many rows get large ones, which load less."""
        tile_outputs = 128 if tile_rows >= 64 and shape.out % 128 == 0 else 64
        block_columns = math.gcd(shape.columns, _SWIZZLED_WORDS * 16 // shape.bits, _MAX_BLOCK_COLUMNS)
        stage_bytes = block_columns * (2 * tile_rows + tile_outputs * shape.bits // 8)
        stages = (_HOPPER_STAGE_BYTES if self.hopper else _AMPERE_STAGE_BYTES) // stage_bytes
        return _GroupedTiling(tile_rows, tile_outputs, block_columns, min(stages, _MAX_STAGES))

    def _body(
        self,
        shape: StackShape,
        tiling: _GroupedTiling,
        x: Ref,
        weight: QuantisedWeight,
        tiles: Tiles,
        output: Ref,
        x_smem: Ref,
        weight_smem: Ref,
        barriers: Ref = None,
    ) -> None:
        blocks_per_tile = shape.out // tiling.tile_outputs
        tile = lax.div(lax.axis_index("block"), blocks_per_tile)
        rows = pl.ds(tile * tiling.tile_rows, tiling.tile_rows)
        outputs = pl.ds(lax.rem(lax.axis_index("block"), blocks_per_tile) * tiling.tile_outputs, tiling.tile_outputs)
        num_steps = shape.columns // tiling.block_columns
        block_words = weight_smem.shape[2]
        pipeline = mosaic.CopyPipeline(tiling.stages, copies_per_stage=2, barriers=barriers)
        multiplier = _BlockMultiplier(shape, x.dtype, self.hopper, self.interpret)

        @pl.when(tile < tiles.num_used[0])
        def _() -> None:
            expert = tiles.experts[tile]

            def fetch_block(step: jax.Array | int, stage: jax.Array | int) -> None:
                columns = pl.ds(step * tiling.block_columns, tiling.block_columns)
                pipeline.copy(stage, x.at[rows, columns], x_smem.at[stage])
                words = pl.ds(step * block_words, block_words)
                pipeline.copy(stage, weight.values.at[expert, outputs, words], weight_smem.at[stage])

            def load_factors(step: jax.Array | int) -> list[_GroupFactors]:
                """Returns those of each group in a block. Past the last block, it returns that one's again."""
                if not shape.packed:
                    return []
                first_column = jnp.minimum(step, num_steps - 1) * tiling.block_columns
                factors = []
                for column in range(0, tiling.block_columns, shape.packed.group):
                    group = lax.div(first_column + column, shape.packed.group)
                    scales = multiplier.load_vector(weight.scales.at[expert, group, outputs])
                    zero_points = None
                    if weight.zeros is not None:
                        zero_points = multiplier.load_vector(weight.zeros.at[expert, group, outputs])
                    factors.append(_GroupFactors(scales, zero_points))
                return factors

            def multiply_block(step: jax.Array, carry: tuple[jax.Array, list[_GroupFactors]]) -> Any:
                total, factors = carry
                next_factors = load_factors(step + 1)  # They come from global memory, so they are loaded a step early.
                stage = lax.rem(step, tiling.stages)
                pipeline.wait(step, stage, jnp.int32(num_steps))
                total = multiplier.add_product(total, weight_smem.at[stage], x_smem.at[stage], factors)
                pipeline.release()
                pl.when(step + tiling.stages < num_steps)(partial(fetch_block, step + tiling.stages, stage))
                return total, next_factors

            for stage in range(min(tiling.stages, num_steps)):
                fetch_block(stage, stage)
            total = jnp.zeros((tiling.tile_outputs, tiling.tile_rows), jnp.float32)
            total = plgpu.layout_cast(total, plgpu.Layout.WGMMA)
            total, _ = lax.fori_loop(0, num_steps, multiply_block, (total, load_factors(0)))
            transposed = plgpu.layout_cast(total.astype(output.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            mosaic.store_small(output.at[rows, outputs].transpose((1, 0)), transposed)


@dataclass(frozen=True)
class _BlockMultiplier:
    """Multiplies one block of weights, [outputs, words], by one of x, [rows, columns]. Both are in shared memory."""

    shape: StackShape
    dtype: Any
    hopper: bool
    interpreted: bool

    def load_vector(self, vector: Ref) -> jax.Array:
        """Loads a number for each output."""
        return plgpu.load(vector, layout=self._weight_layout.reduce(1), optimized=False)

    def add_product(self, total: jax.Array, weights: Ref, x: Ref, factors: list[_GroupFactors]) -> jax.Array:
        if self.hopper and not self.shape.packed:
            return _wgmma(total, weights, x)
        words = plgpu.load(weights, layout=self._weight_layout)
        num_columns = x.shape[1]
        width = min(num_columns, _SWIZZLED_WORDS)
        for start in range(0, num_columns, width):
            x_part = x.at[:, pl.ds(start, width)]
            pieces = [self._weights(words, column, factors) for column in range(start, start + width, MMA_DEPTH)]
            if self.hopper:
                total = _wgmma(total, lax.concatenate(pieces, 1), x_part)
                continue
            loaded_x = plgpu.load(x_part.transpose((1, 0)), layout=mosaic.mma_layouts(self.dtype, m_warps=4).rhs)
            for index, piece in enumerate(pieces):
                x_piece = mosaic.slice_for_mma(loaded_x, index * MMA_DEPTH, axis=0)
                total = mosaic.mma(total, piece, x_piece, interpreted=self.interpreted)
        return total

    @property
    def _weight_layout(self) -> Any:
        return plgpu.Layout.WGMMA if self.hopper else mosaic.mma_layouts(self.dtype, m_warps=4).lhs

    def _weights(self, words: jax.Array, column: int, factors: list[_GroupFactors]) -> jax.Array:
        """Returns MMA_DEPTH columns of the weights. They are scaled here, since a second set of sums would not fit."""
        packed = self.shape.packed
        if not packed:
            return mosaic.slice_for_mma(words, column, axis=1)
        unpacker = Unpacker(packed, self.dtype, self._weight_layout, self.interpreted)
        scales, zero_points = factors[column // packed.group]
        scales = unpacker.scales(scales).astype(self.dtype)
        return unpacker.codes(words, column, zero_points) * broadcast_column(scales, MMA_DEPTH)


def _wgmma(total: jax.Array, weights: Any, x: Ref) -> jax.Array:
    """Returns `total + weights @ x.T`. The weights are in registers or in shared memory."""
    add = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, x.transpose((1, 0))))
    return add(plgpu.ACC.init(total))
