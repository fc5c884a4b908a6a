"""Granite 3 and 4: Llama's layers, with multipliers on the embedding, attention, the residuals and the logits.

The MLP is dense, a mixture of experts, or both side by side. Granite 4's Mamba layers are refused.
"""

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.hf_config import ConfigJson, Count, DecoderConfig, Positive, read_decoder_config
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_names import Alias

ARCHITECTURES = (
    "GraniteForCausalLM",
    "GraniteMoeForCausalLM",
    "GraniteMoeSharedForCausalLM",
    "GraniteMoeHybridForCausalLM",
)
MODEL_TYPES = ("granite", "granitemoe", "granitemoeshared", "granitemoehybrid")

_ALIASES = (
    Alias(".block_sparse_moe.input_linear.weight", ".block_sparse_moe.experts.gate_up_proj"),
    Alias(".block_sparse_moe.output_linear.weight", ".block_sparse_moe.experts.down_proj"),
    Alias(".router.weight", ".router.layer.weight"),
)


class GraniteConfig(DecoderConfig):
    model_type: str = "granite"
    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Count | None = None
    position_embedding_type: str | None = None


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, GraniteConfig)
    is_hybrid = config.model_type == "granitemoehybrid"
    layer_types = config.layer_types or ["mamba" if is_hybrid else "attention"]
    if other_types := sorted(set(layer_types) - {"attention", "full_attention"}):
        raise config_json.unsupported(f"{other_types[0]} in layer_types", "attention in each layer")

    max_positions = config.max_position_embeddings or 2048
    rope = read_rope(config_json, max_positions)
    has_rope = not is_hybrid or config.position_embedding_type == "rope"
    bias = config.attention_bias
    layers = []
    for index in range(config.num_hidden_layers):
        attention = standard.attention(config, index, rope if has_rope else None, qkv_bias=bias, output_bias=bias)
        attention = replace(attention, softmax_scale=config.attention_multiplier)
        layer = standard.layer(config, index, attention, _mlp(config_json, config, index))
        layers.append(tuple(replace(block, scale=config.residual_multiplier) for block in layer))
    spec = standard.model(config, layers, rope.max_model_len(max_positions))
    logit_scale = 1 / config.logits_scaling
    return replace(spec, embedding_scale=config.embedding_multiplier, logit_scale=logit_scale, aliases=_ALIASES)


def _mlp(config_json: ConfigJson, config: GraniteConfig, index: int) -> MlpSpec | ExpertsSpec:
    if config.model_type == "granite":
        return standard.mlp(config, index, bias=config.mlp_bias)

    shared_size = config.shared_intermediate_size
    if shared_size is None and config.model_type == "granitemoehybrid":
        shared_size = 1024
    shared = None
    if shared_size and config.model_type != "granitemoe":
        prefix = f"model.layers.{index}.shared_mlp"
        shared = standard.fused_mlp(config, f"{prefix}.input_linear", f"{prefix}.output_linear", shared_size)
    if shared and not config.num_local_experts:
        return shared

    prefix = f"model.layers.{index}.block_sparse_moe"
    module = f"{prefix}.router.layer"
    router = standard.router(config_json, config, module, config.num_local_experts, config.num_experts_per_tok)
    return ExpertsSpec(router, standard.expert(config, prefix, config.intermediate_size), shared)
