"""Lists the XLA programs of one pipeline stage, and lowers each from the shapes of its arguments.

So they can be compiled before the weights are read, or for GPUs that are absent.

A step is `forward` and then, in the last stage, `sample` or `pool`. `forward` is compiled for each
bucket of tokens and `sample` for each bucket of rows. A buffer of hidden states joins them, so the
two numbers of buckets add and never multiply.

Programs import the layers only when they are traced. Those need Flax, which a warm start need not
wait for.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from jaxserve.engine.runner import packing
from jaxserve.engine.runner.programs import lowering
from jaxserve.engine.runner.programs.copies import CopyPrograms
from jaxserve.engine.runner.programs.draft import DraftPrograms
from jaxserve.engine.runner.programs.forward import ForwardProgram, feature_layers_before
from jaxserve.engine.runner.programs.head import HeadPrograms
from jaxserve.engine.runner.programs.lowering import ProgramName
from jaxserve.engine.runner.programs.slots import add_requests, load_lora, set_penalties
from jaxserve.engine.runner.state import PenaltyState, SlotState, StageState
from jaxserve.engine.scheduler.step import GrammarMasks, Step
from jaxserve.layers.runtime import Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import LORA_SLOT_AXES
from jaxserve.planning.limits import Limits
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
        self._lower_head = partial(self._lower, result=self._replicated)
        self.draft = None
        if draft_runtime and stage.last:
            self.draft = DraftPrograms(model, draft_runtime, limits, dtype, compiler_options)

        self.weights = model.weights(stage)
        self._weight_shapes = lowering.describe_weights(self.weights, runtime.mesh, dtype)
        self.lora_indices = []
        for index, weight in enumerate(self.weights.values()):
            if weight.is_lora:
                self.lora_indices.append(index)
        self._layers = ForwardProgram(model, stage, runtime, limits, self.weights)
        self.head = HeadPrograms(model, stage, runtime, limits, self.weights)
        self._head_shapes = self.head.select_weights(self._weight_shapes)
        self.state_shapes = self._describe_state()
        self.has_eagle_head = bool(self.draft and self.draft.model.spec.eagle)
        self.copies = None
        if limits.pages_per_copy:
            eagle = self.state_shapes.draft if self.has_eagle_head else None
            self.copies = CopyPrograms(self.state_shapes.buffers, eagle, runtime.mesh, limits, compiler_options)

    def passed_on(self, num_tokens: int) -> Any:
        """Describes what this stage gives the next: each token's hidden state, and then its features so far."""
        return self._between_stages(num_tokens, self.stage.layers.stop, across_hosts=self.stage.sends_across)

    def received(self, num_tokens: int) -> Any:
        return self._between_stages(num_tokens, self.stage.layers.start, across_hosts=self.stage.receives_across)

    @property
    def state_bytes(self) -> int:
        """What each device holds between steps, besides the weights, the KV cache and the model's recurrent states."""
        buffers, slots, penalties, draft = self.state_shapes
        draft_states = draft.states if draft else None
        held = buffers.hidden, buffers.features, slots, penalties, draft_states
        num_bytes = 0
        for array in jax.tree.leaves(held):
            shard_shape = array.sharding.shard_shape(array.shape)
            num_bytes += math.prod(shard_shape) * array.dtype.itemsize
        return num_bytes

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
        buffers, slots, _, _ = self.state_shapes
        received = None if self.stage.first else self.received(num_tokens)
        result = self._replicated if self.stage.last else self.passed_on(num_tokens).sharding
        packed = packing.pack_forward(Step(), num_tokens, self.limits)
        arguments = [self._weight_shapes, buffers, slots, packed, received]
        forward = partial(self._layers.forward, num_tokens)
        has_loops = bool(buffers.states)  # XLA's delta-net loops over chunks and drafts.
        return self._lower(forward, arguments, updated=[1, 2], result=result, has_loops=has_loops)

    def lower_sample(self, num_rows: int) -> Lowered:
        buffers, slots, penalties, _ = self.state_shapes
        rows = packing.pack_sample_rows([], num_rows, self.limits)
        banned = packing.pack_grammar_masks(GrammarMasks([], []), num_rows, self.vocab_size)
        arguments = [self._head_shapes, buffers.hidden, slots, penalties, rows, banned]
        return self._lower_head(self.head.sample, arguments, updated=[2, 3], has_loops=True)

    def lower_pool(self, num_rows: int) -> Lowered:
        rows = packing.pack_pool_rows([], num_rows, self.limits)
        arguments = [self._head_shapes, self.state_shapes.buffers.hidden, rows]
        return self._lower_head(partial(self.head.pool, num_rows), arguments, updated=[])

    def lower_prompt_logprobs(self) -> Lowered:
        rows = packing.pack_prompt_logprob_rows([], self.limits)
        arguments = [self._head_shapes, self.state_shapes.buffers.hidden, rows]
        return self._lower_head(self.head.prompt_logprobs, arguments, updated=[], has_loops=True)

    def lower_add_requests(self) -> Lowered:
        arguments = [self.state_shapes.slots, packing.pack_new_requests([], self.limits)]
        return self._lower(partial(add_requests, self.limits), arguments, updated=[0])

    def lower_set_penalties(self) -> Lowered:
        penalties = self.state_shapes.penalties
        assert penalties
        lines = tuple(self._shaped(table.shape[1:], table.dtype.name, "vocab") for table in penalties)
        return self._lower(set_penalties, [penalties, np.zeros((), np.int32), lines], updated=[0])

    def lower_load_lora(self) -> Lowered:
        weights = list(self.weights.values())
        slot_axes = [LORA_SLOT_AXES[weights[index].field] for index in self.lora_indices]
        stacks = [self._weight_shapes[index] for index in self.lora_indices]
        factors = []
        for stack, axis in zip(stacks, slot_axes, strict=True):
            shape = list(stack.shape)
            shape[axis] //= self.model.weight_format.lora_slots
            factors.append(stack.update(shape=tuple(shape)))
        arguments = [stacks, np.zeros((), np.int32), factors]
        return self._lower(partial(load_lora, slot_axes), arguments, updated=[0])

    def _between_stages(self, num_tokens: int, next_layer: int, *, across_hosts: bool) -> Any:
        """Across hosts the array is split among the devices, so that the network carries it only once."""
        num_features = len(feature_layers_before(self.model, next_layer))
        width = self.model.spec.hidden_size * (1 + num_features)
        is_split = across_hosts and width % self.runtime.mesh.size == 0
        width_axis = "hidden_in_transit" if is_split else None
        return self._shaped((num_tokens, width), self.dtype, None, width_axis)

    def _describe_state(self) -> StageState:
        limits = self.limits
        buffers = lowering.describe_caches(
            self.model, self.stage, self.runtime, self.dtype, limits.cache, limits.num_pages, limits.num_states
        )
        num_slots = limits.max_num_seqs + 1
        num_tables = limits.cache.num_groups * num_slots
        slots = SlotState(
            page_table=self._shaped((num_tables, limits.page_table_width), "int32"),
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
            features = self._shaped((largest_step, num_features * hidden_size), self.dtype)
            buffers = buffers._replace(features=features)
        penalties = PenaltyState(
            history=self._shaped((num_slots, self.vocab_size), "int32", None, "vocab"),
            bias=self._shaped((num_slots, self.vocab_size), "float32", None, "vocab"),
        )
        draft_buffers = self.draft.buffer_shapes if self.draft else None
        return StageState(buffers, slots, penalties, draft_buffers)


def temp_bytes(largest: Iterable[Compiled]) -> int:
    """Returns the compiler's own count. Two forward passes may be in flight, but they run in turn and share memory."""
    analyses = [program.memory_analysis() for program in largest]
    return sum(analysis.temp_size_in_bytes for analysis in analyses if analysis)
