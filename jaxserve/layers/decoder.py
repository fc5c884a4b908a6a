"""A decoder-only transformer, built from a `ModelSpec`, over the tokens of all requests end to end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.attention import Attention, AttentionPlanner, AttentionState
from jaxserve.layers.delta_net import DeltaNet
from jaxserve.layers.eagle3 import Eagle3Block
from jaxserve.layers.experts import Experts
from jaxserve.layers.linear import Linear
from jaxserve.layers.mlp import Mlp
from jaxserve.layers.norm import RmsNorm
from jaxserve.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.delta_net import DeltaNetSpec
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.per_layer_inputs import PerLayerInputSpec
from jaxserve.models.spec import Body, Residual, block_prefix
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve_kernels.attention.paged import RaggedBatch
from jaxserve_kernels.delta_net.interface import Segments, StatePool
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.stages import Stage


class DecoderOutput(NamedTuple):
    hidden: jax.Array  # [tokens, hidden]
    kv_cache: list[jax.Array]
    states: dict[str, StatePool]  # By the prefix of each recurrent block.
    features: dict[int, jax.Array]  # The inputs of those of the model's `feature_layers` that are in this stage.


def _make_body(spec: Body, parameters: Parameters, runtime: Runtime, layout: CacheLayout) -> Any:
    if isinstance(spec, AttentionSpec):
        return Attention(spec, parameters, runtime, layout.page_size)
    if isinstance(spec, DeltaNetSpec):
        return DeltaNet(spec, parameters, runtime)
    if isinstance(spec, ExpertsSpec):
        return Experts(spec, parameters, runtime)
    if isinstance(spec, PerLayerInputSpec):
        return PerLayerInput(spec, parameters, runtime)
    return Mlp(spec, parameters, runtime)


class ResidualBlock(nnx.Module):
    def __init__(self, spec: Residual, parameters: Parameters, runtime: Runtime, layout: CacheLayout) -> None:
        self.pre_norm = RmsNorm(spec.pre_norm, parameters, "pre_norm", runtime)
        self.body = _make_body(spec.body, parameters, runtime, layout)
        self.post_norm = RmsNorm(spec.post_norm, parameters, "post_norm", runtime)
        self.scale = spec.scale
        self.output_scale = nnx.Param(parameters.get("output_scale")) if spec.output_scale else None
        self.replicated = sharding(runtime.mesh)

    @jax.jit  # Blocks that are alike are traced once.
    def __call__(self, x: jax.Array, cache: Any, inputs: Any, lora_mask: jax.Array | None) -> tuple[jax.Array, Any]:
        """x is [tokens, hidden], and whole on every device. That takes one all-reduce in each block."""
        update, cache = self.body(self.pre_norm(x), cache, inputs, lora_mask)
        update = self.post_norm(update)
        if self.scale != 1:
            update *= self.scale
        x += update
        if self.output_scale is not None:
            x *= self.output_scale[...]
        return jax.lax.with_sharding_constraint(x, self.replicated), cache


class Decoder(nnx.Module):
    """The embedding and the layers, or the part of them that one pipeline stage runs."""

    def __init__(
        self, model: ModelConfig, stage: Stage, parameters: Parameters, runtime: Runtime, layout: CacheLayout
    ) -> None:
        self.model = model
        self.stage = stage
        self.runtime = runtime
        self.layout = layout
        self.embedding = nnx.Param(parameters.get("embedding.weight")) if stage.first else None
        per_layer = model.spec.per_layer_embedding
        self.per_layer = PerLayerEmbedding(per_layer, parameters.under("per_layer"), runtime) if per_layer else None
        blocks: list[ResidualBlock | Eagle3Block] = []
        for prefix, block in model.spec.blocks(stage.layers):
            if model.spec.eagle and not blocks:
                blocks.append(Eagle3Block(block, model.spec.eagle, parameters, prefix, runtime, layout.page_size))
            else:
                blocks.append(ResidualBlock(block, parameters.under(prefix), runtime, layout))
        self.blocks = nnx.List(blocks)

    def __call__(
        self,
        x: jax.Array,
        kv_cache: list[jax.Array],
        states: dict[str, StatePool],
        rows: RaggedBatch,
        segments: Segments,
        lora_slots: jax.Array | None = None,
        previous_hidden: jax.Array | None = None,
    ) -> DecoderOutput:
        """x is the token ids in the first stage, and the hidden states in the others.

        `lora_slots` gives each token's LoRA slot, counted from 1. An EAGLE head needs `previous_hidden`: for each
        token, the hidden state of the one before it.
        """
        lora_mask = None
        if lora_slots is not None:
            lora_mask = lora_slots[:, None] == 1 + jnp.arange(self.model.weight_format.lora_slots)
        num_real = rows.offsets[-1]
        if self.embedding is not None:
            token_ids = x
            x = self._embed(self.embedding[...], token_ids, num_real)
            if self.per_layer is not None:
                layer_inputs = self.per_layer(token_ids, x, lora_mask)
        if previous_hidden is not None:
            x = jnp.concatenate([x, previous_hidden], axis=1)

        planner = AttentionPlanner(rows, len(x), x.dtype.name, self.model.kv_format, self.layout, self.runtime)
        recurrent_plans = {}
        for shape, backend in self.runtime.kernels.delta_net.items():
            recurrent_plans[shape] = backend.plan(segments, tokens=len(x))
        kv_cache = list(kv_cache)
        states = dict(states)
        new_kv: dict[str, jax.Array | None] = {}
        layer_of_feature = {block_prefix(layer, 0): layer for layer in self.model.feature_layers}
        features = {}
        block_specs = self.model.spec.blocks(self.stage.layers)
        for (prefix, spec), block in zip(block_specs, self.blocks, strict=True):
            if prefix in layer_of_feature:
                features[layer_of_feature[prefix]] = x
            if isinstance(spec.body, AttentionSpec):
                owner = spec.body.kv_from or prefix
                array = self.layout.places[owner].array
                state = AttentionState(kv_cache[array], new_kv.get(owner))
                x, state = block(x, state, planner.inputs_for(spec.body, owner), lora_mask)
                kv_cache[array], new_kv[prefix] = state
            elif isinstance(spec.body, DeltaNetSpec):
                plan = recurrent_plans[spec.body.cache(self.runtime.mesh.size)]
                x, states[prefix] = block(x, states[prefix], plan, lora_mask)
            elif isinstance(spec.body, ExpertsSpec):
                x, _ = block(x, None, num_real, lora_mask)
            elif isinstance(spec.body, PerLayerInputSpec):
                x, _ = block(x, None, layer_inputs[:, spec.body.layer], lora_mask)
            else:
                x, _ = block(x, None, None, lora_mask)
        if self.stage.last and self.stage.layers.stop in self.model.feature_layers:
            features[self.stage.layers.stop] = x
        return DecoderOutput(x, kv_cache, states, features)

    def _embed(self, table: jax.Array, token_ids: jax.Array, num_real: jax.Array) -> jax.Array:
        """Padding tokens get zeros, which stay zeros through every layer. The native matmul skips such rows."""
        is_real = jnp.arange(len(token_ids))[:, None] < num_real
        x = jnp.where(is_real, table[token_ids], 0)
        scale = self.model.spec.embedding_scale
        return x if scale == 1 else x * scale


class LmHead(nnx.Module):
    """The final norm and the logits. It stands apart, so that the programs that sample take only its few weights."""

    def __init__(self, model: ModelConfig, stage: Stage, parameters: Parameters, runtime: Runtime) -> None:
        self.norm = RmsNorm(model.spec.final_norm, parameters, "final_norm", runtime)
        self.linear = Linear(parameters.under(model.head_name(stage)), runtime)
        self.vocab_size = model.spec.head.out_features
        self.logit_scale = model.spec.logit_scale
        self.logit_cap = model.spec.logit_cap
        self.split_by_vocab = sharding(runtime.mesh, None, "vocab")

    def __call__(self, hidden: jax.Array) -> jax.Array:
        """Returns [rows, padded vocabulary] in float32, split across the devices. The padding is -inf."""
        logits = self.linear(self.norm(hidden), dtype=jnp.float32)
        if self.logit_scale != 1:
            logits *= self.logit_scale
        if self.logit_cap:
            logits = self.logit_cap * jnp.tanh(logits / self.logit_cap)
        if logits.shape[1] > self.vocab_size:
            logits = jnp.where(jnp.arange(logits.shape[1]) < self.vocab_size, logits, -jnp.inf)
        return jax.lax.with_sharding_constraint(logits, self.split_by_vocab)
