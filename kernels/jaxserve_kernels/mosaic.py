"""What the Pallas kernels share: layouts of shared memory and registers, pipelined copies, and mma."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # A Pallas reference to global memory, shared memory or a barrier.


def swizzled(shape: tuple[int, ...], dtype: Any, width: int = 128) -> Any:
    """Returns shared memory as tensor cores read it: in tiles of 8 rows of `width` bytes. `dtype` has 16 bits."""
    transforms = plgpu.TilingTransform((8, width // 2)), plgpu.SwizzleTransform(width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def broadcast_column(column: jax.Array, width: int) -> jax.Array:
    """Repeats a vector into a matrix of [len(column), width]."""
    return lax.broadcast_in_dim(column, (len(column), width), [0])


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
