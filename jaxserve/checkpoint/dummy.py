"""Makes up weights for `--load-format dummy`, which lets a benchmark run without a checkpoint."""

from collections.abc import Mapping

import ml_dtypes  # noqa: F401  Importing it teaches NumPy bfloat16 and fp8.
import numpy as np

from jaxserve.models.eagle3 import TARGET_OFFSETS
from jaxserve.models.tensor_names import for_all_experts

_SMALL_EXPONENT = 120  # As a scale of MXFP4, this is 1/128.


class DummyTensors:
    """Gives small random numbers. Matmuls of zeros run faster than real ones, so zeros would flatter a benchmark."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: str) -> None:
        self._shapes = shapes
        # Repeating one stretch of noise is as fast as copying memory. Its length is prime, so that rows differ.
        self._noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(dtype)

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        shape = np.broadcast_to(0, self._shapes[for_all_experts(name)])[index].shape
        if name == TARGET_OFFSETS:
            return np.zeros(shape, np.int32)
        is_norm = len(shape) == 1 and not name.endswith(".bias")
        return np.ones(shape, self._noise.dtype) if is_norm else np.resize(self._noise, shape)

    def quantized_shard(self, field: str, shape: tuple[int, ...], dtype: str, num_inputs: int) -> np.ndarray:
        """Returns one device's array for one field of a quantised matrix."""
        if field == "columns":
            return np.resize(np.random.default_rng(0).permutation(shape[-1]).astype(dtype) % num_inputs, shape)
        if field == "zeros":
            return np.full(shape, 8, dtype)
        if field == "scales":
            return np.full(shape, _SMALL_EXPONENT if dtype == "uint8" else 2e-4, dtype)
        if dtype == "uint16":  # Any bits are valid packed codes, but for fp8's NaN, in which a byte's last bit is set.
            return np.resize(self._noise.view(dtype) & 0xFEFE, shape)
        return np.resize((self._noise * 1000).astype(dtype), shape)
