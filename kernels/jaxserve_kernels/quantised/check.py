"""Compares a kernel's product with NumPy's, on codes that were packed for the purpose."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve_kernels.quantised.backends import Kernel
from jaxserve_kernels.quantised.form import Quantised, Shape, pack

# Results are about unit normals, and the kernel's only rounding is that of its float32 sums. One wrong code in a row of
# thousands moves a result by ten times this.
TOLERANCE = 1e-3


def random_matrix(shape: Shape, dtype: str) -> tuple[Quantised, np.ndarray]:
    """A packed matrix, and the weights that it stands for."""
    rng, groups, top = np.random.default_rng(0), (shape.columns // shape.group, shape.out), 2**shape.bits
    codes = rng.integers(top, size=(shape.out, shape.columns), dtype=np.uint8)
    scales = (rng.uniform(2, 4, groups) / np.sqrt(shape.columns) / top).astype(dtype)
    zeros = rng.integers(top, size=groups) if shape.zeros else np.full(groups, top // 2)
    wide = (codes.reshape(shape.out, groups[0], -1) - zeros.T[..., None].astype(np.float32)) * scales.T[..., None]
    weight = Quantised(pack(codes, shape.bits), scales, zeros.astype(dtype) if shape.zeros else None)
    return jax.tree.map(jnp.asarray, weight), wide.astype(np.float32).reshape(shape.out, -1)


def disagreement(kernel: Kernel, shape: Shape, dtype: str, counts: tuple[int, ...]) -> str | None:
    """On the default device, with each of these counts of rows. None if they agree."""
    weight, wide = random_matrix(shape, dtype)
    for count in counts:
        x = np.random.default_rng(count).standard_normal((count, shape.columns)).astype(dtype)
        ours = np.asarray(jax.jit(kernel, static_argnums=2)(jnp.asarray(x), weight, jnp.float32))
        if not (error := float(np.abs(ours - x.astype(np.float32) @ wide.T).max())) <= TOLERANCE:
            return f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
    return None
