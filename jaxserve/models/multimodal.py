"""Finds the text model in a multimodal checkpoint. Its other parts are neither loaded nor, if possible, downloaded."""

from typing import Any

import msgspec
from msgspec.structs import replace

from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_names import Alias

# The first two are how most checkpoints are published, and the third is how transformers 5 holds them.
_WRAPPER_ALIASES = (
    Alias("language_model.model.", "model.", is_prefix=True),
    Alias("language_model.lm_head", "lm_head", is_prefix=True),
    Alias("model.language_model.", "model.", is_prefix=True),
)
_OTHER_PARTS = (
    "vision_tower",
    "vision_model",
    "visual",
    "vision_embedder",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "multi_modal_projector",
)
_KEYS_OF_THE_WHOLE = ("tie_word_embeddings", "dtype", "torch_dtype")


class _Wrapper(msgspec.Struct):
    text_config: dict[str, Any] | None = None


def text_config(config_json: ConfigJson) -> ConfigJson:
    """Returns the config of the text model, which is the whole config if there is no wrapper."""
    values = config_json.parse(_Wrapper).text_config
    if values is None:
        return config_json
    for key in _KEYS_OF_THE_WHOLE:
        if config_json.values.get(key) is not None:
            values = values | {key: config_json.values[key]}
    return config_json.with_values(values)


def as_text_model(spec: ModelSpec) -> ModelSpec:
    """Returns a spec that finds its tensors with or without the wrapper, and ignores those of the other parts."""
    ignored = [f"{prefix}{part}.*" for part in _OTHER_PARTS for prefix in ("", "model.")]
    return replace(spec, aliases=_WRAPPER_ALIASES + spec.aliases, ignored_tensors=(*spec.ignored_tensors, *ignored))
