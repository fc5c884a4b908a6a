"""Describes the device that kernels are chosen for, and says whether it can run native or Pallas kernels at all."""

from typing import NamedTuple

import jax

from jaxserve_kernels.attention.tuning import AttentionTuning


class KernelTarget(NamedTuple):
    """What the kernels know of a device."""

    capability: int | None  # A GPU's major compute capability, or None on a CPU.
    cores: int  # On a GPU, the number of SMs.
    tuning: AttentionTuning
    no_native: str | None = None  # Why this CPU cannot have the native kernels.
    matrix_unit: bool = False  # This CPU has matrix instructions for bfloat16.
    max_drafts: int = 0  # A decode row has at most this many draft tokens after its own.


def native_unsupported_reason(dtype: str, target: KernelTarget) -> str | None:
    """Returns why no native kernel can be used, or None."""
    if target.capability is not None:
        return "it runs on a CPU"
    if dtype not in ("bfloat16", "float32"):
        return f"it needs bfloat16 or float32, not {dtype}"
    return target.no_native


def pallas_unsupported_reason(backend: str, dtype: str, capability: int | None) -> str | None:
    """Returns why no Pallas kernel can be used, or None."""
    if backend == "pallas" and capability not in (8, 9):
        return "it needs a Hopper or Ampere GPU, such as an H100, H20 or A100"
    if backend == "pallas-interpret" and capability is not None:
        return "the interpreter runs on a CPU"
    oldest_jax = (0, 12) if backend == "pallas-interpret" else (0, 11, 2)
    if jax.__version_info__ < oldest_jax:
        return f"jax {jax.__version__} is too old for it; a newer jax needs Python 3.12"
    if dtype not in ("bfloat16", "float16"):
        return f"it needs bfloat16 or float16, not {dtype}"
    return None
