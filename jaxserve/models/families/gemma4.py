"""Gemma 4: Gemma 3's layers, with a norm on V, a head size for each kind of layer, and a scalar on each layer's output.

The full layers may take their values from the keys' projection. A mixture of experts may run beside the MLP. In E2B
and E4B, each layer also has an embedding of its own, and the last layers read the keys and values of earlier ones.
"""

from typing import Any

import msgspec
from msgspec.structs import replace

from jaxserve.models import gemma, multimodal, standard
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.experts import BranchNorms, ExpertsSpec
from jaxserve.models.hf_config import ConfigJson, Count, Size, check_heads, read_decoder_config, read_windows
from jaxserve.models.linear import LinearSpec, ModuleRows
from jaxserve.models.per_layer_inputs import PerLayerEmbeddingSpec, PerLayerInputSpec
from jaxserve.models.rope import RopeSpec
from jaxserve.models.spec import Layer, ModelSpec, Residual, block_prefix
from jaxserve.models.tensor_names import Alias
from jaxserve.models.weights import NormSpec

ARCHITECTURES = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
MODEL_TYPES = ("gemma4_text", "gemma4")

_DEFAULT_ROPES: dict[str, Any] = {
    gemma.SLIDING: {"rope_theta": 1e4},
    gemma.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _LayerConfig(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(gemma.GemmaConfig):
    vocab_size: Size = 262144
    num_hidden_layers: Size = 30
    sliding_window: Size | None = 512
    use_bidirectional_attention: str | bool | None = None
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Size = 262144
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False  # It applies to the layers that share.
    attention_k_eq_v: bool = False
    per_layer_config: dict[str, _LayerConfig] | None = None  # By the layer's index. It replaces the next two.
    global_head_dim: Size | None = 512
    num_global_key_value_heads: Size | None = None
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None


def build(config_json: ConfigJson) -> ModelSpec:
    config_json = multimodal.text_config(config_json)
    config = read_decoder_config(config_json, Gemma4Config)
    if config.use_bidirectional_attention not in (None, False, "vision"):
        raise config_json.unsupported("use_bidirectional_attention on text", "causal attention")

    layer_types = config.layer_types or gemma.layer_types(config, period=6)
    layer_types = [*layer_types[:-1], gemma.FULL]  # transformers makes the last layer a full one.
    windows = read_windows(config_json, replace(config, layer_types=layer_types), first_sliding_layer=0)
    ropes = gemma.read_ropes(config_json, config, config.rope_parameters or _DEFAULT_ROPES)
    attentions = []
    for index, window in enumerate(windows):
        is_full = layer_types[index] == gemma.FULL
        layer_config = _with_layers_heads(config, index, is_full)
        check_heads(config_json, layer_config)
        attentions.append(_attention(layer_config, index, ropes[layer_types[index]], window, is_full))
    first_sharing = max(config.num_hidden_layers - config.num_kv_shared_layers, 0)
    attentions = _share_kv(config_json, attentions, layer_types, first_sharing)

    spec = gemma.model(config, [_layer(config_json, config, index, each) for index, each in enumerate(attentions)])
    unused = [f"*layers.{index}.self_attn.[kv]_*" for index in range(first_sharing, len(attentions))]
    per_layer_embedding = _per_layer_embedding(config_json, config)
    spec = replace(spec, aliases=(*spec.aliases, Alias(".moe.experts.", ".experts.")))
    return replace(spec, per_layer_embedding=per_layer_embedding, ignored_tensors=(*spec.ignored_tensors, *unused))


def _layer(config_json: ConfigJson, config: Gemma4Config, index: int, attention: AttentionSpec) -> Layer:
    prefix = f"model.layers.{index}"
    if attention.kv_from and config.use_double_wide_mlp:
        config = replace(config, intermediate_size=2 * config.intermediate_size)
    blocks = list(gemma.layer(config, index, attention, standard.mlp(config, index)))
    if config.enable_moe_block:
        blocks[1] = replace(blocks[1], pre_norm=None, body=_experts(config_json, config, index))
    if size := config.hidden_size_per_layer_input:
        gate = standard.whole_linear(f"{prefix}.per_layer_input_gate", size, config.hidden_size)
        projection = standard.whole_linear(f"{prefix}.per_layer_projection", config.hidden_size, size)
        body = PerLayerInputSpec(index, gate, projection, config.activation)
        blocks.append(Residual(None, body, standard.norm(config, f"{prefix}.post_per_layer_input_norm")))
    return (*blocks[:-1], replace(blocks[-1], output_scale=f"{prefix}.layer_scalar"))


def _share_kv(
    config_json: ConfigJson, attentions: list[AttentionSpec], layer_types: list[str], first_sharing: int
) -> list[AttentionSpec]:
    """From `first_sharing` on, a layer reads the keys and values of the last earlier layer of its type."""
    attentions = list(attentions)
    owners = {layer_type: index for index, layer_type in enumerate(layer_types[:first_sharing])}
    for index, attention in enumerate(attentions[first_sharing:], first_sharing):
        owner = owners.get(layer_types[index])
        if owner is None or attentions[owner].qkv.out_features != attention.qkv.out_features:
            raise config_json.invalid(f"has num_kv_shared_layers, but no earlier layer that is like layer {index}")
        attentions[owner] = replace(attentions[owner], lends_kv=True)
        only_query = replace(attention.qkv, modules=attention.qkv.modules[:1])
        attentions[index] = replace(attention, qkv=only_query, k_norm=None, v_norm=None, kv_from=block_prefix(owner, 0))
    return attentions


def _per_layer_embedding(config_json: ConfigJson, config: Gemma4Config) -> PerLayerEmbeddingSpec | None:
    size = config.hidden_size_per_layer_input
    if not size:
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise config_json.unsupported("a vocab_size_per_layer_input below vocab_size", "a row for every token")
    features = config.num_hidden_layers * size
    table = LinearSpec(
        (ModuleRows("model.embed_tokens_per_layer", config.vocab_size_per_layer_input),), features, "output"
    )
    projection = standard.whole_linear("model.per_layer_model_projection", features, config.hidden_size)
    return PerLayerEmbeddingSpec(table, projection, standard.norm(config, "model.per_layer_projection_norm", size))


def _with_layers_heads(config: Gemma4Config, index: int, is_full: bool) -> Gemma4Config:
    changes = _LayerConfig()
    if config.per_layer_config is not None:
        by_index = {key.lstrip("0") or "0": value for key, value in config.per_layer_config.items()}
        changes = by_index.get(str(index), changes)
    elif is_full:
        kv_heads = config.num_global_key_value_heads if config.attention_k_eq_v else None
        changes = _LayerConfig(config.global_head_dim, kv_heads)
    kv_heads = changes.num_key_value_heads or config.num_key_value_heads
    return replace(config, head_dim=changes.head_dim or config.head_dim, num_key_value_heads=kv_heads)


def _attention(config: Gemma4Config, index: int, rope: RopeSpec, window: int | None, is_full: bool) -> AttentionSpec:
    bias = config.attention_bias
    attention = standard.attention(config, index, rope, window=window, qkv_bias=bias, output_bias=bias, qk_norm=True)
    query, key, value = attention.qkv.modules
    if is_full and config.attention_k_eq_v:
        value = key
    v_norm = NormSpec(None, attention.head_dim, config.rms_norm_eps)
    return replace(attention, qkv=replace(attention.qkv, modules=(query, key, value)), v_norm=v_norm, softmax_scale=1.0)


def _experts(config_json: ConfigJson, config: Gemma4Config, index: int) -> ExpertsSpec:
    if not (config.num_experts and config.top_k_experts and config.moe_intermediate_size):
        raise config_json.invalid("has enable_moe_block, but not num_experts, top_k_experts and moe_intermediate_size")
    prefix = f"model.layers.{index}"

    def norms(pre_norm: str, post_norm: str) -> BranchNorms:
        return BranchNorms(
            standard.norm(config, f"{prefix}.{pre_norm}"), standard.norm(config, f"{prefix}.{post_norm}")
        )

    router = replace(
        standard.router(config_json, config, f"{prefix}.router.proj", config.num_experts, config.top_k_experts),
        norm=NormSpec(f"{prefix}.router.scale", config.hidden_size, config.rms_norm_eps),
        logit_scale=config.hidden_size**-0.5,
        expert_scales=f"{prefix}.router.per_expert_scale",
    )
    return ExpertsSpec(
        router,
        standard.expert(config, prefix, config.moe_intermediate_size),
        shared=standard.mlp(config, index),
        expert_norms=norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
        shared_norms=norms("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
    )
