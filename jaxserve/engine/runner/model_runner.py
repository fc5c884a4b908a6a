"""Holds one pipeline stage's arrays, and launches its programs on them. A launch returns before the device is done."""

from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from jaxserve.checkpoint.lora.shard import place_factor
from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.runner import packing
from jaxserve.engine.runner.draft_runner import DraftRunner
from jaxserve.engine.runner.executables import Executables
from jaxserve.engine.runner.programs.copies import Pools, pools_of
from jaxserve.engine.runner.programs.stage import Programs
from jaxserve.engine.runner.state import StageState
from jaxserve.engine.scheduler.step import GrammarMasks, NewRequest, PoolRow, PromptLogprobRow, Step, StepOutput
from jaxserve.ipc.messages import LoraAdapter
from jaxserve.models.linear import ShardedLinear
from jaxserve.planning.limits import bucket
from jaxserve_sharding.mesh import sharding


class ModelRunner:
    def __init__(
        self,
        programs: Programs,
        executables: Executables,
        weights: list[jax.Array],
        state: StageState,
        feature_order: Callable[[ShardedLinear | None], np.ndarray | None],
        drafter: DraftRunner | None = None,
    ) -> None:
        """`feature_order` says how the loader reordered a layer's split axis. LoRA weights must follow it."""
        self.executables = executables
        self.mesh = programs.runtime.mesh
        self.programs = programs
        self._limits = programs.limits
        self._weights = weights
        self._head_weights = programs.head.select_weights(weights)
        self._buffers, self._slots, self._penalties, _ = state
        self._drafter = drafter
        self._feature_order = feature_order
        self._no_grammar = {}  # These masks stay on the device, so a step with no grammar sends none.
        if programs.samples:
            no_masks = GrammarMasks([], [])
            for size in self._limits.sample_buckets:
                nothing_banned = packing.pack_grammar_masks(no_masks, size, programs.vocab_size)
                self._no_grammar[size] = _place(nothing_banned, sharding(self.mesh))

    def forward(self, step: Step, size: int, hidden: jax.Array | None) -> jax.Array:
        """Takes the hidden states of the stage before, if there is one. Returns those for the next, if there is one."""
        if step.new_requests:
            self._add_requests(step.new_requests)
        packed = packing.pack_forward(step, size, self._limits)
        run = self.executables.forward[size]
        arguments = self._weights, self._buffers, self._slots, packed, hidden
        self._buffers, self._slots, result = run(*arguments)
        if self.programs.stage.last:
            self._is_finite = result
            result.copy_to_host_async()
        return result

    def sample(self, step: Step, masks: GrammarMasks | None) -> Callable[[], StepOutput]:
        """Follows the step's `forward` in the last stage. Returns a function that waits for the step's output."""
        is_finite = self._is_finite
        if step.pool_rows:
            sums = self._run_pool(step.pool_rows)

            def wait_for_sums() -> StepOutput:
                pooled = list(np.asarray(sums)[: len(step.pool_rows)])
                return StepOutput([], [], [], bool(is_finite), pooled=pooled)

            return wait_for_sums

        sampled = self._run_sample(step, masks) if step.sample_rows else None
        prompt_chunks = []
        chunk_size = self._limits.prompt_logprob_rows
        for start in range(0, len(step.prompt_logprob_rows), chunk_size):
            rows = step.prompt_logprob_rows[start : start + chunk_size]
            prompt_chunks.append(self._run_prompt_logprobs(rows))
        drafts = None
        if self._drafter and step.fill_rows:
            self._drafter.fill(step, self._slots, self._buffers.features)
        if self._drafter and step.draft_rows:
            self._slots, drafts = self._drafter.draft(step, self._slots, self._buffers.features)

        def wait() -> StepOutput:
            sampled_on_host = None if sampled is None else np.asarray(sampled)
            chunks_on_host = [np.asarray(chunk) for chunk in prompt_chunks]
            finite = bool(np.asarray(is_finite))
            output = packing.unpack_step_output(step, sampled_on_host, chunks_on_host, finite=finite)
            if drafts is None:
                return output
            return output._replace(drafts=packing.unpack_drafts(step, np.asarray(drafts)))

        return wait

    def load_lora(self, slot: int, adapter: LoraAdapter) -> None:
        programs = self.programs
        weights = list(programs.weights.values())
        rank = programs.model.weight_format.max_lora_rank
        factors = []
        for index in programs.lora_indices:
            order = self._feature_order(weights[index].linear)
            factor = place_factor(adapter, weights[index], rank, order, self.mesh, programs.dtype)
            factors.append(factor)
        stacks = [self._weights[index] for index in programs.lora_indices]
        [stacks] = self.executables.unbucketed["load_lora"](stacks, np.int32(slot), factors)
        for index, stack in zip(programs.lora_indices, stacks, strict=True):
            self._weights[index] = stack

    def replace_weights(self, names: Sequence[str], arrays: Iterable[jax.Array]) -> None:
        """Frees the old arrays before it asks for the first new one, since a GPU has no room for both."""
        by_name = dict(zip(self.programs.weights, self._weights, strict=True))
        for name in names:
            by_name[name].delete()
        by_name.update(zip(names, arrays, strict=True))
        self._weights = list(by_name.values())
        self._head_weights = self.programs.head.select_weights(self._weights)
        if self._drafter and self.programs.draft:
            self._drafter.borrow([by_name[name] for name in self.programs.draft.borrowed_weights])

    def pools(self, kind: Kind) -> Pools:
        """Returns the arrays that hold pages or snapshots, as the steps that have been launched leave them."""
        eagle = self._drafter.buffers if self._drafter and self.programs.has_eagle_head else None
        return pools_of(kind, self._buffers, eagle)

    def replace_pools(self, kind: Kind, pools: Pools) -> None:
        if kind is Kind.SNAPSHOT:
            [arrays] = pools
            states = jax.tree.unflatten(jax.tree.structure(self._buffers.states), arrays)
            self._buffers = self._buffers._replace(states=states)
            return
        self._buffers = self._buffers._replace(kv_cache=pools[0])
        if self._drafter and self.programs.has_eagle_head:
            self._drafter.buffers = self._drafter.buffers._replace(kv_cache=pools[1])

    def _add_requests(self, new_requests: list[NewRequest]) -> None:
        add_requests = self.executables.unbucketed["add_requests"]
        for start in range(0, len(new_requests), packing.NEW_REQUESTS_PER_CALL):
            some = new_requests[start : start + packing.NEW_REQUESTS_PER_CALL]
            packed = packing.pack_new_requests(some, self._limits)
            [self._slots] = add_requests(self._slots, packed)
        for new_request in new_requests:
            if self._penalties and new_request.request.sampling.adjusts_logits:
                self._set_penalties(new_request)

    def _set_penalties(self, new_request: NewRequest) -> None:
        lines = packing.pack_penalty_state(new_request, self.programs.vocab_size)
        placed = tuple(_place(line, sharding(self.mesh, "vocab")) for line in lines)
        run = self.executables.unbucketed["set_penalties"]
        [self._penalties] = run(self._penalties, np.int32(new_request.slot), placed)

    def _run_sample(self, step: Step, masks: GrammarMasks | None) -> jax.Array:
        size = bucket(self._limits.sample_buckets, len(step.sample_rows))
        rows = packing.pack_sample_rows(step.sample_rows, size, self._limits)
        banned: jax.Array | np.ndarray = self._no_grammar[size]
        if masks:
            banned = packing.pack_grammar_masks(masks, size, self.programs.vocab_size)
        self._slots, self._penalties, sampled = self.executables.sample[size](
            self._head_weights, self._buffers.hidden, self._slots, self._penalties, rows, banned
        )
        sampled.copy_to_host_async()
        return sampled

    def _run_pool(self, rows: list[PoolRow]) -> jax.Array:
        size = bucket(self._limits.sample_buckets, len(rows))
        packed = packing.pack_pool_rows(rows, size, self._limits)
        [sums] = self.executables.pool[size](self._head_weights, self._buffers.hidden, packed)
        sums.copy_to_host_async()
        return sums

    def _run_prompt_logprobs(self, rows: list[PromptLogprobRow]) -> jax.Array:
        packed = packing.pack_prompt_logprob_rows(rows, self._limits)
        run = self.executables.unbucketed["prompt_logprobs"]
        [lines] = run(self._head_weights, self._buffers.hidden, packed)
        return lines


def _place(array: np.ndarray, where: jax.sharding.Sharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, where, array.__getitem__)
