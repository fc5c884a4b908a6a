"""Wraps the native kernels as JAX functions of one device's arrays. `library.unsupported_reason` registers them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve_kernels import matmul
from jaxserve_kernels.attention import xla
from jaxserve_kernels.attention.paged import AttentionShape, RaggedBatch

FEW_ROWS = 64


@dataclass(frozen=True)
class NativeMatmul:
    """The matmul in C++. Rows of zeros at the end of x cost nothing."""

    few_rows_only: bool = False  # On a CPU with matrix instructions, XLA is faster for many rows of bfloat16.

    def __call__(self, x: jax.Array, weight: jax.Array, out_dtype: DTypeLike) -> jax.Array:
        if self.few_rows_only and len(x) > FEW_ROWS and x.dtype == jnp.bfloat16:
            return matmul.on_cpu(x, weight, out_dtype)
        if weight.dtype == jnp.int8:
            x = x.astype(jnp.float32)
        else:
            weight = weight.astype(x.dtype)
        kernel_dtype = x.dtype if x.dtype == out_dtype else jnp.float32
        call = jax.ffi.ffi_call("jaxserve_matmul", jax.ShapeDtypeStruct((len(x), len(weight)), kernel_dtype))
        return call(x, weight).astype(out_dtype)


@dataclass(frozen=True)
class NativeAttention:
    """Attention in C++, which divides its own work and so needs no plan but the batch."""

    def pool_dtype(self, dtype: str) -> str:
        return xla.FOR_CPU.pool_dtype(dtype)  # It is still XLA that writes the pool.

    def plan(self, batch: RaggedBatch, *, tokens: int, shapes: AttentionShape, window: int | None) -> RaggedBatch:
        return batch

    def attend(self, queries: jax.Array, pool: jax.Array, plan: RaggedBatch, *, window: int | None) -> jax.Array:
        call = jax.ffi.ffi_call("jaxserve_attention", jax.ShapeDtypeStruct(queries.shape, queries.dtype))
        kernel_window = min(window or 0, 2**31 - 1)  # The kernel compares in 32 bits, and takes 0 for no limit.
        return call(queries, pool, *plan, window=np.int64(kernel_window))
