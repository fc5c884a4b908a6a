"""Describes the device that kernels are chosen for, and says whether it can run native or Pallas kernels at all."""

from typing import NamedTuple

import jax

from jaxserve_kernels.attention.tuning import AttentionTuning

# The compute capabilities that the Pallas kernels have been compiled for. XLA serves on any other.
PALLAS_CAPABILITIES = ((8, 0), (8, 6), (8, 9), (9, 0))


class KernelTarget(NamedTuple):
    """What the kernels know of a device."""

    capability: int | None  # A GPU's major compute capability, or None on a CPU.
    cores: int  # On a GPU, the number of SMs.
    tuning: AttentionTuning
    no_native: str | None = None  # Why this CPU cannot have the native kernels.
    matrix_unit: bool = False  # This CPU has matrix instructions for bfloat16.
    max_drafts: int = 0  # A decode row has at most this many draft tokens after its own.
    minor_capability: int = 0

    @property
    def has_small_shared_memory(self) -> bool:
        """Whether a thread block has only 99 KiB, as on an A10G or an L4. It has 163 on an A100 and 227 on Hopper."""
        return self.capability == 8 and self.minor_capability in (6, 9)


def native_unsupported_reason(dtype: str, target: KernelTarget) -> str | None:
    """Returns why no native kernel can be used, or None."""
    if target.capability is not None:
        return "it runs on a CPU"
    if dtype not in ("bfloat16", "float32"):
        return f"it needs bfloat16 or float32, not {dtype}"
    return target.no_native


def pallas_unsupported_reason(backend: str, dtype: str, target: KernelTarget) -> str | None:
    """Returns why no Pallas kernel can be used, or None."""
    if backend == "pallas" and (target.capability, target.minor_capability) not in PALLAS_CAPABILITIES:
        return "it needs a Hopper or Ampere GPU, or an Ada, of compute capability 8.0, 8.6, 8.9 or 9.0"
    if backend == "pallas-interpret" and target.capability is not None:
        return "the interpreter runs on a CPU"
    oldest_jax = (0, 12) if backend == "pallas-interpret" else (0, 11, 2)
    if jax.__version_info__ < oldest_jax:
        return f"jax {jax.__version__} is too old for it; a newer jax needs Python 3.12"
    if dtype not in ("bfloat16", "float16"):
        return f"it needs bfloat16 or float16, not {dtype}"
    return None
