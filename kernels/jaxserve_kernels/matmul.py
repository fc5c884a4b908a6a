"""The product of activations with a weight matrix, in the form that each platform runs fastest."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


class Matmul(Protocol):
    def __call__(self, x: jax.Array, weight: jax.Array, result: DTypeLike) -> jax.Array:
        """x is [rows, in] and weight is [out, in], of the same type or in 8 bits. Sums are made in float32."""


def on_gpu(x: jax.Array, weight: jax.Array, result: DTypeLike) -> jax.Array:
    """Rounds inside the product, so that an all-reduce after it carries 16 bits and not 32."""
    wide = weight.astype(x.dtype)
    return lax.dot_general(x, wide, (((1,), (1,)), ((), ())), precision="highest", preferred_element_type=result)


def on_cpu(x: jax.Array, weight: jax.Array, result: DTypeLike) -> jax.Array:
    """XLA's one fast 16-bit product on a CPU is bfloat16 by bfloat16 into float32; others first widen the weights."""
    return on_gpu(x, weight, jnp.float32).astype(result)
