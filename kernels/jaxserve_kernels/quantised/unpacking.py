"""Turns packed words into 16-bit floats, in the registers of a Pallas kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels import mosaic
from jaxserve_kernels.mosaic import Layout, broadcast_column
from jaxserve_kernels.quantised import xla
from jaxserve_kernels.quantised.weight_layout import MMA_DEPTH, PackedShape

_IN_BOTH_WORDS = 0x10001  # A register holds two words.


class _FloatType(NamedTuple):
    mantissa_bits: int
    exponent_bias: int


_ACTIVATION_TYPES = {"bfloat16": _FloatType(7, 127), "float16": _FloatType(10, 15)}
_CODE_TYPES = {8: _FloatType(3, 7), 4: _FloatType(1, 1)}  # These are e4m3 and e2m1.

# Codes of fp8 are unpacked to their value over this, and their scales are multiplied by it. In float16 that saves the
# codes a multiplication, and keeps a scale from being subnormal.
_FP8_SCALE_FACTOR = 2.0**8


@dataclass(frozen=True)
class Unpacker:
    """A weight is `codes(...) * scales(...)`. Both are exact."""

    shape: PackedShape
    dtype: Any
    layout: Layout  # That of the words, and of the result.
    interpreted: bool  # The interpreter cannot run PTX.

    def codes(self, words: jax.Array, column: int, zero_points: jax.Array | None) -> jax.Array:
        """Returns MMA_DEPTH columns from `column` on. `words` is [rows, words], and `column` counts from its start."""
        bits = self.shape.bits
        codes_per_word = 16 // bits
        # These columns' codes are one field of the MMA_DEPTH words that begin at `first_word`.
        first_word = column // (MMA_DEPTH * codes_per_word) * MMA_DEPTH
        shift = column // MMA_DEPTH % codes_per_word * bits
        words = mosaic.slice_for_mma(words, first_word, axis=1)
        if self.shape.floating:
            return self._floats(words, shift)
        return self._centred_integers(words, shift, zero_points)

    def scales(self, stored: jax.Array) -> jax.Array:
        """Returns a vector of stored scales in float32."""
        scales = xla.scales_as_floats(stored)
        return scales * _FP8_SCALE_FACTOR if self._is_fp8 else scales

    @property
    def _is_fp8(self) -> bool:
        return self.shape.floating and self.shape.bits == 8

    @property
    def _type(self) -> _FloatType:
        return _ACTIVATION_TYPES[jnp.dtype(self.dtype).name]

    def _floats(self, words: jax.Array, shift: int) -> jax.Array:
        bits = self.shape.bits
        divisor = _FP8_SCALE_FACTOR if self._is_fp8 else 1.0
        if self.interpreted:
            codes = (words >> jnp.uint16(shift)) & jnp.uint16(2**bits - 1)
            return (xla.decode_floats(codes, bits) / divisor).astype(self.dtype)
        return widen_floats(words, bits, shift, self.dtype, self.layout, divisor)

    def _centred_integers(self, words: jax.Array, shift: int, zero_points: jax.Array | None) -> jax.Array:
        """Returns the codes less their zero points. Every intermediate value is exact in 16 bits."""
        magic = 2**self._type.mantissa_bits
        low = self._nibble_plus_magic(words, shift)
        if self.shape.bits == 4:
            if zero_points is None:
                return low - (magic + 8)
            return low - broadcast_column(zero_points + magic, MMA_DEPTH)

        high = self._nibble_plus_magic(words, shift + 4)
        less_middle_code = (high - (magic + 8)) * 16 + (low - magic)
        if zero_points is None:
            return less_middle_code
        return less_middle_code - broadcast_column(zero_points - 128, MMA_DEPTH)

    def _nibble_plus_magic(self, words: jax.Array, shift: int) -> jax.Array:
        """Writes four bits of each word into the mantissa of the magic number, at which the type steps by 1.

        The instruction that converts an integer to a float has an eighth of that speed.
        """
        mantissa_bits, exponent_bias = self._type
        magic_bits = (exponent_bias + mantissa_bits) << mantissa_bits
        if self.interpreted:
            nibbles = (words >> jnp.uint16(shift)) & jnp.uint16(15)
            return lax.bitcast_convert_type(nibbles | jnp.uint16(magic_bits), self.dtype)
        # With the lookup table 0xEA, lop3 computes a & b | c.
        magic_pair = magic_bits * _IN_BOTH_WORDS
        ptx = f"{{ .reg .b32 t; shr.u32 t, $1, {shift}; lop3.b32 $0, t, 0x000F000F, {magic_pair:#x}, 0xEA; }}"
        return mosaic.convert_in_ptx(ptx, words, self.dtype, self.layout)


def widen_floats(
    words: jax.Array, bits: int, shift: int, dtype: Any, layout: Layout, divisor: float = 1.0
) -> jax.Array:
    """Returns the fp8 or fp4 code at bit `shift` of each word, over `divisor`, with instructions that any GPU has.

    The sign moves to the top, and the other bits to the low end of the exponent. A multiplication then corrects the
    exponent's bias. That is exact for every number, and NaN becomes 480.
    """
    name = jnp.dtype(dtype).name
    widened = mosaic.convert_in_ptx(float_widening_ptx(bits, shift, name), words, dtype, layout)
    factor = widening_factor(bits, name) / divisor
    return widened if factor == 1 else widened * factor


def float_widening_ptx(bits: int, shift: int, dtype: str) -> str:
    """Returns PTX that turns the float code at bit `shift` of two words into its value over `widening_factor`."""
    lowest_bit = _ACTIVATION_TYPES[dtype].mantissa_bits - _CODE_TYPES[bits].mantissa_bits
    magnitude_mask = (2 ** (bits - 1) - 1) << lowest_bit
    instructions = [
        ".reg .b32 codes, moved",
        f"shl.b32 codes, $1, {16 - bits - shift}",
        f"shr.u32 moved, codes, {16 - bits - lowest_bit}",
        f"and.b32 moved, moved, {magnitude_mask * _IN_BOTH_WORDS:#x}",
        f"lop3.b32 $0, codes, {0x8000 * _IN_BOTH_WORDS:#x}, moved, 0xEA",  # This lookup table is a & b | c.
    ]
    return f"{{ {'; '.join(instructions)}; }}"


def widening_factor(bits: int, dtype: str) -> float:
    return 2.0 ** (_ACTIVATION_TYPES[dtype].exponent_bias - _CODE_TYPES[bits].exponent_bias)
