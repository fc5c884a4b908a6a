"""Builds the parts of a spec under the tensor names that most of transformers' decoders use.

A family takes what fits, changes fields with `msgspec.structs.replace`, and writes out the rest itself.
"""

from collections.abc import Sequence

from jaxserve.models.attention import AttentionSpec
from jaxserve.models.hf_config import DecoderConfig
from jaxserve.models.linear import LinearSpec, ModuleRows
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.rope import RopeSpec
from jaxserve.models.spec import Layer, ModelSpec, Residual
from jaxserve.models.weights import NormSpec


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
        q_norm=NormSpec(f"{prefix}.q_norm.weight", head_dim, config.rms_norm_eps) if qk_norm else None,
        k_norm=NormSpec(f"{prefix}.k_norm.weight", head_dim, config.rms_norm_eps) if qk_norm else None,
    )


def mlp(config: DecoderConfig, index: int, *, bias: bool = False) -> MlpSpec:
    prefix = f"model.layers.{index}.mlp"
    gate = ModuleRows(f"{prefix}.gate_proj", config.intermediate_size)
    up = ModuleRows(f"{prefix}.up_proj", config.intermediate_size)
    down = ModuleRows(f"{prefix}.down_proj", config.hidden_size)
    return MlpSpec(
        gate_up=LinearSpec((gate, up), config.hidden_size, "output", bias),
        down=LinearSpec((down,), config.intermediate_size, "input", bias),
    )


def norm(config: DecoderConfig, module: str) -> NormSpec:
    return NormSpec(f"{module}.weight", config.hidden_size, config.rms_norm_eps)


def layer(config: DecoderConfig, index: int, attention: AttentionSpec, mlp: MlpSpec) -> Layer:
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
