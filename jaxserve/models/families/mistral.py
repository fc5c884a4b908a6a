"""Mistral and Ministral: Llama's layers with a sliding window, and no biases."""

from jaxserve.models import standard
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("MistralForCausalLM", "MinistralForCausalLM")
MODEL_TYPES = ("mistral", "ministral")
OTHER_ARCHITECTURES = ("LlamaForCausalLM",)  # Merged models often mix up the two, which have the same tensors.


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, DecoderConfig)
    max_positions = config.max_position_embeddings or 131072
    rope = read_rope(config_json, max_positions)
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer=0)):
        attention = standard.attention(config, index, rope, window=window)
        layers.append(standard.layer(config, index, attention, standard.mlp(config, index)))
    return standard.model(config, layers, rope.max_model_len(max_positions))
