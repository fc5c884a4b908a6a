"""The sizes that decide how a grouped matmul divides its work. Planning reads them too, without JAX."""

from typing import NamedTuple

from jaxserve_kernels.quantised.weight_layout import PackedShape

# For the Pallas kernel, a matrix must have a multiple of this many 16-bit words in a row, and of this many rows.
WORD_ALIGNMENT = 32
ROW_ALIGNMENT = 64

MIN_TILE_ROWS = 8  # This is the width of an mma.
MAX_TILE_ROWS = 128


class StackShape(NamedTuple):
    """The sizes of one expert's matrix on one device."""

    out: int
    columns: int  # With padding.
    packed: PackedShape | None = None  # None means that the weights have the type of the activations.

    @property
    def bits(self) -> int:
        """The size of a weight on a GPU."""
        return self.packed.bits if self.packed else 16


def choose_tile_rows(num_pairs: int, num_experts: int, smallest: int, largest: int) -> int:
    """Returns a power of two that is at least twice an expert's mean rows, so that most experts are read only once."""
    rows = smallest
    while rows < largest and rows * num_experts < 2 * num_pairs:
        rows *= 2
    return rows


def max_tiles(num_pairs: int, num_experts: int, tile_rows: int) -> int:
    """Returns the most tiles that these pairs can fill."""
    return min(num_pairs, (num_pairs + num_experts * (tile_rows - 1)) // tile_rows)
