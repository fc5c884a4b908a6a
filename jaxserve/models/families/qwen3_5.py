"""Qwen3.5, 3.6 and 3.8, the dense models: gated delta-net and gated attention, with or without a vision tower."""

from functools import partial

from jaxserve.models import multimodal, qwen_hybrid, standard
from jaxserve.models.hf_config import ConfigJson, Size, read_decoder_config
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
MODEL_TYPES = ("qwen3_5", "qwen3_5_text")


class Qwen35Config(qwen_hybrid.HybridConfig):
    num_key_value_heads: Size | None = 4


def build(config_json: ConfigJson) -> ModelSpec:
    text = multimodal.text_config(config_json)
    config = read_decoder_config(text, Qwen35Config)
    return multimodal.as_text_model(qwen_hybrid.model(text, config, partial(standard.mlp, config)))
