"""Qwen3: Llama's layers with a norm on each head of Q and K. The later layers may have a sliding window."""

from jaxserve.models import standard
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Size, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Qwen3ForCausalLM",)
MODEL_TYPES = ("qwen3",)


class Qwen3Config(DecoderConfig):
    head_dim: Size | None = 128
    attention_bias: bool = False
    use_sliding_window: bool = False
    max_window_layers: int = 28


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, Qwen3Config)
    max_positions = config.max_position_embeddings or 32768
    rope = read_rope(config_json, max_positions)
    first_sliding_layer = config.max_window_layers if config.use_sliding_window else None
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer)):
        attention = standard.attention(
            config, index, rope, window=window, qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        layers.append(standard.layer(config, index, attention, standard.mlp(config, index)))
    return standard.model(config, layers, rope.max_model_len(max_positions))
