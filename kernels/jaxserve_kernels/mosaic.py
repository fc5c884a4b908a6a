"""What the Pallas kernels share: layouts of shared memory and registers, pipelined copies, and mma."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import fragmented_array, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxserve_kernels.quantised.weight_layout import MMA_DEPTH

Ref = Any  # A Pallas reference to global memory, shared memory or a barrier.
Layout = Any  # How Mosaic spreads an array over the registers of a warpgroup.

NUM_WARPS = 4  # In a warpgroup.
WARP_SIZE = 32


def swizzled(shape: tuple[int, ...], dtype: Any, width: int = 128) -> Any:
    """Returns shared memory as tensor cores read it: in tiles of 8 rows of `width` bytes."""
    transforms: list[Any] = [plgpu.TilingTransform((8, width // jnp.dtype(dtype).itemsize))]  # type: ignore[abstract]
    if width > 16:  # Eight rows of 16 bytes lie in different banks as they are.
        transforms.append(plgpu.SwizzleTransform(width))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def swizzle_width(num_bytes: int) -> int:
    """Returns the widest swizzle that divides this many bytes."""
    return math.gcd(num_bytes, 128)


def row_per_warp_layout(num_rows: int, run: int) -> Layout:
    """Deals rows to this many warps, and runs of each row's columns to their threads. Spare warps repeat the work."""
    repeats = fragmented_array.Replicated(NUM_WARPS // num_rows)
    tiling = fragmented_array.Tiling(((num_rows, WARP_SIZE * run), (run,)))
    layout = fragmented_array.TiledLayout(tiling, (-3, repeats), (-2,), -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def broadcast_column(column: jax.Array, width: int) -> jax.Array:
    """Repeats a vector into a matrix of [len(column), width]."""
    return lax.broadcast_in_dim(column, (len(column), width), [0])


def read_fields(record_type: Any, table: Ref, index: jax.Array) -> Any:
    """Reads one row of a table as a named tuple of scalars."""
    return record_type._make(table[index, field] for field in range(len(record_type._fields)))


def convert_in_ptx(ptx: str, words: jax.Array, dtype: Any, layout: Layout) -> jax.Array:
    """Turns 16-bit words into 16-bit floats, with PTX from $1 to $0 that handles both words of a register at once.

    Mosaic would separate the two, and need over twice the instructions. The interpreter cannot run this.
    """
    return_type = plgpu.ShapeDtypeStruct(words.shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=return_type)  # type: ignore[untyped-decorator]
    def convert(_: Any, tile: Any) -> Any:
        int32 = ir.IntegerType.get_signless(32)
        float_pair = ir.VectorType.get((2,), utils.dtype_to_ir_type(dtype))
        registers = np.empty_like(tile.registers)
        for index, register in np.ndenumerate(tile.registers):
            converted = llvm.inline_asm(int32, [utils.bitcast(register, int32)], ptx, "=r,r")
            registers[index] = utils.bitcast(converted, float_pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=tile.layout, _is_signed=None)

    return convert(words)


class CopyPipeline(NamedTuple):
    """Copies into the stages of a ring buffer in shared memory, which one warpgroup fills ahead of its own reads."""

    stages: int
    copies_per_stage: int
    barriers: Ref  # With Hopper's TMA, one barrier for each stage. With None, copies use cp.async.

    def copy(self, stage: jax.Array | int, source: Ref, destination: Ref) -> None:
        if self.barriers is None:
            plgpu.copy_gmem_to_smem(source, destination, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            plgpu.copy_gmem_to_smem(source, destination, self.barriers.at[stage])

    def wait(self, step: jax.Array, stage: jax.Array, num_steps: jax.Array) -> None:
        """Waits until the copies for this step have arrived."""
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[stage])
            return
        # A wait for cp.async says how many later copies may still be in flight. Near the end, fewer were started.
        num_later_copies = (self.stages - 1) * self.copies_per_stage
        is_full = step + self.stages <= num_steps
        lax.cond(is_full, lambda: plgpu.wait_gmem_to_smem(num_later_copies), lambda: plgpu.wait_gmem_to_smem(0))

    def release(self) -> None:
        """Ends the reads of a stage, so that TMA's next copy into it cannot overtake them."""
        if self.barriers is not None:
            plgpu.commit_smem()


class MmaLayouts(NamedTuple):
    """How the three matrices of an mma are spread over a warpgroup's registers."""

    lhs: Any
    rhs: Any
    accumulator: Any


def mma_layouts(dtype: Any, m_warps: int) -> MmaLayouts:
    """`m_warps` of the four warps divide the rows of the result among them."""
    return MmaLayouts(
        lhs=plgpu.Layout.MMA_LHS(dtype, m_warps=m_warps),
        rhs=plgpu.Layout.MMA_RHS(dtype, m_warps=m_warps),
        accumulator=plgpu.Layout.MMA_ACC(dtype, m_warps=m_warps),
    )


def slice_for_mma(tile: jax.Array, start: int, axis: int) -> jax.Array:
    """Takes MMA_DEPTH rows or columns. `lax.slice_in_dim` would pass strides of 1, which Mosaic refuses."""
    num_rows, num_columns = tile.shape
    if axis == 0:
        return lax.slice(tile, (start, 0), (start + MMA_DEPTH, num_columns))
    return lax.slice(tile, (0, start), (num_rows, start + MMA_DEPTH))


def mma(accumulator: jax.Array, lhs: jax.Array, rhs: jax.Array, *, interpreted: bool) -> jax.Array:
    """Returns `accumulator + lhs @ rhs`."""
    if interpreted:  # The interpreter has no mma.
        return accumulator + lhs.astype(jnp.float32) @ rhs.astype(jnp.float32)
    return plgpu.mma(accumulator, lhs, rhs)


def store_small(destination: Ref, values: jax.Array) -> None:
    """Stores runs of fewer bytes than a cache line, which jax 0.12 must be told to allow."""
    if hasattr(plgpu, "store"):
        plgpu.store(destination, values, optimized=False)
    else:
        destination[...] = values


def interpreter() -> Any:
    """Returns the settings of Mosaic's interpreter, with its race detector on."""
    return plgpu.InterpretGPUParams(detect_races=True)
