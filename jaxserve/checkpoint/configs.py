"""Reads config.json and generation_config.json, in the dialects of transformers 4 and 5."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, UnsetType

from jaxserve.checkpoint.files import read_json, unsupported
from jaxserve.checkpoint.quantization.detect import with_quantization
from jaxserve.checkpoint.rope_config import Positive, Size, read_rope
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelConfig

FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
# transformers picks its code by model_type. These do the same arithmetic as one of the families.
_MODEL_TYPES = {family: family for family in FAMILIES.values()} | {"ministral": "mistral"}
_DEFAULT_POSITIONS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}
# transformers or vLLM computes something else for these families if one of these keys has any other value.
_ONLY_VALUES: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (None, False),
    "llama_4_scaling": (None,),
    "attention_chunk_size": (None,),
    "per_layer_config": (None, {}),
    "logit_scale": (None, 1),
}

Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class _Identity(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


class _Model(msgspec.Struct):
    """Defaults are those of transformers."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size | None = None
    num_key_value_heads: Size | None = None
    head_dim: Size | UnsetType | None = UNSET
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: Size | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


class GenerationConfig(msgspec.Struct):
    """How the model's makers ask for it to be sampled."""

    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Positive | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    max_new_tokens: Size | None = None

    @property
    def eos_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def read_generation(folder: Path) -> GenerationConfig:
    generation = read_json(folder / "generation_config.json", GenerationConfig, optional=True)
    generation.eos_token_id = generation.eos_ids + read_json(folder / "config.json", GenerationConfig).eos_ids
    return generation


def read_model_config(folder: Path, config: Config | None = None) -> ModelConfig:
    """With the quantisation and the room for adapters that `config` asks for."""
    config = config or Config()
    path = folder / "config.json"
    if not path.exists():
        raise StartupError(f"{folder} has no config.json", "a model in the Hugging Face layout")
    family = _family(path)
    _refuse_other_arithmetic(path)
    raw = read_json(path, _Model)
    heads, kv_heads = raw.num_attention_heads, raw.num_key_value_heads or raw.num_attention_heads
    if raw.hidden_act not in ("silu", "swish"):
        raise unsupported(path, f"hidden_act {raw.hidden_act!r}", "silu")
    if heads % kv_heads:
        raise StartupError(f"{path} has {heads} heads, which its {kv_heads} KV heads do not divide", "correct it")
    head_dim = 128 if raw.head_dim is UNSET and family == "qwen3" else raw.head_dim
    positions = raw.max_position_embeddings or _DEFAULT_POSITIONS[family]
    rope = read_rope(path, positions)
    stretched = {"linear": positions, "yarn": rope.original_length}.get(rope.kind, 0) * rope.factor
    attention_bias = raw.attention_bias and family in ("llama", "qwen3")
    model = ModelConfig(
        vocab=raw.vocab_size,
        embed=raw.hidden_size,
        mlp=raw.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim if isinstance(head_dim, int) else raw.hidden_size // heads,
        windows=_windows(path, raw, family),
        max_length=max(positions, int(stretched)),
        norm_eps=raw.rms_norm_eps,
        rope=rope,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=raw.mlp_bias and family == "llama",
        qk_norm=family == "qwen3",
        tied_embeddings=raw.tie_word_embeddings,
        dtype=raw.dtype or raw.torch_dtype or "float32",
        adapter_slots=config.adapter_slots,
        adapter_rank=config.max_lora_rank * config.enable_lora,
    )
    return with_quantization(model, folder, None if config.quantization == "none" else config.quantization)


def check_length(model: ModelConfig, asked: int | None) -> None:
    if asked and asked > model.max_length:
        problem = f"--max-model-len is {asked}, but the model allows {model.max_length} tokens"
        raise StartupError(problem, f"--max-model-len {model.max_length}")


def _family(path: Path) -> str:
    identity = read_json(path, _Identity)
    name = identity.architectures[0] if identity.architectures else identity.model_type or "(none)"
    if name not in (*FAMILIES, *FAMILIES.values()):
        raise unsupported(path, f"the architecture {name}", "one of " + ", ".join(FAMILIES))
    named = FAMILIES.get(name, name)
    family = _MODEL_TYPES.get(identity.model_type or named)
    # Merged models often mix up Llama and Mistral, which have the same tensors.
    if not family or (family != named and {family, named} != {"llama", "mistral"}):
        raise unsupported(path, f"{name} with the model_type {identity.model_type!r}", f"the model_type {named!r}")
    return family


def _refuse_other_arithmetic(path: Path) -> None:
    given = read_json(path, dict[str, Any])
    for key, allowed in _ONLY_VALUES.items():
        if key in given and given[key] not in allowed:
            value = msgspec.json.encode(given[key]).decode()
            raise unsupported(path, f"{key}: {value[:100]}", f"no {key}")


def _windows(path: Path, raw: _Model, family: str) -> tuple[int | None, ...]:
    layers = range(raw.num_hidden_layers)
    slides = family == "mistral" or (family != "llama" and raw.use_sliding_window)
    if not slides:
        if others := sorted(set(raw.layer_types or ()) - {"full_attention"}):
            what = f"{others[0]} in layer_types, though its model_type or use_sliding_window turns windows off"
            raise unsupported(path, what, "full_attention in each layer")
        return (None,) * len(layers)
    if raw.layer_types is None:
        return tuple(raw.sliding_window if family == "mistral" or i >= raw.max_window_layers else None for i in layers)
    if len(raw.layer_types) != len(layers) or set(raw.layer_types) - {"full_attention", "sliding_attention"}:
        raise unsupported(path, f"layer_types {raw.layer_types}", "full_attention or sliding_attention in each layer")
    return tuple(raw.sliding_window if kind == "sliding_attention" else None for kind in raw.layer_types)
