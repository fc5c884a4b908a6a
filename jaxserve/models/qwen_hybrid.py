"""What Qwen3-Next and Qwen3.5 share: layers of gated delta-net, with gated attention in every fourth."""

from collections.abc import Callable

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.delta_net import DeltaNetSpec
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Size
from jaxserve.models.linear import LinearSpec, ModuleRows
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.rope import RopeSpec, read_rope
from jaxserve.models.spec import ModelSpec
from jaxserve_kernels.activation import SILU

_RECURRENT = "linear_attention"
_ATTENTION = "full_attention"
# These give the positions of an image three axes. For text all three are the same, which is plain RoPE.
_IMAGE_ROPE_KEYS = ("mrope_section", "mrope_interleaved")


class HybridConfig(DecoderConfig):
    head_dim: Size | None = 256
    attention_bias: bool = False
    attn_output_gate: bool = True
    output_gate_type: str | None = None
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    @property
    def norm_offset(self) -> float:
        return 1.0


class HybridMoeConfig(HybridConfig):
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True


def model(
    config_json: ConfigJson, config: HybridConfig, mlp: Callable[[int], MlpSpec | ExpertsSpec], *, fused: bool = False
) -> ModelSpec:
    """`mlp` gives each layer's MLP. With `fused`, a delta-net layer's six projections are stored in two modules."""
    _check(config_json, config)
    max_positions = config.max_position_embeddings or 32768
    rope = read_rope(_without_image_rope(config_json), max_positions, default_share=0.25)
    layers = []
    for index, kind in enumerate(_layer_types(config_json, config)):
        mixer = _delta_net(config, index, fused) if kind == _RECURRENT else _attention(config, index, rope)
        layers.append(standard.layer(config, index, mixer, mlp(index)))
    spec = standard.model(config, layers, rope.max_model_len(max_positions))
    return replace(spec, ignored_tensors=(*spec.ignored_tensors, "mtp.*", "model.mtp.*"))  # This head only drafts.


def experts(config_json: ConfigJson, config: HybridMoeConfig, index: int) -> ExpertsSpec:
    prefix = f"model.layers.{index}.mlp"
    router = standard.router(config_json, config, f"{prefix}.gate", config.num_experts, config.num_experts_per_tok)
    return ExpertsSpec(
        router=replace(router, renormalize=config.norm_topk_prob),
        expert=standard.expert(config, prefix, config.moe_intermediate_size),
        shared=standard.gated_mlp(config, f"{prefix}.shared_expert", config.shared_expert_intermediate_size),
        shared_gate=standard.whole_linear(f"{prefix}.shared_expert_gate", 1, config.hidden_size),
    )


def _check(config_json: ConfigJson, config: HybridConfig) -> None:
    if config.activation != SILU:
        raise config_json.unsupported(f"hidden_act {config.hidden_act!r} in delta-net layers", "silu")
    if config.output_gate_type not in (None, "silu", "swish"):
        raise config_json.unsupported(f"output_gate_type {config.output_gate_type!r}", "silu")
    if not config.attn_output_gate:
        raise config_json.unsupported("attn_output_gate: false", "gated attention")
    if config.linear_conv_kernel_dim == 1:
        raise config_json.unsupported("linear_conv_kernel_dim 1", "a convolution over 2 tokens or more")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        heads = f"{config.linear_num_value_heads} linear value heads"
        raise config_json.invalid(f"has {heads}, which its {config.linear_num_key_heads} key heads do not divide")


def _layer_types(config_json: ConfigJson, config: HybridConfig) -> list[str]:
    numbers = range(1, config.num_hidden_layers + 1)
    by_interval = [_RECURRENT if number % config.full_attention_interval else _ATTENTION for number in numbers]
    kinds = config.layer_types or by_interval
    if len(kinds) != config.num_hidden_layers or set(kinds) - {_RECURRENT, _ATTENTION} or _ATTENTION not in kinds:
        supported = f"{_RECURRENT} or {_ATTENTION} in each layer, and {_ATTENTION} in one at least"
        raise config_json.unsupported(f"layer_types {kinds}", supported)
    return kinds


def _without_image_rope(config_json: ConfigJson) -> ConfigJson:
    changes = {}
    for field in ("rope_parameters", "rope_scaling"):
        parameters = config_json.values.get(field)
        if isinstance(parameters, dict):
            changes[field] = {key: value for key, value in parameters.items() if key not in _IMAGE_ROPE_KEYS}
    return config_json.changed(**changes)


def _attention(config: HybridConfig, index: int, rope: RopeSpec) -> AttentionSpec:
    bias = config.attention_bias
    attention = standard.attention(config, index, rope, qkv_bias=bias, output_bias=bias, qk_norm=True)
    query, key, value = attention.qkv.modules
    with_gates = replace(query, num_rows=2 * query.num_rows)
    return replace(attention, qkv=replace(attention.qkv, modules=(with_gates, key, value)), gated=True)


def _delta_net(config: HybridConfig, index: int, fused: bool) -> DeltaNetSpec:
    prefix = f"model.layers.{index}.linear_attn"
    num_value_heads = config.linear_num_value_heads
    keys_size = config.linear_num_key_heads * config.linear_key_head_dim
    values_size = num_value_heads * config.linear_value_head_dim
    if fused:
        qkvz = [ModuleRows(f"{prefix}.in_proj_qkvz", 2 * keys_size + 2 * values_size)]
        ba = [ModuleRows(f"{prefix}.in_proj_ba", 2 * num_value_heads)]
    else:
        qkvz = [
            ModuleRows(f"{prefix}.in_proj_qkv", keys_size),
            ModuleRows(f"{prefix}.in_proj_qkv", keys_size, first_row=keys_size),
            ModuleRows(f"{prefix}.in_proj_qkv", values_size, first_row=2 * keys_size),
            ModuleRows(f"{prefix}.in_proj_z", values_size),
        ]
        ba = [ModuleRows(f"{prefix}.in_proj_b", num_value_heads), ModuleRows(f"{prefix}.in_proj_a", num_value_heads)]
    return DeltaNetSpec(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_size=config.linear_conv_kernel_dim,
        qkvz=LinearSpec(tuple(qkvz), config.hidden_size, "output"),
        ba=LinearSpec(tuple(ba), config.hidden_size, "output"),
        conv=f"{prefix}.conv1d.weight",
        log_rates=f"{prefix}.A_log",
        step_biases=f"{prefix}.dt_bias",
        norm=replace(standard.norm(config, f"{prefix}.norm", config.linear_value_head_dim), offset=0.0),
        output=LinearSpec((ModuleRows(f"{prefix}.out_proj", config.hidden_size),), values_size, "input"),
    )
