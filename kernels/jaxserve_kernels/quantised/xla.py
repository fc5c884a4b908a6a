"""Quantised matmuls in plain XLA: the reference, and what runs on a CPU, on a V100 and for large batches."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxserve_kernels.matmul import CONTRACT_LAST_AXES, Matmul
from jaxserve_kernels.quantised.weight_layout import MMA_DEPTH, QuantisedWeight


def weight_only_matmul(x: jax.Array, weight: QuantisedWeight, matmul: Matmul, out_dtype: DTypeLike) -> jax.Array:
    """Dequantises the weight and multiplies. x is [rows, in], and stays as it is."""
    # Unpacking depends on no activation, so without this XLA could unpack every matrix at the start of the step.
    x, values = lax.optimization_barrier((x, weight.values))
    if not weight.packed:  # A GPU, and the native kernel, convert 8-bit weights inside the matmul.
        return (matmul(x, values, jnp.float32) * weight.scales).astype(out_dtype)

    bits = weight.bits(x.shape[1])
    out_features = len(values)
    shifts = jnp.arange(0, 16, bits, dtype=jnp.uint16)[:, None]
    codes = (values.reshape(out_features, -1, 1, MMA_DEPTH) >> shifts) & (2**bits - 1)
    codes = codes.reshape(out_features, len(weight.scales), -1)  # [out, groups, group size]
    zeros = 2 ** (bits - 1) if weight.zeros is None else weight.zeros.T[..., None].astype(jnp.float32)
    dequantised = (codes.astype(jnp.float32) - zeros) * weight.scales.T[..., None].astype(jnp.float32)
    return matmul(x, dequantised.astype(x.dtype).reshape(out_features, -1), out_dtype)


def eight_bit_matmul(x: jax.Array, weight: QuantisedWeight, out_dtype: DTypeLike) -> jax.Array:
    """Quantises each row of x to the int8 or fp8 of an unpacked weight, so that the hardware multiplies in 8 bits."""
    dtype = weight.values.dtype
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    lowest, highest = (-128, 127) if is_integer else (-448, 448)
    x = x.astype(jnp.float32)
    # A NaN in x still reaches the result, through its row's scale.
    row_scales = jnp.maximum(jnp.abs(x).max(1, keepdims=True), 1e-20) / ((highest - lowest) / 2)
    scaled = x / row_scales
    if is_integer:
        scaled = jnp.round(scaled)
    quantised = jnp.clip(scaled, lowest, highest).astype(dtype)
    sum_dtype = jnp.int32 if is_integer else jnp.float32
    sums = lax.dot_general(quantised, weight.values, CONTRACT_LAST_AXES, preferred_element_type=sum_dtype)
    return (sums * row_scales * weight.scales).astype(out_dtype)
