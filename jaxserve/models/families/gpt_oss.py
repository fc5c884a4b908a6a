"""gpt-oss: attention with sinks and alternating windows, and experts with biases and a clamped activation."""

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Positive, Size, read_decoder_config, read_windows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec
from jaxserve_kernels.activation import Activation

ARCHITECTURES = ("GptOssForCausalLM",)
MODEL_TYPES = ("gpt_oss",)

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOssConfig(DecoderConfig):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = 128
    attention_bias: bool = True
    num_local_experts: Size = 128
    num_experts: Size | None = None  # This is another name for the one above.
    num_experts_per_tok: Size = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, GptOssConfig)
    if config.layer_types is None:
        alternating = ("sliding_attention", "full_attention")
        config = replace(config, layer_types=[alternating[index % 2] for index in range(config.num_hidden_layers)])
    if config_json.values.get("rope_parameters") is None:
        config_json = config_json.changed(rope_parameters=_DEFAULT_ROPE)
    max_positions = config.max_position_embeddings or 131072
    rope = read_rope(config_json, max_positions, default_theta=150000.0)
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer=0)):
        attention = standard.attention(config, index, rope, window=window, qkv_bias=bias, output_bias=bias)
        attention = replace(attention, sinks=f"model.layers.{index}.self_attn.sinks")
        layers.append(standard.layer(config, index, attention, _experts(config_json, config, index)))
    return replace(standard.model(config, layers, rope.max_model_len(max_positions)), overflows_float16=True)


def _experts(config_json: ConfigJson, config: GptOssConfig, index: int) -> ExpertsSpec:
    prefix = f"model.layers.{index}.mlp"
    num_experts = config.num_experts or config.num_local_experts
    router = standard.router(config_json, config, f"{prefix}.router", num_experts, config.num_experts_per_tok)
    router = replace(router, linear=replace(router.linear, bias=True))
    activation = Activation(slope=config.swiglu_alpha, limit=config.swiglu_limit, up_offset=1.0)
    expert = replace(standard.expert(config, prefix, config.intermediate_size, bias=True), activation=activation)
    return ExpertsSpec(router, expert, is_stored_interleaved=True)
