"""The three programs that the device runs: admit, forward and sample.

They are lowered from shapes alone, so they can be compiled before the weights are read, or for GPUs that are absent.
`forward` is keyed by a bucket of tokens and `sample` by a bucket of draws; a buffer of hidden states joins them, so
the two counts add and never multiply.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Lowered

from jaxserve.architecture import Architecture
from jaxserve.engine import batch, sampler
from jaxserve.engine.batch import Limits
from jaxserve.models.llama import POOL_AXES, Llama, Runtime
from jaxserve.models.weights import list_weights
from jaxserve_kernels.attention.paged import Rows, deal
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.padding import HeadSplit


class Slots(NamedTuple):
    """What the device knows of each running request. One more slot than can run takes the writes of padding."""

    page_table: jax.Array  # [slots + 1, pages of the longest request]
    last_token: jax.Array  # [slots + 1]
    sampling: jax.Array  # [slots + 1, words]


class Memory(NamedTuple):
    """What `forward` updates in place, apart from the slots."""

    pools: list[jax.Array]  # For each layer, [pages + 1, kv_heads, 2, page_size, dim].
    hidden: jax.Array  # [most tokens in a step, embed]


class Programs:
    def __init__(self, model: Architecture, runtime: Runtime, limits: Limits, dtype: str) -> None:
        self.model, self.runtime, self.limits = model, runtime, limits
        self._whole = sharding(runtime.mesh)

        def shaped(shape: tuple[int, ...], dtype: str, *axes: str | None) -> Any:
            return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding(runtime.mesh, *axes))

        listed = list_weights(model, runtime.mesh.size)
        kv_heads = HeadSplit.best(model.heads, model.kv_heads, runtime.mesh.size).kv_heads
        pool_dtype = runtime.attention.pool_dtype(dtype)
        pool = shaped((limits.pages + 1, kv_heads, 2, limits.page_size, model.head_dim), pool_dtype, *POOL_AXES)
        self._names = list(listed)
        # A flat list: a call that walks a module's graph, or even a dict, costs milliseconds.
        self.weights = [shaped(weight.shape, dtype, *weight.axes) for weight in listed.values()]
        self.memory = Memory([pool] * len(model.windows), shaped((limits.token_buckets[-1], model.embed), dtype))
        self.slots = Slots(
            page_table=shaped((limits.slots + 1, limits.table_width), "int32"),
            last_token=shaped((limits.slots + 1,), "int32"),
            sampling=shaped((limits.slots + 1, batch.SAMPLING_WORDS), "int32"),
        )

    @property
    def state_bytes(self) -> int:
        """What each device holds between steps, besides the weights and the pools."""
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in (self.memory.hidden, *self.slots))

    def lower_admit(self) -> Lowered:
        packed = batch.pack_admissions([], self.limits)
        return self._lower(_admit, (self.slots,), packed, donate=(0,), results=self._whole)

    def lower_forward(self, tokens: int) -> Lowered:
        packed = batch.pack_forward(batch.Step(), tokens, self.limits)
        results = jax.tree.map(lambda array: array.sharding, self.memory), self._whole, self._whole
        arguments = self.weights, self.memory, self.slots
        return self._lower(partial(self._forward, tokens), arguments, packed, donate=(1, 2), results=results)

    def lower_sample(self, draws: int) -> Lowered:
        packed = batch.pack_draws([], draws, self.limits)
        arguments = self.weights, self.memory.hidden, self.slots
        return self._lower(self._sample, arguments, packed, donate=(2,), results=self._whole)

    def _lower(
        self, program: Callable[..., Any], arguments: Any, packed: np.ndarray, *, donate: tuple[int, ...], results: Any
    ) -> Lowered:
        shape = jax.ShapeDtypeStruct(packed.shape, packed.dtype, sharding=self._whole)
        # A GPU that the KV pool fills looks short of memory to XLA, which would recompute values to save some.
        options = {"xla_disable_hlo_passes": "rematerialization"} if self.limits.gpu else None
        jitted = jax.jit(program, donate_argnums=donate, out_shardings=results, compiler_options=options)
        return jitted.lower(*arguments, shape)

    def _module(self, weights: list[jax.Array]) -> Llama:
        return Llama(self.model, dict(zip(self._names, weights, strict=True)), self.runtime)

    def _forward(
        self, size: int, weights: list[jax.Array], memory: Memory, slots: Slots, packed: jax.Array
    ) -> tuple[Memory, Slots, jax.Array]:
        """The last result is only there to be waited on: the others are donated to the next step."""
        tokens, slot, counts, lengths, last_pages = batch.unpack_forward(packed, size)
        table = slots.page_table.at[slot, jnp.maximum(lengths - 1, 0) // self.limits.page_size].set(last_pages)
        row, _, _ = deal(counts, jnp.arange(size))
        # A row may follow its NOT_A_NUMBER for one step, before the host hears of it.
        tokens = jnp.where(tokens == batch.LAST_SAMPLED, jnp.maximum(slots.last_token[slot[row]], 0), tokens)
        rows = Rows(jnp.pad(jnp.cumsum(counts), (1, 0)), lengths, slot, table)
        hidden, pools = self._module(weights)(tokens, memory.pools, rows)
        memory = Memory(pools, lax.dynamic_update_slice(memory.hidden, hidden, (0, 0)))
        return memory, slots._replace(page_table=table), hidden[0, 0]

    def _sample(
        self, weights: list[jax.Array], hidden: jax.Array, slots: Slots, packed: jax.Array
    ) -> tuple[Slots, jax.Array]:
        slot, places, positions = batch.unpack_draws(packed)
        options = sampler.Options(*batch.unpack_sampling(slots.sampling[slot]))
        tokens = sampler.sample(self._module(weights).logits(hidden[places]), options, positions)
        return slots._replace(last_token=slots.last_token.at[slot].set(tokens)), tokens


def _admit(slots: Slots, packed: jax.Array) -> Slots:
    slot, sampling, pages = batch.unpack_admissions(packed)
    return slots._replace(
        page_table=slots.page_table.at[slot].set(pages), sampling=slots.sampling.at[slot].set(sampling)
    )
