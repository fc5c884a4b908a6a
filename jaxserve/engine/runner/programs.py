"""The programs that the device runs: admit, install, recall, forward, sample and score.

They are lowered from shapes alone, so they can be compiled before the weights are read, or for GPUs that are absent.
`forward` is keyed by a bucket of tokens and `sample` by a bucket of draws; a buffer of hidden states joins them, so
the two counts add and never multiply. Each stage of a pipeline has its own, and only the last one samples.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered

from jaxserve.engine.runner import packing, sampler
from jaxserve.engine.runner.xla_options import with_loops
from jaxserve.engine.scheduler.step import LAST_SAMPLED, GrammarMasks, Step
from jaxserve.layers.decoder import POOL_AXES, Head, Llama
from jaxserve.layers.linear import Runtime
from jaxserve.models.matrices import head_matrix
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights import ADAPTER_FIELDS, list_weights
from jaxserve.planning.limits import Limits
from jaxserve_kernels.attention.paged import Rows, segment_ids, set_rows
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.padding import HeadSplit, even_spans
from jaxserve_sharding.stages import Stage


class Slots(NamedTuple):
    """What the device knows of each running request. One more slot than can run takes the writes of padding."""

    page_table: jax.Array  # [slots + 1, pages of the longest request]
    last_token: jax.Array  # [slots + 1]
    options: jax.Array  # [slots + 1, words]


class PenaltyState(NamedTuple):
    """For slots whose request adjusts its logits. Fields are [slots + 1, vocabulary], and split as the logits are."""

    history: jax.Array
    bias: jax.Array


class DeviceBuffers(NamedTuple):
    """What `forward` updates in place, apart from the slots."""

    pools: list[jax.Array]  # One for each layer.
    hidden: jax.Array | None  # [most tokens in a step, embed], in the last stage.


class Programs:
    def __init__(
        self,
        model: ModelConfig,
        stage: Stage,
        runtime: Runtime,
        limits: Limits,
        dtype: str,
        compiler_options: Mapping[str, Any],
    ) -> None:
        self.model, self.stage, self.runtime, self.limits, self.dtype = model, stage, runtime, limits, dtype
        self.compiler_options, self._whole = compiler_options, sharding(runtime.mesh)
        shaped, devices = self._shaped, runtime.mesh.size
        self.listed = list_weights(model, stage)
        kv_heads = HeadSplit.best(model.heads, model.kv_heads, devices).kv_heads
        pool_dtype = runtime.attention.pool_dtype(dtype)
        pool = shaped((limits.pages + 1, kv_heads * 2 * limits.page_size, model.head_dim), pool_dtype, *POOL_AXES)
        # A flat list: a call that walks a module's graph, or even a dict, costs milliseconds.
        self.weights = [shaped(weight.shape, weight.dtype or dtype, *weight.axes) for weight in self.listed.values()]
        self.adapted = [at for at, weight in enumerate(self.listed.values()) if weight.field in ADAPTER_FIELDS]
        of_head = ("norm", head_matrix(model, stage)[0]) if stage.last else ()
        self._head_places = {name: at for at, name in enumerate(self.listed) if name.partition(".")[0] in of_head}
        hidden = shaped((limits.token_buckets[-1], model.embed), dtype) if stage.last else None
        self.memory = DeviceBuffers([pool] * len(stage.layers), hidden)
        self.slots = Slots(
            page_table=shaped((limits.slots + 1, limits.table_width), "int32"),
            last_token=shaped((limits.slots + 1,), "int32"),
            options=shaped((limits.slots + 1, packing.OPTION_WORDS), "int32"),
        )
        self.vocabulary = even_spans(model.vocab, devices)[0].size * devices  # With its padding.
        table = limits.slots + 1, self.vocabulary
        recall = PenaltyState(shaped(table, "int32", None, "vocab"), shaped(table, "float32", None, "vocab"))
        self.recall = recall if stage.last else None

    def _shaped(self, shape: tuple[int, ...], dtype: str, *axes: str | None) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding(self.runtime.mesh, *axes))

    def head_weights(self, weights: list[Any]) -> list[Any]:
        return [weights[at] for at in self._head_places.values()]

    def carried(self, tokens: int, *, across: bool) -> Any:
        """The hidden states between two stages. Across hosts they are split, so that the network carries them once."""
        split = across and self.model.embed % self.runtime.mesh.size == 0
        return self._shaped((tokens, self.model.embed), self.dtype, None, "embed_in_transit" if split else "embed")

    def lower_largest(self) -> list[Lowered]:
        tokens, draws = self.limits.token_buckets[-1], self.limits.draw_buckets[-1]
        return [
            self.lower_forward(tokens),
            *((self.lower_sample(draws), self.lower_score()) if self.stage.last else ()),
        ]

    @property
    def state_bytes(self) -> int:
        """What each device holds between steps, besides the weights and the pools."""
        arrays = jax.tree.leaves((self.memory.hidden, self.slots, self.recall))
        return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)

    def lower_admit(self) -> Lowered:
        return self._lower(_admit, [self.slots, packing.pack_admissions([], self.limits)], updates=[0])

    def lower_install(self) -> Lowered:
        stacks, slots = [self.weights[at] for at in self.adapted], self.model.adapter_slots
        # They alternate: an A has its slots down its rows, and its B across its columns.
        pairs = zip(stacks, itertools.cycle([(slots, 1), (1, slots)]))
        one = [each.update(shape=(each.shape[0] // down, each.shape[1] // across)) for each, (down, across) in pairs]
        return self._lower(_install, [stacks, np.zeros((), np.int32), one], updates=[0])

    def lower_recall(self) -> Lowered:
        lines = tuple(self._shaped(table.shape[1:], table.dtype.name, "vocab") for table in self.recall or ())
        return self._lower(_recall, [self.recall, np.zeros((), np.int32), lines], updates=[0])

    def lower_forward(self, tokens: int) -> Lowered:
        stage, packed = self.stage, packing.pack_forward(Step(), tokens, self.limits)
        carried = None if stage.first else self.carried(tokens, across=stage.receives_across)
        answer = self._whole if stage.last else self.carried(tokens, across=stage.sends_across).sharding
        arguments = [self.weights, self.memory, self.slots, packed, carried]
        return self._lower(partial(self._forward, tokens), arguments, updates=[1, 2], answer=answer)

    def lower_sample(self, draws: int) -> Lowered:
        arguments = [
            self.head_weights(self.weights),
            self.memory.hidden,
            self.slots,
            self.recall,
            packing.pack_draws([], draws, self.limits),
            packing.pack_masks(GrammarMasks([], []), draws, self.vocabulary),
        ]
        return self._lower(self._sample, arguments, updates=[2, 3], answer=self._whole, loops=True)

    def lower_score(self) -> Lowered:
        arguments = [self.head_weights(self.weights), self.memory.hidden, packing.pack_probes([], self.limits)]
        return self._lower(self._score, arguments, updates=[], answer=self._whole, loops=True)

    def _lower(
        self,
        program: Callable[..., Any],
        arguments: list[Any],
        *,
        updates: list[int],
        answer: Sharding | None = None,
        loops: bool = False,
    ) -> Lowered:
        """A program returns the arguments that it updates in place, and then perhaps one more array, its answer."""
        results = [jax.tree.map(lambda array: array.sharding, arguments[index]) for index in updates]
        jitted = jax.jit(
            program,
            donate_argnums=updates,
            out_shardings=(*results, answer) if answer else tuple(results),
            compiler_options=with_loops(self.compiler_options) if loops else dict(self.compiler_options),
        )
        from_host = partial(jax.ShapeDtypeStruct, dtype=np.int32, sharding=self._whole)
        return jitted.lower(*(from_host(each.shape) if isinstance(each, np.ndarray) else each for each in arguments))

    def _module(self, weights: list[jax.Array]) -> Llama:
        return Llama(self.model, self.stage, dict(zip(self.listed, weights, strict=True)), self.runtime)

    def _head(self, weights: list[jax.Array]) -> Head:
        return Head(self.model, self.stage, dict(zip(self._head_places, weights, strict=True)), self.runtime)

    def _forward(
        self,
        size: int,
        weights: list[jax.Array],
        memory: DeviceBuffers,
        slots: Slots,
        packed: jax.Array,
        carried: jax.Array | None,
    ) -> tuple[DeviceBuffers, Slots, jax.Array]:
        """The answer is the hidden states for the next stage, or in the last stage whether they are all finite."""
        tokens, slot, counts, lengths, last_pages = packing.unpack_forward(packed, size)
        table = slots.page_table.at[slot, jnp.maximum(lengths - 1, 0) // self.limits.page_size].set(last_pages)
        row, _, real = segment_ids(counts, jnp.arange(size))
        # A row may follow its NOT_A_NUMBER for one step, before the host hears of it.
        tokens = jnp.where(tokens == LAST_SAMPLED, jnp.maximum(slots.last_token[slot[row]], 0), tokens)
        rows = Rows(jnp.pad(jnp.cumsum(counts), (1, 0)), lengths, slot, table)
        x = tokens if carried is None else lax.with_sharding_constraint(carried, self._whole)
        adapters = packing.unpack_options(slots.options)["adapter"][slot[row]] if self.adapted else None
        hidden, pools = self._module(weights)(x, memory.pools, rows, adapters)
        if memory.hidden is None:
            return DeviceBuffers(pools, None), slots._replace(page_table=table), hidden
        # A scatter, because XLA would make the update of a slice a copy outside the CUDA graph.
        memory = DeviceBuffers(pools, set_rows(memory.hidden, jnp.arange(size), hidden, real))
        return memory, slots._replace(page_table=table), jnp.isfinite(hidden).all()

    def _sample(
        self,
        weights: list[jax.Array],
        hidden: jax.Array,
        slots: Slots,
        recall: PenaltyState,
        packed: jax.Array,
        banned: jax.Array,
    ) -> tuple[Slots, PenaltyState, jax.Array]:
        slot, places, positions, drafts = packing.unpack_columns(packed)
        options = sampler.Options(**packing.unpack_options(slots.options[slot]))
        taken = jnp.where(slot[:, None] < self.limits.slots, hidden[places], 0)
        logits, width = self._head(weights)(taken), self.limits.max_logprobs

        def adjust() -> jax.Array:
            history = recall.history[slot]
            history = sampler.with_drafts(history, slot, drafts) if self.limits.drafts else history
            return sampler.adjust(logits, history, recall.bias[slot], options, positions)

        def split(array: jax.Array) -> jax.Array:
            """Left to itself, jax 0.11 gathers the result of a condition."""
            return lax.with_sharding_constraint(array, sharding(self.runtime.mesh, None, "vocab"))

        def mask(adjusted: jax.Array) -> jax.Array:
            return jnp.where(split(packing.unpack_masks(banned, self.vocabulary)), -jnp.inf, adjusted)

        # One condition for both, since a branch that does nothing still copies the logits.
        branches = [lambda: logits, lambda: mask(logits), lambda: mask(adjust())]
        adjusted = split(lax.switch(jnp.where(options.adjusts.any(), 2, options.guided.any()), branches))
        tokens = sampler.sample(adjusted, options, positions)
        scores = lax.cond(
            options.logprobs.any(),
            lambda: sampler.score(logits, tokens, options.logprobs.max() - 1, width),
            lambda: jnp.zeros((len(tokens), 2 + 2 * width), jnp.int32),
        )
        # After drafts the next token comes from the host, so it does not matter which of a slot's draws is kept here.
        slots = slots._replace(last_token=slots.last_token.at[slot].set(tokens))
        counts = sampler.confirmed(tokens, slot, drafts) if self.limits.drafts else 1
        recall = recall._replace(history=recall.history.at[slot, tokens].add(counts * packing.ONCE_IN_OUTPUT))
        return slots, recall, jnp.column_stack([tokens, scores])

    def _score(self, weights: list[jax.Array], hidden: jax.Array, packed: jax.Array) -> tuple[jax.Array]:
        places, tokens, counts = packing.unpack_columns(packed)
        logits = self._head(weights)(hidden[places])
        return (jnp.column_stack([tokens, sampler.score(logits, tokens, counts.max(), self.limits.max_logprobs)]),)


def _admit(slots: Slots, packed: jax.Array) -> tuple[Slots]:
    slot, options, pages = packing.unpack_admissions(packed)
    return (
        slots._replace(page_table=slots.page_table.at[slot].set(pages), options=slots.options.at[slot].set(options)),
    )


def _install(stacks: list[jax.Array], slot: jax.Array, factors: list[jax.Array]) -> tuple[list[jax.Array]]:
    updated = []
    for index, (stack, factor) in enumerate(zip(stacks, factors, strict=True)):
        updated.append(lax.dynamic_update_slice_in_dim(stack, factor, (slot - 1) * factor.shape[index % 2], index % 2))
    return (updated,)


def _recall(recall: PenaltyState, slot: jax.Array, lines: tuple[jax.Array, jax.Array]) -> tuple[PenaltyState]:
    return (PenaltyState(*(table.at[slot].set(line) for table, line in zip(recall, lines, strict=True))),)


def temp_bytes(largest: Iterable[Compiled]) -> int:
    """By the compiler's own count. Two forward passes may be in flight, but they run in turn and share theirs."""
    analyses = [program.memory_analysis() for program in largest]
    return sum(analysis.temp_size_in_bytes for analysis in analyses if analysis)
