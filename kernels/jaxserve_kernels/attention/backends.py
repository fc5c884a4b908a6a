"""The versions of attention by name, and what each needs of the device and the model."""

import jax

from jaxserve_kernels.attention import xla
from jaxserve_kernels.attention.paged import Attention, Shapes


def obstacle(name: str, shapes: Shapes, capability: int | None) -> str | None:
    """Why this version cannot serve, or None if it can. `capability` is the GPU's major one, None on a CPU."""
    if name == "xla":
        return None
    if name == "pallas" and capability != 9:
        return "it needs a Hopper GPU (H100, H200 or H20)"
    if name == "pallas-interpret" and capability is not None:
        return "the interpreter runs on a CPU"
    if jax.__version_info__ < ((0, 12) if name == "pallas-interpret" else (0, 11, 2)):
        return f"jax {jax.__version__} is too old for it; a newer jax needs Python 3.12"
    if shapes.dtype not in ("bfloat16", "float16"):
        return f"it needs bfloat16 or float16, not {shapes.dtype}"
    if shapes.dim not in (64, 128):
        return f"it needs a head size of 64 or 128, not {shapes.dim}"
    if shapes.page_size not in (8, 16, 32) and shapes.page_size % 64:
        return f"it needs pages of 8, 16, 32 or a multiple of 64 tokens, not {shapes.page_size}"
    return None


def load(name: str, *, gpu: bool) -> Attention:
    if name == "xla":
        return xla.FOR_GPU if gpu else xla.FOR_CPU
    from jaxserve_kernels.attention.hopper import HopperAttention  # Slow to import, and an old jax cannot.

    return HopperAttention(interpret=name == "pallas-interpret")
