"""The one-step form of the gated delta rule on Hopper and Ampere. It reads and writes each state once, in place.

A thread block takes 32 rows of one value head's matrix, which need nothing from the other rows, and keeps them in
registers while it goes through a request's token and its drafts. A warp holds whole rows, so both products with the
matrix are sums within a warp. The kernel is bound by memory, and uses neither tensor cores nor shared memory.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels import mosaic
from jaxserve_kernels.delta_net.interface import NO_STATE
from jaxserve_kernels.delta_net.one_step import RuleInputs
from jaxserve_kernels.delta_net.work import StepRow, Steps
from jaxserve_kernels.mosaic import Ref, broadcast_column

BLOCK_ROWS = 32
_MAX_RUN = 4  # A thread loads at most 16 bytes at once.


@dataclass(frozen=True)
class PallasSteps:
    interpret: bool = False

    def __call__(self, inputs: RuleInputs, matrices: jax.Array, steps: Steps) -> tuple[jax.Array, jax.Array]:
        """Does what `one_step.run_steps` does."""
        blocks_per_state = matrices.shape[1] // BLOCK_ROWS
        kernel = plgpu.kernel(
            _body,
            out_type=jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
            grid=(len(steps.table) * blocks_per_state,),
            grid_names=("block",),
            interpret=mosaic.interpreter() if self.interpret else None,
        )
        pool = jax.new_ref(matrices)
        with jax.named_scope("delta_net_steps"):  # Profiles and compiled programs show this name.
            outputs = kernel(inputs, pool, steps)
        return outputs, jax.freeze(pool)


def _body(inputs: Any, matrices: Ref, steps: Steps, outputs: Ref) -> None:
    """`inputs` has a reference for each field of `RuleInputs`."""
    group, value_dim = outputs.shape[2:]
    num_matrix_rows, key_dim = matrices.shape[1:]
    layout = mosaic.row_per_warp_layout(mosaic.NUM_WARPS, math.gcd(key_dim // mosaic.WARP_SIZE, _MAX_RUN))

    blocks_per_state = num_matrix_rows // BLOCK_ROWS
    row = mosaic.read_fields(StepRow, steps.table, lax.div(lax.axis_index("block"), blocks_per_state))
    first_matrix_row = lax.rem(lax.axis_index("block"), blocks_per_state) * BLOCK_ROWS
    matrix_rows = pl.ds(first_matrix_row, BLOCK_ROWS)
    dims = pl.ds(lax.rem(first_matrix_row, value_dim), BLOCK_ROWS)
    key_head = lax.div(first_matrix_row, group * value_dim)
    member = lax.rem(lax.div(first_matrix_row, value_dim), group)

    def load_for_each_row(vector: Ref) -> jax.Array:
        loaded = plgpu.load(vector, layout=layout.reduce(0), optimized=False)
        return lax.broadcast_in_dim(loaded, (BLOCK_ROWS, key_dim), [1])

    def take_step(token: jax.Array, state: jax.Array) -> jax.Array:
        query = load_for_each_row(inputs.queries.at[token, key_head])
        key = load_for_each_row(inputs.keys.at[token, key_head])
        value = plgpu.load(inputs.values.at[token, key_head, member, dims], layout=layout.reduce(1), optimized=False)

        state *= jnp.exp(inputs.log_decays[token, key_head, member])
        correction = inputs.betas[token, key_head, member] * (value - (state * key).sum(1))
        state += broadcast_column(correction, key_dim) * key

        mosaic.store_small(outputs.at[token, key_head, member, dims], (state * query).sum(1))
        destination = steps.destinations[token]
        pl.when(destination != NO_STATE)(lambda: mosaic.store_small(matrices.at[destination, matrix_rows], state))
        return state

    @pl.when(row.size > 0)
    def _() -> None:
        state = lax.cond(
            row.source == NO_STATE,
            lambda: plgpu.layout_cast(jnp.zeros((BLOCK_ROWS, key_dim), jnp.float32), layout),
            lambda: plgpu.load(matrices.at[row.source, matrix_rows], layout=layout, optimized=False),
        )
        lax.fori_loop(row.first_token, row.first_token + row.size, take_step, state)
