"""Finds the family that serves a config.json, among the files in `families/`."""

import importlib
import pkgutil
import re
from types import ModuleType

import msgspec

from jaxserve.errors import StartupError
from jaxserve.models import families
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.rope import check_rope
from jaxserve.models.spec import ModelSpec

# These are named in the error, since most embedding models are among them.
_ENCODER_TYPES = ("roberta", "deberta", "mpnet", "electra", "new", "gte", "t5")  # And any kind of BERT.


class _ModelIdentity(msgspec.Struct):
    architectures: list[str] | None = None
    model_type: str | None = None


def build_spec(config_json: ConfigJson) -> ModelSpec:
    spec: ModelSpec = _find_family(config_json).build(config_json)
    for attention in spec.attention_layers():
        if attention.rope:
            check_rope(config_json, attention.rope, attention.head_dim)
    if spec.overflows_float16 and spec.dtype == "float16":  # Quantisation tools write that for any model.
        return msgspec.structs.replace(spec, dtype="bfloat16")
    return spec


def is_headless(config_json: ConfigJson) -> bool:
    """Says whether the checkpoint was saved from a class such as `MistralModel`, which has no head."""
    architectures = config_json.parse(_ModelIdentity).architectures
    return bool(architectures and architectures[0].endswith("Model"))


def _list_families() -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    return [importlib.import_module(f"{families.__name__}.{name}") for name in names]


def _find_family(config_json: ConfigJson) -> ModuleType:
    """transformers picks its code by `model_type`, and vLLM by `architectures`. So the two have to agree."""
    identity = config_json.parse(_ModelIdentity)
    model_type = identity.model_type
    name = identity.architectures[0] if identity.architectures else model_type or "(none)"
    all_families = _list_families()

    with_head = {re.sub("(Text)?Model$", head, name) for head in ("ForCausalLM", "ForConditionalGeneration")}
    named = [family for family in all_families if with_head.intersection(family.ARCHITECTURES + family.MODEL_TYPES)]
    if not named and _is_encoder(model_type):
        problem = f"{config_json.path} describes {name}, an encoder model, and only decoders are served"
        raise StartupError(problem, "for embeddings, a model such as Qwen/Qwen3-Embedding-0.6B")
    if not named:
        architectures = [architecture for family in all_families for architecture in family.ARCHITECTURES]
        raise config_json.unsupported(f"the architecture {name}", "one of " + ", ".join(architectures))
    if not model_type:
        return named[0]
    for family in all_families:
        accepts_name = family in named or name in getattr(family, "OTHER_ARCHITECTURES", ())
        if accepts_name and model_type in family.MODEL_TYPES:
            return family
    expected = named[0].MODEL_TYPES[0]
    raise config_json.unsupported(f"{name} with the model_type {model_type!r}", f"the model_type {expected!r}")


def _is_encoder(model_type: str | None) -> bool:
    words = re.split("[-_]", model_type or "")
    return any(word in _ENCODER_TYPES or word.endswith("bert") for word in words)
