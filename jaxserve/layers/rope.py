"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.rope import RopeSpec
from jaxserve_kernels.attention.rotary import Rotation


def frequencies(rope: RopeSpec, head_dim: int) -> np.ndarray:
    """Returns the radians for one position, for each pair of dimensions that turns."""
    pairs = np.arange(int(head_dim * rope.share) // 2)
    rotary_dim = rope.rotary_dim(head_dim)
    unscaled = rope.theta ** (-2 * pairs / rotary_dim)
    if rope.kind == "longrope":
        return (unscaled / np.array(rope.pair_factors)).astype(np.float32)
    if rope.kind == "llama3":
        turns = rope.original_length * unscaled / (2 * math.pi)
        scaled_share = np.clip((rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns), 0, 1)
    elif rope.kind == "yarn":
        low = _pair_with_turns(rope, rotary_dim, rope.fast_turns)
        high = _pair_with_turns(rope, rotary_dim, rope.slow_turns)
        if rope.round_blend:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, rotary_dim - 1)
        scaled_share = np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
    else:
        scaled_share = np.ones(len(pairs))  # The default kind has a factor of 1.
    return (unscaled * (1 - scaled_share + scaled_share / rope.factor)).astype(np.float32)


def _pair_with_turns(rope: RopeSpec, head_dim: int, turns: float) -> float:
    """Returns the index of the pair of dimensions that makes this many turns within the original length."""
    return head_dim / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)


def rotation(rope: RopeSpec, head_dim: int, positions: jax.Array) -> Rotation:
    angles = positions[:, None].astype(jnp.float32) * frequencies(rope, head_dim)
    cos = jnp.cos(angles) * rope.amplitude
    sin = jnp.sin(angles) * rope.amplitude
    if still_pairs := head_dim // 2 - angles.shape[1]:
        cos = jnp.pad(cos, ((0, 0), (0, still_pairs)), constant_values=1)
        sin = jnp.pad(sin, ((0, 0), (0, still_pairs)))
    # The barrier keeps XLA from fusing the trigonometry into every layer's rotation.
    return jax.lax.optimization_barrier(Rotation(cos, sin))
