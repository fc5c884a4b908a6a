"""Defines the pool of recurrent states, a step's segments, and the interface that all delta-net backends share.

Each token goes through a causal convolution and SiLU, and its query and key are scaled to unit length. Then, with the
matrix S of each value head:

    decay = exp(-exp(log_rate) * softplus(a + step_bias))
    S = decay * S
    S = S + sigmoid(b) * outer(value - S @ key, key)
    output = rms_norm(S @ query / sqrt(key_dim)) * silu(gate)
"""

from typing import Any, NamedTuple, Protocol

import jax

from jaxserve_kernels.delta_net.shapes import DeltaNetShape

NO_STATE = 0  # As a source, it stands for zeros, whatever the pool holds there. Nothing is ever stored in it.
UNIT_LENGTH_EPS = 1e-6


class StatePool(NamedTuple):
    """One layer's states, in float32. A backend may lay out the numbers within a state as it likes."""

    matrices: jax.Array  # [states, *matrix_shape]
    tails: jax.Array  # [states, tail_size]


class Segments(NamedTuple):
    """Cuts the rows of a ragged batch wherever a state is stored. A row is one segment or more, end to end.

    A row starts from the source of its first segment, and each later segment has the destination of the one before it
    as its source. No two segments have the same destination, and no row reads what another writes.
    """

    row_offsets: jax.Array  # [rows + 1]. Row r has the tokens row_offsets[r]:row_offsets[r + 1].
    sizes: jax.Array  # [segments], in tokens. Padding comes last, and has none.
    sources: jax.Array  # [segments]
    destinations: jax.Array  # [segments]. Each takes the state after its segment's last token.


class DeltaNetInputs(NamedTuple):
    qkvz: jax.Array  # [tokens, key_heads, features]: a key head's query, its key, its values and their gates.
    ba: jax.Array  # [tokens, key_heads, 2, group] in float32: each value head's b, and then each one's a.
    conv: jax.Array  # [key_heads, channels, conv_size]. The last weight is for the token itself.
    log_rates: jax.Array  # [key_heads, group] in float32.
    step_biases: jax.Array  # [key_heads, group] in float32.
    norm_scale: jax.Array  # [value_dim]


class DeltaNetBackend(Protocol):
    """One implementation. A step calls `plan` once, and each layer calls `run` on a device's own heads."""

    def plan(self, segments: Segments, *, tokens: int) -> Any:
        """Does the index arithmetic that all layers share. `tokens` is the size of the batch, with its padding."""

    def run(
        self, inputs: DeltaNetInputs, pool: StatePool, plan: Any, *, shape: DeltaNetShape, eps: float
    ) -> tuple[jax.Array, StatePool]:
        """Returns the output, [tokens, value_heads, value_dim], and the pool, which is updated in place.

        The output of a padding token is zero. A NaN in one row reaches no other row.
        """
