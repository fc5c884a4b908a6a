"""The attention kernel with synchronous matmuls (mma): decode on Hopper and Ampere, and prefill on Ampere.

One warpgroup takes one work item of one KV head, and keeps `stages` blocks of context in flight while it computes.
Several thread blocks share an SM, so that one computes while another waits. A decode tile has 16 queries, the fewest
that mma takes. With the 64 of wgmma, an H20 would be bound by arithmetic and not by memory.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels import mosaic
from jaxserve_kernels.attention.paged import KEYS, VALUES, SoftmaxState
from jaxserve_kernels.attention.pallas.blocks import ContextBlocks, read_item
from jaxserve_kernels.mosaic import Ref, swizzled

TILE_SIZES = (16, 32, 64)  # The numbers of queries that a tile can have.

# Each matmul is done in chunks of this depth.
_DIMS_PER_CHUNK = 64
_KEYS_PER_CHUNK = 32


@dataclass(frozen=True)
class MmaKernel:
    blocks: ContextBlocks
    tile_size: int
    stages: int
    use_tma: bool  # Copy with Hopper's TMA, and not with cp.async.
    interpreter: Any = None

    def __call__(
        self, queries: jax.Array, pool: jax.Array, page_table: jax.Array, items: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the items' outputs, [kv_heads, items, tile_size, dim], and log2 of each query's sum of weights."""
        blocks = self.blocks
        dtype = queries.dtype
        kv_heads = len(queries)
        # Four warps copy a page of 16 tokens, so the page must have four swizzle tiles. That takes two across a token,
        # which has 2 * dim bytes.
        context_smem = swizzled((self.stages, blocks.size, blocks.dim), dtype, width=blocks.dim)
        weights_smem = swizzled((self.tile_size, blocks.size), dtype, width=64)
        scratch_types = [context_smem, context_smem, weights_smem]
        if self.use_tma:
            scratch_types.append(plgpu.Barrier(num_arrivals=2 * blocks.num_copies, num_barriers=self.stages))
        tiles_shape = kv_heads, len(items), self.tile_size
        kernel = plgpu.kernel(
            self._body,
            out_type=(
                jax.ShapeDtypeStruct((*tiles_shape, blocks.dim), dtype),
                jax.ShapeDtypeStruct(tiles_shape, jnp.float32),
            ),
            scratch_types=scratch_types,
            grid=(len(items), kv_heads),
            grid_names=("item", "head"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpreter,
        )
        return kernel(queries, pool, page_table, items)

    def _body(
        self,
        queries: Ref,
        pool: Ref,
        page_table: Ref,
        items: Ref,
        outputs: Ref,
        log_weight_sums: Ref,
        keys_smem: Ref,
        values_smem: Ref,
        weights_smem: Ref,
        barriers: Ref = None,
    ) -> None:
        blocks = self.blocks
        dtype = queries.dtype
        item_index = lax.axis_index("item")
        kv_head = lax.axis_index("head")
        item = read_item(items, item_index)
        # This many of the four warps divide the tile's queries among them. The others divide the context.
        layouts = mosaic.mma_layouts(dtype, m_warps=self.tile_size // 16)
        pipeline = mosaic.CopyPipeline(self.stages, 2 * blocks.num_copies, barriers)
        mma = partial(mosaic.mma, interpreted=bool(self.interpreter))

        def fetch_block(step: jax.Array | int, stage: jax.Array | int) -> None:
            @pl.when(step < item.num_blocks)
            def _() -> None:
                page_slices = blocks.page_slices(page_table, item, step)
                copy = partial(pipeline.copy, stage)
                blocks.fetch(pool, page_slices, kv_head, KEYS, keys_smem.at[stage], copy)
                blocks.fetch(pool, page_slices, kv_head, VALUES, values_smem.at[stage], copy)

        @pl.when(item.num_blocks > 0)
        def _() -> None:
            for stage in range(self.stages):
                fetch_block(stage, stage)
            tile = pl.ds(item.first_query, self.tile_size)
            dim_chunks = [pl.ds(start, _DIMS_PER_CHUNK) for start in range(0, blocks.dim, _DIMS_PER_CHUNK)]
            query_chunks = [
                plgpu.load(queries.at[kv_head, tile, dims], layout=layouts.lhs, optimized=False) for dims in dim_chunks
            ]

            def attend_block(step: jax.Array, state: SoftmaxState) -> SoftmaxState:
                stage = lax.rem(step, self.stages)
                pipeline.wait(step, stage, item.num_blocks)

                scores = plgpu.layout_cast(jnp.zeros((self.tile_size, blocks.size), jnp.float32), layouts.accumulator)
                for query_chunk, dims in zip(query_chunks, dim_chunks, strict=True):
                    key_chunk = plgpu.load(keys_smem.at[stage, :, dims].transpose((1, 0)), layout=layouts.rhs)
                    scores = mma(scores, query_chunk, key_chunk)
                scores = blocks.mask(scores, item.sequence_index, item, step, layouts.accumulator)
                weights, state = blocks.update_softmax(scores, state)

                @pl.when(blocks.has_stray_values(item, step))
                def _() -> None:
                    blocks.zero_stray_values(values_smem.at[stage], item, step)

                # An accumulator cannot become a left operand in registers, so the weights pass through shared memory.
                weights_smem[...] = weights.astype(dtype)
                for start in range(0, blocks.size, _KEYS_PER_CHUNK):
                    tokens = pl.ds(start, _KEYS_PER_CHUNK)
                    weight_chunk = plgpu.load(weights_smem.at[:, tokens], layout=layouts.lhs)
                    value_chunk = plgpu.load(values_smem.at[stage, tokens], layout=layouts.rhs)
                    state = state._replace(weighted_values=mma(state.weighted_values, weight_chunk, value_chunk))

                pipeline.release()
                fetch_block(step + self.stages, stage)
                return state

            state = blocks.initial_state(self.tile_size, layouts.accumulator)
            state = lax.fori_loop(0, item.num_blocks, attend_block, state)

            # The output passes through shared memory, so that each store to global memory fills a whole sector.
            output_smem = keys_smem.at[0, pl.ds(0, self.tile_size)]
            output_smem[...] = blocks.normalize(state, dtype)
            copy_layout = plgpu.Layout.SMEM_GMEM_COPY(output_smem.shape, dtype, swizzle=blocks.dim)
            outputs[kv_head, item_index] = plgpu.load(output_smem, layout=copy_layout)
            mosaic.store_small(log_weight_sums.at[kv_head, item_index], state.max_score + jnp.log2(state.weight_sum))
