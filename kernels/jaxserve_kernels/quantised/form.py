"""The one form that quantised weights take on a device. It needs no JAX.

A matrix with a scale for each row and no zero point stays as it is, in int8 or fp8. Any other is packed: unsigned
codes of 4 or 8 bits in 16-bit words, with a scale, and perhaps a zero point, for each row and group.
"""

from typing import Any, NamedTuple

import numpy as np

# A word holds codes that lie this many columns apart, the depth of one mma. So a shift and a mask turn a tile of words
# into a tile of weights, and no value has to move between threads.
RUN = 16
BLOCK = 256  # The kernel takes matrices whose columns are a multiple of this.


class Quantised(NamedTuple):
    values: Any  # [out, in] if plain; [out, in * bits / 16] of uint16 if packed.
    scales: Any  # [groups, out]
    zeros: Any = None  # As the scales. Without them, a packed matrix's zero is the middle code.

    @property
    def packed(self) -> bool:
        return bool(self.values.dtype == np.uint16)

    def bits(self, columns: int) -> int:
        return int(16 * self.values.shape[1] // columns)


class Shape(NamedTuple):
    """Of a packed matrix on one device."""

    out: int
    columns: int
    bits: int
    group: int
    zeros: bool


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    fields = codes.reshape(len(codes), -1, 16 // bits, RUN)
    words = fields[:, :, 0].astype(np.uint16)
    for field in range(1, 16 // bits):
        words |= fields[:, :, field].astype(np.uint16) << (bits * field)
    return words.reshape(len(codes), -1)
