"""Loads the delta-net backends by name, and says which layers each of them takes."""

from jaxserve_kernels.attention.tuning import DECODE_ONLY_TOKENS
from jaxserve_kernels.delta_net.interface import DeltaNetBackend
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.delta_net.xla import XlaDeltaNet
from jaxserve_kernels.native.calls import NativeDeltaNet
from jaxserve_kernels.target import KernelTarget, native_unsupported_reason, pallas_unsupported_reason

_VALUE_MULTIPLE = 32
_MAX_PALLAS_KEY_DIM = 256  # Larger rows of a matrix would not fit in registers.


def unsupported_reason(backend: str, *, shape: DeltaNetShape, dtype: str, target: KernelTarget) -> str | None:
    """Returns why a backend other than XLA's cannot serve this layer, or None."""
    if backend == "native":
        reason = native_unsupported_reason(dtype, target)
        key_multiple = 16
    else:
        reason = pallas_unsupported_reason(backend, dtype, target.capability)
        key_multiple = 32
        if not reason and shape.key_dim > _MAX_PALLAS_KEY_DIM:
            reason = f"it needs keys of at most {_MAX_PALLAS_KEY_DIM} dimensions, not {shape.key_dim}"
    if not reason and (shape.key_dim % key_multiple or shape.value_dim % _VALUE_MULTIPLE):
        needed = f"multiples of {key_multiple} and {_VALUE_MULTIPLE}"
        reason = f"it needs keys and values whose sizes are {needed}, not {shape.key_dim} and {shape.value_dim}"
    return reason


def load(backend: str) -> DeltaNetBackend:
    if backend == "xla":
        return XlaDeltaNet()
    if backend == "native":
        return NativeDeltaNet()
    # This import is slow, and fails with an old jax.
    from jaxserve_kernels.delta_net.pallas import PallasSteps

    # As with attention, the smallest buckets serve decoding, and have no kernels for prompts to launch in vain.
    return XlaDeltaNet(PallasSteps(interpret=backend == "pallas-interpret"), steps_only_tokens=DECODE_ONLY_TOKENS)
