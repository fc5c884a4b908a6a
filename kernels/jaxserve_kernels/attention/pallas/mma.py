"""The attention kernel with synchronous matmuls (mma): decode, and any prefill that wgmma cannot take.

One warpgroup takes one work item of one KV head, and keeps `stages` blocks of context in flight while it computes.
Several thread blocks share an SM, so that one computes while another waits. A decode tile has 16 queries, the fewest
that mma takes. With the 64 of wgmma, an H20 would be bound by arithmetic and not by memory.
"""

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
from jaxserve_kernels.attention import rotary
from jaxserve_kernels.attention.paged import KEYS, VALUES, SoftmaxState
from jaxserve_kernels.attention.pallas import softmax
from jaxserve_kernels.attention.pallas.blocks import ContextBlocks, PagedContext
from jaxserve_kernels.attention.pallas.work import WorkItem
from jaxserve_kernels.mosaic import Layout, Ref, swizzle_width, swizzled

TILE_SIZES = (16, 32, 64)  # The numbers of queries that a tile can have.

KEYS_PER_CHUNK = 32  # The weights are multiplied by the values in chunks of this depth.
_MAX_DIM_IN_ONE_CHUNK = 256
_DIMS_PER_CHUNK = 64  # Larger heads are multiplied by the keys in pairs of runs of this length.


class _PairedDims(NamedTuple):
    """A run of dimensions in a head's first half, and the same in its second. RoPE and fp8's words pair them."""

    first: Any
    second: Any


class _SharedMemory(NamedTuple):
    keys: Ref
    values: Ref
    weights: Ref
    output: Ref  # Only with fp8. Otherwise the output takes the place of the keys.
    queries: Ref  # The chunks after the first, for which the registers have no room.
    barriers: Ref  # Only with TMA.


