"""The matmul of activations with a weight matrix in XLA, in the form that each platform runs fastest."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

CONTRACT_LAST_AXES = (((1,), (1,)), ((), ()))  # With these dimension numbers, `lax.dot_general(x, w)` is `x @ w.T`.


class Matmul(Protocol):
    def __call__(self, x: jax.Array, weight: jax.Array, out_dtype: DTypeLike) -> jax.Array:
        """x is [rows, in]. weight is [out, in], of the same type or of 8 bits. Sums are accumulated in float32."""


def on_gpu(x: jax.Array, weight: jax.Array, out_dtype: DTypeLike) -> jax.Array:
    """Rounds to `out_dtype` inside the matmul, so that an all-reduce after it carries 16 bits and not 32."""
    weight = weight.astype(x.dtype)
    return lax.dot_general(x, weight, CONTRACT_LAST_AXES, precision="highest", preferred_element_type=out_dtype)


def on_cpu(x: jax.Array, weight: jax.Array, out_dtype: DTypeLike) -> jax.Array:
    """Asks for float32 and rounds afterwards.

    On a CPU, XLA's only fast 16-bit matmul is bfloat16 by bfloat16 into float32. Others first convert the weights.
    """
    return on_gpu(x, weight, jnp.float32).astype(out_dtype)
