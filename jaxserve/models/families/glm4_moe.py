"""GLM-4.5 to 4.7: RoPE on half of each head, dense first layers, then experts with sigmoid scores and a shared MLP."""

from typing import Literal

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.hf_config import (
    ConfigJson,
    Count,
    DecoderConfig,
    Positive,
    Size,
    read_decoder_config,
    read_windows,
)
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Glm4MoeForCausalLM",)
MODEL_TYPES = ("glm4_moe",)


class Glm4MoeConfig(DecoderConfig):
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    n_routed_experts: Size = 128
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 1408
    scoring_func: Literal["sigmoid"] = "sigmoid"
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    num_nextn_predict_layers: Count = 1


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, Glm4MoeConfig)
    max_positions = config.max_position_embeddings or 131072
    rope = read_rope(config_json, max_positions, default_share=0.5)
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer=None)):
        attention = standard.attention(
            config, index, rope, window=window, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
        )
        is_dense = index < config.first_k_dense_replace
        mlp = standard.mlp(config, index) if is_dense else _experts(config_json, config, index)
        layers.append(standard.layer(config, index, attention, mlp))
    spec = standard.model(config, layers, rope.max_model_len(max_positions))
    # The checkpoint has more layers, which draft tokens for speculative decoding.
    draft_layers = [f"model.layers.{len(layers) + index}.*" for index in range(config.num_nextn_predict_layers)]
    return replace(spec, ignored_tensors=(*spec.ignored_tensors, *draft_layers))


def _experts(config_json: ConfigJson, config: Glm4MoeConfig, index: int) -> ExpertsSpec:
    num_experts = config.n_routed_experts
    top_k = config.num_experts_per_tok
    group_size, left_over = divmod(num_experts, config.n_group)
    if left_over or group_size < 2 or config.topk_group > config.n_group or config.topk_group * group_size < top_k:
        groups = f"n_group {config.n_group} and topk_group {config.topk_group}"
        raise config_json.invalid(f"has {groups}, which cannot give {top_k} of {num_experts} experts")

    prefix = f"model.layers.{index}.mlp"
    router = replace(
        standard.router(config_json, config, f"{prefix}.gate", num_experts, top_k),
        scoring="sigmoid",
        renormalize=config.norm_topk_prob,
        selection_bias=f"{prefix}.gate.e_score_correction_bias",
        num_groups=config.n_group,
        top_groups=config.topk_group,
        weight_scale=config.routed_scaling_factor,
    )
    shared = None
    if config.n_shared_experts:
        shared_size = config.n_shared_experts * config.moe_intermediate_size
        shared = standard.gated_mlp(config, f"{prefix}.shared_experts", shared_size)
    return ExpertsSpec(router, standard.expert(config, prefix, config.moe_intermediate_size), shared)
