"""Builds the parts of a spec under the tensor names that most of transformers' decoders use.

A family takes what fits, changes fields with `msgspec.structs.replace`, and writes out the rest itself.
"""

from collections.abc import Sequence

from jaxserve.models.attention import AttentionSpec
from jaxserve.models.delta_net import DeltaNetSpec
from jaxserve.models.experts import ExpertsSpec, RouterSpec
from jaxserve.models.hf_config import ConfigJson, DecoderConfig
from jaxserve.models.linear import LinearSpec, ModuleRows
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.rope import RopeSpec
from jaxserve.models.spec import Layer, ModelSpec, Residual
from jaxserve.models.tensor_names import ALL_EXPERTS
from jaxserve.models.weights import NormSpec

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def attention(
    config: DecoderConfig,
    index: int,
    rope: RopeSpec | None,
    *,
    window: int | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
) -> AttentionSpec:
    prefix = f"model.layers.{index}.self_attn"
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads or num_heads
    head_dim = config.head_dim or config.hidden_size // num_heads
    query = ModuleRows(f"{prefix}.q_proj", num_heads * head_dim)
    key = ModuleRows(f"{prefix}.k_proj", num_kv_heads * head_dim)
    value = ModuleRows(f"{prefix}.v_proj", num_kv_heads * head_dim)
    output = ModuleRows(f"{prefix}.o_proj", config.hidden_size)
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        qkv=LinearSpec((query, key, value), config.hidden_size, "output", qkv_bias),
        output=LinearSpec((output,), query.num_rows, "input", output_bias),
        rope=rope,
        window=window,
        q_norm=norm(config, f"{prefix}.q_norm", head_dim) if qk_norm else None,
        k_norm=norm(config, f"{prefix}.k_norm", head_dim) if qk_norm else None,
    )


def mlp(config: DecoderConfig, index: int, *, bias: bool = False) -> MlpSpec:
    return gated_mlp(config, f"model.layers.{index}.mlp", config.intermediate_size, bias=bias)


def gated_mlp(
    config: DecoderConfig, prefix: str, size: int, *, names: Sequence[str] = _PROJECTIONS, bias: bool = False
) -> MlpSpec:
    """`names` are those of the gate, the up projection and the down projection."""
    gate, up, down = (f"{prefix}.{name}" for name in names)
    return _mlp_of(config, ModuleRows(gate, size), ModuleRows(up, size), down, bias)


def fused_mlp(config: DecoderConfig, gate_up: str, down: str, size: int) -> MlpSpec:
    """One module has the rows of the gate and then those of the up projection."""
    return _mlp_of(config, ModuleRows(gate_up, size), ModuleRows(gate_up, size, first_row=size), down, bias=False)


def expert(
    config: DecoderConfig, prefix: str, size: int, *, names: Sequence[str] = _PROJECTIONS, bias: bool = False
) -> MlpSpec:
    """Describes each of the modules `PREFIX.experts.0`, `PREFIX.experts.1` and so on."""
    return gated_mlp(config, f"{prefix}.experts.{ALL_EXPERTS}", size, names=names, bias=bias)


def router(config_json: ConfigJson, config: DecoderConfig, module: str, num_experts: int, top_k: int) -> RouterSpec:
    """Returns a router whose weights are a softmax over the chosen experts."""
    if not 0 < top_k <= num_experts:
        raise config_json.invalid(f"gives each token {top_k} of {num_experts} experts")
    return RouterSpec(whole_linear(module, num_experts, config.hidden_size), top_k)


def whole_linear(module: str, out_features: int, in_features: int) -> LinearSpec:
    """Returns a layer that every device holds whole."""
    return LinearSpec((ModuleRows(module, out_features),), in_features, "none")


def norm(config: DecoderConfig, module: str, size: int | None = None) -> NormSpec:
    return NormSpec(f"{module}.weight", size or config.hidden_size, config.rms_norm_eps, config.norm_offset)


def layer(
    config: DecoderConfig, index: int, attention: AttentionSpec | DeltaNetSpec, mlp: MlpSpec | ExpertsSpec
) -> Layer:
    """Returns attention and then an MLP, each with a norm before it."""
    return (
        Residual(norm(config, f"model.layers.{index}.input_layernorm"), attention),
        Residual(norm(config, f"model.layers.{index}.post_attention_layernorm"), mlp),
    )


def model(config: DecoderConfig, layers: Sequence[Layer], max_model_len: int) -> ModelSpec:
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        embedding="model.embed_tokens",
        layers=tuple(layers),
        final_norm=norm(config, "model.norm"),
        head=LinearSpec((ModuleRows("lm_head", config.vocab_size),), config.hidden_size, "output"),
        tie_word_embeddings=config.tie_word_embeddings,
        max_model_len=max_model_len,
        dtype=config.dtype or config.torch_dtype or "float32",
        ignored_tensors=("*inv_freq",),  # Older checkpoints store RoPE's frequencies.
    )


def _mlp_of(config: DecoderConfig, gate: ModuleRows, up: ModuleRows, down: str, bias: bool) -> MlpSpec:
    return MlpSpec(
        gate_up=LinearSpec((gate, up), config.hidden_size, "output", bias),
        down=LinearSpec((ModuleRows(down, config.hidden_size),), gate.num_rows, "input", bias),
        activation=config.activation,
    )
