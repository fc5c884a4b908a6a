"""The attention kernel for prefill on Hopper, with asynchronous matmuls (wgmma) and warp specialisation.

The kernel is persistent: one thread block stays on each SM and works through its share of the items. Its producer
warpgroup walks the page table and keeps TMA ahead, also from one item into the next. Two consumer warpgroups each hold
64 queries and share every block that arrives, which halves the traffic from L2. They ping-pong as in FlashAttention-3,
so that the softmax of one runs beside the matmuls of the other.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels.attention.paged import KEYS, VALUES, SoftmaxState
from jaxserve_kernels.attention.pallas.blocks import ContextBlocks, read_item
from jaxserve_kernels.attention.pallas.work import ALIGNMENT, WorkItem
from jaxserve_kernels.mosaic import Ref, swizzled

QUERIES_PER_CONSUMER = 64  # This is the height of a wgmma.
NUM_CONSUMERS = 2
TILE_SIZE = QUERIES_PER_CONSUMER * NUM_CONSUMERS

# Registers for each thread. One thread of each of the three warpgroups is launched with 504 in all.
_PRODUCER_REGISTERS = 56
_CONSUMER_REGISTERS = 224


class _StageBuffers(NamedTuple):
    """The stages of keys, or of values, with two barriers for each stage."""

    smem: Ref
    full: Ref
    free: Ref


class _SharedMemory(NamedTuple):
    queries: Ref
    queries_arrived: Ref
    outputs: Ref
    keys: _StageBuffers
    values: _StageBuffers
    stray_values_arrived: Ref  # The producer waits here for a block of values that it has to zero in part.
    softmax_lock: Ref  # A barrier for each consumer. Only one of them runs its softmax at a time.


class _JobSchedule:
    """The jobs of one thread block, one in each round. A job is one work item of one KV head.

    Jobs tend to get shorter, so in odd rounds the thread blocks take them in reverse order, which evens out their work.
    """

    def __init__(self, cores: int, kv_heads: int, items: Ref, num_items: Ref) -> None:
        self._cores = cores
        self._kv_heads = kv_heads
        self._items = items
        num_jobs = num_items[0] * kv_heads
        full_rounds = lax.div(num_jobs, cores)
        has_last_job = self._job_index(full_rounds) < num_jobs
        self.num_rounds = full_rounds + has_last_job.astype(jnp.int32)

    def job(self, round_index: jax.Array | int) -> tuple[jax.Array, jax.Array, WorkItem]:
        """Returns the item's index, the KV head, and the item."""
        job_index = self._job_index(round_index)
        item_index = lax.div(job_index, self._kv_heads)
        kv_head = lax.rem(job_index, self._kv_heads)
        return item_index, kv_head, read_item(self._items, item_index)

    def _job_index(self, round_index: jax.Array | int) -> jax.Array:
        core = lax.axis_index("core")
        return round_index * self._cores + jnp.where(round_index & 1 == 0, core, self._cores - 1 - core)


