"""The XLA programs that one pipeline stage runs. A step is `forward` and then, in the last stage, `sample` or `pool`.

They are lowered from shapes alone, so they can be compiled before the weights are read, or for GPUs that are absent.
`forward` is compiled for each bucket of tokens and `sample` for each bucket of rows. A buffer of hidden states joins
them, so the two numbers of buckets add and never multiply.

The layers are imported only to trace a program. They need Flax, which a warm start need not wait for.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Compiled, Lowered

from jaxserve.engine.kv_cache.recurrent import LAST_ACCEPTED
from jaxserve.engine.runner import lowering, packing, sampler
from jaxserve.engine.runner.copy_programs import CopyPrograms
from jaxserve.engine.runner.draft_programs import DraftPrograms
from jaxserve.engine.runner.lowering import ProgramName
from jaxserve.engine.runner.state import DeviceBuffers, PenaltyState, SlotState, StageState
from jaxserve.engine.scheduler.step import NO_DRAFT, ON_DEVICE, REJECTED, GrammarMasks, Step
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import LORA_SLOT_AXES
from jaxserve.planning.limits import Limits
from jaxserve_kernels.attention.paged import RaggedBatch, segment_ids, set_rows, take
from jaxserve_kernels.delta_net.interface import Segments
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.stages import Stage


class Programs:
    def __init__(
        self,
        model: ModelConfig,
        stage: Stage,
        runtime: Runtime,
        limits: Limits,
        dtype: str,
        compiler_options: Mapping[str, Any],
        draft_runtime: Runtime | None = None,
    ) -> None:
        """`draft_runtime` has the kernels of the model's drafter, which the last stage runs."""
        self.model = model
        self.stage = stage
        self.runtime = runtime
        self.limits = limits
        self.dtype = dtype
        self.vocab_size = model.padded_vocab_size(runtime.mesh.size)
        self.compiler_options = compiler_options
        self.output_kind = "pool" if limits.pooling else "sample"  # The program that follows the last `forward`.
        self.samples = stage.last and not limits.pooling
        self._replicated = sharding(runtime.mesh)
        self._shaped = partial(lowering.shaped, runtime.mesh)
        self._lower = partial(lowering.lower, mesh=runtime.mesh, compiler_options=compiler_options)
        self.draft = None
        if draft_runtime and stage.last:
            self.draft = DraftPrograms(model, draft_runtime, limits, dtype, compiler_options)

        self.weights = model.weights(stage)
        self._weight_shapes = lowering.describe_weights(self.weights, runtime.mesh, dtype)
        self.lora_indices = []
        self._head_indices = {}
        for index, (name, weight) in enumerate(self.weights.items()):
            if weight.is_lora:
                self.lora_indices.append(index)
            if stage.last and name.partition(".")[0] in ("final_norm", model.head_name(stage)):
                self._head_indices[name] = index
        self.state_shapes = self._describe_state()
        self.has_eagle_head = bool(self.draft and self.draft.model.spec.eagle)
        self.copies = None
        if limits.pages_per_copy:
            eagle = self.state_shapes.draft if self.has_eagle_head else None
            self.copies = CopyPrograms(self.state_shapes.buffers, eagle, runtime.mesh, limits, compiler_options)

    def head_weights(self, weights: list[Any]) -> list[Any]:
        return [weights[index] for index in self._head_indices.values()]

    def passed_on(self, num_tokens: int) -> Any:
        """Describes what this stage gives the next: each token's hidden state, and then its features so far."""
        return self._between_stages(num_tokens, self.stage.layers.stop, across_hosts=self.stage.sends_across)

    def received(self, num_tokens: int) -> Any:
        return self._between_stages(num_tokens, self.stage.layers.start, across_hosts=self.stage.receives_across)

    @property
    def state_bytes(self) -> int:
        """What each device holds between steps, besides the weights, the KV cache and the model's recurrent states."""
        buffers, slots, penalties, draft = self.state_shapes
        arrays = jax.tree.leaves((buffers.hidden, buffers.features, slots, penalties, draft and draft.states))
        return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)

    def names(self) -> list[ProgramName]:
        """Lists all of this stage's programs, those that take longest to compile first."""
        names = [ProgramName("forward", size) for size in reversed(self.limits.token_buckets)]
        if self.draft:
            names += self.draft.names()
        if self.stage.last:
            names += [ProgramName(self.output_kind, size) for size in self.limits.sample_buckets]
        if self.samples:
            names += [ProgramName("prompt_logprobs"), ProgramName("set_penalties")]
        if self.lora_indices:
            names.append(ProgramName("load_lora"))
        if self.copies:
            names += self.copies.lowerings
        return [*names, ProgramName("add_requests")]

    def largest_names(self) -> list[ProgramName]:
        """Lists the programs that need the most memory."""
        names = [ProgramName("forward", self.limits.token_buckets[-1])]
        if self.stage.last:
            names.append(ProgramName(self.output_kind, self.limits.sample_buckets[-1]))
        if self.samples:
            names.append(ProgramName("prompt_logprobs"))
        if self.draft:
            names += [ProgramName("fill", self.limits.fill_buckets[-1])]
            names += [ProgramName("draft", self.limits.draft_buckets[-1])]
        if self.copies:
            names += self.copies.lowerings
        return names

    def lower(self, name: ProgramName) -> Lowered:
        if self.copies and name in self.copies.lowerings:
            return self.copies.lowerings[name]()
        lowerings: dict[str, Callable[[], Lowered]] = {
            "forward": partial(self.lower_forward, name.bucket),
            "sample": partial(self.lower_sample, name.bucket),
            "pool": partial(self.lower_pool, name.bucket),
            "prompt_logprobs": self.lower_prompt_logprobs,
            "set_penalties": self.lower_set_penalties,
            "load_lora": self.lower_load_lora,
            "add_requests": self.lower_add_requests,
        }
        if self.draft:
            inputs = self.state_shapes.slots, self.state_shapes.buffers.features, name.bucket
            lowerings["fill"] = partial(self.draft.lower_fill, *inputs)
            lowerings["draft"] = partial(self.draft.lower_draft, *inputs)
        return lowerings[name.kind]()

    def lower_forward(self, num_tokens: int) -> Lowered:
        hidden_in = None if self.stage.first else self.received(num_tokens)
        result = self._replicated if self.stage.last else self.passed_on(num_tokens).sharding
        packed = packing.pack_forward(Step(), num_tokens, self.limits)
        arguments = [self._weight_shapes, self.state_shapes.buffers, self.state_shapes.slots, packed, hidden_in]
        forward = partial(self._forward, num_tokens)
        has_loops = bool(self.state_shapes.buffers.states)  # XLA's delta-net loops over chunks and drafts.
        return self._lower(forward, arguments, updated=[1, 2], result=result, has_loops=has_loops)

    def lower_sample(self, num_rows: int) -> Lowered:
        buffers, slots, penalties, _ = self.state_shapes
        rows = packing.pack_sample_rows([], num_rows, self.limits)
        banned = packing.pack_grammar_masks(GrammarMasks([], []), num_rows, self.vocab_size)
        arguments = [self.head_weights(self._weight_shapes), buffers.hidden, slots, penalties, rows, banned]
        return self._lower(self._sample, arguments, updated=[2, 3], result=self._replicated, has_loops=True)

    def lower_pool(self, num_rows: int) -> Lowered:
        rows = packing.pack_pool_rows([], num_rows, self.limits)
        arguments = [self.head_weights(self._weight_shapes), self.state_shapes.buffers.hidden, rows]
        return self._lower(partial(self._pool, num_rows), arguments, updated=[], result=self._replicated)

    def lower_prompt_logprobs(self) -> Lowered:
        rows = packing.pack_prompt_logprob_rows([], self.limits)
        arguments = [self.head_weights(self._weight_shapes), self.state_shapes.buffers.hidden, rows]
        return self._lower(self._prompt_logprobs, arguments, updated=[], result=self._replicated, has_loops=True)

    def lower_add_requests(self) -> Lowered:
        arguments = [self.state_shapes.slots, packing.pack_new_requests([], self.limits)]
        return self._lower(self._add_requests, arguments, updated=[0])

    def lower_set_penalties(self) -> Lowered:
        penalties = self.state_shapes.penalties
        assert penalties
        lines = tuple(self._shaped(table.shape[1:], table.dtype.name, "vocab") for table in penalties)
        return self._lower(_set_penalties, [penalties, np.zeros((), np.int32), lines], updated=[0])

    def lower_load_lora(self) -> Lowered:
        weights = list(self.weights.values())
        slot_axes = [LORA_SLOT_AXES[weights[index].field] for index in self.lora_indices]
        stacks = [self._weight_shapes[index] for index in self.lora_indices]
        factors = []
        for stack, axis in zip(stacks, slot_axes, strict=True):
            shape = list(stack.shape)
            shape[axis] //= self.model.weight_format.lora_slots
            factors.append(stack.update(shape=tuple(shape)))
        return self._lower(partial(_load_lora, slot_axes), [stacks, np.zeros((), np.int32), factors], updated=[0])

    def _forward(
        self,
        num_tokens: int,
        weights: list[jax.Array],
        buffers: DeviceBuffers,
        slots: SlotState,
        packed: jax.Array,
        hidden_in: jax.Array | None,
    ) -> tuple[DeviceBuffers, SlotState, jax.Array]:
        """The last result is what the next stage gets, or in the last stage whether all hidden states are finite."""
        from jaxserve.layers.decoder import Decoder

        inputs = packing.unpack_forward(packed, num_tokens, self.limits)
        group, slot, column, page = inputs.page_updates.T
        page_table = slots.page_table.at[self._table_lines(group, slot), column].set(page)
        slots = slots._replace(page_table=page_table)
        offsets = jnp.pad(jnp.cumsum(inputs.num_tokens), (1, 0))
        lengths = inputs.lengths
        if self.limits.max_drafts:
            slots = _shift_rows(slots, inputs, offsets)
            lengths += slots.shift[inputs.slots]
        rows = RaggedBatch(offsets, lengths, inputs.slots, page_table)

        row_of_token, offset_in_row, is_real = segment_ids(inputs.num_tokens, jnp.arange(num_tokens))
        slot_of_token = inputs.slots[row_of_token]
        features = {}
        if hidden_in is None:
            positions = (lengths - inputs.num_tokens)[row_of_token] + offset_in_row
            x = jnp.where(inputs.tokens == ON_DEVICE, slots.token_at(slot_of_token, positions), inputs.tokens)
        else:
            earlier_layers = self._feature_layers_before(self.stage.layers.start)
            hidden_in = lax.with_sharding_constraint(hidden_in, self._replicated)
            x, *earlier_features = jnp.split(hidden_in, 1 + len(earlier_layers), axis=1)
            features = dict(zip(earlier_layers, earlier_features, strict=True))
        lora_slots = None
        if self.lora_indices:
            lora_slots = packing.unpack_options(slots.options)["lora_slot"][slot_of_token]

        parameters = Parameters(self.weights, dict(zip(self.weights, weights, strict=True)))
        decoder = Decoder(self.model, self.stage, parameters, self.runtime, self.limits.cache)
        segments = Segments(offsets, *inputs.segments.T)
        if self.limits.max_drafts and self.limits.num_states:
            slots, segments = _follow_accepted_states(slots, segments, slot_of_token, offset_in_row)
        hidden, kv_cache, states, own_features = decoder(
            x, buffers.kv_cache, buffers.states, rows, segments, lora_slots
        )
        features |= own_features
        buffers = buffers._replace(kv_cache=kv_cache, states=states)
        if buffers.hidden is None:
            return buffers, slots, jnp.concatenate([hidden, *features.values()], axis=1)

        # These are scatters, because XLA would turn the update of a slice into a copy outside the CUDA graph.
        store = partial(set_rows, indices=jnp.arange(num_tokens), wanted=is_real)
        buffers = buffers._replace(hidden=store(buffers.hidden, rows=hidden))
        if buffers.features is not None:
            in_order = [features[layer] for layer in self.model.feature_layers]
            buffers = buffers._replace(features=store(buffers.features, rows=jnp.concatenate(in_order, axis=1)))
        return buffers, slots, jnp.isfinite(hidden).all()

    def _sample(
        self,
        weights: list[jax.Array],
        hidden: jax.Array,
        slots: SlotState,
        penalties: PenaltyState,
        packed: jax.Array,
        banned: jax.Array,
    ) -> tuple[SlotState, PenaltyState, jax.Array]:
        """The last result has a line for each row: its token, and then its logprobs."""
        slot, token_indices, positions, drafts = packing.unpack_columns(packed)
        if self.limits.max_drafts:
            positions += slots.shift[slot]
            drafts = jnp.where(drafts == ON_DEVICE, slots.token_at(slot, positions - 1), drafts)
        options = sampler.RowOptions(**packing.unpack_options(slots.options[slot]))
        is_real = slot[:, None] < self.limits.max_num_seqs
        logits = self._head(weights)(jnp.where(is_real, hidden[token_indices], 0))

        def split_by_vocab(array: jax.Array) -> jax.Array:
            """Without this, jax 0.11 gathers the result of a conditional."""
            return lax.with_sharding_constraint(array, sharding(self.runtime.mesh, None, "vocab"))

        def with_grammar(adjusted: jax.Array) -> jax.Array:
            is_banned = split_by_vocab(packing.unpack_grammar_masks(banned, self.vocab_size))
            return jnp.where(is_banned, -jnp.inf, adjusted)

        def with_penalties() -> jax.Array:
            history = penalties.history[slot]
            if self.limits.max_drafts:
                history = sampler.add_drafts_to_history(history, slot, drafts)
            return sampler.apply_penalties(logits, history, penalties.bias[slot], options, positions)

        def adjust() -> jax.Array:
            # Both share one conditional, since even a branch that does nothing copies the logits.
            branches = [lambda: logits, lambda: with_grammar(logits), lambda: with_grammar(with_penalties())]
            branch = jnp.where(options.adjusts_logits.any(), 2, options.has_grammar.any())
            return split_by_vocab(lax.switch(branch, branches))

        search = sampler.ThresholdSearch.on(self.limits.gpu, self.runtime.mesh.size)
        if self.limits.processed_logprobs:
            tokens, processed = sampler.sample_and_keep_logits(adjust(), options, positions, search)
            reported_logits = split_by_vocab(processed)
        else:
            is_plain_greedy = (options.temperature == 0) & (options.adjusts_logits == 0) & (options.has_grammar == 0)
            tokens = lax.cond(
                is_plain_greedy.all(),
                lambda: sampler.argmax_or_nan(logits),
                lambda: sampler.sample(adjust(), options, positions, search),
            )
            reported_logits = logits

        max_top = self.limits.max_logprobs
        num_top = options.logprobs.max() - 1
        logprobs = lax.cond(
            options.logprobs.any(),
            lambda: sampler.compute_logprobs(reported_logits, tokens, num_top, max_top, options.logprob_token_ids),
            lambda: jnp.zeros((len(tokens), 2 + 2 * max_top), jnp.int32),
        )
        slots = slots.with_tokens(slot, positions, tokens)
        counts = is_real[:, 0]
        if self.limits.max_drafts:
            counts &= sampler.accepted_rows(tokens, slot, drafts)
            slots = slots._replace(num_accepted=slots.num_accepted.at[slot].add(counts & (drafts != NO_DRAFT)))
        history = penalties.history.at[slot, tokens].add(counts * packing.ONCE_IN_OUTPUT)
        tokens = jnp.where(counts, tokens, REJECTED)
        return slots, penalties._replace(history=history), jnp.column_stack([tokens, logprobs])

    def _prompt_logprobs(self, weights: list[jax.Array], hidden: jax.Array, packed: jax.Array) -> tuple[jax.Array]:
        token_indices, tokens, num_top = packing.unpack_columns(packed)
        logits = self._head(weights)(hidden[token_indices])
        logprobs = sampler.compute_logprobs(logits, tokens, num_top.max(), self.limits.max_logprobs)
        return (jnp.column_stack([tokens, logprobs]),)

    def _pool(
        self, num_rows: int, weights: list[jax.Array], hidden: jax.Array, row_of_token: jax.Array
    ) -> tuple[jax.Array]:
        """It scatters, because a matmul with zeros and ones would spread one request's NaN to all others."""
        from jaxserve.layers.norm import RmsNorm

        norm = RmsNorm(self.model.spec.final_norm, self._head_parameters(weights), "final_norm", self.runtime)
        return (jax.ops.segment_sum(norm(hidden).astype(jnp.float32), row_of_token, num_rows),)

    def _add_requests(self, slots: SlotState, packed: jax.Array) -> tuple[SlotState]:
        slot, options, page_tables = packing.unpack_new_requests(packed, self.limits)
        lines = self._table_lines(jnp.arange(self.limits.cache.num_groups), slot[:, None])
        page_table = slots.page_table.at[lines].set(page_tables)
        return (slots._replace(page_table=page_table, options=slots.options.at[slot].set(options)),)

    def _table_lines(self, group: jax.Array, slot: jax.Array) -> jax.Array:
        return group * (self.limits.max_num_seqs + 1) + slot

    def _head(self, weights: list[jax.Array]) -> Callable[[jax.Array], jax.Array]:
        from jaxserve.layers.decoder import LmHead

        return LmHead(self.model, self.stage, self._head_parameters(weights), self.runtime)

    def _head_parameters(self, weights: list[jax.Array]) -> Parameters:
        return Parameters(self.weights, dict(zip(self._head_indices, weights, strict=True)))

    def _feature_layers_before(self, end: int) -> list[int]:
        return sorted({layer for layer in self.model.feature_layers if layer < end})

    def _between_stages(self, num_tokens: int, next_layer: int, *, across_hosts: bool) -> Any:
        """Across hosts the array is split among the devices, so that the network carries it only once."""
        width = self.model.spec.hidden_size * (1 + len(self._feature_layers_before(next_layer)))
        is_split = across_hosts and width % self.runtime.mesh.size == 0
        return self._shaped((num_tokens, width), self.dtype, None, "hidden_in_transit" if is_split else None)

    def _describe_state(self) -> StageState:
        limits = self.limits
        buffers = lowering.describe_caches(
            self.model, self.stage, self.runtime, self.dtype, limits.cache, limits.num_pages, limits.num_states
        )
        num_slots = limits.max_num_seqs + 1
        slots = SlotState(
            page_table=self._shaped((limits.cache.num_groups * num_slots, limits.page_table_width), "int32"),
            recent_tokens=self._shaped((num_slots, limits.num_recent_tokens), "int32"),
            options=self._shaped((num_slots, packing.num_option_words(limits)), "int32"),
            num_accepted=self._shaped((num_slots,), "int32"),
            shift=self._shaped((num_slots,), "int32"),
            row_states=self._shaped((num_slots, 1 + limits.max_drafts), "int32"),
        )
        if not self.stage.last:
            return StageState(buffers, slots)

        largest_step = limits.token_buckets[-1]
        hidden_size = self.model.spec.hidden_size
        buffers = buffers._replace(hidden=self._shaped((largest_step, hidden_size), self.dtype))
        if not self.samples:
            return StageState(buffers, slots)
        if num_features := len(self.model.feature_layers):
            buffers = buffers._replace(features=self._shaped((largest_step, num_features * hidden_size), self.dtype))
        penalties = PenaltyState(
            history=self._shaped((num_slots, self.vocab_size), "int32", None, "vocab"),
            bias=self._shaped((num_slots, self.vocab_size), "float32", None, "vocab"),
        )
        return StageState(buffers, slots, penalties, self.draft.buffer_shapes if self.draft else None)


