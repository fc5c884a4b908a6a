"""Compares a dense product with NumPy's, at sizes that leave a part of every kind of tile."""

import jax
import numpy as np

from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised.check import TOLERANCE


def disagreement(product: Matmul, dtype: str) -> str | None:
    """On the default device, with plain weights and with int8. None if they agree."""
    rng, inputs = np.random.default_rng(0), 1190
    x = (rng.standard_normal((71, inputs)) / 64 / np.sqrt(inputs)).astype(dtype)
    weight = rng.integers(-128, 128, (101, inputs), np.int8)
    pairs = [
        (x[:rows], weight.astype(kind))
        for rows, kind in ((1, dtype), (7, dtype), (15, dtype), (71, dtype), (6, "int8"))
    ]
    made = jax.jit(lambda pairs: [product(rows, weights, np.float32) for rows, weights in pairs])(pairs)
    wanted = x.astype(np.float64) @ weight.T
    error = np.max([np.abs(np.asarray(ours) - wanted[: len(ours)]).max() for ours in made])
    return None if error <= TOLERANCE else f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
