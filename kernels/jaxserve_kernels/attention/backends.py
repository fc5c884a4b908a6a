"""Loads an attention backend by name, and says what each one needs of the device and the model."""

from jaxserve_kernels.attention import xla
from jaxserve_kernels.attention.paged import AttentionBackend, AttentionShape
from jaxserve_kernels.attention.tuning import largest_mma_tile
from jaxserve_kernels.native.calls import NativeAttention
from jaxserve_kernels.target import KernelTarget, native_unsupported_reason, pallas_unsupported_reason


def unsupported_reason(backend: str, shapes: AttentionShape, target: KernelTarget) -> str | None:
    """Returns why this backend cannot be used, or None if it can."""
    if backend == "xla":
        return None
    if backend == "native":
        return native_unsupported_reason(shapes.dtype, target) or _native_shape_reason(shapes)
    return pallas_unsupported_reason(backend, shapes.dtype, target) or _pallas_shape_reason(shapes, target)


def load(backend: str, target: KernelTarget) -> AttentionBackend:
    if backend == "xla":
        return xla.FOR_CPU if target.capability is None else xla.FOR_GPU
    if backend == "native":
        return NativeAttention()
    # This import is slow, and fails with an old jax.
    from jaxserve_kernels.attention.pallas.attention import PallasAttention

    return PallasAttention(
        hopper=target.capability != 8,
        cores=target.cores,
        tuning=target.tuning,
        interpret=backend == "pallas-interpret",
        max_drafts=target.max_drafts,
        has_small_shared_memory=target.has_small_shared_memory,
    )


def _native_shape_reason(shape: AttentionShape) -> str | None:
    if shape.dim % 8 or shape.dim > 512:
        return f"it needs a head size that is a multiple of 8, up to 512, not {shape.dim}"
    return None


def _pallas_shape_reason(shape: AttentionShape, target: KernelTarget) -> str | None:
    if shape.dim not in (64, 96, 128, 256, 512):
        return f"it needs a head size of 64, 96, 128, 256 or 512, not {shape.dim}"
    max_group = largest_mma_tile(shape.dim)
    if shape.group > max_group:
        return f"it needs at most {max_group} heads for each KV head, not {shape.group}"
    small_page_sizes = (16, 32, 64) if target.capability == 8 else (8, 16, 32, 64)
    if shape.page_size not in small_page_sizes and shape.page_size % 128:
        sizes = ", ".join(map(str, small_page_sizes))
        return f"it needs pages of {sizes} or a multiple of 128 tokens, not {shape.page_size}"
    return None