def _shift_rows(slots: SlotState, inputs: packing.ForwardInputs, offsets: jax.Array) -> SlotState:
    """If a row's first token has not reached the host, then neither has the number of drafts accepted before it."""
    is_unknown = (inputs.num_tokens > 0) & (take(inputs.tokens, offsets[:-1]) == ON_DEVICE)
    shifts = jnp.where(is_unknown, slots.num_accepted[inputs.slots], 0)
    return slots._replace(
        shift=slots.shift.at[inputs.slots].set(shifts), num_accepted=slots.num_accepted.at[inputs.slots].set(0)
    )


def _follow_accepted_states(
    slots: SlotState, segments: Segments, slot_of_token: jax.Array, offset_in_row: jax.Array
) -> tuple[SlotState, Segments]:
    """Fills in the sources that the host could not know, and notes this step's destinations for the next."""
    last_tokens = jnp.cumsum(segments.sizes) - 1
    padding_slot = len(slots.shift) - 1
    segment_slots = jnp.where(segments.sizes > 0, take(slot_of_token, last_tokens), padding_slot)
    last_accepted = slots.row_states[segment_slots, slots.shift[segment_slots]]
    sources = jnp.where(segments.sources == LAST_ACCEPTED, last_accepted, segments.sources)
    columns = take(offset_in_row, last_tokens)
    row_states = slots.row_states.at[segment_slots, columns].set(segments.destinations, mode="drop")
    return slots._replace(row_states=row_states), segments._replace(sources=sources)


def _set_penalties(penalties: PenaltyState, slot: jax.Array, lines: tuple[jax.Array, jax.Array]) -> tuple[PenaltyState]:
    history, bias = lines
    return (PenaltyState(penalties.history.at[slot].set(history), penalties.bias.at[slot].set(bias)),)


def _load_lora(
    slot_axes: list[int], stacks: list[jax.Array], slot: jax.Array, factors: list[jax.Array]
) -> tuple[list[jax.Array]]:
    updated = []
    for stack, factor, axis in zip(stacks, factors, slot_axes, strict=True):
        start = (slot - 1) * factor.shape[axis]
        updated.append(lax.dynamic_update_slice_in_dim(stack, factor, start, axis))
    return (updated,)


def temp_bytes(largest: Iterable[Compiled]) -> int:
    """Returns the compiler's own count. Two forward passes may be in flight, but they run in turn and share memory."""
    analyses = [program.memory_analysis() for program in largest]
    return sum(analysis.temp_size_in_bytes for analysis in analyses if analysis)
