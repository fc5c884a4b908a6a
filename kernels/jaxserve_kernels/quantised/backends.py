"""Picks the version of the product for each matrix and number of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
from jax.typing import DTypeLike

from jaxserve_kernels.attention.backends import Target, pallas_unsupported_reason
from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised import xla
from jaxserve_kernels.quantised.form import BLOCK, RUN, Quantised, Shape

MOST_ROWS = 256  # For the kernel. With more, unpacking the matrix once costs little beside a dense product with it.

Kernel = Callable[[jax.Array, Quantised, DTypeLike], jax.Array]


@dataclass(frozen=True)
class QuantisedMatmuls:
    kernel: Kernel | None = None
    eight_bit: frozenset[str] = frozenset()  # The types that the hardware multiplies as they are.

    def __call__(
        self, x: jax.Array, weight: Quantised, matmul: Matmul, result: DTypeLike, *, activations: bool
    ) -> jax.Array:
        """`activations` says that the checkpoint was made to have them quantised too."""
        if activations and weight.values.dtype.name in self.eight_bit:
            return xla.eight_bit_product(x, weight, result)
        if self.kernel and weight.packed and len(x) <= MOST_ROWS:
            columns = x.shape[1]
            group, zeros = columns // len(weight.scales), weight.zeros is not None
            if takes(Shape(len(weight.values), columns, weight.bits(columns), group, zeros)):
                return self.kernel(x, weight, result)
        return xla.product(x, weight, matmul, result)


def takes(shape: Shape) -> bool:
    return shape.out % 64 == 0 and shape.columns % BLOCK == 0 and shape.group % RUN == 0 and BLOCK % shape.group == 0


def unsupported_reason(name: str, shapes: set[Shape], dtype: str, capability: int | None) -> str | None:
    """Why this version can serve none of these matrices, or None if it can serve some."""
    if name == "xla":
        return None
    none = f"it needs a matrix in groups of {RUN} or more, with multiples of 64 rows and {BLOCK} columns on a device"
    return pallas_unsupported_reason(name, dtype, capability) or (None if any(map(takes, shapes)) else none)


def load(name: str, target: Target, dtype: str) -> QuantisedMatmuls:
    """float32 is asked for in order to be exact, so there activations are never quantised."""
    major = 0 if dtype == "float32" else target.capability or 0
    eight_bit = frozenset(kind for kind, least in (("int8", 8), ("float8_e4m3fn", 9)) if major >= least)
    if name in ("xla", "native"):  # The native kernel is a `Matmul`.
        return QuantisedMatmuls(None, eight_bit)
    from jaxserve_kernels.quantised.pallas import PallasMatmul  # Slow to import, and an old jax cannot.

    return QuantisedMatmuls(
        PallasMatmul(target.capability != 8, target.cores, interpret=name == "pallas-interpret"), eight_bit
    )
