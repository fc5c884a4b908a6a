"""Picks the quantised matmul for each matrix and number of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.typing import DTypeLike

from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised import xla
from jaxserve_kernels.quantised.weight_layout import COLUMN_BLOCK, MMA_DEPTH, PackedShape, QuantisedWeight
from jaxserve_kernels.target import KernelTarget

# With more rows than this, dequantising the whole matrix once costs little beside a dense matmul with it.
MAX_KERNEL_ROWS = 256

# The first compute capability that multiplies each 8-bit type in hardware.
_EIGHT_BIT_CAPABILITIES = {"int8": 8, "float8_e4m3fn": 9}

SHAPE_NEEDED = (
    f"it needs a matrix in groups of {MMA_DEPTH} or more, "
    f"with multiples of 64 rows and {COLUMN_BLOCK} columns on a device"
)

PackedMatmul = Callable[[jax.Array, QuantisedWeight, DTypeLike, PackedShape], jax.Array]


@dataclass(frozen=True)
class QuantisedMatmuls:
    """Multiplies by any quantised matrix, with the best version that the device has for it."""

    kernel: PackedMatmul | None = None
    eight_bit: frozenset[str] = frozenset()  # The types that the hardware multiplies as they are.

    def __call__(
        self,
        x: jax.Array,
        weight: QuantisedWeight,
        matmul: Matmul,
        out_dtype: DTypeLike,
        *,
        activations: bool,
        floating: bool = False,
    ) -> jax.Array:
        """`activations` says that the checkpoint was made to have its activations quantised too."""
        if activations and weight.values.dtype.name in self.eight_bit:
            return xla.eight_bit_matmul(x, weight, out_dtype)
        num_rows, num_columns = x.shape
        if self.kernel and weight.packed and num_rows <= MAX_KERNEL_ROWS:
            shape = weight.packed_shape(num_columns, floating)
            if kernel_supports(shape):
                return self.kernel(x, weight, out_dtype, shape)
        return xla.weight_only_matmul(x, weight, matmul, out_dtype, floating)


def kernel_supports(shape: PackedShape) -> bool:
    has_whole_tiles = shape.out % 64 == 0 and shape.columns % COLUMN_BLOCK == 0
    return has_whole_tiles and shape.group % MMA_DEPTH == 0 and COLUMN_BLOCK % shape.group == 0


def load(backend: str, target: KernelTarget, dtype: str) -> QuantisedMatmuls:
    eight_bit: frozenset[str] = frozenset()
    # A user asks for float32 in order to be exact, so with it activations are never quantised.
    if target.capability and dtype != "float32":
        eight_bit = frozenset(name for name, first in _EIGHT_BIT_CAPABILITIES.items() if target.capability >= first)
    if backend in ("xla", "native"):  # The native kernel is a plain `Matmul`, which XLA's version calls.
        return QuantisedMatmuls(None, eight_bit)
    # This import is slow, and fails with an old jax.
    from jaxserve_kernels.quantised.pallas import PallasMatmul

    kernel = PallasMatmul(hopper=target.capability != 8, cores=target.cores, interpret=backend == "pallas-interpret")
    return QuantisedMatmuls(kernel, eight_bit)
