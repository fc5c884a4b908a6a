"""The kernel for prefill on Hopper, with asynchronous products and a warpgroup for each role.

One thread block stays on each SM and works through its share of the items. Its loader walks the page table and keeps
the copy engine ahead, also from one item into the next. Two multipliers each hold 64 lines and share every block that
arrives, which halves the traffic from L2. They take turns, so that one's softmax runs beside the other's products.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels.attention.paged import KEYS, VALUES
from jaxserve_kernels.attention.pallas.blocks import Blocks, Softmax, read_item
from jaxserve_kernels.attention.pallas.work import ALIGNMENT, Item
from jaxserve_kernels.mosaic import Ref, swizzled

LINES = 64  # Of one multiplier: the height of a wgmma.
MULTIPLIERS = 2
TILE = LINES * MULTIPLIERS
_LOADER_REGISTERS, _MULTIPLIER_REGISTERS = 56, 224  # A thread. The three together are launched with 504.


class _Ring(NamedTuple):
    """Stages of keys, or of values."""

    blocks: Ref
    full: Ref
    free: Ref


class _Shared(NamedTuple):
    queries: Ref
    queries_arrived: Ref
    results: Ref
    keys: _Ring
    values: _Ring
    tail_arrived: Ref
    turn: Ref


class _Share:
    """One thread block's jobs, each an item of one KV head. They shrink, so odd rounds are dealt backwards."""

    def __init__(self, cores: int, heads: int, items: Ref, count: Ref) -> None:
        self._cores, self._heads, self._items = cores, heads, items
        jobs = count[0] * heads
        whole = lax.div(jobs, cores)
        self.rounds = whole + (self._number(whole) < jobs).astype(jnp.int32)

    def job(self, round: jax.Array | int) -> tuple[jax.Array, jax.Array, Item]:
        """The item's index, the head, and the item."""
        number = self._number(round)
        index = lax.div(number, self._heads)
        return index, lax.rem(number, self._heads), read_item(self._items, index)

    def _number(self, round: jax.Array | int) -> jax.Array:
        core = lax.axis_index("core")
        return round * self._cores + jnp.where(round & 1 == 0, core, self._cores - 1 - core)


