"""Ministral 3 and Devstral 2: Mistral's layers with YaRN, and queries that grow with their position."""

from typing import Any

import msgspec
from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.attention import QueryGrowth
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Positive, Size, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Ministral3ForCausalLM",)
MODEL_TYPES = ("ministral3",)

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3Config(DecoderConfig):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _GrowthKeys(msgspec.Struct):
    llama_4_scaling_beta: float
    original_max_position_embeddings: Size


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, Ministral3Config)
    parameters = config.rope_scaling or config.rope_parameters or _DEFAULT_ROPE
    growth = None
    if parameters.get("llama_4_scaling_beta"):
        keys = config_json.with_values(parameters).parse(_GrowthKeys)
        growth = QueryGrowth(keys.llama_4_scaling_beta, keys.original_max_position_embeddings)
    parameters = parameters | {"llama_4_scaling_beta": None, "max_position_embeddings": None}

    max_positions = config.max_position_embeddings or 262144
    rope = read_rope(config_json.changed(rope_parameters=parameters, rope_scaling=None), max_positions)
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer=0)):
        attention = replace(standard.attention(config, index, rope, window=window), query_growth=growth)
        layers.append(standard.layer(config, index, attention, standard.mlp(config, index)))
    return standard.model(config, layers, rope.max_model_len(max_positions))
