"""Finds the family that serves a config.json, among the files in `families/`."""

import importlib
import pkgutil
from types import ModuleType

import msgspec

from jaxserve.models import families
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.rope import check_rope
from jaxserve.models.spec import ModelSpec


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


def _list_families() -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    return [importlib.import_module(f"{families.__name__}.{name}") for name in names]


def _find_family(config_json: ConfigJson) -> ModuleType:
    """transformers picks its code by `model_type`, and vLLM by `architectures`. So the two have to agree."""
    identity = config_json.parse(_ModelIdentity)
    model_type = identity.model_type
    name = identity.architectures[0] if identity.architectures else model_type or "(none)"
    all_families = _list_families()

    named = [family for family in all_families if name in family.ARCHITECTURES + family.MODEL_TYPES]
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
