"""The product of a few rows with a packed matrix, which is unpacked in registers. For Hopper and Ampere.

It computes the transpose, so that the weights are mma's left operand and eight rows fill its right one. A warpgroup
takes a tile of the rows and a share of the columns, and keeps several blocks on their way. XLA adds up the shares.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxserve_kernels import mosaic
from jaxserve_kernels.mosaic import Ref, spread, swizzled
from jaxserve_kernels.quantised.form import BLOCK, RUN, Quantised

_SWIZZLE = 64  # Numbers in a line of shared memory, which is the least that can be loaded from it.
# A power of two at which floats step by 1, and its bits. Four more bits in its mantissa convert an integer,
# where the instruction for that has an eighth of the speed.
_BASES = {"bfloat16": (128, 0x4300), "float16": (1024, 0x6400)}


class _Cut(NamedTuple):
    rows: int  # Of x, in a tile.
    out: int  # Rows of the matrix in a tile.
    steps: int  # Blocks of columns in a share.
    bits: int


@dataclass(frozen=True)
class PallasMatmul:
    hopper: bool
    cores: int
    stages: int = 3
    tiles_per_core: int = 2  # A warpgroup alone cannot keep an SM's schedulers busy.
    interpret: bool = False

    def __call__(self, x: jax.Array, weight: Quantised, result: DTypeLike) -> jax.Array:
        (count, columns), out = x.shape, len(weight.values)
        group = columns // len(weight.scales)
        rows, bits = min(pl.next_power_of_2(max(count, 8)), 64, group), weight.bits(columns)
        tile = 128 if rows <= 16 and bits == 4 and group >= 64 and out % 128 == 0 else 64  # What the registers hold.
        x = jnp.pad(x, ((0, -count % rows), (0, 0)))
        tiles, blocks = len(x) // rows * (out // tile), columns // BLOCK
        steps = pl.cdiv(blocks, min(pl.cdiv(self.cores * self.tiles_per_core, tiles), blocks))
        shares = plgpu.kernel(
            partial(self._body, _Cut(rows, tile, steps, bits)),
            out_type=jax.ShapeDtypeStruct((pl.cdiv(blocks, steps), out, len(x)), jnp.float32),
            scratch_types=[
                swizzled((self.stages, rows, BLOCK), x.dtype),
                swizzled((self.stages, tile, BLOCK * bits // 16), jnp.uint16),
                *[plgpu.Barrier(num_arrivals=2, num_barriers=self.stages)] * self.hopper,
            ],
            grid=(pl.cdiv(blocks, steps), out // tile, len(x) // rows),
            grid_names=("share", "out", "rows"),
            interpret=mosaic.interpreter() if self.interpret else None,
        )(x, weight)
        return shares.sum(0).T[:count].astype(result)

    def _body(self, cut: _Cut, x: Ref, weight: Quantised, out: Ref, xs: Ref, words: Ref, arrived: Ref = None) -> None:
        share, dtype = lax.axis_index("share"), x.dtype
        own_out, own_rows = (
            pl.ds(lax.axis_index(name) * size, size) for name, size in (("out", cut.out), ("rows", cut.rows))
        )
        first, width = share * cut.steps, words.shape[2]
        steps, group = jnp.minimum(cut.steps, x.shape[1] // BLOCK - first), x.shape[1] // weight.scales.shape[0]
        kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
        left, right, layout = (kind(dtype, m_warps=4) for kind in kinds)
        ring = mosaic.Ring(self.stages, copies=2, arrived=arrived)

        def fetch(step: jax.Array | int, stage: jax.Array | int) -> None:
            @pl.when(step < steps)
            def _() -> None:
                ring.copy(stage, x.at[own_rows, pl.ds((first + step) * BLOCK, BLOCK)], xs.at[stage])
                ring.copy(stage, weight.values.at[own_out, pl.ds((first + step) * width, width)], words.at[stage])

        nibble = partial(_plain_nibble, dtype) if self.interpret else partial(_paired_nibble, dtype, left)

        def nothing() -> jax.Array:
            return plgpu.layout_cast(jnp.zeros((cut.out, cut.rows), jnp.float32), layout)

        def one_block(step: jax.Array, total: jax.Array) -> jax.Array:
            def of_group(table: Ref, column: int, layout: Any) -> jax.Array:
                index = (first + step) * (BLOCK // group) + column // group
                return plgpu.load(table.at[index, own_out], layout=layout.reduce(1), optimized=False)

            stage, fields, sums, zero = lax.rem(step, self.stages), 16 // cut.bits, nothing(), None
            ring.wait(step, stage, steps)
            for column in range(0, BLOCK, RUN):
                word, field = column // (RUN * fields) * RUN, column // RUN % fields
                if column % _SWIZZLE == 0:
                    xs_here = plgpu.load(xs.at[stage, :, pl.ds(column, _SWIZZLE)].transpose((1, 0)), layout=right)
                if word % _SWIZZLE == 0 and field == 0:
                    words_here = plgpu.load(words.at[stage, :, pl.ds(word, _SWIZZLE)], layout=left)
                if column % group == 0:
                    scale = of_group(weight.scales, column, layout)
                    zero = None if weight.zeros is None else of_group(weight.zeros, column, left)
                codes = _run(words_here, word % _SWIZZLE, axis=1)
                operands = (
                    _centred(partial(nibble, codes), field, cut.bits, zero, dtype),
                    _run(xs_here, column % _SWIZZLE, axis=0),
                )
                sums = mosaic.mma(sums, *operands, interpreted=self.interpret)
                if (column + RUN) % group == 0:  # The sums are scaled, and not the weights, of which there are more.
                    total, sums = total + sums * spread(scale.astype(jnp.float32), cut.rows), nothing()
            ring.release()
            fetch(step + self.stages, stage)
            return total

        for stage in range(self.stages):
            fetch(stage, stage)
        mosaic.store_few(out.at[share, own_out, own_rows], lax.fori_loop(0, steps, one_block, nothing()))


def _run(tile: jax.Array, start: int, axis: int) -> jax.Array:
    """Not `slice_in_dim`, whose strides of 1 Mosaic refuses."""
    return (
        lax.slice(tile, (0, start), (len(tile), start + RUN))
        if axis
        else lax.slice(tile, (start, 0), (start + RUN, tile.shape[1]))
    )


def _centred(
    nibble: Callable[[int], jax.Array], field: int, bits: int, zero: jax.Array | None, dtype: Any
) -> jax.Array:
    """One field of each word, less its zero point. 16 bits hold every value on the way exactly."""
    base, low = _BASES[jnp.dtype(dtype).name][0], nibble(bits * field)
    if bits == 4:
        return low - (base + 8 if zero is None else spread(zero + base, RUN))
    centred = (nibble(bits * field + 4) - (base + 8)) * 16 + (low - base)
    return centred if zero is None else centred - spread(zero - 128, RUN)


def _plain_nibble(dtype: Any, words: jax.Array, shift: int) -> jax.Array:
    """The base plus four bits of each word. The interpreter runs this, since it cannot run the next."""
    pattern = _BASES[jnp.dtype(dtype).name][1]
    return lax.bitcast_convert_type(words >> jnp.uint16(shift) & jnp.uint16(15) | jnp.uint16(pattern), dtype)


def _paired_nibble(dtype: Any, layout: Any, words: jax.Array, shift: int) -> jax.Array:
    """The same in two instructions for the two words of a register. Mosaic would take them apart, and need five."""
    pattern = _BASES[jnp.dtype(dtype).name][1] * 0x10001
    # The table 0xEA is a & b | c.
    code = f"{{ .reg .b32 t; shr.u32 t, $1, {shift}; lop3.b32 $0, t, 0x000F000F, {pattern:#x}, 0xEA; }}"

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(words.shape, dtype, layout=layout))  # type: ignore[untyped-decorator]
    def convert(_: Any, tile: Any) -> Any:
        word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), utils.dtype_to_ir_type(dtype))
        registers = np.empty_like(tile.registers)
        for index, register in np.ndenumerate(tile.registers):
            registers[index] = utils.bitcast(llvm.inline_asm(word, [utils.bitcast(register, word)], code, "=r,r"), pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=None)

    return convert(words)
