"""Qwen3.5, 3.6 and 3.8 with experts: the dense models' layers, with a gated shared expert beside the routed ones."""

from functools import partial

from jaxserve.models import multimodal, qwen_hybrid
from jaxserve.models.hf_config import ConfigJson, read_decoder_config
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM")
MODEL_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")


def build(config_json: ConfigJson) -> ModelSpec:
    # No layer is dense, so the file has no size for one. transformers renormalises whatever the file says.
    text = multimodal.text_config(config_json).changed(intermediate_size=1, norm_topk_prob=True)
    config = read_decoder_config(text, qwen_hybrid.HybridMoeConfig)
    return multimodal.as_text_model(qwen_hybrid.model(text, config, partial(qwen_hybrid.experts, text, config)))
