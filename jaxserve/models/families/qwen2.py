"""Qwen2 and Qwen2.5: Llama's layers with a bias on Q, K and V. The later layers may have a sliding window."""

from jaxserve.models import standard
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Qwen2ForCausalLM",)
MODEL_TYPES = ("qwen2",)


class Qwen2Config(DecoderConfig):
    use_sliding_window: bool = False
    max_window_layers: int = 28


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, Qwen2Config)
    max_positions = config.max_position_embeddings or 32768
    rope = read_rope(config_json, max_positions)
    first_sliding_layer = config.max_window_layers if config.use_sliding_window else None
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer)):
        attention = standard.attention(config, index, rope, window=window, qkv_bias=True)
        layers.append(standard.layer(config, index, attention, standard.mlp(config, index)))
    return standard.model(config, layers, rope.max_model_len(max_positions))
