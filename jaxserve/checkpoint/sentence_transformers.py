"""Reads the files in which sentence-transformers says how a checkpoint's embeddings are pooled."""

from pathlib import Path
from typing import Any

import msgspec

from jaxserve.checkpoint.files import read_json
from jaxserve.models.hf_config import Size, unsupported_error
from jaxserve.models.pooling import PoolingMode, PoolingSpec

_SUPPORTED_MODULES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_OLD_MODE_PREFIX = "pooling_mode_"  # In older files, each mode has a switch of its own.


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _TransformerConfig(msgspec.Struct):
    modality_config: dict[str, Any] = {}
    do_lower_case: bool = False
    processing_kwargs: dict[str, Any] = {}


class _ModelConfig(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None


def has_pooling(folder: Path) -> bool:
    return "Pooling" in map(_class_name, _read_modules(folder))


def read_pooling(folder: Path) -> PoolingSpec:
    """Refuses by name whatever would make sentence-transformers return other vectors."""
    modules = _read_modules(folder)
    if not modules:
        return PoolingSpec()
    names = list(map(_class_name, modules))
    if names not in _SUPPORTED_MODULES:
        raise unsupported_error(
            folder / "modules.json", f"the modules {', '.join(names)}", "only Pooling and Normalize"
        )

    transformer_path = folder / "sentence_bert_config.json"
    transformer = read_json(transformer_path, _TransformerConfig, optional=True)
    for key in ("do_lower_case", "processing_kwargs"):
        if getattr(transformer, key):
            raise unsupported_error(transformer_path, key, f"no {key}")

    model = read_json(folder / "config_sentence_transformers.json", _ModelConfig, optional=True)
    prompt = model.prompts.get(model.default_prompt_name or "") or ""
    as_chat = "message" in transformer.modality_config
    pooling_path = folder / modules[1].path / "config.json"
    pooling = read_json(pooling_path, dict[str, Any])
    mode = _read_mode(pooling_path, pooling)
    if mode == "mean" and prompt and not as_chat and not pooling.get("include_prompt", True):
        raise unsupported_error(pooling_path, "a mean without the default prompt", "include_prompt: true")
    return PoolingSpec(mode, "Normalize" in names, model.truncate_dim, prompt, as_chat)


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / "modules.json"
    return read_json(path, list[_Module]) if path.exists() else []


def _class_name(module: _Module) -> str:
    """The library has moved its classes between versions. A checkpoint's own class keeps its whole name."""
    if module.type.startswith("sentence_transformers."):
        return module.type.rpartition(".")[2]
    return module.type


def _read_mode(path: Path, pooling: dict[str, Any]) -> PoolingMode:
    switched_on = [key for key, value in pooling.items() if key.startswith(_OLD_MODE_PREFIX) and value]
    modes = pooling.get("pooling_mode") or [key.removeprefix(_OLD_MODE_PREFIX) for key in switched_on] or "mean"
    if modes in ("lasttoken", ["lasttoken"]):
        return "lasttoken"
    if modes in ("mean", ["mean"], ["mean_tokens"]):
        return "mean"
    raise unsupported_error(path, f"the pooling mode {modes}", "lasttoken or mean pooling")
