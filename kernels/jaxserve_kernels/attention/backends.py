"""The versions of attention by name, and what each needs of the device and the model."""

from typing import NamedTuple

import jax

from jaxserve_kernels.attention import xla
from jaxserve_kernels.attention.paged import AttentionBackend, Shapes, Tuning
from jaxserve_kernels.native import calls


class Target(NamedTuple):
    """What the kernels know of a device."""

    capability: int | None  # A GPU's major one; None on a CPU.
    cores: int
    tuning: Tuning
    no_native: str | None = None  # Why a CPU has no native kernels.
    matrix_unit: bool = False  # A CPU has one, for bfloat16.


def native_unsupported_reason(dtype: str, target: Target) -> str | None:
    """What stands in the way of any native kernel."""
    if target.capability is not None:
        return "it runs on a CPU"
    return target.no_native if dtype in calls.DTYPES else f"it needs bfloat16 or float32, not {dtype}"


def pallas_unsupported_reason(name: str, dtype: str, capability: int | None) -> str | None:
    """What stands in the way of any Pallas kernel."""
    if name == "pallas" and capability not in (8, 9):
        return "it needs a Hopper or Ampere GPU, such as an H100, H20 or A100"
    if name == "pallas-interpret" and capability is not None:
        return "the interpreter runs on a CPU"
    if jax.__version_info__ < ((0, 12) if name == "pallas-interpret" else (0, 11, 2)):
        return f"jax {jax.__version__} is too old for it; a newer jax needs Python 3.12"
    return None if dtype in ("bfloat16", "float16") else f"it needs bfloat16 or float16, not {dtype}"


def unsupported_reason(name: str, shapes: Shapes, target: Target) -> str | None:
    """Why this version cannot serve, or None if it can."""
    if name == "xla":
        return None
    if name == "native":
        size = f"it needs a head size that is a multiple of 8, up to 256, not {shapes.dim}"
        return native_unsupported_reason(shapes.dtype, target) or (size if shapes.dim % 8 or shapes.dim > 256 else None)
    if common := pallas_unsupported_reason(name, shapes.dtype, target.capability):
        return common
    if shapes.dim not in (64, 128):
        return f"it needs a head size of 64 or 128, not {shapes.dim}"
    if shapes.group > 64:
        return f"it needs at most 64 heads for each KV head, not {shapes.group}"
    small = (16, 32, 64) if target.capability == 8 else (8, 16, 32, 64)
    if shapes.page_size not in small and shapes.page_size % 128:
        return f"it needs pages of {', '.join(map(str, small))} or a multiple of 128 tokens, not {shapes.page_size}"
    return None


def load(name: str, target: Target) -> AttentionBackend:
    if name == "xla":
        return xla.FOR_CPU if target.capability is None else xla.FOR_GPU
    if name == "native":
        return calls.NativeAttention()
    from jaxserve_kernels.attention.pallas.attention import PallasAttention  # Slow to import, and an old jax cannot.

    return PallasAttention(target.capability != 8, target.cores, target.tuning, interpret=name == "pallas-interpret")
