"""Quantised products in plain XLA: the reference, and what serves on a CPU, on a V100 and for many rows."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised.form import RUN, Quantised


def product(x: jax.Array, weight: Quantised, matmul: Matmul, result: DTypeLike) -> jax.Array:
    """x is [rows, in], and is not quantised."""
    # Unpacking depends on no activation, so XLA would be free to unpack every matrix at the start of the step.
    x, values = lax.optimization_barrier((x, weight.values))
    if not weight.packed:  # A GPU, and the native kernel, widen these inside the product.
        return (matmul(x, values, jnp.float32) * weight.scales).astype(result)
    bits, out = weight.bits(x.shape[1]), len(values)
    shifts = jnp.arange(0, 16, bits, dtype=jnp.uint16)[:, None]
    codes = ((values.reshape(out, -1, 1, RUN) >> shifts) & (2**bits - 1)).reshape(out, len(weight.scales), -1)
    zeros = 2 ** (bits - 1) if weight.zeros is None else weight.zeros.T[..., None].astype(jnp.float32)
    wide = (codes.astype(jnp.float32) - zeros) * weight.scales.T[..., None].astype(jnp.float32)
    return matmul(x, wide.astype(x.dtype).reshape(out, -1), result)


def eight_bit_product(x: jax.Array, weight: Quantised, result: DTypeLike) -> jax.Array:
    """Quantises each row of x to the type of a plain matrix, so that the hardware multiplies in 8 bits."""
    kind, wide = weight.values.dtype, x.astype(jnp.float32)
    whole = jnp.issubdtype(kind, jnp.integer)
    least, most = (-128, 127) if whole else (-448, 448)
    scale = jnp.maximum(jnp.abs(wide).max(1, keepdims=True), 1e-20) / ((most - least) / 2)  # A NaN goes on in it.
    narrow = jnp.clip(jnp.round(wide / scale) if whole else wide / scale, least, most).astype(kind)
    sums = lax.dot_general(
        narrow, weight.values, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32 if whole else jnp.float32
    )
    return (sums * scale * weight.scales).astype(result)
