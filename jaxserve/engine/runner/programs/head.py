"""The programs that read the last stage's hidden states: `sample`, `prompt_logprobs` and `pool`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.engine.runner import packing
from jaxserve.engine.runner.programs import sampler
from jaxserve.engine.runner.programs.sampler import RowOptions
from jaxserve.engine.runner.state import PenaltyState, SlotState
from jaxserve.engine.scheduler.step import NO_DRAFT, ON_DEVICE, REJECTED
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import WeightSpecs
from jaxserve.planning.limits import Limits
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.stages import Stage

T = TypeVar("T")


class HeadPrograms:
    """They take only the weights of the final norm and the LM head, which `select_weights` picks."""

    def __init__(
        self,
        model: ModelConfig,
        stage: Stage,
        runtime: Runtime,
        limits: Limits,
        weight_specs: WeightSpecs,
    ) -> None:
        self._model = model
        self._stage = stage
        self._runtime = runtime
        self._limits = limits
        self._weight_specs = weight_specs
        self._weight_indices = {}
        for index, name in enumerate(weight_specs):
            module = name.partition(".")[0]
            if stage.last and module in ("final_norm", model.head_name(stage)):
                self._weight_indices[name] = index

    def select_weights(self, stage_weights: list[T]) -> list[T]:
        return [stage_weights[index] for index in self._weight_indices.values()]

    def sample(
        self,
        weights: list[jax.Array],
        hidden: jax.Array,
        slots: SlotState,
        penalties: PenaltyState,
        packed: jax.Array,
        banned: jax.Array,
    ) -> tuple[SlotState, PenaltyState, jax.Array]:
        """The last result has a line for each row: its token, and then its logprobs."""
        has_drafts = self._limits.max_drafts > 0
        slot, token_indices, positions, drafts = packing.unpack_columns(packed)
        if has_drafts:
            positions += slots.shift[slot]
            drafts = jnp.where(drafts == ON_DEVICE, slots.token_at(slot, positions - 1), drafts)
        options = RowOptions(**packing.unpack_options(slots.options[slot]))
        is_real = slot[:, None] < self._limits.max_num_seqs
        logits = self._logits(weights, jnp.where(is_real, hidden[token_indices], 0))

        def apply_penalties() -> jax.Array:
            history = penalties.history[slot]
            if has_drafts:
                history = sampler.add_drafts_to_history(history, slot, drafts)
            bias = penalties.bias[slot]
            return sampler.apply_penalties(logits, history, bias, options, positions)

        def adjust() -> jax.Array:
            # Both share one conditional, since even a branch that does nothing copies the logits.
            branches = [
                lambda: logits,
                lambda: self._apply_masks(logits, banned),
                lambda: self._apply_masks(apply_penalties(), banned),
            ]
            branch = jnp.where(options.adjusts_logits.any(), 2, options.has_grammar.any())
            return self._split_by_vocab(lax.switch(branch, branches))

        tokens, reported_logits = self._pick_tokens(logits, adjust, options, positions)
        logprobs = self._logprobs_if_wanted(reported_logits, tokens, options)

        slots = slots.with_tokens(slot, positions, tokens)
        is_output = is_real[:, 0]
        if has_drafts:
            is_output &= sampler.accepted_rows(tokens, slot, drafts)
            follows_draft = is_output & (drafts != NO_DRAFT)
            slots = slots._replace(num_accepted=slots.num_accepted.at[slot].add(follows_draft))
        history = penalties.history.at[slot, tokens].add(is_output * packing.ONCE_IN_OUTPUT)
        tokens = jnp.where(is_output, tokens, REJECTED)
        return slots, penalties._replace(history=history), jnp.column_stack([tokens, logprobs])

    def prompt_logprobs(
        self,
        weights: list[jax.Array],
        hidden: jax.Array,
        packed: jax.Array,
    ) -> tuple[jax.Array]:
        token_indices, tokens, num_top = packing.unpack_columns(packed)
        logits = self._logits(weights, hidden[token_indices])
        max_top = self._limits.max_logprobs
        logprobs = sampler.compute_logprobs(logits, tokens, num_top.max(), max_top)
        return (jnp.column_stack([tokens, logprobs]),)

    def pool(
        self, num_rows: int, weights: list[jax.Array], hidden: jax.Array, row_of_token: jax.Array
    ) -> tuple[jax.Array]:
        """It scatters, because a matmul with zeros and ones would spread one request's NaN to all."""
        from jaxserve.layers.norm import RmsNorm

        parameters = self._parameters(weights)
        norm = RmsNorm(self._model.spec.final_norm, parameters, "final_norm", self._runtime)
        normalised = norm(hidden).astype(jnp.float32)
        return (jax.ops.segment_sum(normalised, row_of_token, num_rows),)

    def _pick_tokens(
        self,
        logits: jax.Array,
        adjust: Callable[[], jax.Array],
        options: RowOptions,
        positions: jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the tokens, and the logits whose logprobs are reported.

        `adjust` gives the logits after penalties and masks. A batch that is plainly greedy skips it.
        """
        search = sampler.ThresholdSearch.on(self._limits.gpu, self._runtime.mesh.size)
        if self._limits.processed_logprobs:
            tokens, processed = sampler.sample_and_keep_logits(adjust(), options, positions, search)
            return tokens, self._split_by_vocab(processed)
        is_plain_greedy = options.temperature == 0
        is_plain_greedy &= options.adjusts_logits == 0
        is_plain_greedy &= options.has_grammar == 0
        tokens = lax.cond(
            is_plain_greedy.all(),
            lambda: sampler.argmax_or_nan(logits),
            lambda: sampler.sample(adjust(), options, positions, search),
        )
        return tokens, logits

    def _logprobs_if_wanted(
        self,
        logits: jax.Array,
        tokens: jax.Array,
        options: RowOptions,
    ) -> jax.Array:
        max_top = self._limits.max_logprobs
        num_top = options.logprobs.max() - 1
        wanted_ids = options.logprob_token_ids
        return lax.cond(
            options.logprobs.any(),
            lambda: sampler.compute_logprobs(logits, tokens, num_top, max_top, wanted_ids),
            lambda: jnp.zeros((len(tokens), 2 + 2 * max_top), jnp.int32),
        )

    def _apply_masks(self, logits: jax.Array, banned: jax.Array) -> jax.Array:
        is_banned = packing.unpack_grammar_masks(banned, vocab_size=logits.shape[1])
        return jnp.where(self._split_by_vocab(is_banned), -jnp.inf, logits)

    def _split_by_vocab(self, array: jax.Array) -> jax.Array:
        """Without this, jax 0.11 gathers the result of a conditional."""
        return lax.with_sharding_constraint(array, sharding(self._runtime.mesh, None, "vocab"))

    def _logits(self, weights: list[jax.Array], hidden: jax.Array) -> jax.Array:
        from jaxserve.layers.decoder import LmHead

        head = LmHead(self._model, self._stage, self._parameters(weights), self._runtime)
        return head(hidden)

    def _parameters(self, weights: list[jax.Array]) -> Parameters:
        arrays = dict(zip(self._weight_indices, weights, strict=True))
        return Parameters(self._weight_specs, arrays)
