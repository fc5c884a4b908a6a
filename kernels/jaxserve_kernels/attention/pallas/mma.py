"""The kernel with synchronous products: decode on Hopper and Ampere, and prefill on Ampere.

One warpgroup takes one item of one KV head, and keeps `stages` blocks of context on their way while it multiplies. A
decode tile has 16 lines, the least that mma takes: wgmma's 64 would make an H20 wait for arithmetic and not for memory.
Several thread blocks share an SM, and each fills the others' waits.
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
from jaxserve_kernels.attention.paged import KEYS, VALUES
from jaxserve_kernels.attention.pallas.blocks import Blocks, Softmax, read_item
from jaxserve_kernels.mosaic import Ref, swizzled

HEIGHTS = (16, 32, 64)  # Of a tile.


@dataclass(frozen=True)
class MmaKernel:
    blocks: Blocks
    tile: int
    stages: int
    tma: bool  # Hopper's copy engine, or else cp.async.
    interpreter: Any = None

    def __call__(
        self, lines: jax.Array, pool: jax.Array, page_table: jax.Array, items: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each item's result, [kv_heads, items, tile, dim], and the base-2 log of each of its lines' total weight."""
        blocks, shape = self.blocks, (len(lines), len(items), self.tile)
        # Four warps copy a page of 16 tokens, so it must have four tiles: two across a line, which is 2 * dim bytes.
        context = swizzled((self.stages, blocks.size, blocks.dim), lines.dtype, blocks.dim)
        arrived = plgpu.Barrier(num_arrivals=2 * blocks.copies, num_barriers=self.stages)
        return plgpu.kernel(
            self._body,
            out_type=(
                jax.ShapeDtypeStruct((*shape, blocks.dim), lines.dtype),
                jax.ShapeDtypeStruct(shape, jnp.float32),
            ),
            scratch_types=[
                context,
                context,
                swizzled((self.tile, blocks.size), lines.dtype, 64),
                *[arrived] * self.tma,
            ],
            grid=(len(items), len(lines)),
            grid_names=("item", "head"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpreter,
        )(lines, pool, page_table, items)

    def _body(
        self,
        lines: Ref,
        pool: Ref,
        page_table: Ref,
        items: Ref,
        out: Ref,
        weight: Ref,
        keys: Ref,
        values: Ref,
        staged: Ref,
        arrived: Ref = None,
    ) -> None:
        index, head = lax.axis_index("item"), lax.axis_index("head")
        item, blocks, dtype = read_item(items, index), self.blocks, lines.dtype
        warps = self.tile // 16  # Down the tile; the others lie along the context.
        kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
        left, right, layout = (kind(dtype, m_warps=warps) for kind in kinds)
        ring = mosaic.Ring(self.stages, 2 * blocks.copies, arrived)
        mma = partial(mosaic.mma, interpreted=bool(self.interpreter))

        def fetch(step: jax.Array | int, stage: jax.Array | int) -> None:
            @pl.when(step < item.blocks)
            def _() -> None:
                pages, copy = blocks.pages(page_table, item, step), partial(ring.copy, stage)
                blocks.fetch(pool, pages, (head, KEYS), keys.at[stage], copy)
                blocks.fetch(pool, pages, (head, VALUES), values.at[stage], copy)

        @pl.when(item.blocks > 0)
        def _() -> None:
            for stage in range(self.stages):
                fetch(stage, stage)
            own, halves = pl.ds(item.line, self.tile), [pl.ds(at, 64) for at in range(0, blocks.dim, 64)]
            queries = [plgpu.load(lines.at[head, own, columns], layout=left, optimized=False) for columns in halves]

            def one_block(step: jax.Array, state: Softmax) -> Softmax:
                stage = lax.rem(step, self.stages)
                ring.wait(step, stage, item.blocks)
                scores = plgpu.layout_cast(jnp.zeros((self.tile, blocks.size), jnp.float32), layout)
                for part, columns in zip(queries, halves, strict=True):
                    scores = mma(scores, part, plgpu.load(keys.at[stage, :, columns].transpose((1, 0)), layout=right))
                weights, state = blocks.weigh(blocks.mask(scores, item.origin, item, step, layout), state)
                pl.when(blocks.has_stray_values(item, step))(
                    lambda: blocks.zero_stray_values(values.at[stage], item, step)
                )
                staged[...] = weights.astype(dtype)  # An accumulator cannot become a left operand in registers.
                for at in range(0, blocks.size, 32):
                    run = pl.ds(at, 32)
                    operands = (
                        plgpu.load(staged.at[:, run], layout=left),
                        plgpu.load(values.at[stage, run], layout=right),
                    )
                    state = state._replace(mixed=mma(state.mixed, *operands))
                ring.release()
                fetch(step + self.stages, stage)
                return state

            state = lax.fori_loop(0, item.blocks, one_block, blocks.empty(self.tile, layout))
            result = keys.at[0, pl.ds(0, self.tile)]  # By way of shared memory, so that each store is a whole sector.
            result[...] = blocks.finish(state, dtype)
            out[head, index] = plgpu.load(
                result, layout=plgpu.Layout.SMEM_GMEM_COPY(result.shape, dtype, swizzle=blocks.dim)
            )
            mosaic.store_few(weight.at[head, index], state.peak + jnp.log2(state.total))
