"""Defines how a KV pool holds keys and values in fp8 (e4m3).

A vector is divided by its layer's scale and rounded. Its codes are then packed in 16-bit words: word i has dimension i
in its low byte, and dimension i + dim / 2 in its high byte. So a kernel moves words as it would move 16-bit numbers,
and each byte of them unpacks to one half of the vector, with no shuffle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

POOL_DTYPE = "uint16"
CODES_PER_WORD = 2
LARGEST = 448.0
SIGN_BIT = 0x8000


class Widening(NamedTuple):
    """Turns the code in a word's high byte into a 16-bit float, with instructions that every device has.

    The sign stays where it is, and the other seven bits move to the low end of the exponent. A multiplication then
    corrects the exponent's bias. That is exact for every number. NaN becomes 480, so the engine notices it only if
    the layer's input was NaN too.
    """

    shift: int
    factor: float

    @property
    def mask(self) -> int:
        return 0x7F00 >> self.shift


WIDENINGS = {"float16": Widening(shift=1, factor=2.0**8), "bfloat16": Widening(shift=4, factor=2.0**120)}


def pack(vectors: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns [..., dim / 2] words. A number that is too large becomes the largest one."""
    scaled = jnp.clip(vectors.astype(jnp.float32) / scale, -LARGEST, LARGEST)
    codes = lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), jnp.uint8).astype(POOL_DTYPE)
    low, high = jnp.split(codes, 2, axis=-1)
    return low | high << 8


def unpack_halves(words: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """Returns the two halves of each vector, without the scale."""
    # This goes by way of float16, because on a CPU XLA takes a subnormal bfloat16 for zero.
    widening = WIDENINGS["float16"]

    def widen(words: jax.Array) -> jax.Array:
        bits = words & SIGN_BIT | words >> widening.shift & widening.mask
        return (lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * widening.factor).astype(dtype)

    return widen(words << 8), widen(words)
