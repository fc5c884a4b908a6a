"""Llama 2 to 3.3, and the many models that share its layout, such as SmolLM2."""

from jaxserve.models import standard
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("LlamaForCausalLM",)
MODEL_TYPES = ("llama",)
OTHER_ARCHITECTURES = ("MistralForCausalLM",)  # Merged models often mix up the two, which have the same tensors.


class LlamaConfig(DecoderConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, LlamaConfig)
    max_positions = config.max_position_embeddings or 2048
    rope = read_rope(config_json, max_positions)
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer=None)):
        attention = standard.attention(config, index, rope, window=window, qkv_bias=bias, output_bias=bias)
        mlp = standard.mlp(config, index, bias=config.mlp_bias)
        layers.append(standard.layer(config, index, attention, mlp))
    return standard.model(config, layers, rope.max_model_len(max_positions))