@dataclass(frozen=True)
class WgmmaKernel:
    blocks: Blocks
    stages: int
    cores: int
    interpreter: Any = None

    def __call__(
        self, lines: jax.Array, pool: jax.Array, page_table: jax.Array, items: jax.Array, count: jax.Array
    ) -> jax.Array:
        """Each item's result: [kv_heads, items, TILE, dim]."""
        blocks = self.blocks
        ring = _Ring(
            swizzled((self.stages, blocks.size, blocks.dim), lines.dtype),
            full=plgpu.Barrier(num_arrivals=blocks.copies, num_barriers=self.stages),
            free=plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=self.stages),
        )
        shared = _Shared(
            queries=swizzled((MULTIPLIERS, LINES, blocks.dim), lines.dtype),
            queries_arrived=plgpu.Barrier(num_barriers=MULTIPLIERS),
            results=swizzled((MULTIPLIERS, LINES, blocks.dim), lines.dtype),
            keys=ring,
            values=ring,
            tail_arrived=plgpu.Barrier(num_arrivals=blocks.copies),
            turn=plgpu.Barrier(num_barriers=MULTIPLIERS),
        )
        cores = min(self.cores, len(lines) * len(items))
        return plgpu.kernel(
            partial(self._body, cores),
            out_type=jax.ShapeDtypeStruct((len(lines), len(items), TILE, blocks.dim), lines.dtype),
            scratch_types=[shared],
            grid=(cores,),
            grid_names=("core",),
            num_threads=MULTIPLIERS + 1,
            thread_name="role",
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpreter,
        )(lines, pool, page_table, items, count[None])

    def _body(
        self, cores: int, lines: Ref, pool: Ref, page_table: Ref, items: Ref, count: Ref, out: Ref, shared: _Shared
    ) -> None:
        def load() -> None:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
            self._load(_Share(cores, lines.shape[0], items, count), pool, page_table, shared)

        def multiply() -> None:
            plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
            self._multiply(_Share(cores, lines.shape[0], items, count), lines, out, shared)

        lax.cond(lax.axis_index("role") == MULTIPLIERS, load, multiply)

    def _load(self, share: _Share, pool: Ref, page_table: Ref, shared: _Shared) -> None:
        blocks = self.blocks

        def one_item(round: jax.Array, sent: jax.Array) -> jax.Array:
            _, head, item = share.job(round)

            @pl.loop(0, item.blocks)
            def one_block(step: jax.Array) -> None:
                stage, pages = lax.rem(sent + step, self.stages), blocks.pages(page_table, item, step)

                def fetch(ring: _Ring, which: int, arrived: Ref) -> None:
                    pl.when(sent + step >= self.stages)(lambda: plgpu.barrier_wait(ring.free.at[stage]))
                    copy = partial(plgpu.copy_gmem_to_smem, barrier=arrived)
                    blocks.fetch(pool, pages, (head, which), ring.blocks.at[stage], copy)

                def fetch_and_wipe() -> None:
                    fetch(shared.values, VALUES, shared.tail_arrived)
                    plgpu.barrier_wait(shared.tail_arrived)
                    blocks.zero_stray_values(shared.values.blocks.at[stage], item, step)
                    plgpu.commit_smem()  # wgmma would not see the stores without this fence.
                    for _ in range(blocks.copies):
                        plgpu.barrier_arrive(shared.values.full.at[stage])

                fetch(shared.keys, KEYS, shared.keys.full.at[stage])
                whole = partial(fetch, shared.values, VALUES, shared.values.full.at[stage])
                lax.cond(blocks.has_stray_values(item, step), fetch_and_wipe, whole)

            return sent + item.blocks

        sent = lax.fori_loop(0, share.rounds, one_item, jnp.int32(0))
        for stage in range(self.stages):  # A barrier must not end with a phase that nobody has waited for.
            for ring in (shared.keys, shared.values):
                pl.when(stage < sent)(partial(plgpu.barrier_wait, ring.free.at[stage]))

    def _multiply(self, share: _Share, lines: Ref, out: Ref, shared: _Shared) -> None:
        blocks, layout, dtype, role = self.blocks, plgpu.Layout.WGMMA, lines.dtype, lax.axis_index("role")
        queries, results, keys, values = shared.queries.at[role], shared.results.at[role], shared.keys, shared.values
        take_turn = partial(plgpu.barrier_wait, shared.turn.at[role])
        pass_turn = partial(plgpu.barrier_arrive, shared.turn.at[1 - role])

        def fetch_queries(round: jax.Array | int) -> None:
            @pl.when(round < share.rounds)
            def _() -> None:
                _, head, item = share.job(round)
                first = lax.div(item.line + role * LINES, ALIGNMENT) * ALIGNMENT  # So that Mosaic sees it is aligned.
                plgpu.copy_gmem_to_smem(lines.at[head, pl.ds(first, LINES)], queries, shared.queries_arrived.at[role])

        def one_item(round: jax.Array, taken: jax.Array) -> jax.Array:
            index, head, item = share.job(round)

            def one_block(step: jax.Array, state: Softmax) -> Softmax:
                stage = lax.rem(taken + step, self.stages)

                def score(into: Ref) -> jax.Array:
                    plgpu.wgmma(into, queries, keys.blocks.at[stage].transpose((1, 0)))
                    return into[...]

                plgpu.barrier_wait(keys.full.at[stage])
                scores = pl.run_scoped(score, plgpu.ACC((LINES, blocks.size), jnp.float32))
                plgpu.barrier_arrive(keys.free.at[stage])
                take_turn()
                scores = blocks.mask(scores, item.origin + role * LINES, item, step, layout)
                weights, state = blocks.weigh(scores, state)
                # Or the compiler would move some of the softmax past the end of the turn.
                weights, state = lax.optimization_barrier((weights.astype(dtype), state))
                pass_turn()
                plgpu.barrier_wait(values.full.at[stage])
                mix = pl.run_state(lambda into: plgpu.wgmma(into, weights, values.blocks.at[stage]))
                state = state._replace(mixed=mix(plgpu.ACC.init(state.mixed)))
                plgpu.barrier_arrive(values.free.at[stage])
                return state

            plgpu.barrier_wait(shared.queries_arrived.at[role])
            state = lax.fori_loop(0, item.blocks, one_block, blocks.empty(LINES, layout))
            fetch_queries(round + 1)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            results[...] = blocks.finish(state, dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(results, out.at[head, index, pl.ds(role * LINES, LINES)])
            return taken + item.blocks

        fetch_queries(0)
        pl.when(role == 1)(pass_turn)
        lax.fori_loop(0, share.rounds, one_item, jnp.int32(0))
        pl.when(role == 0)(take_turn)
        plgpu.wait_smem_to_gmem(0)
