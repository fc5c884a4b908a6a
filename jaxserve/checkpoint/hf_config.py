"""Reads config.json and generation_config.json, in the dialects of transformers 4 and 5."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import UNSET, UnsetType

from jaxserve.architecture import Architecture, Rope
from jaxserve.checkpoint.files import read_json
from jaxserve.checkpoint.quant_config import with_quantization
from jaxserve.config import Config
from jaxserve.errors import StartupError

FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class _Identity(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


class _Rope(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: float | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class _Model(msgspec.Struct):
    """Defaults are those of transformers."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 2048
    num_key_value_heads: Size | None = None
    head_dim: Size | UnsetType | None = UNSET
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    partial_rotary_factor: float | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: Size | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


class Generation(msgspec.Struct):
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


def read_generation(folder: Path) -> Generation:
    generation = read_json(folder / "generation_config.json", Generation, optional=True)
    generation.eos_token_id = generation.eos_ids + read_json(folder / "config.json", Generation).eos_ids
    return generation


def read_architecture(folder: Path, config: Config | None = None) -> Architecture:
    """With the quantisation and the room for adapters that `config` asks for."""
    config = config or Config()
    path = folder / "config.json"
    if not path.exists():
        raise StartupError(f"{folder} has no config.json", "a model in the Hugging Face layout")
    family = _family(path)
    raw = read_json(path, _Model)
    heads, kv_heads = raw.num_attention_heads, raw.num_key_value_heads or raw.num_attention_heads
    if raw.hidden_act not in ("silu", "swish"):
        raise _unsupported(path, f"hidden_act {raw.hidden_act!r}", "silu")
    if heads % kv_heads:
        raise StartupError(f"{path} has {heads} heads, which its {kv_heads} KV heads do not divide", "correct it")
    head_dim = 128 if raw.head_dim is UNSET and family == "qwen3" else raw.head_dim
    rope = _rope(path, raw)
    stretched = {"linear": raw.max_position_embeddings, "yarn": rope.original_length}.get(rope.kind, 0) * rope.factor
    attention_bias = raw.attention_bias and family in ("llama", "qwen3")
    model = Architecture(
        vocab=raw.vocab_size,
        embed=raw.hidden_size,
        mlp=raw.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim if isinstance(head_dim, int) else raw.hidden_size // heads,
        windows=_windows(path, raw, family),
        max_length=max(raw.max_position_embeddings, int(stretched)),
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


def check_length(model: Architecture, asked: int | None) -> None:
    if asked and asked > model.max_length:
        problem = f"--max-model-len is {asked}, but the model allows {model.max_length} tokens"
        raise StartupError(problem, f"--max-model-len {model.max_length}")


def _unsupported(path: Path, what: str, supported: str) -> StartupError:
    return StartupError(f"{path} asks for {what}, which is not supported", f"a model with {supported}")


def _family(path: Path) -> str:
    identity = read_json(path, _Identity)
    name = identity.architectures[0] if identity.architectures else identity.model_type or "(none)"
    if name not in (*FAMILIES, *FAMILIES.values()):
        raise _unsupported(path, f"the architecture {name}", "one of " + ", ".join(FAMILIES))
    return FAMILIES.get(name, name)


def _windows(path: Path, raw: _Model, family: str) -> tuple[int | None, ...]:
    layers = range(raw.num_hidden_layers)
    if family == "llama" or (family != "mistral" and not raw.use_sliding_window):
        return (None,) * len(layers)
    if raw.layer_types is None:
        return tuple(raw.sliding_window if family == "mistral" or i >= raw.max_window_layers else None for i in layers)
    if len(raw.layer_types) != len(layers) or set(raw.layer_types) - {"full_attention", "sliding_attention"}:
        raise _unsupported(path, f"layer_types {raw.layer_types}", "full_attention or sliding_attention in each layer")
    return tuple(raw.sliding_window if kind == "sliding_attention" else None for kind in raw.layer_types)


def _rope(path: Path, raw: _Model) -> Rope:
    given = raw.rope_scaling or raw.rope_parameters or _Rope()
    kind = given.rope_type or given.type or "default"
    if (given.partial_rotary_factor or raw.partial_rotary_factor or 1) != 1:
        raise _unsupported(path, "partial_rotary_factor", "RoPE on whole heads")

    def required(name: str) -> float:
        if (value := getattr(given, name)) is None:
            raise StartupError(f"{path} asks for {kind} RoPE but gives no {name}", "correct it")
        return float(value)

    original = given.original_max_position_embeddings or raw.max_position_embeddings
    theta = given.rope_theta or raw.rope_theta or (raw.rope_parameters or given).rope_theta or 10000.0
    if kind == "default":
        return Rope("default", theta, 1.0, original)
    if kind == "linear":
        return Rope("linear", theta, required("factor"), original)
    if kind == "llama3":
        turns = required("low_freq_factor"), required("high_freq_factor")
        return Rope("llama3", theta, required("factor"), original, *turns)
    if kind != "yarn":
        raise _unsupported(path, f"RoPE of the kind {kind!r}", "default, linear, llama3 or yarn RoPE")
    factor = given.factor or raw.max_position_embeddings / original

    def gain(scale: float) -> float:
        return 0.1 * scale * math.log(max(factor, 1)) + 1

    amplitude = gain(given.mscale) / gain(given.mscale_all_dim) if given.mscale and given.mscale_all_dim else gain(1)
    turns = given.beta_slow or 1.0, given.beta_fast or 32.0
    return Rope("yarn", theta, factor, original, *turns, given.truncate, given.attention_factor or amplitude)
