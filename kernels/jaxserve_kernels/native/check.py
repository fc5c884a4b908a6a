"""Compares the native matmul with NumPy, at sizes that leave a remainder in every kind of tile."""

import jax
import numpy as np

from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised.check import TOLERANCE


def disagreement(matmul: Matmul, dtype: str) -> str | None:
    """Returns how the matmul differs from NumPy on the default device, with plain and int8 weights, or else None."""
    rng = np.random.default_rng(0)
    in_features = 1190
    x = (rng.standard_normal((71, in_features)) / 64 / np.sqrt(in_features)).astype(dtype)
    weight = rng.integers(-128, 128, (101, in_features), np.int8)
    cases = [(x[:num_rows], weight.astype(dtype)) for num_rows in (1, 7, 15, 71)]
    cases.append((x[:6], weight))

    @jax.jit
    def multiply_all(cases: list[tuple[jax.Array, jax.Array]]) -> list[jax.Array]:
        return [matmul(case_x, case_weight, np.float32) for case_x, case_weight in cases]

    expected = x.astype(np.float64) @ weight.T
    error = np.max([np.abs(np.asarray(actual) - expected[: len(actual)]).max() for actual in multiply_all(cases)])
    return None if error <= TOLERANCE else f"its result is off by {error:.3g}, and {TOLERANCE} is allowed"
