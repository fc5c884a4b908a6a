"""Qwen3-MoE: Qwen3's layers, with a mixture of experts for most MLPs or all."""

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.hf_config import ConfigJson, Count, DecoderConfig, Size, read_decoder_config, read_windows
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Qwen3MoeForCausalLM",)
MODEL_TYPES = ("qwen3_moe",)


class Qwen3MoeConfig(DecoderConfig):
    num_key_value_heads: Size | None = 4
    attention_bias: bool = False
    use_sliding_window: bool = False
    num_experts: Count = 128
    num_local_experts: Count | None = None  # transformers 5 writes this in the place of the one above.
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, Qwen3MoeConfig)
    max_positions = config.max_position_embeddings or 32768
    rope = read_rope(config_json, max_positions)
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(read_windows(config_json, config, 0 if config.use_sliding_window else None)):
        attention = standard.attention(
            config, index, rope, window=window, qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        layers.append(standard.layer(config, index, attention, _mlp(config_json, config, index)))
    return standard.model(config, layers, rope.max_model_len(max_positions))


def _mlp(config_json: ConfigJson, config: Qwen3MoeConfig, index: int) -> MlpSpec | ExpertsSpec:
    num_experts = config.num_experts if config.num_local_experts is None else config.num_local_experts
    if not num_experts or index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        return standard.mlp(config, index)
    prefix = f"model.layers.{index}.mlp"
    router = standard.router(config_json, config, f"{prefix}.gate", num_experts, config.num_experts_per_tok)
    router = replace(router, renormalize=config.norm_topk_prob)
    return ExpertsSpec(router, standard.expert(config, prefix, config.moe_intermediate_size))
