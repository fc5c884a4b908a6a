"""The XLA programs of a drafter: a draft model or an EAGLE-3 head. They run in the last stage, after `sample`.

`fill` only computes the drafter's KV for some tokens. `draft` reads what the step has accepted and sampled, and then
drafts in a loop. It leaves the drafts where the next forward pass finds them, so they never wait for the host.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.stages import Lowered

from jaxserve.engine.runner import packing
from jaxserve.engine.runner.packing import DrafterInputs
from jaxserve.engine.runner.programs import lowering, sampler
from jaxserve.engine.runner.programs.lowering import ProgramName
from jaxserve.engine.runner.state import DeviceBuffers, SlotState
from jaxserve.engine.scheduler.step import ON_DEVICE
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.limits import Limits
from jaxserve_kernels.attention.paged import RaggedBatch, segment_ids, take
from jaxserve_kernels.delta_net.interface import NO_STATE, Segments
from jaxserve_sharding.mesh import sharding

# A draft is only a guess, so its threshold for top-k and top-p may be up to a fifth too low. That saves most passes.
_THRESHOLD_BITS = 9


class _Batch(NamedTuple):
    """What the drafter reads in one forward pass."""

    sizes: jax.Array  # [rows]
    ends: jax.Array  # [rows], the position after each row's last token.
    tokens: jax.Array  # [tokens]
    hidden: jax.Array | None  # [tokens, hidden]. An EAGLE head reads each token with the hidden state before it.


class DraftPrograms:
    def __init__(
        self, target: ModelConfig, runtime: Runtime, limits: Limits, dtype: str, compiler_options: Mapping[str, Any]
    ) -> None:
        assert target.draft and limits.cache.draft
        mesh = runtime.mesh
        self.model = target.draft
        self._eagle = self.model.spec.eagle
        self._target_vocab_size = target.spec.vocab_size
        self._stage = self.model.single_stage(mesh.size)
        self._runtime = runtime
        self._limits = limits
        self._layout = limits.cache.draft
        self._lower = partial(lowering.lower, mesh=mesh, compiler_options=compiler_options, has_loops=True)

        self.own_weights = self.model.weights(self._stage)
        # These follow the drafter's own in its programs' list of weights.
        self.borrowed_weights = target.embedding_weights(mesh.size) if target.lends_embedding else {}
        self._weights = self.own_weights | self.borrowed_weights
        self._weight_shapes = lowering.describe_weights(self._weights, mesh, dtype)
        self.buffer_shapes = lowering.describe_caches(
            self.model, self._stage, runtime, dtype, self._layout, limits.num_pages, limits.num_draft_states
        )

    def names(self) -> list[ProgramName]:
        names = [ProgramName("draft", size) for size in self._limits.draft_buckets]
        return names + [ProgramName("fill", size) for size in self._limits.fill_buckets]

    def lower_fill(self, slots: SlotState, features: Any, num_tokens: int) -> Lowered:
        packed = packing.pack_drafter_rows([], num_tokens, self._limits.max_rows(num_tokens), self._limits)
        arguments = [self._weight_shapes, self.buffer_shapes, slots, features, packed]
        return self._lower(partial(self._fill, num_tokens), arguments, updated=[1])

    def lower_draft(self, slots: SlotState, features: Any, num_rows: int) -> Lowered:
        packed = packing.pack_drafter_rows([], num_rows, num_rows, self._limits)
        arguments = [self._weight_shapes, self.buffer_shapes, slots, features, packed]
        replicated = sharding(self._runtime.mesh)
        return self._lower(partial(self._draft, num_rows), arguments, updated=[1, 2], result=replicated)

    def _fill(
        self,
        num_tokens: int,
        weights: list[jax.Array],
        buffers: DeviceBuffers,
        slots: SlotState,
        features: jax.Array | None,
        packed: jax.Array,
    ) -> tuple[DeviceBuffers]:
        """Nothing reads the last layer's output, so XLA drops its attention and MLP: most of an EAGLE head."""
        parameters = Parameters(self._weights, dict(zip(self._weights, weights, strict=True)))
        inputs = packing.unpack_drafter_rows(packed, num_tokens)
        batch = self._first_batch(parameters, slots, features, inputs, num_tokens)
        own_states = 1 + inputs.slots
        _, buffers = self._forward(parameters, buffers, slots, inputs.slots, batch, own_states, own_states)
        return (buffers,)

    def _draft(
        self,
        num_rows: int,
        weights: list[jax.Array],
        buffers: DeviceBuffers,
        slots: SlotState,
        features: jax.Array | None,
        packed: jax.Array,
    ) -> tuple[DeviceBuffers, SlotState, jax.Array]:
        """The last result is the drafts, [rows, most drafts]."""
        from jaxserve.layers.decoder import LmHead

        limits = self._limits
        parameters = Parameters(self._weights, dict(zip(self._weights, weights, strict=True)))
        head = LmHead(self.model, self._stage, parameters, self._runtime)
        inputs = packing.unpack_drafter_rows(packed, num_rows)
        options = sampler.RowOptions(**packing.unpack_options(slots.options[inputs.slots]))
        tokens_per_row = 2 if self._keeps_kv_of_drafts else 1 + limits.max_drafts
        num_tokens = min(num_rows * tokens_per_row, limits.sample_buckets[-1])
        first_batch = self._first_batch(parameters, slots, features, inputs, num_tokens)
        # A recurrent state cannot be rolled back. So only the first pass, which reads no draft, writes a request's
        # own. The second goes from there to a spare state, and the later ones stay in that.
        own_states = 1 + inputs.slots
        spare_states = 1 + limits.max_num_seqs + jnp.arange(num_rows)

        def draft_one_token(index: jax.Array, carry: Any) -> Any:
            buffers, batch, drafts = carry
            sources = jnp.where(index <= 1, own_states, spare_states)
            destinations = jnp.where(index == 0, own_states, spare_states)
            hidden, buffers = self._forward(parameters, buffers, slots, inputs.slots, batch, sources, destinations)
            is_row = batch.sizes[:, None] > 0
            last_tokens = jnp.cumsum(batch.sizes) - 1
            hidden = jnp.where(is_row, take(hidden, last_tokens), 0)
            tokens = self._pick_tokens(head(hidden), parameters, options, batch.ends)

            goes_on = index + 1 < inputs.num_drafts  # Rows with more drafts come first, so no gap opens among them.
            next_hidden = None
            if self._eagle:
                next_hidden = head.norm(hidden) if self._eagle.norm_output else hidden
                next_hidden = jnp.where(goes_on[:, None], next_hidden, 0)
                next_hidden = jnp.pad(next_hidden, ((0, num_tokens - num_rows), (0, 0)))
            next_tokens = jnp.pad(tokens, (0, num_tokens - num_rows))
            next_ends = jnp.where(goes_on, batch.ends + 1, 0)
            next_batch = _Batch(goes_on.astype(jnp.int32), next_ends, next_tokens, next_hidden)
            return buffers, next_batch, drafts.at[:, index].set(tokens)

        no_drafts = jnp.zeros((num_rows, limits.max_drafts), jnp.int32)
        carry = buffers, first_batch, no_drafts
        buffers, _, drafts = lax.fori_loop(0, inputs.num_drafts.max(), draft_one_token, carry)
        positions = first_batch.ends[:, None] + jnp.arange(limits.max_drafts)
        return buffers, slots.with_tokens(inputs.slots[:, None], positions, drafts), drafts

    @property
    def _keeps_kv_of_drafts(self) -> bool:
        """A draft model has computed the KV of all its drafts but the last, and need not read those again."""
        return not self._eagle and not self.buffer_shapes.states

    def _first_batch(
        self,
        parameters: Parameters,
        slots: SlotState,
        features: jax.Array | None,
        inputs: DrafterInputs,
        num_tokens: int,
    ) -> _Batch:
        """Extends the host's rows by the drafts that the step has accepted, and fills in the tokens that it lacks."""
        from jaxserve.layers.eagle3 import FeatureProjection

        is_row = inputs.sizes > 0
        num_accepted = jnp.where(is_row, slots.num_accepted[inputs.slots], 0)
        ends = jnp.where(is_row, inputs.ends + slots.shift[inputs.slots] + num_accepted, 0)
        num_unread = jnp.minimum(num_accepted, 1) if self._keeps_kv_of_drafts else num_accepted
        sizes = inputs.sizes + num_unread
        row, offset, is_real = segment_ids(sizes, jnp.arange(num_tokens))

        # A row that grows has only one token from the host, which is ON_DEVICE.
        host_starts = jnp.cumsum(inputs.sizes) - inputs.sizes
        host_offset = jnp.minimum(offset, inputs.sizes[row] - 1)
        host_tokens = take(inputs.tokens, host_starts[row] + host_offset)
        positions = (ends - sizes)[row] + offset
        device_tokens = slots.token_at(inputs.slots[row], positions)
        tokens = jnp.where(host_tokens == ON_DEVICE, device_tokens, host_tokens)
        if not self._eagle:
            return _Batch(sizes, ends, tokens, None)
        assert features is not None
        project = FeatureProjection(self._eagle, parameters.under("eagle"), self._runtime)
        own_features = jnp.where(is_real[:, None], take(features, inputs.token_indices[row] + offset), 0)
        return _Batch(sizes, ends, tokens, project(own_features))

    def _forward(
        self,
        parameters: Parameters,
        buffers: DeviceBuffers,
        slots: SlotState,
        row_slots: jax.Array,
        batch: _Batch,
        source_states: jax.Array,
        destination_states: jax.Array,
    ) -> tuple[jax.Array, DeviceBuffers]:
        from jaxserve.layers.decoder import Decoder

        # An EAGLE head has nothing to read with a request's first token, so it stores each token one position earlier.
        lengths = jnp.maximum(batch.ends - 1, 0) if self._eagle else batch.ends
        offsets = jnp.pad(jnp.cumsum(batch.sizes), (1, 0))
        rows = RaggedBatch(offsets, lengths, row_slots, slots.page_table)
        source_states = jnp.where(lengths == batch.sizes, NO_STATE, source_states)
        segments = Segments(offsets, batch.sizes, source_states, destination_states)
        tokens = jnp.minimum(batch.tokens, self.model.spec.vocab_size - 1)  # The target may have more padding.
        decoder = Decoder(self.model, self._stage, parameters, self._runtime, self._layout)
        output = decoder(tokens, buffers.kv_cache, buffers.states, rows, segments, previous_hidden=batch.hidden)
        return output.hidden, DeviceBuffers(output.kv_cache, output.states)

    def _pick_tokens(
        self, logits: jax.Array, parameters: Parameters, options: sampler.RowOptions, positions: jax.Array
    ) -> jax.Array:
        """Samples with the noise that the target will use, so that the two agree as often as they can."""
        token_ids = jnp.arange(logits.shape[1])
        reduced = None
        if (target_offsets := parameters.get("eagle.target_offsets")) is not None:
            token_ids += jnp.pad(target_offsets, (0, len(token_ids) - len(target_offsets)))
            reduced = sampler.ReducedVocabulary(token_ids, self._target_vocab_size)
        logits = jnp.where(token_ids < self._target_vocab_size, logits, -jnp.inf)
        search = sampler.ThresholdSearch.on(self._limits.gpu, self._runtime.mesh.size)
        search = search._replace(num_bits=_THRESHOLD_BITS)
        picked = sampler.sample(logits, options, positions, search, reduced)
        return jnp.minimum(take(token_ids, picked), self._target_vocab_size - 1)  # NOT_A_NUMBER gives the first token.
