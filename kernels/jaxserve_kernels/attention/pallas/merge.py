"""The kernel that merges the partial results of the decode and prefill kernels into the output of attention.

A thread block takes up to four queries of one token, with a warp for each. Its work grows with that token's own number
of splits, so any row of a large batch may have many. XLA would need several kernels, and pad every row to the most.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels import mosaic
from jaxserve_kernels.attention.paged import MASK_VALUE, SoftmaxState
from jaxserve_kernels.attention.pallas import softmax
from jaxserve_kernels.attention.pallas.work import TokenResults
from jaxserve_kernels.mosaic import Ref, broadcast_column

_MAX_RUN = 8  # A thread loads at most 16 bytes at once.
_SPLITS_AT_ONCE = 8  # Their loads are in flight together.


class PartialResults(NamedTuple):
    """What one attention kernel has computed: each query's output over one split of its context."""

    outputs: Any  # [kv_heads, rows, dim]
    log_weight_sums: Any  # [kv_heads, rows], in base 2.
    token_results: Any  # [tokens, fields of TokenResults]


@dataclass(frozen=True)
class MergeKernel:
    group: int
    dim: int
    interpreter: Any = None

    def __call__(self, sources: Sequence[PartialResults], sinks: jax.Array | None) -> jax.Array:
        """Returns [tokens, kv_heads, group, dim]. A token that no source has computed is padding, and gets zeros."""
        outputs, _, token_results = sources[0]
        num_tokens = len(token_results)
        kv_heads = len(outputs)
        kernel = plgpu.kernel(
            self._body,
            out_type=jax.ShapeDtypeStruct((num_tokens, kv_heads, self.group, self.dim), outputs.dtype),
            # The grid has one axis, because CUDA allows the others only 65,535 blocks, and a step may have more tokens.
            grid=(num_tokens * kv_heads * self.group // self._num_queries,),
            grid_names=("block",),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpreter,
        )
        return kernel(list(sources), sinks)

    @property
    def _num_queries(self) -> int:
        """The number of queries that a thread block takes."""
        return math.gcd(self.group, mosaic.NUM_WARPS)

    @property
    def _layout(self) -> Any:
        """Each warp holds a query."""
        return mosaic.row_per_warp_layout(self._num_queries, math.gcd(self.dim // mosaic.WARP_SIZE, _MAX_RUN))

    def _body(self, sources: list[PartialResults], sinks: Ref, output: Ref) -> None:
        kv_heads, group = output.shape[1:3]
        index_in_output = lax.axis_index("block") * self._num_queries
        first_query = lax.rem(index_in_output, group)
        kv_head = lax.rem(lax.div(index_in_output, group), kv_heads)
        token = lax.div(index_in_output, group * kv_heads)
        queries = pl.ds(first_query, self._num_queries)
        destination = output.at[token, kv_head, queries]
        own_sinks = None if sinks is None else sinks.at[kv_head, queries]

        total_splits = jnp.int32(0)
        for source in sources:
            results = mosaic.read_fields(TokenResults, source.token_results, token)
            results = results._replace(first_row=results.first_row + first_query)
            merge = partial(self._merge, source, own_sinks, kv_head, results, destination)
            if sinks is None:
                pl.when(results.num_splits == 1)(partial(self._copy, source, kv_head, results, destination))
                pl.when(results.num_splits > 1)(merge)
            else:
                pl.when(results.num_splits > 0)(merge)
            total_splits += results.num_splits

        @pl.when(total_splits == 0)
        def _() -> None:
            mosaic.store_small(destination, plgpu.layout_cast(jnp.zeros(destination.shape, output.dtype), self._layout))

    def _copy(self, source: PartialResults, kv_head: jax.Array, results: TokenResults, destination: Ref) -> None:
        rows = source.outputs.at[kv_head, pl.ds(results.first_row, self._num_queries)]
        mosaic.store_small(destination, plgpu.load(rows, layout=self._layout, optimized=False))

    def _merge(
        self, source: PartialResults, sinks: Ref, kv_head: jax.Array, results: TokenResults, destination: Ref
    ) -> None:
        """Averages the splits' outputs by their sums of weights, with an online softmax. A sink is a split of zeros."""
        layout = self._layout
        column_layout = layout.reduce(1)

        def load_split(split: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Past the last split, this reads that one again and gives it no weight."""
            first_row = results.first_row + jnp.minimum(split, results.num_splits - 1) * results.split_stride
            rows = pl.ds(first_row, self._num_queries)
            score = plgpu.load(source.log_weight_sums.at[kv_head, rows], layout=column_layout, optimized=False)
            values = plgpu.load(source.outputs.at[kv_head, rows], layout=layout, optimized=False)
            return score + jnp.where(split < results.num_splits, 0.0, MASK_VALUE), values

        def add_splits(step: jax.Array, state: SoftmaxState) -> SoftmaxState:
            splits = [load_split(step * _SPLITS_AT_ONCE + index) for index in range(_SPLITS_AT_ONCE)]
            max_score = state.max_score
            for score, _ in splits:
                max_score = jnp.maximum(max_score, score)
            state_scale = jnp.exp2(state.max_score - max_score)
            weight_sum = state.weight_sum * state_scale
            weighted_values = state.weighted_values * broadcast_column(state_scale, self.dim)
            for score, values in splits:
                weight = jnp.exp2(score - max_score)
                weight_sum += weight
                weighted_values += values.astype(jnp.float32) * broadcast_column(weight, self.dim)
            return SoftmaxState(max_score, weight_sum, weighted_values)

        num_steps = lax.div(results.num_splits + _SPLITS_AT_ONCE - 1, _SPLITS_AT_ONCE)
        state = softmax.initial_state(self._num_queries, self.dim, layout)
        if sinks is not None:
            sink_scores = plgpu.load(sinks, layout=column_layout, optimized=False) * math.log2(math.e)
            state = state._replace(max_score=sink_scores, weight_sum=state.weight_sum + 1)
        state = lax.fori_loop(0, num_steps, add_splits, state)
        mosaic.store_small(destination, softmax.normalize(state, destination.dtype))
