"""Picks the quantised matmul for each matrix and number of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.typing import DTypeLike

from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised import xla
from jaxserve_kernels.quantised.weight_layout import COLUMN_BLOCK, MMA_DEPTH, PackedShape, QuantisedWeight
from jaxserve_kernels.target import KernelTarget, pallas_unsupported_reason

# With more rows than this, dequantising the whole matrix once costs little beside a dense matmul with it.
MAX_KERNEL_ROWS = 256

# The first compute capability that multiplies each 8-bit type in hardware.
_EIGHT_BIT_CAPABILITIES = {"int8": 8, "float8_e4m3fn": 9}

PackedMatmul = Callable[[jax.Array, QuantisedWeight, DTypeLike], jax.Array]


@dataclass(frozen=True)
class QuantisedMatmuls:
    """Multiplies by any quantised matrix, with the best version that the device has for it."""

    kernel: PackedMatmul | None = None
    eight_bit: frozenset[str] = frozenset()  # The types that the hardware multiplies as they are.

    def __call__(
        self, x: jax.Array, weight: QuantisedWeight, matmul: Matmul, out_dtype: DTypeLike, *, activations: bool
    ) -> jax.Array:
        """`activations` says that the checkpoint was made to have its activations quantised too."""
        if activations and weight.values.dtype.name in self.eight_bit:
            return xla.eight_bit_matmul(x, weight, out_dtype)
        num_rows, num_columns = x.shape
        if self.kernel and weight.packed and num_rows <= MAX_KERNEL_ROWS:
            shape = PackedShape(
                out=len(weight.values),
                columns=num_columns,
                bits=weight.bits(num_columns),
                group=num_columns // len(weight.scales),
                zeros=weight.zeros is not None,
            )
            if kernel_supports(shape):
                return self.kernel(x, weight, out_dtype)
        return xla.weight_only_matmul(x, weight, matmul, out_dtype)


def kernel_supports(shape: PackedShape) -> bool:
    has_whole_tiles = shape.out % 64 == 0 and shape.columns % COLUMN_BLOCK == 0
    return has_whole_tiles and shape.group % MMA_DEPTH == 0 and COLUMN_BLOCK % shape.group == 0


def unsupported_reason(backend: str, shapes: set[PackedShape], dtype: str, capability: int | None) -> str | None:
    """Returns why this backend can take none of these matrices, or None if it can take some."""
    if backend == "xla":
        return None
    if reason := pallas_unsupported_reason(backend, dtype, capability):
        return reason
    if any(kernel_supports(shape) for shape in shapes):
        return None
    sizes = f"multiples of 64 rows and {COLUMN_BLOCK} columns on a device"
    return f"it needs a matrix in groups of {MMA_DEPTH} or more, with {sizes}"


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
