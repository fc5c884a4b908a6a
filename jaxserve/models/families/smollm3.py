"""SmolLM3: Llama's layers, of which some have no RoPE. Those may have a sliding window."""

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Size, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("SmolLM3ForCausalLM",)
MODEL_TYPES = ("smollm3",)


class SmolLm3Config(DecoderConfig):
    num_key_value_heads: Size | None = 4
    tie_word_embeddings: bool = True
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # Despite the name, a 1 means that the layer has RoPE.
    no_rope_layer_interval: Size = 4
    attention_bias: bool = False
    mlp_bias: bool = False


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, SmolLm3Config)
    num_layers = config.num_hidden_layers
    has_rope = config.no_rope_layers or [(index + 1) % config.no_rope_layer_interval for index in range(num_layers)]
    if len(has_rope) < num_layers:
        raise config_json.invalid(f"has {num_layers} layers, but only {len(has_rope)} entries in no_rope_layers")
    if config.use_sliding_window and config.layer_types is None:
        layer_types = ["full_attention" if each else "sliding_attention" for each in has_rope[:num_layers]]
        config = replace(config, layer_types=layer_types)

    max_positions = config.max_position_embeddings or 32768
    rope = read_rope(config_json, max_positions, default_theta=2e6)
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(read_windows(config_json, config, 0 if config.use_sliding_window else None)):
        layer_rope = rope if has_rope[index] else None
        attention = standard.attention(config, index, layer_rope, window=window, qkv_bias=bias, output_bias=bias)
        layers.append(standard.layer(config, index, attention, standard.mlp(config, index, bias=config.mlp_bias)))
    return standard.model(config, layers, rope.max_model_len(max_positions))