@dataclass(frozen=True)
class MmaKernel:
    blocks: ContextBlocks
    tile_size: int
    head_stride: int  # The rows of the matrix of queries from one KV head's tile to the next one's.
    stages: int
    use_tma: bool  # Copy with Hopper's TMA, and not with cp.async.
    interpreter: Any = None

    def __call__(
        self, queries: jax.Array, rotation: rotary.Rotation | None, context: PagedContext, items: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the outputs, [kv_heads, items * tile_size, dim], and log2 of each query's sum of weights.

        `queries` is [rows, dim]. With a `rotation`, each tile has one token's queries, and they are rotated here.
        """
        blocks = self.blocks
        shape = blocks.shape
        dtype = queries.dtype
        pool_width = context.pool.shape[-1]
        # Four warps copy a page of 16 tokens, so the page must have four swizzle tiles. That takes two across a token,
        # which has 2 * pool_width bytes.
        context_smem = swizzled((self.stages, blocks.size, pool_width), context.pool.dtype, swizzle_width(pool_width))
        barriers = plgpu.Barrier(num_arrivals=2 * blocks.num_copies, num_barriers=self.stages)
        num_later_chunks = len(self._chunks) - 1
        shared = _SharedMemory(
            keys=context_smem,
            values=context_smem,
            weights=swizzled((self.tile_size, blocks.size), dtype, width=64),
            output=swizzled((self.tile_size, shape.dim), dtype, swizzle_width(shape.dim)) if shape.fp8 else None,
            queries=swizzled((num_later_chunks, 2, self.tile_size, _DIMS_PER_CHUNK), dtype)
            if num_later_chunks
            else None,
            barriers=barriers if self.use_tma else None,
        )
        results_shape = shape.kv_heads, len(items) * self.tile_size
        kernel = plgpu.kernel(
            self._body,
            out_type=(
                jax.ShapeDtypeStruct((*results_shape, shape.dim), dtype),
                jax.ShapeDtypeStruct(results_shape, jnp.float32),
            ),
            scratch_types=[shared],
            grid=(len(items), shape.kv_heads),
            grid_names=("item", "head"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpreter,
        )
        return kernel(queries, rotation, context, items)

    def _body(
        self,
        queries: Ref,
        rotation: rotary.Rotation | None,
        context: PagedContext,
        items: Ref,
        outputs: Ref,
        log_weight_sums: Ref,
        shared: _SharedMemory,
    ) -> None:
        blocks = self.blocks
        shape = blocks.shape
        dtype = queries.dtype
        kv_head = lax.axis_index("head")
        item = mosaic.read_fields(WorkItem, items, lax.axis_index("item"))
        # This many of the four warps divide the tile's queries among them. The others divide the context.
        layouts = mosaic.mma_layouts(dtype, m_warps=self.tile_size // 16)
        pipeline = mosaic.CopyPipeline(self.stages, 2 * blocks.num_copies, shared.barriers)
        mma = partial(mosaic.mma, interpreted=bool(self.interpreter))

        def fetch_block(step: jax.Array | int, stage: jax.Array | int) -> None:
            @pl.when(step < item.num_blocks)
            def _() -> None:
                page_slices = blocks.page_slices(context.page_table, item, step)
                copy = partial(pipeline.copy, stage)
                blocks.fetch(context.pool, page_slices, kv_head, KEYS, shared.keys.at[stage], copy)
                blocks.fetch(context.pool, page_slices, kv_head, VALUES, shared.values.at[stage], copy)

        @pl.when(item.num_blocks > 0)
        def _() -> None:
            for stage in range(self.stages):
                fetch_block(stage, stage)
            load_queries = partial(self._load_queries, queries, rotation, item, kv_head, layouts.lhs)
            first_chunk = load_queries(self._chunks[0])
            for index, chunk in enumerate(self._chunks[1:]):
                for half, rotated in enumerate(load_queries(chunk)):
                    shared.queries[index, half] = rotated

            def query_chunk(index: int) -> Sequence[jax.Array]:
                if index == 0:
                    return first_chunk
                return [plgpu.load(shared.queries.at[index - 1, half], layout=layouts.lhs) for half in range(2)]

            score_scale = blocks.score_scale(context)

            def attend_block(step: jax.Array, state: SoftmaxState) -> SoftmaxState:
                stage = lax.rem(step, self.stages)
                pipeline.wait(step, stage, item.num_blocks)

                scores = plgpu.layout_cast(jnp.zeros((self.tile_size, blocks.size), jnp.float32), layouts.accumulator)
                for index, chunk in enumerate(self._chunks):
                    key_pair = self._load_keys(shared.keys.at[stage], chunk, layouts.rhs)
                    for query_part, key_part in zip(query_chunk(index), key_pair, strict=True):
                        scores = mma(scores, query_part, key_part)
                scores = blocks.mask(scores, item.sequence_index, item, step, layouts.accumulator)
                weights, state = softmax.update(state, scores, score_scale)

                if not shape.fp8:  # No code of fp8 unpacks to NaN.
                    zero_stray_values = partial(blocks.zero_stray_values, shared.values.at[stage], item, step)
                    pl.when(blocks.has_stray_values(item, step))(zero_stray_values)

                # An accumulator cannot become a left operand in registers, so the weights pass through shared memory.
                shared.weights[...] = weights.astype(dtype)
                for start in range(0, blocks.size, KEYS_PER_CHUNK):
                    tokens = pl.ds(start, KEYS_PER_CHUNK)
                    weight_chunk = plgpu.load(shared.weights.at[:, tokens], layout=layouts.lhs)
                    value_chunk = self._load_values(shared.values.at[stage, tokens], layouts.rhs)
                    state = state._replace(weighted_values=mma(state.weighted_values, weight_chunk, value_chunk))

                pipeline.release()
                fetch_block(step + self.stages, stage)
                return state

            state = softmax.initial_state(self.tile_size, shape.dim, layouts.accumulator)
            state = lax.fori_loop(0, item.num_blocks, attend_block, state)

            # The output passes through shared memory, so that each store to global memory fills a whole sector.
            output_smem = shared.output if shape.fp8 else shared.keys.at[0, pl.ds(0, self.tile_size)]
            output_smem[...] = softmax.normalize(state, dtype, blocks.value_scale(context))
            copy_layout = plgpu.Layout.SMEM_GMEM_COPY(output_smem.shape, dtype, swizzle=swizzle_width(shape.dim))
            rows = pl.ds(item.result_tile * self.tile_size, self.tile_size)
            outputs[kv_head, rows] = plgpu.load(output_smem, layout=copy_layout)
            mosaic.store_small(log_weight_sums.at[kv_head, rows], softmax.log_weight_sum(state))

    @property
    def _chunks(self) -> list[_PairedDims]:
        """A head's dimensions, in the parts in which they are multiplied."""
        dim = self.blocks.shape.dim
        half = dim // 2
        size = half if dim <= _MAX_DIM_IN_ONE_CHUNK else _DIMS_PER_CHUNK
        return [_PairedDims(pl.ds(start, size), pl.ds(half + start, size)) for start in range(0, half, size)]

    def _load_queries(
        self,
        queries: Ref,
        rotation: rotary.Rotation | None,
        item: WorkItem,
        kv_head: jax.Array,
        layout: Layout,
        chunk: _PairedDims,
    ) -> Sequence[jax.Array]:
        tile = pl.ds(item.first_query + kv_head * self.head_stride, self.tile_size)
        first, second = (plgpu.load(queries.at[tile, dims], layout=layout, optimized=False) for dims in chunk)
        if rotation is None:
            return first, second

        def load_for_all_queries(table: Ref) -> jax.Array:
            row = plgpu.load(table.at[item.token, chunk.first], layout=layout.reduce(0), optimized=False)
            return plgpu.layout_cast(lax.broadcast_in_dim(row, first.shape, [1]), layout)

        cos, sin = map(load_for_all_queries, rotation)
        return rotary.rotate_halves(first, second, cos, sin)

    def _load_keys(self, keys: Ref, chunk: _PairedDims, layout: Layout) -> Sequence[jax.Array]:
        """Returns the two runs of dimensions, each as [dims, keys]."""
        if not self.blocks.shape.fp8:
            return [plgpu.load(keys.at[:, dims].transpose((1, 0)), layout=layout) for dims in chunk]
        words = plgpu.load(keys.at[:, chunk.first].transpose((1, 0)), layout=layout)
        return self.blocks.unpack_halves(words, layout, interpreted=bool(self.interpreter))

    def _load_values(self, values: Ref, layout: Layout) -> jax.Array:
        loaded = plgpu.load(values, layout=layout)
        if not self.blocks.shape.fp8:
            return loaded
        return lax.concatenate(self.blocks.unpack_halves(loaded, layout, interpreted=bool(self.interpreter)), 1)
