"""Describes the activation of a gated MLP. It needs no JAX."""

import math
from typing import NamedTuple


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + up_offset). The default is SiLU.

    With a limit, the gate is first cut off above it, and `up` on both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float | None = None
    up_offset: float = 0.0


SILU = Activation()

# GELU's usual approximation has (1 + tanh(y)) / 2, which is sigmoid(2 * y).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_TANH = Activation(_GELU_SLOPE, _GELU_SLOPE * 0.044715)
