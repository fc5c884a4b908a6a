"""The `forward` program: it runs one pipeline stage's layers over all the tokens of a step."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.engine.kv_cache.recurrent import LAST_ACCEPTED
from jaxserve.engine.runner import packing
from jaxserve.engine.runner.state import DeviceBuffers, SlotState
from jaxserve.engine.scheduler.step import ON_DEVICE
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import WeightSpecs
from jaxserve.planning.limits import Limits
from jaxserve_kernels.attention.paged import RaggedBatch, segment_ids, set_rows, take
from jaxserve_kernels.delta_net.interface import Segments
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.stages import Stage


class ForwardProgram:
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
        self._has_loras = any(weight.is_lora for weight in weight_specs.values())

    def forward(
        self,
        num_tokens: int,
        weights: list[jax.Array],
        buffers: DeviceBuffers,
        slots: SlotState,
        packed: jax.Array,
        received: jax.Array | None,
    ) -> tuple[DeviceBuffers, SlotState, jax.Array]:
        """Takes what the stage before passed on, if there is one.

        The last result is what the next stage gets. In the last stage, it says whether all hidden
        states are finite.
        """
        from jaxserve.layers.decoder import Decoder

        limits = self._limits
        inputs = packing.unpack_forward(packed, num_tokens, limits)
        group, slot, column, page = inputs.page_updates.T
        page_table = slots.page_table.at[slots.table_lines(group, slot), column].set(page)
        slots = slots._replace(page_table=page_table)

        offsets = jnp.pad(jnp.cumsum(inputs.num_tokens), (1, 0))
        lengths = inputs.lengths
        if limits.max_drafts:
            slots = _shift_rows(slots, inputs, offsets)
            lengths += slots.shift[inputs.slots]
        rows = RaggedBatch(offsets, lengths, inputs.slots, page_table)
        token_indices = jnp.arange(num_tokens)
        row_of_token, offset_in_row, is_real = segment_ids(inputs.num_tokens, token_indices)
        slot_of_token = inputs.slots[row_of_token]

        features: dict[int, jax.Array] = {}
        if received is None:
            row_starts = lengths - inputs.num_tokens
            positions = row_starts[row_of_token] + offset_in_row
            is_on_device = inputs.tokens == ON_DEVICE
            x = jnp.where(is_on_device, slots.token_at(slot_of_token, positions), inputs.tokens)
        else:
            x, features = self._split_received(received)
        lora_slots = None
        if self._has_loras:
            lora_slots = packing.unpack_options(slots.options)["lora_slot"][slot_of_token]

        arrays = dict(zip(self._weight_specs, weights, strict=True))
        parameters = Parameters(self._weight_specs, arrays)
        decoder = Decoder(self._model, self._stage, parameters, self._runtime, limits.cache)
        segments = Segments(offsets, *inputs.segments.T)
        if limits.max_drafts and limits.num_states:
            slots, segments = _follow_accepted_states(slots, segments, slot_of_token, offset_in_row)
        output = decoder(x, buffers.kv_cache, buffers.states, rows, segments, lora_slots)

        features |= output.features
        buffers = buffers._replace(kv_cache=output.kv_cache, states=output.states)
        if not self._stage.last:
            return buffers, slots, jnp.concatenate([output.hidden, *features.values()], axis=1)
        buffers = self._store_for_sampling(buffers, output.hidden, features, is_real)
        return buffers, slots, jnp.isfinite(output.hidden).all()

    def _split_received(self, received: jax.Array) -> tuple[jax.Array, dict[int, jax.Array]]:
        """Returns the hidden states, and the features of the earlier stages by their layer."""
        layers = feature_layers_before(self._model, self._stage.layers.start)
        received = lax.with_sharding_constraint(received, sharding(self._runtime.mesh))
        hidden, *features = jnp.split(received, 1 + len(layers), axis=1)
        return hidden, dict(zip(layers, features, strict=True))

    def _store_for_sampling(
        self,
        buffers: DeviceBuffers,
        hidden: jax.Array,
        features: dict[int, jax.Array],
        is_real: jax.Array,
    ) -> DeviceBuffers:
        """It scatters, because XLA would make a slice's update a copy outside the CUDA graph."""
        assert buffers.hidden is not None
        store = partial(set_rows, indices=jnp.arange(len(hidden)), wanted=is_real)
        buffers = buffers._replace(hidden=store(buffers.hidden, rows=hidden))
        if buffers.features is None:
            return buffers
        in_order = [features[layer] for layer in self._model.feature_layers]
        joined = jnp.concatenate(in_order, axis=1)
        return buffers._replace(features=store(buffers.features, rows=joined))


def feature_layers_before(model: ModelConfig, end: int) -> list[int]:
    return sorted({layer for layer in model.feature_layers if layer < end})


def _shift_rows(slots: SlotState, inputs: packing.ForwardInputs, offsets: jax.Array) -> SlotState:
    """Moves each row past the drafts that were accepted before it, if the host could not count them.

    That is so when the row's first token has not reached the host.
    """
    is_real = inputs.num_tokens > 0
    first_tokens = take(inputs.tokens, offsets[:-1])
    is_unknown = is_real & (first_tokens == ON_DEVICE)
    shifts = jnp.where(is_unknown, slots.num_accepted[inputs.slots], 0)
    return slots._replace(
        shift=slots.shift.at[inputs.slots].set(shifts),
        num_accepted=slots.num_accepted.at[inputs.slots].set(0),
    )


def _follow_accepted_states(
    slots: SlotState, segments: Segments, slot_of_token: jax.Array, offset_in_row: jax.Array
) -> tuple[SlotState, Segments]:
    """Fills in the sources that the host could not know, and notes this step's destinations."""
    last_tokens = jnp.cumsum(segments.sizes) - 1
    padding_slot = len(slots.shift) - 1
    segment_slots = jnp.where(segments.sizes > 0, take(slot_of_token, last_tokens), padding_slot)
    last_accepted = slots.row_states[segment_slots, slots.shift[segment_slots]]
    sources = jnp.where(segments.sources == LAST_ACCEPTED, last_accepted, segments.sources)
    columns = take(offset_in_row, last_tokens)
    row_states = slots.row_states.at[segment_slots, columns].set(segments.destinations, mode="drop")
    return slots._replace(row_states=row_states), segments._replace(sources=sources)
