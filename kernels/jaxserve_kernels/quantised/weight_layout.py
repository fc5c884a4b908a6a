"""Defines how a device holds quantised weights, whatever the checkpoint's format was. It needs no JAX.

A matrix with a scale for each row and no zero point stays as it is, in int8 or fp8. Any other is packed: it has
codes of 4 or 8 bits in 16-bit words, with a scale, and perhaps a zero point, for each row and group.

    codes              scales
    integers           the type of the activations, as are the zero points
    fp8 (e4m3)         float32
    fp4 (e2m1)         uint8, each the biased exponent of a power of two, as in MXFP4
"""

from typing import Any, NamedTuple

import numpy as np

# The number of columns that one mma instruction takes. A word holds codes that lie this many columns apart. So a shift
# and a mask turn a tile of words into a tile of weights, and no value has to move between threads.
MMA_DEPTH = 16
COLUMN_BLOCK = 256  # The Pallas kernel loads this many columns at once, so a matrix must have a multiple of it.


class QuantisedWeight(NamedTuple):
    """The arrays of one quantised matrix."""

    values: Any  # [out, in], or if it is packed, [out, in * bits / 16] of uint16.
    scales: Any  # [groups, out]
    zeros: Any = None  # [groups, out]. Without them, a packed matrix's zero point is the middle code.

    @property
    def packed(self) -> bool:
        return bool(self.values.dtype == np.uint16)

    def packed_shape(self, num_columns: int, floating: bool) -> "PackedShape":
        """Returns the sizes of a packed matrix with this many columns."""
        out_features, num_words = self.values.shape
        group_size = num_columns // len(self.scales)
        bits = 16 * num_words // num_columns
        return PackedShape(out_features, num_columns, bits, group_size, self.zeros is not None, floating)


class PackedShape(NamedTuple):
    """The sizes of a packed matrix on one device."""

    out: int
    columns: int
    bits: int
    group: int  # The number of columns that share a scale.
    zeros: bool  # Whether it has zero points.
    floating: bool = False  # Whether the codes are fp8 or fp4, and not integers.

    @property
    def scale_dtype(self) -> str | None:
        """None is the type of the activations."""
        if not self.floating:
            return None
        return "float32" if self.bits == 8 else "uint8"


def fp8_rows_as_packed(out_features: int, in_features: int) -> PackedShape:
    """Returns the shape under which the kernel takes an fp8 matrix that is not packed."""
    return PackedShape(out_features, in_features, bits=8, group=COLUMN_BLOCK, zeros=False, floating=True)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs codes of [out, in] into words of [out, in * bits / 16]."""
    codes_per_word = 16 // bits
    # Each run of MMA_DEPTH codes moves as one item. NumPy takes twice as long over rows that are so short.
    runs = np.ascontiguousarray(codes, np.uint8).view(f"V{MMA_DEPTH}").reshape(-1, codes_per_word)
    fields = [runs[:, field].copy().view(np.uint8) for field in range(codes_per_word)]
    if bits == 4:
        fields = [fields[0] | fields[1] * np.uint8(16), fields[2] | fields[3] * np.uint8(16)]
    low_bytes, high_bytes = fields
    words = high_bytes.astype(np.uint16)
    words <<= 8
    words |= low_bytes
    return words.reshape(len(codes), -1)
