"""Compares a matmul kernel for packed weights with NumPy, on random codes. This is the start-up self-test."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve_kernels.quantised.backends import PackedMatmul
from jaxserve_kernels.quantised.weight_layout import PackedShape, QuantisedWeight, pack

# Results are about unit normals, and the kernel's only rounding is that of its float32 sums. One wrong code in a row of
# thousands moves a result by ten times this.
TOLERANCE = 1e-3

_FLOAT_CODES = {8: jnp.float8_e4m3fn, 4: jnp.float4_e2m1fn}


def random_matrix(shape: PackedShape, dtype: str, seed: int = 0) -> tuple[QuantisedWeight, np.ndarray]:
    """Returns a packed matrix, and the weights that it stands for in float32."""
    rng = np.random.default_rng(seed)
    num_levels = 2**shape.bits
    num_groups = shape.columns // shape.group
    scales_shape = num_groups, shape.out
    codes = rng.integers(num_levels, size=(shape.out, shape.columns), dtype=np.uint8)
    zeros = rng.integers(num_levels, size=scales_shape) if shape.zeros else np.full(scales_shape, num_levels // 2)
    numbers: np.ndarray
    if shape.floating:
        if shape.bits == 8:
            codes[codes & 0x7F == 0x7F] = 0  # These two are NaN.
        numbers = codes.view(_FLOAT_CODES[shape.bits]).astype(np.float32).reshape(shape.out, num_groups, -1)
        spread = 3 * numbers.std()
    else:
        numbers = codes.reshape(shape.out, num_groups, -1) - zeros.T[..., None].astype(np.float32)
        spread = num_levels

    # A kernel may round scales to the type of the activations, so they are numbers of that type.
    scales = (rng.uniform(2, 4, scales_shape) / np.sqrt(shape.columns) / spread).astype(dtype)
    stored_scales = scales.astype(shape.scale_dtype or dtype)
    if shape.scale_dtype == "uint8":
        exponents = np.log2(scales.astype(np.float32)).round()
        scales = 2**exponents
        stored_scales = (exponents + 127).astype(np.uint8)
    dequantised = (numbers * scales.T[..., None]).astype(np.float32).reshape(shape.out, -1)
    weight = QuantisedWeight(pack(codes, shape.bits), stored_scales, zeros.astype(dtype) if shape.zeros else None)
    return jax.tree.map(jnp.asarray, weight), dequantised


def disagreement(kernel: PackedMatmul, shape: PackedShape, dtype: str, row_counts: tuple[int, ...]) -> str | None:
    """Returns how the kernel differs from NumPy on the default device, or None if they agree for each count of rows."""
    weight, dequantised = random_matrix(shape, dtype)
    for num_rows in row_counts:
        x = np.random.default_rng(num_rows).standard_normal((num_rows, shape.columns)).astype(dtype)
        actual = np.asarray(jax.jit(kernel, static_argnums=(2, 3))(jnp.asarray(x), weight, jnp.float32, shape))
        expected = x.astype(np.float32) @ dequantised.T
        error = float(np.abs(actual - expected).max())
        if not error <= TOLERANCE:  # NaN fails too.
            return f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
    return None
