"""The kernels as JAX functions, each for one device's arrays. `library.obstacle` must have found none."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve_kernels import matmul
from jaxserve_kernels.attention import xla
from jaxserve_kernels.attention.paged import Rows, Shapes

DTYPES = ("bfloat16", "float32")
FEW_ROWS = 64


@dataclass(frozen=True)
class NativeMatmul:
    """Rows of zeros at the end of x cost nothing."""

    few_rows_only: bool = False  # Where XLA has matrix instructions, it has the better product of many rows.

    def __call__(self, x: jax.Array, weight: jax.Array, result: DTypeLike) -> jax.Array:
        if self.few_rows_only and len(x) > FEW_ROWS and x.dtype == jnp.bfloat16:
            return matmul.on_cpu(x, weight, result)
        if weight.dtype == jnp.int8:
            x = x.astype(jnp.float32)
        else:
            weight = weight.astype(x.dtype)
        made = jax.ShapeDtypeStruct((len(x), len(weight)), x.dtype if x.dtype == result else jnp.float32)
        return jax.ffi.ffi_call("jaxserve_product", made)(x, weight).astype(result)


@dataclass(frozen=True)
class NativeAttention:
    def pool_dtype(self, dtype: str) -> str:
        return xla.FOR_CPU.pool_dtype(dtype)  # XLA still writes it.

    def plan(self, rows: Rows, *, tokens: int, shapes: Shapes, window: int | None) -> Rows:
        return rows

    def attend(self, queries: jax.Array, pool: jax.Array, plan: Rows, *, window: int | None) -> jax.Array:
        call = jax.ffi.ffi_call("jaxserve_attention", jax.ShapeDtypeStruct(queries.shape, queries.dtype))
        return call(queries, pool, *plan, window=np.int64(min(window or 0, 2**31 - 1)))
