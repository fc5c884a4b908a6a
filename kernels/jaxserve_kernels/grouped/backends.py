"""Picks the grouped matmul for each layer of experts, and says which matrices each kernel takes."""

from collections.abc import Iterable
from dataclasses import dataclass

from jaxserve_kernels.grouped.shapes import ROW_ALIGNMENT, WORD_ALIGNMENT, StackShape
from jaxserve_kernels.grouped.tiles import GroupedMatmul
from jaxserve_kernels.grouped.xla import XlaGroupedMatmul
from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.native.calls import NativeGroupedMatmul
from jaxserve_kernels.quantised.weight_layout import MMA_DEPTH
from jaxserve_kernels.target import KernelTarget

SHAPE_NEEDED = (
    f"it needs experts with a hidden size that is a multiple of {ROW_ALIGNMENT}, and groups of {MMA_DEPTH} or more"
)


@dataclass(frozen=True)
class GroupedMatmuls:
    """A backend's kernel, with XLA's loop for the matrices that it does not take."""

    backend: str = "xla"
    kernel: GroupedMatmul | None = None

    def choose(self, shapes: Iterable[StackShape], matmul: Matmul) -> GroupedMatmul:
        """A layer's matrices share its tiles, so one version multiplies them all."""
        if self.kernel and all(kernel_supports(self.backend, shape) for shape in shapes):
            return self.kernel
        return XlaGroupedMatmul(matmul)


def kernel_supports(backend: str, shape: StackShape) -> bool:
    if backend == "native":
        return shape.packed is None
    num_words = shape.columns * shape.bits // 16
    has_whole_tiles = shape.out % ROW_ALIGNMENT == 0 and num_words % WORD_ALIGNMENT == 0
    return has_whole_tiles and (shape.packed is None or shape.packed.group % MMA_DEPTH == 0)


def load(backend: str, target: KernelTarget) -> GroupedMatmuls:
    if backend == "xla":
        return GroupedMatmuls()
    if backend == "native":
        return GroupedMatmuls(backend, NativeGroupedMatmul())
    # This import is slow, and fails with an old jax.
    from jaxserve_kernels.grouped.pallas import PallasGroupedMatmul

    kernel = PallasGroupedMatmul(hopper=target.capability != 8, interpret=backend == "pallas-interpret")
    return GroupedMatmuls(backend, kernel)
