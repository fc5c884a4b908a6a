"""Picks the quantised matmul for each matrix and number of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised import xla
from jaxserve_kernels.quantised.weight_layout import (
    COLUMN_BLOCK,
    MMA_DEPTH,
    PackedShape,
    QuantisedWeight,
    fp8_rows_as_packed,
)
from jaxserve_kernels.target import KernelTarget

# With more rows than this, dequantising the whole matrix once costs little beside a dense matmul with it.
MAX_KERNEL_ROWS = 256

# The first compute capability that multiplies each 8-bit type in hardware.
_EIGHT_BIT_CAPABILITIES = {"int8": (8, 0), "float8_e4m3fn": (8, 9)}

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
        if self.kernel and num_rows <= MAX_KERNEL_ROWS:
            if weight.packed:
                shape = weight.packed_shape(num_columns, floating)
                if kernel_supports(shape):
                    return self.kernel(x, weight, out_dtype, shape)
            elif floating:  # On Ampere, XLA would write a 16-bit copy of the matrix in every step.
                shape = fp8_rows_as_packed(*weight.values.shape)
                if kernel_supports(shape):
                    return self.kernel(*_view_as_packed(x, weight, shape), out_dtype, shape)
        return xla.weight_only_matmul(x, weight, matmul, out_dtype, floating)


def _view_as_packed(x: jax.Array, weight: QuantisedWeight, shape: PackedShape) -> tuple[jax.Array, QuantisedWeight]:
    """Takes each two neighbouring fp8 weights as a word. That reorders the columns, so x is reordered to match."""
    reordered = x.reshape(len(x), -1, MMA_DEPTH, 2).swapaxes(2, 3).reshape(x.shape)
    words = lax.bitcast_convert_type(weight.values.reshape(shape.out, -1, 2), jnp.uint16)
    scales = jnp.broadcast_to(weight.scales, (shape.columns // shape.group, shape.out))
    return reordered, QuantisedWeight(words, scales)


def kernel_supports(shape: PackedShape) -> bool:
    has_whole_tiles = shape.out % 64 == 0 and shape.columns % COLUMN_BLOCK == 0
    return has_whole_tiles and shape.group % MMA_DEPTH == 0 and COLUMN_BLOCK % shape.group == 0


def eight_bit_types(target: KernelTarget, dtype: str) -> frozenset[str]:
    """Returns the types that are multiplied in hardware. A user asks for float32 to be exact, so with it none are."""
    if not target.capability or dtype == "float32":
        return frozenset()
    capability = target.capability, target.minor_capability
    return frozenset(name for name, first in _EIGHT_BIT_CAPABILITIES.items() if capability >= first)


def load(backend: str, target: KernelTarget, dtype: str) -> QuantisedMatmuls:
    eight_bit = eight_bit_types(target, dtype)
    if backend in ("xla", "native"):  # The native kernel is a plain `Matmul`, which XLA's version calls.
        return QuantisedMatmuls(None, eight_bit)
    # This import is slow, and fails with an old jax.
    from jaxserve_kernels.quantised.pallas import PallasMatmul

    kernel = PallasMatmul(
        hopper=target.capability != 8,
        cores=target.cores,
        interpret=backend == "pallas-interpret",
        has_small_shared_memory=target.has_small_shared_memory,
    )
    return QuantisedMatmuls(kernel, eight_bit)
