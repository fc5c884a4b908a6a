"""Quantised matmuls in plain XLA: the reference, and what runs on a CPU, on a V100 and for large batches."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxserve_kernels.matmul import CONTRACT_LAST_AXES, Matmul
from jaxserve_kernels.quantised.weight_layout import MMA_DEPTH, QuantisedWeight


def weight_only_matmul(
    x: jax.Array, weight: QuantisedWeight, matmul: Matmul, out_dtype: DTypeLike, floating: bool = False
) -> jax.Array:
    """Dequantises the weight and multiplies. x is [rows, in], and stays as it is. `floating` is about packed codes."""
    # Unpacking depends on no activation, so without this XLA could unpack every matrix at the start of the step.
    x, values = lax.optimization_barrier((x, weight.values))
    if not weight.packed:  # A GPU, and the native kernel, convert 8-bit weights inside the matmul.
        return (matmul(x, values, jnp.float32) * weight.scales).astype(out_dtype)

    bits = weight.packed_shape(x.shape[1], floating).bits
    out_features = len(values)
    shifts = jnp.arange(0, 16, bits, dtype=jnp.uint16)[:, None]
    codes = (values.reshape(out_features, -1, 1, MMA_DEPTH) >> shifts) & (2**bits - 1)
    codes = codes.reshape(out_features, len(weight.scales), -1)  # [out, groups, group size]
    if floating:
        numbers = decode_floats(codes, bits)
    else:
        zeros = 2 ** (bits - 1) if weight.zeros is None else weight.zeros.T[..., None].astype(jnp.float32)
        numbers = codes.astype(jnp.float32) - zeros
    dequantised = numbers * scales_as_floats(weight.scales).T[..., None]
    return matmul(x, dequantised.astype(x.dtype).reshape(out_features, -1), out_dtype)


def decode_floats(codes: jax.Array, bits: int) -> jax.Array:
    """Returns the values of fp8 or fp4 codes in float32. Each code is in the low bits of a 16-bit word."""
    if bits == 8:
        return lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn).astype(jnp.float32)
    # The exponent moves to the low end of float16's, whose bias is larger by 14.
    as_float16 = (codes & 8) << 12 | (codes & 7) << 9
    return lax.bitcast_convert_type(as_float16, jnp.float16).astype(jnp.float32) * 2.0**14


def scales_as_floats(scales: jax.Array) -> jax.Array:
    if scales.dtype == jnp.uint8:  # They are exponents with the same bias as float32's.
        return lax.bitcast_convert_type(scales.astype(jnp.uint32) << jnp.uint32(23), jnp.float32)
    return scales.astype(jnp.float32)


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
