"""The matmul of a few rows with a packed matrix, which it dequantises in registers. It runs on Hopper and Ampere.

It computes the transposed result, so that the weights are mma's left operand, and eight rows of x fill the right one.
A warpgroup takes one tile of the result and one split of the columns (split-K), and keeps several blocks of columns in
flight. XLA adds up the splits.
"""

from collections.abc import Callable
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
from jaxserve_kernels.quantised.weight_layout import COLUMN_BLOCK, MMA_DEPTH, QuantisedWeight

_LOAD_WIDTH = 64  # The numbers in one swizzled row of shared memory, which is the least that can be loaded from it.


class _MagicNumber(NamedTuple):
    """The power of two at which a float type steps by 1.

    Writing a nibble into its mantissa gives the float `value + nibble`. The instruction that converts an integer to a
    float has an eighth of that speed.
    """

    value: int
    bit_pattern: int


_MAGIC_NUMBERS = {"bfloat16": _MagicNumber(128, 0x4300), "float16": _MagicNumber(1024, 0x6400)}


class _MatmulTiling(NamedTuple):
    tile_rows: int  # The number of rows of x in a tile.
    tile_outputs: int  # The number of rows of the weight in a tile.
    blocks_per_split: int
    bits: int


@dataclass(frozen=True)
class PallasMatmul:
    hopper: bool  # Otherwise the GPU is an Ampere.
    cores: int
    stages: int = 3
    tiles_per_core: int = 2  # A warpgroup alone cannot keep an SM's schedulers busy.
    interpret: bool = False

    def __call__(self, x: jax.Array, weight: QuantisedWeight, out_dtype: DTypeLike) -> jax.Array:
        num_rows, num_columns = x.shape
        out_features = len(weight.values)
        group_size = num_columns // len(weight.scales)
        bits = weight.bits(num_columns)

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

        scratch_types = [
            swizzled((self.stages, tile_rows, COLUMN_BLOCK), x.dtype),
            swizzled((self.stages, tile_outputs, COLUMN_BLOCK * bits // 16), jnp.uint16),
        ]
        if self.hopper:
            scratch_types.append(plgpu.Barrier(num_arrivals=2, num_barriers=self.stages))
        kernel = plgpu.kernel(
            partial(self._body, _MatmulTiling(tile_rows, tile_outputs, blocks_per_split, bits)),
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
        group_size = num_columns // weight.scales.shape[0]
        codes_per_word = 16 // tiling.bits
        words_per_block = words_smem.shape[2]
        layouts = mosaic.mma_layouts(dtype, m_warps=4)
        pipeline = mosaic.CopyPipeline(self.stages, copies_per_stage=2, barriers=barriers)
        if self.interpret:
            nibble_as_float = partial(_nibble_as_float, dtype)
        else:
            nibble_as_float = partial(_nibble_as_float_in_ptx, dtype, layouts.lhs)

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

            stage = lax.rem(step, self.stages)
            group_sums = zero_accumulator()
            zero_points = None
            pipeline.wait(step, stage, num_steps)
            for column in range(0, COLUMN_BLOCK, MMA_DEPTH):
                # These columns' codes are one field of the MMA_DEPTH words that begin at `word`.
                word = column // (MMA_DEPTH * codes_per_word) * MMA_DEPTH
                field = column // MMA_DEPTH % codes_per_word
                if column % _LOAD_WIDTH == 0:
                    x_transposed = x_smem.at[stage, :, pl.ds(column, _LOAD_WIDTH)].transpose((1, 0))
                    loaded_x = plgpu.load(x_transposed, layout=layouts.rhs)
                if word % _LOAD_WIDTH == 0 and field == 0:
                    loaded_words = plgpu.load(words_smem.at[stage, :, pl.ds(word, _LOAD_WIDTH)], layout=layouts.lhs)
                if column % group_size == 0:
                    scales = load_for_group(weight.scales, column, layouts.accumulator)
                    if weight.zeros is not None:
                        zero_points = load_for_group(weight.zeros, column, layouts.lhs)

                words = _slice_for_mma(loaded_words, word % _LOAD_WIDTH, axis=1)
                lhs = _centred_codes(partial(nibble_as_float, words), field, tiling.bits, zero_points, dtype)
                rhs = _slice_for_mma(loaded_x, column % _LOAD_WIDTH, axis=0)
                group_sums = mosaic.mma(group_sums, lhs, rhs, interpreted=self.interpret)

                # A group's scale is applied to its sums, of which there are fewer than of its weights.
                if (column + MMA_DEPTH) % group_size == 0:
                    total = total + group_sums * broadcast_column(scales.astype(jnp.float32), tiling.tile_rows)
                    group_sums = zero_accumulator()
            pipeline.release()
            fetch_block(step + self.stages, stage)
            return total

        for stage in range(self.stages):
            fetch_block(stage, stage)
        total = lax.fori_loop(0, num_steps, multiply_block, zero_accumulator())
        mosaic.store_small(partial_sums.at[split, outputs, rows], total)


def _slice_for_mma(tile: jax.Array, start: int, axis: int) -> jax.Array:
    """Takes MMA_DEPTH rows or columns. `lax.slice_in_dim` would pass strides of 1, which Mosaic refuses."""
    num_rows, num_columns = tile.shape
    if axis == 0:
        return lax.slice(tile, (start, 0), (start + MMA_DEPTH, num_columns))
    return lax.slice(tile, (0, start), (num_rows, start + MMA_DEPTH))


def _centred_codes(
    nibble_at: Callable[[int], jax.Array], field: int, bits: int, zero_points: jax.Array | None, dtype: Any
) -> jax.Array:
    """Returns one field of each word, less its zero point. Every intermediate value is exact in 16 bits.

    `nibble_at(shift)` gives the magic number plus the four bits at that shift.
    """
    magic = _MAGIC_NUMBERS[jnp.dtype(dtype).name].value
    low = nibble_at(bits * field)
    if bits == 4:
        if zero_points is None:
            return low - (magic + 8)
        return low - broadcast_column(zero_points + magic, MMA_DEPTH)

    high = nibble_at(bits * field + 4)
    less_middle_code = (high - (magic + 8)) * 16 + (low - magic)
    if zero_points is None:
        return less_middle_code
    return less_middle_code - broadcast_column(zero_points - 128, MMA_DEPTH)


def _nibble_as_float(dtype: Any, words: jax.Array, shift: int) -> jax.Array:
    """Returns the magic number plus four bits of each word. This is for the interpreter, which cannot run PTX."""
    bit_pattern = _MAGIC_NUMBERS[jnp.dtype(dtype).name].bit_pattern
    nibbles = (words >> jnp.uint16(shift)) & jnp.uint16(15)
    return lax.bitcast_convert_type(nibbles | jnp.uint16(bit_pattern), dtype)


def _nibble_as_float_in_ptx(dtype: Any, layout: Any, words: jax.Array, shift: int) -> jax.Array:
    """Does the same in two instructions for both words of a register."""
    bit_pattern = _MAGIC_NUMBERS[jnp.dtype(dtype).name].bit_pattern * 0x10001
    # With the lookup table 0xEA, lop3 computes a & b | c.
    ptx = f"{{ .reg .b32 t; shr.u32 t, $1, {shift}; lop3.b32 $0, t, 0x000F000F, {bit_pattern:#x}, 0xEA; }}"
    return mosaic.convert_in_ptx(ptx, words, dtype, layout)
