"""Reads the fields of config.json that most families share, in the dialects of transformers 4 and 5."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from jaxserve.errors import StartupError
from jaxserve_kernels.activation import GELU_TANH, SILU, Activation

T = TypeVar("T")

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

# If one of these keys has any other value, transformers or vLLM computes something else than a plain decoder. A family
# that honours such a key makes it a field of its config class, and then it is not checked here.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (None, False),
    "llama_4_scaling": (None,),
    "attention_chunk_size": (None,),
    "per_layer_config": (None, {}),
    "logit_scale": (None, 1),
    "attn_logit_softcapping": (None,),
    "dual_chunk_attention_config": (None, {}),
    "shared_expert_intermediate_size": (None, 0),
}

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


@dataclass(frozen=True)
class ConfigJson:
    """The content of a config.json, with its path for error messages."""

    path: Path
    values: Mapping[str, Any]
    max_model_len: int | None = None  # This is --max-model-len, by which LongRoPE chooses its factors.
    is_overridden: bool = False  # Whether --hf-overrides has changed the values.

    def with_values(self, values: Mapping[str, Any]) -> "ConfigJson":
        """Returns a part of the file, or other values in its place."""
        return replace(self, values=values)

    def changed(self, **changes: Any) -> "ConfigJson":
        return self.with_values({**self.values, **changes})

    def parse(self, kind: type[T]) -> T:
        """Returns the keys that `kind` has fields for, checked against their types."""
        try:
            return msgspec.convert(self.values, kind)
        except msgspec.ValidationError as error:
            raise self.invalid(f"is not as expected: {error}") from None

    def invalid(self, problem: str) -> StartupError:
        fix = "correct --hf-overrides" if self.is_overridden else "correct it, or download it again"
        return StartupError(f"{self._source} {problem}", fix)

    def unsupported(self, what: str, supported: str) -> StartupError:
        return unsupported_error(self._source, what, supported)

    @property
    def _source(self) -> str:
        return f"{self.path} with --hf-overrides" if self.is_overridden else str(self.path)


def unsupported_error(source: Path | str, what: str, supported: str) -> StartupError:
    return StartupError(f"{source} asks for {what}, which is not supported", f"a model with {supported}")


class DecoderConfig(msgspec.Struct):
    """The fields that families share. A family's subclass adds fields, or changes defaults.

    Each family has its own defaults in transformers. These suit Llama, Mistral and Qwen.
    """

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    @property
    def activation(self) -> Activation:
        return _ACTIVATIONS[self.hidden_act]

    @property
    def norm_offset(self) -> float:
        """What the family adds to the stored scale of each norm."""
        return 0.0


ConfigT = TypeVar("ConfigT", bound=DecoderConfig)


def read_decoder_config(config_json: ConfigJson, kind: type[ConfigT]) -> ConfigT:
    """Parses a family's config, and refuses by name any value that its model would not honour."""
    for key, plain_values in _PLAIN_VALUES.items():
        value = config_json.values.get(key, plain_values[0])
        if value not in plain_values and key not in kind.__struct_fields__:
            text = msgspec.json.encode(value).decode()
            raise config_json.unsupported(f"{key}: {text[:100]}", f"no {key}")

    config = config_json.parse(kind)
    if config.hidden_act not in _ACTIVATIONS:
        key = kind.__struct_encode_fields__[kind.__struct_fields__.index("hidden_act")]
        raise config_json.unsupported(f"{key} {config.hidden_act!r}", "silu or gelu_pytorch_tanh")
    check_heads(config_json, config)
    return config


def check_heads(config_json: ConfigJson, config: DecoderConfig) -> None:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    if heads % kv_heads:
        raise config_json.invalid(f"has {heads} heads, which its {kv_heads} KV heads do not divide")


def read_windows(config_json: ConfigJson, config: DecoderConfig, first_sliding_layer: int | None) -> list[int | None]:
    """Returns each layer's sliding window, or None for full attention.

    `layer_types` decides if it is there. Otherwise the layers from `first_sliding_layer` on have the window. If that is
    None, the family has windows turned off.
    """
    num_layers = config.num_hidden_layers
    layer_types = config.layer_types
    if first_sliding_layer is None:
        other_types = sorted(set(layer_types or ()) - {"full_attention"})
        if other_types:
            what = f"{other_types[0]} in layer_types, though its model_type or use_sliding_window turns windows off"
            raise config_json.unsupported(what, "full_attention in each layer")
        return [None] * num_layers
    if layer_types is None:
        return [config.sliding_window if index >= first_sliding_layer else None for index in range(num_layers)]
    if len(layer_types) != num_layers or set(layer_types) - {"full_attention", "sliding_attention"}:
        raise config_json.unsupported(f"layer_types {layer_types}", "full_attention or sliding_attention in each layer")
    return [config.sliding_window if kind == "sliding_attention" else None for kind in layer_types]
