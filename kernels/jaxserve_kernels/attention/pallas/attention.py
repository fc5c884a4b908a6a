"""Sends each row of a step to the decode kernel or the prefill kernel, and puts their results together."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve_kernels import mosaic
from jaxserve_kernels.attention.paged import (
    MASK_VALUE,
    AttentionShape,
    AttentionTuning,
    RaggedBatch,
    ceil_div,
    segment_ids,
    take,
)
from jaxserve_kernels.attention.pallas import mma, wgmma, work
from jaxserve_kernels.attention.pallas.blocks import ContextBlocks

SMALL_BATCH = 8  # Up to this many tokens, the decode kernel takes all, and no prefill kernel is launched.


class PallasPlan(NamedTuple):
    """The work of one step."""

    decode: work.DecodeWork
    prefill: work.PrefillWork | None
    page_table: jax.Array
    decode_result_index: jax.Array  # [tokens], where each token's result is among those of the merges.
    is_decode: jax.Array  # [tokens]
    is_real: jax.Array  # [tokens], false for padding.


@dataclass(frozen=True)
class PallasAttention:
    hopper: bool  # Otherwise the GPU is an Ampere.
    cores: int
    tuning: AttentionTuning
    interpret: bool = False  # Run in Mosaic's interpreter on the CPU, with its race detector on.

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def plan(self, batch: RaggedBatch, *, tokens: int, shapes: AttentionShape, window: int | None) -> PallasPlan:
        all_tokens = jnp.arange(tokens)
        row_of_token, _, is_real = segment_ids(batch.query_lengths, all_tokens)
        # The candidates for the decode kernel are all tokens of a small batch, or else the first token of each row.
        if tokens <= SMALL_BATCH:
            candidates = all_tokens
            candidate_rows = row_of_token
            is_decode = is_real
            candidate_of_token = all_tokens
            prefill = None
        else:
            candidates = batch.offsets[:-1]
            candidate_rows = jnp.arange(len(batch.lengths))
            is_decode = batch.query_lengths == 1
            candidate_of_token = row_of_token
            prefill = work.plan_prefill(
                batch,
                num_tokens=tokens,
                group=shapes.group,
                window=window,
                tile_size=self._prefill_tile_size,
                block_size=self.tuning.prefill_block,
            )
        position_shift = batch.lengths - batch.offsets[1:]
        decode = work.plan_decode(
            positions=candidates + position_shift[candidate_rows],
            slots=batch.slots[candidate_rows],
            tokens=candidates,
            is_decode=is_decode,
            group=shapes.group,
            window=window,
            block_size=self.tuning.decode_block,
            target_items=ceil_div(self.cores * self.tuning.decode_items_per_core, shapes.kv_heads),
            kv_heads=shapes.kv_heads,
            max_length=batch.page_table.shape[1] * shapes.page_size,
        )
        return PallasPlan(
            decode=decode,
            prefill=prefill,
            page_table=batch.page_table,
            decode_result_index=decode.result_index[candidate_of_token],
            is_decode=is_decode[candidate_of_token],
            is_real=is_real,
        )

    def attend(self, queries: jax.Array, pool: jax.Array, plan: PallasPlan, *, window: int | None) -> jax.Array:
        _, kv_heads, group, dim = queries.shape
        query_matrix = self._query_matrix(queries)
        split_outputs, log_weight_sums = self._decode(query_matrix, pool, plan, group, window)
        merged = [_merge_splits(split_outputs, log_weight_sums, merge, group) for merge in plan.decode.merges]
        output = take(jnp.concatenate(merged), plan.decode_result_index)
        if plan.prefill:
            tile_outputs = self._prefill(query_matrix, pool, plan, group, window)
            _, num_items, tile_size, _ = tile_outputs.shape
            head_starts = jnp.arange(kv_heads)[:, None] * (num_items * tile_size)
            prefill_output = take(tile_outputs.reshape(-1, dim), head_starts + plan.prefill.result_index[:, None])
            output = jnp.where(plan.is_decode[:, None, None, None], output, prefill_output)
        return jnp.where(plan.is_real[:, None, None, None], output, 0)

    def _query_matrix(self, queries: jax.Array) -> jax.Array:
        """Returns [kv_heads, tokens * group, dim], padded so that a tile may start at the last query."""
        num_tokens, kv_heads, group, dim = queries.shape
        num_queries = num_tokens * group
        matrix = queries.swapaxes(0, 1).reshape(kv_heads, num_queries, dim)
        padding = self._prefill_tile_size + -num_queries % work.ALIGNMENT
        return jnp.pad(matrix, ((0, 0), (0, padding), (0, 0)))

    def _decode(
        self, queries: jax.Array, pool: jax.Array, plan: PallasPlan, group: int, window: int | None
    ) -> tuple[jax.Array, jax.Array]:
        *_, page_size, dim = pool.shape
        blocks = ContextBlocks(self.tuning.decode_block, page_size, dim, group, window)
        tile_size = min(size for size in mma.TILE_SIZES if size >= group)
        stages = self.tuning.decode_stages
        kernel = mma.MmaKernel(blocks, tile_size, stages, use_tma=self.hopper, interpreter=self._interpreter)
        return kernel(queries, pool, plan.page_table, plan.decode.items)

    def _prefill(
        self, queries: jax.Array, pool: jax.Array, plan: PallasPlan, group: int, window: int | None
    ) -> jax.Array:
        assert plan.prefill
        *_, page_size, dim = pool.shape
        blocks = ContextBlocks(self.tuning.prefill_block, page_size, dim, group, window)
        stages = self.tuning.prefill_stages
        if self.hopper:
            hopper_kernel = wgmma.WgmmaKernel(blocks, stages, self.cores, self._interpreter)
            return hopper_kernel(queries, pool, plan.page_table, plan.prefill.items, plan.prefill.num_items)
        kernel = mma.MmaKernel(blocks, self._prefill_tile_size, stages, use_tma=False, interpreter=self._interpreter)
        outputs, _ = kernel(queries, pool, plan.page_table, plan.prefill.items)
        return outputs

    @property
    def _interpreter(self) -> Any:
        return mosaic.interpreter() if self.interpret else None

    @property
    def _prefill_tile_size(self) -> int:
        return wgmma.TILE_SIZE if self.hopper else mma.TILE_SIZES[-1]


def _merge_splits(outputs: jax.Array, log_weight_sums: jax.Array, merge: work.SplitMerge, group: int) -> jax.Array:
    """Averages the outputs of each row's splits by their sums of weights. Returns [rows, kv_heads, group, dim]."""
    kv_heads, num_items, tile_size, dim = outputs.shape
    tile_index = jnp.arange(kv_heads)[:, None, None] * num_items + merge.items[:, None, None]
    query_index = tile_index * tile_size + jnp.arange(group)[:, None]  # [rows, kv_heads, group, max splits]
    is_real = merge.is_real[:, None, None]
    values = jnp.where(is_real[..., None], take(outputs.reshape(-1, dim), query_index), 0).astype(jnp.float32)
    scores = jnp.where(is_real, take(log_weight_sums.ravel(), query_index), MASK_VALUE)
    scores = jnp.broadcast_to(scores[..., None], values.shape)

    def combine(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        left_max, left_sum, left_values = left
        right_max, right_sum, right_values = right
        max_score = jnp.maximum(left_max, right_max)
        left_scale = jnp.exp2(left_max - max_score)
        right_scale = jnp.exp2(right_max - max_score)
        weight_sum = left_sum * left_scale + right_sum * right_scale
        return max_score, weight_sum, left_values * left_scale + right_values * right_scale

    # An online softmax in one reduction is one kernel, where a softmax and a sum would be four in every layer.
    operands = scores, jnp.ones_like(values), values
    _, weight_sum, weighted_values = lax.reduce(operands, (MASK_VALUE, 0.0, 0.0), combine, [3])
    return (weighted_values / weight_sum).astype(outputs.dtype)
