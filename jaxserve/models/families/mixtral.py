"""Mixtral: Mistral's layers, with a mixture of experts for each MLP."""

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Positive, Size, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_names import Alias

ARCHITECTURES = ("MixtralForCausalLM",)
MODEL_TYPES = ("mixtral",)

_ALIASES = (
    Alias(".mlp.", ".block_sparse_moe."),
    Alias(".gate_proj.", ".w1."),
    Alias(".up_proj.", ".w3."),
    Alias(".down_proj.", ".w2."),
)


class MixtralConfig(DecoderConfig):
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts: Size | None = None  # This is another name for the one above.
    num_experts_per_tok: Size = 2


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, MixtralConfig)
    max_positions = config.max_position_embeddings or 131072
    rope = read_rope(config_json, max_positions, default_theta=1e6)
    num_experts = config.num_experts or config.num_local_experts
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer=0)):
        prefix = f"model.layers.{index}.block_sparse_moe"
        router = standard.router(config_json, config, f"{prefix}.gate", num_experts, config.num_experts_per_tok)
        expert = standard.expert(config, prefix, config.intermediate_size, names=("w1", "w3", "w2"))
        attention = standard.attention(config, index, rope, window=window)
        layers.append(standard.layer(config, index, attention, ExpertsSpec(router, expert)))
    return replace(standard.model(config, layers, rope.max_model_len(max_positions)), aliases=_ALIASES)
