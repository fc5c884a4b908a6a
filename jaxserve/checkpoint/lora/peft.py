"""Reads a LoRA adapter as PEFT saves it, and refuses one that cannot be applied in full."""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from jaxserve.checkpoint.files import read_json
from jaxserve.checkpoint.held_files import hold
from jaxserve.checkpoint.safetensors_reader import SafetensorsReader
from jaxserve.checkpoint.tensors import FLOATS
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import LoraAdapter, LoraFactor, LoraUpdate
from jaxserve.models.model_config import ModelConfig

T = TypeVar("T")
Rank = Annotated[int, msgspec.Meta(gt=0)]

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
FILES = (CONFIG, WEIGHTS)

_FACTOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+?)\.lora_(?P<letter>[AB])(?:\.default)?\.weight")
_EXPERT_MODULE = re.compile(r"\.experts(\.|$)")
_MERGE_FIX = "merge it into its base with PEFT's merge_and_unload(), and serve that"
# Every token is multiplied with every slot, so one infinite weight would spoil the requests of other adapters too.
_FLOAT16_MAX = 65504
# Each of these changes what an adapter computes, or changes more than the layers' matrices.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# These leave the base model as it is. Others, such as PiSSA, subtract something from it that the adapter does not hold.
_SUPPORTED_INITIALIZATIONS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class _PeftSettings(msgspec.Struct):
    """The defaults are PEFT's."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(folder: Path, model: ModelConfig) -> LoraAdapter:
    """Reads the whole adapter into memory, and checks it against the model."""
    if not (folder / CONFIG).exists():
        raise StartupError(f"{folder} has no {CONFIG}", "an adapter as PEFT saves it")
    settings = _read_settings(folder / CONFIG)
    if not (folder / WEIGHTS).exists():
        problem = f"{folder} has no {WEIGHTS}; adapter_model.bin is a pickle, which can run code, and is never loaded"
        raise StartupError(problem, "save the adapter with safe_serialization=True")
    tensors = SafetensorsReader(hold(folder, [WEIGHTS]))

    shapes = model.linear_shapes()
    updates = {}
    for module, factor_names in sorted(_find_factors(tensors, model).items()):
        own_module = _own_module(model, module)
        if own_module not in shapes:
            raise StartupError(f"{folder} changes {module}, which this model lacks", "the base that it was trained on")
        updates[own_module] = _read_update(tensors, module, factor_names, shapes[own_module], settings)

    rank = max(update.a.rank for update in updates.values())
    max_rank = model.weight_format.max_lora_rank
    if rank > max_rank:
        raise StartupError(f"{folder} has rank {rank}, but --max-lora-rank is {max_rank}", f"--max-lora-rank {rank}")
    digest = hashlib.sha256(msgspec.msgpack.encode(updates)).hexdigest()
    return LoraAdapter(digest, updates)


def _own_module(model: ModelConfig, module: str) -> str:
    return model.spec.own_name(f"{module}.weight").removesuffix(".weight")


def _find_factors(tensors: SafetensorsReader, model: ModelConfig) -> dict[str, dict[str, str]]:
    """Returns the names of the tensors, by module and then by "A" or "B"."""
    folder = tensors.files.folder
    vocabulary_modules = (model.spec.embedding, model.spec.head_module)
    factor_names: dict[str, dict[str, str]] = {}
    for name, header in tensors.headers.items():
        match = _FACTOR_NAME.fullmatch(name)
        if match and model.spec.ignores(f"{match['module']}.weight"):  # No text passes through a vision tower.
            continue
        if not match or _own_module(model, match["module"]) in vocabulary_modules or header.dtype not in FLOATS:
            problem = f"{folder} has the tensor {name}, which is no LoRA factor of a layer's matrix"
            raise StartupError(problem, _MERGE_FIX)
        if _EXPERT_MODULE.search(match["module"]):
            raise StartupError(f"{folder} changes {match['module']}, but LoRA on experts is not supported", _MERGE_FIX)
        factor_names.setdefault(match["module"], {})[match["letter"]] = name
    if not factor_names:
        raise StartupError(f"{folder / WEIGHTS} holds no tensors for the text model", "save the adapter again")
    return factor_names


def _read_update(
    tensors: SafetensorsReader,
    module: str,
    factor_names: Mapping[str, str],
    module_shape: tuple[int, int],
    settings: _PeftSettings,
) -> LoraUpdate:
    folder = tensors.files.folder
    out_features, in_features = module_shape
    rank = settings.rank(module)
    expected_shapes = {"A": (rank, in_features), "B": (out_features, rank)}
    for letter, expected_shape in expected_shapes.items():
        shape = tensors.headers[factor_names[letter]].shape if letter in factor_names else None
        if shape != expected_shape:
            problem = f"lora_{letter} of {module} in {folder} is {shape or 'missing'}"
            problem += f", but this model and its rank need {expected_shape}"
            raise StartupError(problem, f"the base that it was trained on, and its own {CONFIG}")

    scale = settings.scale(module)
    a = tensors.read(factor_names["A"], ())
    b = tensors.read(factor_names["B"], ()).T
    if not (_fits_float16(a, 1) and _fits_float16(b, scale)):
        raise StartupError(f"{module} in {folder} has weights that are not finite in 16 bits", "train it again")
    return LoraUpdate(LoraFactor(a.dtype.name, rank, a.tobytes()), LoraFactor(b.dtype.name, rank, b.tobytes()), scale)


def _fits_float16(values: np.ndarray, scale: float) -> bool:
    """Returns False for NaN too."""
    return float(np.abs(values.astype(np.float32)).max()) * abs(scale) <= _FLOAT16_MAX


def _read_settings(path: Path) -> _PeftSettings:
    unsupported = _first_unsupported_option(read_json(path, dict[str, Any]))
    if unsupported:
        raise StartupError(f"{path} asks for {unsupported}, which is not supported", _MERGE_FIX)
    settings = read_json(path, _PeftSettings)
    try:
        for pattern in (settings.rank_pattern or {}) | (settings.alpha_pattern or {}):
            _compile_pattern(pattern)
    except re.error as error:
        raise StartupError(f"{path} has a pattern that is no regular expression: {error}", "correct it") from None
    return settings


def _first_unsupported_option(options: dict[str, Any]) -> str | None:
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name):
            return name
    for name, supported_value in (("peft_type", "lora"), ("bias", "none")):
        if str(options.get(name, supported_value)).lower() != supported_value:
            return f"{name} {options[name]}"
    initialization = options.get("init_lora_weights")
    if str(initialization).lower() not in _SUPPORTED_INITIALIZATIONS:
        return f"init_lora_weights {initialization}"
    return None


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """As in PEFT, a pattern matches the end of a module's name, from a dot on."""
    return re.compile(rf"(.*\.)?({pattern})$")


def _first_match(values_by_pattern: Mapping[str, T] | None, module: str, default: T) -> T:
    for pattern, value in (values_by_pattern or {}).items():
        if _compile_pattern(pattern).match(module):
            return value
    return default
