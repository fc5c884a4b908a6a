"""Compares the native matmul, norm and activation with NumPy, at sizes that leave a remainder in every kind of tile."""

import jax
import numpy as np

from jaxserve_kernels.activation import Activation
from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.quantised.check import TOLERANCE
from jaxserve_kernels.rowwise import Rowwise

_ROWWISE_TOLERANCE = 2.0**-7  # This is relative, and twice what rounding to bfloat16 can cost.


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


def rowwise_disagreement(rowwise: Rowwise, dtype: str) -> str | None:
    """Returns how the norm or the activation differs from NumPy on the default device, or else None."""
    rng = np.random.default_rng(0)
    x = (3 * rng.standard_normal((5, 2, 45))).astype(dtype)
    scale = rng.standard_normal(45).astype(dtype)
    eps = 0.5
    offset = 1.0
    activation = Activation(slope=1.5, cubic=0.05, limit=4.0, up_offset=1.0)

    @jax.jit
    def run_both(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        return rowwise.rms_norm(x, scale, eps, offset), rowwise.activate(x, activation)

    normed, activated = run_both(x, scale)
    wide = x.astype(np.float64)
    expected_normed = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + eps) * (scale.astype(np.float64) + offset)
    gate = np.minimum(wide[:, 0], 4)
    up = np.clip(wide[:, 1], -4, 4)
    expected_activated = gate / (1 + np.exp(-1.5 * gate - 0.05 * gate**3)) * (up + 1)
    results = {"norm": (normed, expected_normed), "activation": (activated, expected_activated)}
    for name, (actual, expected) in results.items():
        if not np.allclose(np.asarray(actual, np.float64), expected, rtol=_ROWWISE_TOLERANCE, atol=1e-20):
            return f"the {name} that goes with it is off by more than {_ROWWISE_TOLERANCE:.1%}"
    return None
