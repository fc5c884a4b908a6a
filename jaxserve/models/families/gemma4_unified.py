"""Gemma 4 12B, whose text model is Gemma 4's with other defaults, and with neither experts nor per-layer embeddings."""

from jaxserve.models import multimodal
from jaxserve.models.families import gemma4
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
MODEL_TYPES = ("gemma4_unified_text", "gemma4_unified")

_DEFAULTS = {"sliding_window": 1024, "max_position_embeddings": 262144}


def build(config_json: ConfigJson) -> ModelSpec:
    text = multimodal.text_config(config_json)
    text = text.with_values({**_DEFAULTS, **text.values})
    return gemma4.build(text.changed(hidden_size_per_layer_input=0, enable_moe_block=False))
