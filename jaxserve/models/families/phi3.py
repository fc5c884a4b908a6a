"""Phi-3 and Phi-4: Llama's layers with fused projections. RoPE may turn only part of a head, and may be LongRoPE."""

from msgspec.structs import replace

from jaxserve.models import standard
from jaxserve.models.hf_config import ConfigJson, DecoderConfig, Positive, Size, read_decoder_config, read_windows
from jaxserve.models.linear import ModuleRows
from jaxserve.models.rope import read_rope
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Phi3ForCausalLM",)
MODEL_TYPES = ("phi3",)

_KIND_NAMES = {"su": "longrope", "yarn": "longrope"}  # The first checkpoints had these names for it.


class Phi3Config(DecoderConfig):
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None


def build(config_json: ConfigJson) -> ModelSpec:
    config = read_decoder_config(config_json, Phi3Config)
    max_positions = config.max_position_embeddings or 4096
    rope = read_rope(config_json, max_positions, default_share=1.0, default_length=4096, kind_names=_KIND_NAMES)
    layers = []
    for index, window in enumerate(read_windows(config_json, config, first_sliding_layer=0)):
        prefix = f"model.layers.{index}"
        attention = standard.attention(config, index, rope, window=window)
        qkv_rows = []
        first_row = 0
        for rows in attention.qkv.modules:
            qkv_rows.append(ModuleRows(f"{prefix}.self_attn.qkv_proj", rows.num_rows, first_row))
            first_row += rows.num_rows
        attention = replace(attention, qkv=replace(attention.qkv, modules=tuple(qkv_rows)))
        size = config.intermediate_size
        mlp = standard.fused_mlp(config, f"{prefix}.mlp.gate_up_proj", f"{prefix}.mlp.down_proj", size)
        layers.append(standard.layer(config, index, attention, mlp))
    return standard.model(config, layers, rope.max_model_len(max_positions))
