"""Gemma 3: a norm before and after each body, norms on Q and K, and sliding layers with a RoPE of their own."""

from typing import Any

from msgspec.structs import replace

from jaxserve.models import gemma, multimodal, standard
from jaxserve.models.hf_config import ConfigJson, Positive, Size, read_decoder_config, read_windows
from jaxserve.models.rope import RopeSpec
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
MODEL_TYPES = ("gemma3_text", "gemma3")


class Gemma3Config(gemma.GemmaConfig):
    vocab_size: Size = 262208
    num_hidden_layers: Size = 26
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    rope_scaling: dict[str, Any] | None = None

    @property
    def norm_offset(self) -> float:
        return 1.0


def build(config_json: ConfigJson) -> ModelSpec:
    if config_json.values.get("text_config"):  # In transformers, the wrapper computes the logits, with no cap.
        config_json = multimodal.text_config(config_json).changed(final_logit_softcapping=None)
    config = read_decoder_config(config_json, Gemma3Config)
    layer_types = config.layer_types or gemma.layer_types(config, config.sliding_window_pattern)
    windows = read_windows(config_json, replace(config, layer_types=layer_types), first_sliding_layer=0)
    ropes = _read_ropes(config_json, config)
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(windows):
        rope = ropes[layer_types[index]]
        attention = standard.attention(
            config, index, rope, window=window, qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        attention = replace(attention, softmax_scale=config.query_pre_attn_scalar**-0.5)
        layers.append(gemma.layer(config, index, attention, standard.mlp(config, index)))
    return replace(gemma.model(config, layers), overflows_float16=True)


def _read_ropes(config_json: ConfigJson, config: Gemma3Config) -> dict[str, RopeSpec]:
    """transformers 4 wrote two thetas and `rope_scaling`, which applies to the full layers alone."""
    given = config.rope_parameters or {}
    full = {"rope_theta": config.rope_theta} | (given.get(gemma.FULL) or {}) | (config.rope_scaling or {})
    sliding = {"rope_theta": config.rope_local_base_freq} | (given.get(gemma.SLIDING) or {})
    return gemma.read_ropes(config_json, config, {gemma.FULL: full, gemma.SLIDING: sliding})
