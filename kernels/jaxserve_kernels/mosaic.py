"""What the Pallas kernels share: their shared memory, their copies into it, and their products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any


def swizzled(shape: tuple[int, ...], dtype: Any, width: int = 128) -> Any:
    """Shared memory as tensor cores read it, in tiles of 8 lines of `width` bytes."""
    transforms = plgpu.TilingTransform((8, width // 2)), plgpu.SwizzleTransform(width)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def spread(column: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(column, (len(column), width), [0])


class Ring(NamedTuple):
    """Stages of shared memory that one warpgroup fills ahead of itself."""

    stages: int
    copies: int  # That fill one stage.
    arrived: Ref  # A barrier for each stage, with Hopper's copy engine. None is cp.async.

    def copy(self, stage: jax.Array | int, source: Ref, into: Ref) -> None:
        if self.arrived is None:
            plgpu.copy_gmem_to_smem(source, into, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
        else:
            plgpu.copy_gmem_to_smem(source, into, self.arrived.at[stage])

    def wait(self, step: jax.Array, stage: jax.Array, steps: jax.Array) -> None:
        if self.arrived is not None:
            plgpu.barrier_wait(self.arrived.at[stage])
            return
        # cp.async counts the copies that may still be on their way, and near the end there are fewer.
        later = (self.stages - 1) * self.copies
        lax.cond(
            step + self.stages <= steps, lambda: plgpu.wait_gmem_to_smem(later), lambda: plgpu.wait_gmem_to_smem(0)
        )

    def release(self) -> None:
        """The copy engine must not overtake the reads of a stage."""
        if self.arrived is not None:
            plgpu.commit_smem()


def mma(into: jax.Array, left: jax.Array, right: jax.Array, *, interpreted: bool) -> jax.Array:
    if interpreted:  # The interpreter has no mma.
        return into + left.astype(jnp.float32) @ right.astype(jnp.float32)
    return plgpu.mma(into, left, right)


def store_few(into: Ref, values: jax.Array) -> None:
    """Fewer bytes than a cache line, which jax 0.12 must be told to allow."""
    if hasattr(plgpu, "store"):
        plgpu.store(into, values, optimized=False)
    else:
        into[...] = values


def interpreter() -> Any:
    return plgpu.InterpretGPUParams(detect_races=True)