@dataclass(frozen=True)
class WgmmaKernel:
    blocks: ContextBlocks
    stages: int
    cores: int
    interpreter: Any = None

    def __call__(
        self, queries: jax.Array, pool: jax.Array, page_table: jax.Array, items: jax.Array, num_items: jax.Array
    ) -> jax.Array:
        """Returns the items' outputs: [kv_heads, items, TILE_SIZE, dim]."""
        blocks = self.blocks
        dtype = queries.dtype
        kv_heads = len(queries)
        stage_buffers = _StageBuffers(
            smem=swizzled((self.stages, blocks.size, blocks.dim), dtype),
            full=plgpu.Barrier(num_arrivals=blocks.num_copies, num_barriers=self.stages),
            free=plgpu.Barrier(num_arrivals=NUM_CONSUMERS, num_barriers=self.stages),
        )
        shared = _SharedMemory(
            queries=swizzled((NUM_CONSUMERS, QUERIES_PER_CONSUMER, blocks.dim), dtype),
            queries_arrived=plgpu.Barrier(num_barriers=NUM_CONSUMERS),
            outputs=swizzled((NUM_CONSUMERS, QUERIES_PER_CONSUMER, blocks.dim), dtype),
            keys=stage_buffers,
            values=stage_buffers,
            stray_values_arrived=plgpu.Barrier(num_arrivals=blocks.num_copies),
            softmax_lock=plgpu.Barrier(num_barriers=NUM_CONSUMERS),
        )
        cores = min(self.cores, kv_heads * len(items))
        kernel = plgpu.kernel(
            partial(self._body, cores),
            out_type=jax.ShapeDtypeStruct((kv_heads, len(items), TILE_SIZE, blocks.dim), dtype),
            scratch_types=[shared],
            grid=(cores,),
            grid_names=("core",),
            num_threads=NUM_CONSUMERS + 1,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpreter,
        )
        return kernel(queries, pool, page_table, items, num_items[None])

    def _body(
        self,
        cores: int,
        queries: Ref,
        pool: Ref,
        page_table: Ref,
        items: Ref,
        num_items: Ref,
        outputs: Ref,
        shared: _SharedMemory,
    ) -> None:
        kv_heads = queries.shape[0]

        def producer() -> None:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            self._produce(_JobSchedule(cores, kv_heads, items, num_items), pool, page_table, shared)

        def consumer() -> None:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            self._consume(_JobSchedule(cores, kv_heads, items, num_items), queries, outputs, shared)

        lax.cond(lax.axis_index("warpgroup") == NUM_CONSUMERS, producer, consumer)

    def _produce(self, schedule: _JobSchedule, pool: Ref, page_table: Ref, shared: _SharedMemory) -> None:
        blocks = self.blocks

        def fetch_item(round_index: jax.Array, num_fetched: jax.Array) -> jax.Array:
            _, kv_head, item = schedule.job(round_index)

            @pl.loop(0, item.num_blocks)
            def fetch_block(step: jax.Array) -> None:
                stage = lax.rem(num_fetched + step, self.stages)
                page_slices = blocks.page_slices(page_table, item, step)

                def fetch(buffers: _StageBuffers, keys_or_values: int, barrier: Ref) -> None:
                    @pl.when(num_fetched + step >= self.stages)
                    def _() -> None:
                        plgpu.barrier_wait(buffers.free.at[stage])

                    copy = partial(plgpu.copy_gmem_to_smem, barrier=barrier)
                    blocks.fetch(pool, page_slices, kv_head, keys_or_values, buffers.smem.at[stage], copy)

                def fetch_values_and_zero_strays() -> None:
                    fetch(shared.values, VALUES, shared.stray_values_arrived)
                    plgpu.barrier_wait(shared.stray_values_arrived)
                    blocks.zero_stray_values(shared.values.smem.at[stage], item, step)
                    plgpu.commit_smem()  # wgmma would not see the stores without this fence.
                    for _ in range(blocks.num_copies):
                        plgpu.barrier_arrive(shared.values.full.at[stage])

                fetch(shared.keys, KEYS, shared.keys.full.at[stage])
                fetch_values = partial(fetch, shared.values, VALUES, shared.values.full.at[stage])
                lax.cond(blocks.has_stray_values(item, step), fetch_values_and_zero_strays, fetch_values)

            return num_fetched + item.num_blocks

        num_fetched = lax.fori_loop(0, schedule.num_rounds, fetch_item, jnp.int32(0))
        for stage in range(self.stages):  # A barrier must not end with a phase that nobody has waited for.
            for buffers in (shared.keys, shared.values):
                pl.when(stage < num_fetched)(partial(plgpu.barrier_wait, buffers.free.at[stage]))

    def _consume(self, schedule: _JobSchedule, queries: Ref, outputs: Ref, shared: _SharedMemory) -> None:
        blocks = self.blocks
        layout = plgpu.Layout.WGMMA
        dtype = queries.dtype
        keys = shared.keys
        values = shared.values
        consumer = lax.axis_index("warpgroup")
        queries_smem = shared.queries.at[consumer]
        output_smem = shared.outputs.at[consumer]
        acquire_softmax_lock = partial(plgpu.barrier_wait, shared.softmax_lock.at[consumer])
        pass_softmax_lock = partial(plgpu.barrier_arrive, shared.softmax_lock.at[1 - consumer])

        def fetch_queries(round_index: jax.Array | int) -> None:
            @pl.when(round_index < schedule.num_rounds)
            def _() -> None:
                _, kv_head, item = schedule.job(round_index)
                start = item.first_query + consumer * QUERIES_PER_CONSUMER
                start = lax.div(start, ALIGNMENT) * ALIGNMENT  # It is aligned already, but Mosaic has to see that.
                source = queries.at[kv_head, pl.ds(start, QUERIES_PER_CONSUMER)]
                plgpu.copy_gmem_to_smem(source, queries_smem, shared.queries_arrived.at[consumer])

        def attend_item(round_index: jax.Array, num_consumed: jax.Array) -> jax.Array:
            item_index, kv_head, item = schedule.job(round_index)

            def attend_block(step: jax.Array, state: SoftmaxState) -> SoftmaxState:
                stage = lax.rem(num_consumed + step, self.stages)

                def compute_scores(accumulator: Ref) -> jax.Array:
                    plgpu.wgmma(accumulator, queries_smem, keys.smem.at[stage].transpose((1, 0)))
                    return accumulator[...]

                plgpu.barrier_wait(keys.full.at[stage])
                scores = pl.run_scoped(compute_scores, plgpu.ACC((QUERIES_PER_CONSUMER, blocks.size), jnp.float32))
                plgpu.barrier_arrive(keys.free.at[stage])

                acquire_softmax_lock()
                sequence_index = item.sequence_index + consumer * QUERIES_PER_CONSUMER
                scores = blocks.mask(scores, sequence_index, item, step, layout)
                weights, state = blocks.update_softmax(scores, state)
                # Without this, the compiler would move some of the softmax to after the lock is passed on.
                weights, state = lax.optimization_barrier((weights.astype(dtype), state))
                pass_softmax_lock()

                plgpu.barrier_wait(values.full.at[stage])
                add_values = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values.smem.at[stage]))
                state = state._replace(weighted_values=add_values(plgpu.ACC.init(state.weighted_values)))
                plgpu.barrier_arrive(values.free.at[stage])
                return state

            plgpu.barrier_wait(shared.queries_arrived.at[consumer])
            state = blocks.initial_state(QUERIES_PER_CONSUMER, layout)
            state = lax.fori_loop(0, item.num_blocks, attend_block, state)
            fetch_queries(round_index + 1)

            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last item's output must have left the buffer.
            output_smem[...] = blocks.normalize(state, dtype)
            plgpu.commit_smem()
            consumer_queries = pl.ds(consumer * QUERIES_PER_CONSUMER, QUERIES_PER_CONSUMER)
            plgpu.copy_smem_to_gmem(output_smem, outputs.at[kv_head, item_index, consumer_queries])
            return num_consumed + item.num_blocks

        fetch_queries(0)
        pl.when(consumer == 1)(pass_softmax_lock)  # Consumer 0 goes first.
        lax.fori_loop(0, schedule.num_rounds, attend_item, jnp.int32(0))
        pl.when(consumer == 0)(acquire_softmax_lock)  # This waits for the barrier's last phase.
        plgpu.wait_smem_to_gmem(0)
