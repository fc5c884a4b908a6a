"""The attention kernel for prefill on Hopper, with asynchronous matmuls (wgmma) and warp specialisation.

The kernel is persistent: one thread block stays on each SM and works through its share of the items. Its producer
warpgroup walks the page table and keeps TMA ahead, also from one item into the next. Two consumer warpgroups each hold
64 queries and share every block that arrives, which halves the traffic from L2. They ping-pong as in FlashAttention-3,
so that the softmax of one runs beside the matmuls of the other.

wgmma reads 16-bit keys and values from shared memory. So with an fp8 pool, the producer unpacks each block for it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve_kernels import mosaic
from jaxserve_kernels.attention.paged import KEYS, VALUES, SoftmaxState
from jaxserve_kernels.attention.pallas import softmax
from jaxserve_kernels.attention.pallas.blocks import ContextBlocks, PagedContext
from jaxserve_kernels.attention.pallas.work import ALIGNMENT, WorkItem
from jaxserve_kernels.mosaic import Ref, swizzled

QUERIES_PER_CONSUMER = 64  # This is the height of a wgmma.
NUM_CONSUMERS = 2
TILE_SIZE = QUERIES_PER_CONSUMER * NUM_CONSUMERS
MAX_DIM = 256  # With larger heads, a consumer's sums would not fit in its registers.
_MAX_BUFFERED_DIM = 128  # With larger heads, shared memory has no room for the outputs.

# Registers for each thread. One thread of each of the three warpgroups is launched with 504 in all.
_PRODUCER_REGISTERS = 56
_CONSUMER_REGISTERS = 224

_TOKENS_UNPACKED_AT_ONCE = 64
_WORDS_UNPACKED_AT_ONCE = 64  # Of each token.


class _StageBuffers(NamedTuple):
    """The stages of keys, or of values, with two barriers for each stage."""

    smem: Ref
    full: Ref
    free: Ref
    packed: Ref  # With an fp8 pool, one block as it arrives.
    arrived: Ref  # The producer waits here for a block that it has to unpack, or to zero in part.


class _SharedMemory(NamedTuple):
    queries: Ref
    queries_arrived: Ref
    outputs: Ref  # Without it, they go straight from registers to global memory.
    keys: _StageBuffers
    values: _StageBuffers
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

    def job(self, round_index: jax.Array | int) -> tuple[jax.Array, WorkItem]:
        """Returns the KV head and the item."""
        job_index = self._job_index(round_index)
        item_index = lax.div(job_index, self._kv_heads)
        kv_head = lax.rem(job_index, self._kv_heads)
        return kv_head, mosaic.read_fields(WorkItem, self._items, item_index)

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
        self, queries: jax.Array, context: PagedContext, items: jax.Array, num_items: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the outputs, [kv_heads, items * TILE_SIZE, dim], and log2 of each query's sum of weights."""
        blocks = self.blocks
        kv_heads, _, dim = queries.shape
        dtype = queries.dtype
        is_fp8 = blocks.shape.fp8
        width = mosaic.swizzle_width(2 * dim)
        packed = swizzled((blocks.size, dim // 2), context.pool.dtype, mosaic.swizzle_width(dim))
        tiles = swizzled((NUM_CONSUMERS, QUERIES_PER_CONSUMER, dim), dtype, width)
        stage_buffers = _StageBuffers(
            smem=swizzled((self.stages, blocks.size, dim), dtype, width),
            full=plgpu.Barrier(num_arrivals=1 if is_fp8 else blocks.num_copies, num_barriers=self.stages),
            free=plgpu.Barrier(num_arrivals=NUM_CONSUMERS, num_barriers=self.stages),
            packed=packed if is_fp8 else None,
            arrived=plgpu.Barrier(num_arrivals=blocks.num_copies),
        )
        shared = _SharedMemory(
            queries=tiles,
            queries_arrived=plgpu.Barrier(num_barriers=NUM_CONSUMERS),
            outputs=tiles if dim <= _MAX_BUFFERED_DIM else None,
            keys=stage_buffers,
            values=stage_buffers,
            softmax_lock=plgpu.Barrier(num_barriers=NUM_CONSUMERS),
        )
        cores = min(self.cores, kv_heads * len(items))
        results_shape = kv_heads, len(items) * TILE_SIZE
        kernel = plgpu.kernel(
            partial(self._body, cores),
            out_type=(
                jax.ShapeDtypeStruct((*results_shape, dim), dtype),
                jax.ShapeDtypeStruct(results_shape, jnp.float32),
            ),
            scratch_types=[shared],
            grid=(cores,),
            grid_names=("core",),
            num_threads=NUM_CONSUMERS + 1,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=self.interpreter,
        )
        return kernel(queries, context, items, num_items[None])

    def _body(
        self,
        cores: int,
        queries: Ref,
        context: PagedContext,
        items: Ref,
        num_items: Ref,
        outputs: Ref,
        log_weight_sums: Ref,
        shared: _SharedMemory,
    ) -> None:
        kv_heads = queries.shape[0]

        def producer() -> None:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            self._produce(_JobSchedule(cores, kv_heads, items, num_items), context, shared)

        def consumer() -> None:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            schedule = _JobSchedule(cores, kv_heads, items, num_items)
            self._consume(schedule, queries, context, outputs, log_weight_sums, shared)

        lax.cond(lax.axis_index("warpgroup") == NUM_CONSUMERS, producer, consumer)

    def _produce(self, schedule: _JobSchedule, context: PagedContext, shared: _SharedMemory) -> None:
        fetch_blocks = self._fetch_and_unpack_blocks if self.blocks.shape.fp8 else self._fetch_blocks

        def fetch_item(round_index: jax.Array, num_fetched: jax.Array) -> jax.Array:
            kv_head, item = schedule.job(round_index)
            fetch_blocks(context, kv_head, item, num_fetched, shared)
            return num_fetched + item.num_blocks

        num_fetched = lax.fori_loop(0, schedule.num_rounds, fetch_item, jnp.int32(0))
        for stage in range(self.stages):  # A barrier must not end with a phase that nobody has waited for.
            for buffers in (shared.keys, shared.values):
                pl.when(stage < num_fetched)(partial(plgpu.barrier_wait, buffers.free.at[stage]))

    def _wait_until_free(self, buffers: _StageBuffers, num_fetched: jax.Array) -> None:
        """Waits until the consumers have read the stage that the block after these many will take."""
        stage = lax.rem(num_fetched, self.stages)
        pl.when(num_fetched >= self.stages)(partial(plgpu.barrier_wait, buffers.free.at[stage]))

    def _fetch_blocks(
        self, context: PagedContext, kv_head: jax.Array, item: WorkItem, num_fetched: jax.Array, shared: _SharedMemory
    ) -> None:
        blocks = self.blocks

        @pl.loop(0, item.num_blocks)
        def fetch_block(step: jax.Array) -> None:
            stage = lax.rem(num_fetched + step, self.stages)
            page_slices = blocks.page_slices(context.page_table, item, step)

            def fetch(buffers: _StageBuffers, keys_or_values: int, barrier: Ref) -> None:
                self._wait_until_free(buffers, num_fetched + step)
                copy = partial(plgpu.copy_gmem_to_smem, barrier=barrier)
                blocks.fetch(context.pool, page_slices, kv_head, keys_or_values, buffers.smem.at[stage], copy)

            def fetch_values_and_zero_strays() -> None:
                fetch(shared.values, VALUES, shared.values.arrived)
                plgpu.barrier_wait(shared.values.arrived)
                blocks.zero_stray_values(shared.values.smem.at[stage], item, step)
                plgpu.commit_smem()  # wgmma would not see the stores without this fence.
                for _ in range(blocks.num_copies):
                    plgpu.barrier_arrive(shared.values.full.at[stage])

            fetch(shared.keys, KEYS, shared.keys.full.at[stage])
            fetch_values = partial(fetch, shared.values, VALUES, shared.values.full.at[stage])
            lax.cond(blocks.has_stray_values(item, step), fetch_values_and_zero_strays, fetch_values)

    def _fetch_and_unpack_blocks(
        self, context: PagedContext, kv_head: jax.Array, item: WorkItem, num_fetched: jax.Array, shared: _SharedMemory
    ) -> None:
        """The next block's keys are on their way while this block's values are unpacked, and so on in turn."""
        blocks = self.blocks
        both = ((shared.keys, KEYS), (shared.values, VALUES))

        def fetch(buffers: _StageBuffers, keys_or_values: int, step: jax.Array | int) -> None:
            page_slices = blocks.page_slices(context.page_table, item, step)
            copy = partial(plgpu.copy_gmem_to_smem, barrier=buffers.arrived)
            blocks.fetch(context.pool, page_slices, kv_head, keys_or_values, buffers.packed, copy)

        for buffers, keys_or_values in both:
            fetch(buffers, keys_or_values, 0)

        @pl.loop(0, item.num_blocks)
        def unpack_block(step: jax.Array) -> None:
            stage = lax.rem(num_fetched + step, self.stages)
            for buffers, keys_or_values in both:
                self._wait_until_free(buffers, num_fetched + step)
                plgpu.barrier_wait(buffers.arrived)
                self._unpack(buffers.packed, buffers.smem.at[stage])
                # This fence shows the stores to wgmma, and keeps the next copy from overtaking the loads.
                plgpu.commit_smem()
                plgpu.barrier_arrive(buffers.full.at[stage])
                pl.when(step + 1 < item.num_blocks)(partial(fetch, buffers, keys_or_values, step + 1))

    def _unpack(self, packed: Ref, destination: Ref) -> None:
        layout = plgpu.Layout.WGMMA
        half = packed.shape[1]
        width = min(half, _WORDS_UNPACKED_AT_ONCE)

        @pl.loop(0, self.blocks.size // _TOKENS_UNPACKED_AT_ONCE)
        def _(part: jax.Array) -> None:
            tokens = pl.ds(part * _TOKENS_UNPACKED_AT_ONCE, _TOKENS_UNPACKED_AT_ONCE)
            for start in range(0, half, width):
                words = plgpu.load(packed.at[tokens, pl.ds(start, width)], layout=layout)
                halves = self.blocks.unpack_halves(words, layout, interpreted=bool(self.interpreter))
                if width == half:
                    destination[tokens] = lax.concatenate(halves, 1)
                    continue
                destination[tokens, pl.ds(start, width)] = halves[0]
                destination[tokens, pl.ds(half + start, width)] = halves[1]

    def _consume(
        self,
        schedule: _JobSchedule,
        queries: Ref,
        context: PagedContext,
        outputs: Ref,
        log_weight_sums: Ref,
        shared: _SharedMemory,
    ) -> None:
        blocks = self.blocks
        layout = plgpu.Layout.WGMMA
        dtype = queries.dtype
        keys = shared.keys
        values = shared.values
        consumer = lax.axis_index("warpgroup")
        queries_smem = shared.queries.at[consumer]
        acquire_softmax_lock = partial(plgpu.barrier_wait, shared.softmax_lock.at[consumer])
        pass_softmax_lock = partial(plgpu.barrier_arrive, shared.softmax_lock.at[1 - consumer])

        def fetch_queries(round_index: jax.Array | int) -> None:
            @pl.when(round_index < schedule.num_rounds)
            def _() -> None:
                kv_head, item = schedule.job(round_index)
                start = item.first_query + consumer * QUERIES_PER_CONSUMER
                start = lax.div(start, ALIGNMENT) * ALIGNMENT  # It is aligned already, but Mosaic has to see that.
                source = queries.at[kv_head, pl.ds(start, QUERIES_PER_CONSUMER)]
                plgpu.copy_gmem_to_smem(source, queries_smem, shared.queries_arrived.at[consumer])

        def store_output(output: jax.Array, destination: Ref) -> None:
            if shared.outputs is None:
                mosaic.store_small(destination, output)
                return
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last item's output must have left the buffer.
            shared.outputs[consumer] = output
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(shared.outputs.at[consumer], destination)

        def attend_item(round_index: jax.Array, num_consumed: jax.Array) -> jax.Array:
            kv_head, item = schedule.job(round_index)
            score_scale = blocks.score_scale(context)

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
                weights, state = softmax.update(state, scores, score_scale)
                # Without this, the compiler would move some of the softmax to after the lock is passed on.
                weights, state = lax.optimization_barrier((weights.astype(dtype), state))
                pass_softmax_lock()

                plgpu.barrier_wait(values.full.at[stage])
                add_values = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values.smem.at[stage]))
                state = state._replace(weighted_values=add_values(plgpu.ACC.init(state.weighted_values)))
                plgpu.barrier_arrive(values.free.at[stage])
                return state

            plgpu.barrier_wait(shared.queries_arrived.at[consumer])
            state = softmax.initial_state(QUERIES_PER_CONSUMER, blocks.shape.dim, layout)
            state = lax.fori_loop(0, item.num_blocks, attend_block, state)
            fetch_queries(round_index + 1)

            rows = pl.ds(item.result_tile * TILE_SIZE + consumer * QUERIES_PER_CONSUMER, QUERIES_PER_CONSUMER)
            store_output(softmax.normalize(state, dtype, blocks.value_scale(context)), outputs.at[kv_head, rows])
            mosaic.store_small(log_weight_sums.at[kv_head, rows], softmax.log_weight_sum(state))
            return num_consumed + item.num_blocks

        fetch_queries(0)
        pl.when(consumer == 1)(pass_softmax_lock)  # Consumer 0 goes first.
        lax.fori_loop(0, schedule.num_rounds, attend_item, jnp.int32(0))
        pl.when(consumer == 0)(acquire_softmax_lock)  # This waits for the barrier's last phase.
        plgpu.wait_smem_to_gmem(0)
