"""Builds the parts of a spec that the generations of Gemma share."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from jaxserve.models import multimodal, standard
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Positive, Size
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.rope import RopeSpec, read_rope
from jaxserve.models.spec import Layer, ModelSpec, Residual

FULL = "full_attention"
SLIDING = "sliding_attention"

_DEFAULT_MAX_POSITIONS = 131072


class GemmaConfig(DecoderConfig):
    """Published configs leave out whatever has its default value."""

    vocab_size: Size = 262144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    final_logit_softcapping: Positive | None = None
    rope_parameters: dict[str, dict[str, Any] | None] | None = None  # By the type of layer.


def layer_types(config: GemmaConfig, period: int) -> list[str]:
    return [SLIDING if (index + 1) % period else FULL for index in range(config.num_hidden_layers)]


def read_ropes(config_json: ConfigJson, config: GemmaConfig, parameters: Mapping[str, Any]) -> dict[str, RopeSpec]:
    """Returns the RoPE of each type of layer."""
    max_positions = config.max_position_embeddings or _DEFAULT_MAX_POSITIONS
    ropes = {}
    for layer_type in (FULL, SLIDING):
        if not parameters.get(layer_type):
            raise config_json.invalid(f"has no rope_parameters for {layer_type}")
        one_type = config_json.with_values({"rope_parameters": parameters[layer_type]})
        ropes[layer_type] = read_rope(one_type, max_positions)
    return ropes


def layer(config: GemmaConfig, index: int, attention: AttentionSpec, mlp: MlpSpec) -> Layer:
    """Returns attention and then an MLP, each with a norm before it and after it."""
    names = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
    norms = [standard.norm(config, f"model.layers.{index}.{name}") for name in names]
    return Residual(norms[0], attention, norms[1]), Residual(norms[2], mlp, norms[3])


def model(config: GemmaConfig, layers: Sequence[Layer]) -> ModelSpec:
    """`max_position_embeddings` is the longest context, with RoPE's scaling in it already."""
    spec = standard.model(config, layers, config.max_position_embeddings or _DEFAULT_MAX_POSITIONS)
    spec = replace(spec, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)
    return multimodal.as_text_model(spec)
