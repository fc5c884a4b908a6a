"""Compares a matmul kernel for packed weights with NumPy, on random codes. This is the start-up self-test."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve_kernels.quantised.backends import PackedMatmul
from jaxserve_kernels.quantised.weight_layout import PackedShape, QuantisedWeight, pack

# Results are about unit normals, and the kernel's only rounding is that of its float32 sums. One wrong code in a row of
# thousands moves a result by ten times this.
TOLERANCE = 1e-3


def random_matrix(shape: PackedShape, dtype: str) -> tuple[QuantisedWeight, np.ndarray]:
    """Returns a packed matrix, and the weights that it stands for in float32."""
    rng = np.random.default_rng(0)
    num_levels = 2**shape.bits
    num_groups = shape.columns // shape.group
    scales_shape = num_groups, shape.out
    codes = rng.integers(num_levels, size=(shape.out, shape.columns), dtype=np.uint8)
    scales = (rng.uniform(2, 4, scales_shape) / np.sqrt(shape.columns) / num_levels).astype(dtype)
    zeros = rng.integers(num_levels, size=scales_shape) if shape.zeros else np.full(scales_shape, num_levels // 2)

    centred = codes.reshape(shape.out, num_groups, -1) - zeros.T[..., None].astype(np.float32)
    dequantised = (centred * scales.T[..., None]).astype(np.float32).reshape(shape.out, -1)
    weight = QuantisedWeight(pack(codes, shape.bits), scales, zeros.astype(dtype) if shape.zeros else None)
    return jax.tree.map(jnp.asarray, weight), dequantised


def disagreement(kernel: PackedMatmul, shape: PackedShape, dtype: str, row_counts: tuple[int, ...]) -> str | None:
    """Returns how the kernel differs from NumPy on the default device, or None if they agree for each count of rows."""
    weight, dequantised = random_matrix(shape, dtype)
    for num_rows in row_counts:
        x = np.random.default_rng(num_rows).standard_normal((num_rows, shape.columns)).astype(dtype)
        actual = np.asarray(jax.jit(kernel, static_argnums=2)(jnp.asarray(x), weight, jnp.float32))
        expected = x.astype(np.float32) @ dequantised.T
        error = float(np.abs(actual - expected).max())
        if not error <= TOLERANCE:  # NaN fails too.
            return f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
    return None
