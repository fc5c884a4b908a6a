"""Defines how a KV pool holds keys and values in fp8 (e4m3).

A vector is divided by its layer's scale and rounded. Its codes are then packed in 16-bit words: word i has dimension i
in its low byte, and dimension i + dim / 2 in its high byte. So a kernel moves words as it would move 16-bit numbers,
and each byte of them unpacks to one half of the vector, with no shuffle.
"""

import jax
import jax.numpy as jnp
from jax import lax

POOL_DTYPE = "uint16"
CODES_PER_WORD = 2
LARGEST = 448.0


def pack(vectors: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns [..., dim / 2] words. A number that is too large becomes the largest one."""
    scaled = jnp.clip(vectors.astype(jnp.float32) / scale, -LARGEST, LARGEST)
    codes = lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), jnp.uint8).astype(POOL_DTYPE)
    low, high = jnp.split(codes, 2, axis=-1)
    return low | high << 8


def unpack_halves(words: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """Returns the two halves of each vector, without the scale.

    NaN becomes 480 in every backend, so the engine notices it only if the layer's input was NaN too.
    """

    def widen(words: jax.Array) -> jax.Array:
        """Moves the high byte's bits into float16, whose exponent's bias is larger by 8."""
        # This goes by way of float16, because on a CPU XLA takes a subnormal bfloat16 for zero.
        bits = words & 0x8000 | words >> 1 & 0x3F80
        return (lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 2.0**8).astype(dtype)

    return widen(words << 8), widen(words)
