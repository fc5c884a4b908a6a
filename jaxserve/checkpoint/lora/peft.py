"""Reads a LoRA adapter as PEFT saves it. What cannot be applied whole is refused."""

import hashlib
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxserve.checkpoint.files import read_json
from jaxserve.checkpoint.held_files import hold
from jaxserve.checkpoint.tensors import FLOATS, Safetensors
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import LoraAdapter, LoraFactor, LoraUpdate
from jaxserve.models.model_config import ModelConfig

CONFIG, WEIGHTS = FILES = ("adapter_config.json", "adapter_model.safetensors")

_MERGE = "merge it into its base with PEFT's merge_and_unload(), and serve that"
_LARGEST = 65504  # In float16. Every token meets every slot, so one infinite weight would spoil other requests.
# Each of these changes what an adapter computes, or changes more than the layers' matrices.
_UNSUPPORTED = (
    *("use_dora", "modules_to_save", "lora_bias", "fan_in_fan_out", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# Others, such as PiSSA, take something out of the base, which the adapter alone cannot say.
_LEAVE_THE_BASE = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

Rank = Annotated[int, msgspec.Meta(gt=0)]


class _Settings(msgspec.Struct):
    """Defaults are those of PEFT."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None


def read_adapter(folder: Path, model: ModelConfig) -> LoraAdapter:
    if not (folder / CONFIG).exists():
        raise StartupError(f"{folder} has no {CONFIG}", "an adapter as PEFT saves it")
    settings = _read_settings(folder / CONFIG)
    if not (folder / WEIGHTS).exists():
        problem = f"{folder} has no {WEIGHTS}; adapter_model.bin is a pickle, which can run code, and is never loaded"
        raise StartupError(problem, "save the adapter with safe_serialization=True")
    tensors, shapes = Safetensors(hold(folder, [WEIGHTS])), model.linear_shapes()
    found: dict[str, dict[str, str]] = {}
    for name, header in tensors.headers.items():
        match = re.fullmatch(r"(?:base_model\.model\.)?(.+?)\.lora_([AB])(?:\.default)?\.weight", name)
        if not match or match[1] in (model.spec.embedding, model.spec.head_module) or header.dtype not in FLOATS:
            raise StartupError(f"{folder} has the tensor {name}, which is no LoRA factor of a layer's matrix", _MERGE)
        found.setdefault(match[1], {})[match[2]] = name
    if not found:
        raise StartupError(f"{folder / WEIGHTS} holds no tensors", "save the adapter again")

    modules = {}
    for module, names in sorted(found.items()):
        if module not in shapes:
            raise StartupError(f"{folder} changes {module}, which this model lacks", "the base that it was trained on")
        rank, (out, inputs) = int(_of(settings.rank_pattern, module, settings.r)), shapes[module]
        for letter, shape in (("A", (rank, inputs)), ("B", (out, rank))):
            if (has := tensors.headers[names[letter]].shape if letter in names else None) != shape:
                problem = f"lora_{letter} of {module} in {folder} is {has or 'missing'}"
                problem += f", but this model and its rank need {shape}"
                raise StartupError(problem, f"the base that it was trained on, and its own {CONFIG}")
        scale = _of(settings.alpha_pattern, module, settings.lora_alpha) / (
            math.sqrt(rank) if settings.use_rslora else rank
        )
        a, b = tensors.read(names["A"], ()), tensors.read(names["B"], ()).T
        if not all(
            float(np.abs(each.astype(np.float32)).max()) * by <= _LARGEST for each, by in ((a, 1), (b, abs(scale)))
        ):
            raise StartupError(f"{module} in {folder} has weights that are not finite in 16 bits", "train it again")
        modules[module] = LoraUpdate(
            LoraFactor(a.dtype.name, rank, a.tobytes()), LoraFactor(b.dtype.name, rank, b.tobytes()), scale
        )
    if (highest := max(change.a.rank for change in modules.values())) > model.weight_format.max_lora_rank:
        raise StartupError(
            f"{folder} has rank {highest}, but --max-lora-rank is {model.weight_format.max_lora_rank}",
            f"--max-lora-rank {highest}",
        )
    return LoraAdapter(hashlib.sha256(msgspec.msgpack.encode(modules)).hexdigest(), modules)


def _read_settings(path: Path) -> _Settings:
    given = read_json(path, dict[str, Any])
    refused = [name for name in _UNSUPPORTED if given.get(name)]
    refused += [
        f"{name} {given[name]}"
        for name, usual in (("peft_type", "lora"), ("bias", "none"))
        if str(given.get(name, usual)).lower() != usual
    ]
    if str(start := given.get("init_lora_weights")).lower() not in _LEAVE_THE_BASE:
        refused.append(f"init_lora_weights {start}")
    if refused:
        raise StartupError(f"{path} asks for {refused[0]}, which is not supported", _MERGE)
    settings = read_json(path, _Settings)
    try:
        for pattern in (*(settings.rank_pattern or ()), *(settings.alpha_pattern or ())):
            _of({pattern: 0}, "", 0)
    except re.error as error:
        raise StartupError(f"{path} has a pattern that is no regular expression: {error}", "correct it") from None
    return settings


def _of(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    """The first pattern that matches the end of the name, from a dot on."""
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default)
