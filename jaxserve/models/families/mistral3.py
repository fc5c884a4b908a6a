"""Mistral Small 3 and Ministral 3 as they are published: a text model of another family, beside a vision tower."""

from jaxserve.models import multimodal
from jaxserve.models.families import ministral3, mistral
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.spec import ModelSpec

ARCHITECTURES = ("Mistral3ForConditionalGeneration",)
MODEL_TYPES = ("mistral3",)


def build(config_json: ConfigJson) -> ModelSpec:
    text = multimodal.text_config(config_json)
    model_type = text.values.get("model_type", "mistral")
    if model_type in mistral.MODEL_TYPES:
        return multimodal.as_text_model(mistral.build(text))
    if model_type in ministral3.MODEL_TYPES:
        return multimodal.as_text_model(ministral3.build(text))
    raise config_json.unsupported(f"a text model of the type {model_type!r}", "one of the type mistral or ministral3")
