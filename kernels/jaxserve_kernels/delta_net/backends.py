"""Loads the delta-net backends by name, and says which layers each of them takes."""

from jaxserve_kernels.attention.tuning import DECODE_ONLY_TOKENS
from jaxserve_kernels.delta_net import chunked
from jaxserve_kernels.delta_net.interface import DeltaNetBackend
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.delta_net.xla import RunChunks, XlaDeltaNet
from jaxserve_kernels.native.calls import NativeDeltaNet
from jaxserve_kernels.target import KernelTarget, native_unsupported_reason, pallas_unsupported_reason

_PALLAS_KEY_DIMS = (64, 128)  # A thread block's part of a larger matrix would not fit in shared memory.


def unsupported_reason(backend: str, *, shape: DeltaNetShape, dtype: str, target: KernelTarget) -> str | None:
    """Returns why a backend other than XLA's cannot serve this layer, or None."""
    if backend == "native":
        reason = native_unsupported_reason(dtype, target)
        is_suited = shape.key_dim % 16 == 0 and shape.value_dim % 32 == 0
        needed = "keys whose size is a multiple of 16, and values of a multiple of 32"
    else:
        reason = pallas_unsupported_reason(backend, dtype, target)
        is_suited = shape.key_dim in _PALLAS_KEY_DIMS and shape.value_dim % 64 == 0
        needed = "keys of 64 or 128 dimensions, and values of a multiple of 64"
    if reason or is_suited:
        return reason
    return f"it needs {needed}, not {shape.key_dim} and {shape.value_dim}"


def load(backend: str, target: KernelTarget) -> DeltaNetBackend:
    if backend == "xla":
        return XlaDeltaNet()
    if backend == "native":
        return NativeDeltaNet()
    # These imports are slow, and fail with an old jax.
    from jaxserve_kernels.delta_net.pallas.chunks import PallasChunks
    from jaxserve_kernels.delta_net.pallas.steps import PallasSteps

    interpret = backend == "pallas-interpret"
    chunks: RunChunks = PallasChunks(hopper=target.capability != 8, interpret=interpret)
    if target.has_small_shared_memory:  # With keys of 128 dimensions, which models have, that kernel needs 128 KiB.
        chunks = chunked.run_chunks
    # As with attention, the smallest buckets serve decoding, and have no kernel for prompts to launch in vain.
    return XlaDeltaNet(PallasSteps(interpret), chunks, steps_only_tokens=DECODE_ONLY_TOKENS)
