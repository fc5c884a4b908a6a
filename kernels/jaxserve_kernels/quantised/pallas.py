"""The matmul of a few rows with a packed matrix, which it dequantises in registers. It runs on Ampere and later.

It computes the transposed result, so that the weights are mma's left operand, and eight rows of x fill the right one.
A warpgroup takes one tile of the result and one split of the columns (split-K), and keeps several blocks of columns in
flight. XLA adds up the splits.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve_kernels import mosaic
from jaxserve_kernels.mosaic import Ref, broadcast_column, swizzled
from jaxserve_kernels.quantised.unpacking import Unpacker
from jaxserve_kernels.quantised.weight_layout import COLUMN_BLOCK, MMA_DEPTH, PackedShape, QuantisedWeight

_LOAD_WIDTH = 64  # The numbers in one swizzled row of shared memory, which is the least that can be loaded from it.
_SMALL_SHARED_MEMORY = 96 * 1024  # What the stages may take of 99 KiB.


class _MatmulTiling(NamedTuple):
    tile_rows: int  # The number of rows of x in a tile.
    tile_outputs: int  # The number of rows of the weight in a tile.
    blocks_per_split: int


@dataclass(frozen=True)
class PallasMatmul:
    hopper: bool  # Otherwise the GPU is an Ampere or an Ada.
    cores: int
    stages: int = 3
    tiles_per_core: int = 2  # A warpgroup alone cannot keep an SM's schedulers busy.
    interpret: bool = False
    has_small_shared_memory: bool = False

    def __call__(self, x: jax.Array, weight: QuantisedWeight, out_dtype: DTypeLike, shape: PackedShape) -> jax.Array:
        num_rows, num_columns = x.shape
        out_features = shape.out
        group_size = shape.group
        bits = shape.bits

        # A tile is as large as the registers allow.
        tile_rows = min(pl.next_power_of_2(max(num_rows, 8)), 64, group_size)
        fits_large_tile = tile_rows <= 16 and bits == 4 and group_size >= 64 and out_features % 128 == 0
        tile_outputs = 128 if fits_large_tile else 64
        x = jnp.pad(x, ((0, -num_rows % tile_rows), (0, 0)))
        num_row_tiles = len(x) // tile_rows
        num_output_tiles = out_features // tile_outputs

        # The columns are split until there is work for every SM.
        num_blocks = num_columns // COLUMN_BLOCK
        wanted_splits = pl.cdiv(self.cores * self.tiles_per_core, num_row_tiles * num_output_tiles)
        blocks_per_split = pl.cdiv(num_blocks, min(wanted_splits, num_blocks))
        num_splits = pl.cdiv(num_blocks, blocks_per_split)

        stages = self.stages
        if self.has_small_shared_memory:
            stage_bytes = COLUMN_BLOCK * (2 * tile_rows + tile_outputs * bits // 8)
            stages = min(stages, _SMALL_SHARED_MEMORY // stage_bytes)
        scratch_types = [
            swizzled((stages, tile_rows, COLUMN_BLOCK), x.dtype),
            swizzled((stages, tile_outputs, COLUMN_BLOCK * bits // 16), jnp.uint16),
        ]
        if self.hopper:
            scratch_types.append(plgpu.Barrier(num_arrivals=2, num_barriers=stages))
        kernel = plgpu.kernel(
            partial(self._body, shape, _MatmulTiling(tile_rows, tile_outputs, blocks_per_split)),
            out_type=jax.ShapeDtypeStruct((num_splits, out_features, len(x)), jnp.float32),
            scratch_types=scratch_types,
            grid=(num_splits, num_output_tiles, num_row_tiles),
            grid_names=("split", "out", "rows"),
            interpret=mosaic.interpreter() if self.interpret else None,
        )
        partial_sums = kernel(x, weight)
        return partial_sums.sum(0).T[:num_rows].astype(out_dtype)

    def _body(
        self,
        shape: PackedShape,
        tiling: _MatmulTiling,
        x: Ref,
        weight: QuantisedWeight,
        partial_sums: Ref,
        x_smem: Ref,
        words_smem: Ref,
        barriers: Ref = None,
    ) -> None:
        dtype = x.dtype
        num_columns = x.shape[1]
        group_size = shape.group
        columns_per_load = _LOAD_WIDTH * 16 // shape.bits
        stages, _, words_per_block = words_smem.shape
        layouts = mosaic.mma_layouts(dtype, m_warps=4)
        pipeline = mosaic.CopyPipeline(stages, copies_per_stage=2, barriers=barriers)
        unpacker = Unpacker(shape, dtype, layouts.lhs, self.interpret)

        split = lax.axis_index("split")
        outputs = pl.ds(lax.axis_index("out") * tiling.tile_outputs, tiling.tile_outputs)
        rows = pl.ds(lax.axis_index("rows") * tiling.tile_rows, tiling.tile_rows)
        first_block = split * tiling.blocks_per_split
        num_steps = jnp.minimum(tiling.blocks_per_split, num_columns // COLUMN_BLOCK - first_block)

        def fetch_block(step: jax.Array | int, stage: jax.Array | int) -> None:
            @pl.when(step < num_steps)
            def _() -> None:
                columns = pl.ds((first_block + step) * COLUMN_BLOCK, COLUMN_BLOCK)
                pipeline.copy(stage, x.at[rows, columns], x_smem.at[stage])
                words = pl.ds((first_block + step) * words_per_block, words_per_block)
                pipeline.copy(stage, weight.values.at[outputs, words], words_smem.at[stage])

        def zero_accumulator() -> jax.Array:
            zeros = jnp.zeros((tiling.tile_outputs, tiling.tile_rows), jnp.float32)
            return plgpu.layout_cast(zeros, layouts.accumulator)

        def multiply_block(step: jax.Array, total: jax.Array) -> jax.Array:
            def load_for_group(scales_or_zeros: Ref, column: int, layout: Any) -> jax.Array:
                group = (first_block + step) * (COLUMN_BLOCK // group_size) + column // group_size
                return plgpu.load(scales_or_zeros.at[group, outputs], layout=layout.reduce(1), optimized=False)

            stage = lax.rem(step, stages)
            group_sums = zero_accumulator()
            zero_points = None
            pipeline.wait(step, stage, num_steps)
            for column in range(0, COLUMN_BLOCK, MMA_DEPTH):
                if column % _LOAD_WIDTH == 0:
                    x_transposed = x_smem.at[stage, :, pl.ds(column, _LOAD_WIDTH)].transpose((1, 0))
                    loaded_x = plgpu.load(x_transposed, layout=layouts.rhs)
                if column % columns_per_load == 0:
                    words = pl.ds(column * shape.bits // 16, _LOAD_WIDTH)
                    loaded_words = plgpu.load(words_smem.at[stage, :, words], layout=layouts.lhs)
                if column % group_size == 0:
                    scales = load_for_group(weight.scales, column, layouts.accumulator)
                    if weight.zeros is not None:
                        zero_points = load_for_group(weight.zeros, column, layouts.lhs)

                lhs = unpacker.codes(loaded_words, column % columns_per_load, zero_points)
                rhs = mosaic.slice_for_mma(loaded_x, column % _LOAD_WIDTH, axis=0)
                group_sums = mosaic.mma(group_sums, lhs, rhs, interpreted=self.interpret)

                # A group's scale is applied to its sums, of which there are fewer than of its weights.
                if (column + MMA_DEPTH) % group_size == 0:
                    total = total + group_sums * broadcast_column(unpacker.scales(scales), tiling.tile_rows)
                    group_sums = zero_accumulator()
            pipeline.release()
            fetch_block(step + stages, stage)
            return total

        for stage in range(stages):
            fetch_block(stage, stage)
        total = lax.fori_loop(0, num_steps, multiply_block, zero_accumulator())
        mosaic.store_small(partial_sums.at[split, outputs, rows], total)
