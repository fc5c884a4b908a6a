"""Sends each row of a step to the decode kernel or the prefill kernel, and merges their results."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxserve_kernels import mosaic
from jaxserve_kernels.attention import fp8, paged, rotary
from jaxserve_kernels.attention.paged import AttentionInputs, AttentionShape, RaggedBatch, ceil_div
from jaxserve_kernels.attention.pallas import merge, mma, wgmma, work
from jaxserve_kernels.attention.pallas.blocks import ContextBlocks, PagedContext
from jaxserve_kernels.attention.tuning import (
    DECODE_ONLY_TOKENS,
    MAX_BLOCK_NUMBERS,
    MAX_NUMBERS_IN_SMALL_SHARED_MEMORY,
    AttentionTuning,
    largest_mma_tile,
)

_MIN_TARGET_ITEMS = 16  # This lets the self-test, which claims to have very few SMs, split contexts too.
_MAX_TILE_FOR_DRAFTS = 32  # A longer row gets several tiles, since rows with no drafts would pay for a larger one.


class PallasPlan(NamedTuple):
    """The work of one step."""

    decode: work.Work
    prefill: work.Work | None
    page_table: jax.Array


@dataclass(frozen=True)
class PallasAttention:
    hopper: bool  # Otherwise the GPU is an Ampere or an Ada.
    cores: int
    tuning: AttentionTuning
    interpret: bool = False  # Run in Mosaic's interpreter on the CPU, with its race detector on.
    max_drafts: int = 0  # The decode kernel takes a token and this many drafts in one read of their context.
    has_small_shared_memory: bool = False

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def plan(self, batch: RaggedBatch, *, tokens: int, shapes: AttentionShape, window: int | None) -> PallasPlan:
        tuning = self.tuning

        def target_items(items_per_core: int) -> int:
            return max(ceil_div(self.cores * items_per_core, shapes.kv_heads), _MIN_TARGET_ITEMS)

        is_decode_only = tokens <= DECODE_ONLY_TOKENS
        shortest_prefill = tokens + 1 if is_decode_only else self.max_drafts + 2
        block_size = self._block_size(tuning.decode_block, shapes)
        sizes = work.WorkSizes(self._decode_tile_size(shapes), block_size, target_items(tuning.decode_items_per_core))
        if self.max_drafts:
            decode = work.plan_tiles(batch, tokens, shapes.group, window, sizes, range(1, shortest_prefill))
        else:
            decode = work.plan_decode(batch, tokens, shapes, window, sizes, all_tokens=is_decode_only)
        if shortest_prefill > tokens:
            return PallasPlan(decode, None, batch.page_table)

        tile_size = self._prefill_tile_size(shapes)
        block_size = self._block_size(tuning.prefill_block, shapes)
        sizes = work.WorkSizes(tile_size, block_size, target_items(tuning.prefill_items_per_core), work.ALIGNMENT)
        prefill = work.plan_tiles(batch, tokens, shapes.group, window, sizes, range(shortest_prefill, tokens + 1))
        return PallasPlan(decode, prefill, batch.page_table)

    def attend(
        self,
        qkv: jax.Array,
        cache: jax.Array,
        inputs: AttentionInputs,
        *,
        shapes: AttentionShape,
        window: int | None,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]:
        pool = paged.write(paged.as_pool(cache, shapes), qkv, inputs)
        plan: PallasPlan = inputs.plan
        context = PagedContext(pool, plan.page_table, inputs.kv_scales)

        tile_size = self._prefill_tile_size(shapes) if plan.prefill else self._decode_tile_size(shapes)
        queries = _queries_by_head(qkv, inputs.rotation, tile_size)  # XLA drops this if no kernel reads it.

        blocks = ContextBlocks(self._block_size(self.tuning.decode_block, shapes), shapes, window, scale)
        if self.max_drafts:
            kernel = self._mma(blocks, self._decode_tile_size(shapes), queries.shape[1], self.tuning.decode_stages)
            outputs, log_weight_sums = kernel(queries.reshape(-1, shapes.dim), None, context, plan.decode.items)
        else:
            outputs, log_weight_sums = self._decode_single_tokens(qkv, inputs.rotation, context, plan.decode, blocks)
        sources = [merge.PartialResults(outputs, log_weight_sums, plan.decode.results)]
        if plan.prefill:
            blocks = ContextBlocks(self._block_size(self.tuning.prefill_block, shapes), shapes, window, scale)
            outputs, log_weight_sums = self._prefill(queries, context, plan.prefill, blocks)
            sources.append(merge.PartialResults(outputs, log_weight_sums, plan.prefill.results))
        output = merge.MergeKernel(shapes.group, shapes.dim, self._interpreter)(sources, inputs.sinks)
        return output, pool.reshape(cache.shape)

    def _decode_single_tokens(
        self,
        qkv: jax.Array,
        rotation: rotary.Rotation | None,
        context: PagedContext,
        decode: work.Work,
        blocks: ContextBlocks,
    ) -> tuple[jax.Array, jax.Array]:
        """The kernel reads the queries where they are and rotates them itself, which saves a launch."""
        shape = blocks.shape
        tile_size = self._decode_tile_size(shape)
        matrix = qkv.reshape(-1, shape.dim)
        padding = max(work.min_decode_rows(shape, tile_size) - len(matrix), 0)
        matrix = jnp.pad(matrix, ((0, padding), (0, 0)))
        kernel = self._mma(blocks, tile_size, shape.group + 2, self.tuning.decode_stages)
        return kernel(matrix, rotation, context, decode.items)

    def _prefill(
        self, queries: jax.Array, context: PagedContext, prefill: work.Work, blocks: ContextBlocks
    ) -> tuple[jax.Array, jax.Array]:
        stages = self.tuning.prefill_stages
        if self._uses_wgmma(blocks.shape):
            hopper_kernel = wgmma.WgmmaKernel(blocks, stages, self.cores, self._interpreter)
            return hopper_kernel(queries, context, prefill.items, prefill.num_items)
        kernel = self._mma(blocks, self._prefill_tile_size(blocks.shape), queries.shape[1], stages)
        return kernel(queries.reshape(-1, blocks.shape.dim), None, context, prefill.items)

    def _mma(self, blocks: ContextBlocks, tile_size: int, head_stride: int, stages: int) -> mma.MmaKernel:
        if self.has_small_shared_memory:  # With heads of 512, even the smallest block leaves room for one stage only.
            stages = min(stages, MAX_NUMBERS_IN_SMALL_SHARED_MEMORY // (blocks.size * blocks.shape.dim))
        return mma.MmaKernel(blocks, tile_size, head_stride, stages, self.hopper, self._interpreter)

    @property
    def _interpreter(self) -> Any:
        return mosaic.interpreter() if self.interpret else None

    def _uses_wgmma(self, shape: AttentionShape) -> bool:
        return self.hopper and shape.dim <= wgmma.MAX_DIM

    def _prefill_tile_size(self, shape: AttentionShape) -> int:
        return wgmma.TILE_SIZE if self._uses_wgmma(shape) else largest_mma_tile(shape.dim)

    def _decode_tile_size(self, shape: AttentionShape) -> int:
        """With the smallest tile, four warps share a value's words, eight at a time. That must come out even."""
        num_words = shape.dim // fp8.CODES_PER_WORD if shape.fp8 else shape.dim
        sizes = mma.TILE_SIZES if num_words % 32 == 0 else mma.TILE_SIZES[1:]
        num_queries = max(shape.group, min(shape.group * (1 + self.max_drafts), _MAX_TILE_FOR_DRAFTS))
        return min(size for size in sizes if size >= num_queries)

    def _block_size(self, tuned: int, shape: AttentionShape) -> int:
        dim = pl.next_power_of_2(shape.dim)
        size = min(tuned, MAX_BLOCK_NUMBERS // dim)
        if self.has_small_shared_memory:
            size_of_two_stages = MAX_NUMBERS_IN_SMALL_SHARED_MEMORY // (2 * dim)
            size = min(size, max(size_of_two_stages, mma.KEYS_PER_CHUNK))
        return size


def _queries_by_head(qkv: jax.Array, rotation: rotary.Rotation | None, tile_size: int) -> jax.Array:
    """Returns the rotated queries as [kv_heads, tokens * group + padding, dim]."""
    queries = rotary.rotate(qkv[:, :, :-2], rotation)
    num_tokens, kv_heads, group, dim = queries.shape
    num_queries = num_tokens * group
    padding = tile_size + -num_queries % work.ALIGNMENT  # A tile may start at the last query.
    return jnp.pad(queries.swapaxes(0, 1).reshape(kv_heads, num_queries, dim), ((0, 0), (0, padding), (0, 0)))
