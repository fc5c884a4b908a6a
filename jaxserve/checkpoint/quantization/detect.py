"""Finds a checkpoint's quantisation format from its settings, and with that the scheme of each linear module."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jaxserve.checkpoint.files import read_json
from jaxserve.checkpoint.overrides import read_with_overrides
from jaxserve.checkpoint.quantization import awq, compressed_tensors, fp8, gptq, mxfp4, on_load
from jaxserve.checkpoint.quantization.format import QuantFormat, SchemeLookup, UnsupportedQuantization
from jaxserve.checkpoint.tensors import TensorHeader
from jaxserve.errors import StartupError
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.tensor_names import ALL_EXPERTS, for_expert
from jaxserve.models.weight_format import QuantScheme

# The formats that a checkpoint can be stored in.
_STORED_FORMATS = (gptq.FORMAT, awq.FORMAT, compressed_tensors.FORMAT, fp8.FORMAT, mxfp4.FORMAT)
_STORED_FORMATS_BY_NAME = {quant_format.name: quant_format for quant_format in _STORED_FORMATS}

_SUPPORTED = (
    "a checkpoint in GPTQ (4 or 8 bits), AWQ, FP8, gpt-oss's MXFP4, or compressed-tensors' W8A16, W8A8, W4A16 or FP8"
)


class _QuantizationSections(msgspec.Struct):
    """The places in config.json where the settings can be."""

    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None
    text_config: "_QuantizationSections | None" = None


class _StoredSettings(NamedTuple):
    path: Path  # The file that errors name.
    method: str | None  # None means that the checkpoint is not quantised.
    values: dict[str, Any]


def with_quantization(
    model: ModelConfig, folder: Path, requested: str | None, headers: Mapping[str, TensorHeader] = {}
) -> ModelConfig:
    """Returns the model, quantised as the checkpoint's settings say. `requested` is --quantization.

    This reads no tensors. `reconcile_schemes` calls it again with their headers, and corrects the result.
    """
    path, method, settings = _find_settings(folder, model.hf_overrides)
    if method and requested and requested != method:
        problem = f"--quantization is {requested}, but {folder} is quantised with {method}"
        raise StartupError(problem, "leave it out, and it is detected")
    if not method:
        if not requested:
            return with_schemes(model, None, {})
        if requested not in on_load.FORMATS:
            problem = f"--quantization is {requested}, but {folder} is not quantised"
            raise StartupError(problem, "-q int8 or -q fp8, which quantise as they load")
        return _with_format(model, on_load.FORMATS[requested], settings, {})

    try:
        if method not in _STORED_FORMATS_BY_NAME:
            raise UnsupportedQuantization(f"{method} quantisation")
        return _with_format(model, _STORED_FORMATS_BY_NAME[method], settings, headers)
    except UnsupportedQuantization as feature:
        raise StartupError(f"{path} asks for {feature}, which is not supported", _SUPPORTED) from None
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"the quantisation in {path} is not as expected: {error}", "correct it") from None


def asks_for_fp8_kv_cache(folder: Path, hf_overrides: str | None) -> bool:
    """Returns whether the checkpoint was calibrated for an fp8 KV cache, by its settings."""
    _, method, settings = _find_settings(folder, hf_overrides)
    return method == compressed_tensors.FORMAT.name and bool(settings.get("kv_cache_scheme"))


def with_schemes(model: ModelConfig, method: str | None, schemes: dict[str, QuantScheme]) -> ModelConfig:
    weight_format = msgspec.structs.replace(model.weight_format, quantization=method, schemes=schemes)
    return msgspec.structs.replace(model, weight_format=weight_format)


def format_of(model: ModelConfig, scheme: QuantScheme) -> QuantFormat:
    """Returns the format of one of the model's quantised modules."""
    method = model.weight_format.quantization
    assert method
    return on_load.FORMATS[method] if scheme.layout == "float" else _STORED_FORMATS_BY_NAME[method]


def has_quantized_tensors(module: str, headers: Mapping[str, TensorHeader]) -> bool:
    """Returns whether the module is stored in any quantised format, whatever the settings say."""
    for quant_format in _STORED_FORMATS:
        if any(f"{module}.{name}" in headers for name in quant_format.marker_tensors):
            return True
    return False


def is_unused_tensor(name: str) -> bool:
    """Returns whether this is a tensor that a quantisation tool writes, and that may be left unread."""
    return any(name.endswith(quant_format.unused_tensors) for quant_format in _STORED_FORMATS)


def _with_format(
    model: ModelConfig, quant_format: QuantFormat, settings: dict[str, Any], headers: Mapping[str, TensorHeader]
) -> ModelConfig:
    """A router or a gate stays plain unless it is stored quantised. It is small, and an error in it goes far."""
    scheme_of = quant_format.read_settings(settings, model.spec.head_module)
    gates = model.spec.gate_modules()
    schemes = {}
    for module in model.linear_shapes():
        scheme = None
        if has_quantized_tensors(for_expert(module, 0), headers):
            scheme = _scheme_by_any_name(model, module, scheme_of, quant_format)
        elif module not in gates:
            scheme = _likely_scheme(model, module, scheme_of)
        if scheme:
            schemes[module] = msgspec.structs.replace(scheme, of_experts=ALL_EXPERTS in module)
    return with_schemes(model, quant_format.name, schemes)


def _likely_scheme(model: ModelConfig, module: str, scheme_of: SchemeLookup) -> QuantScheme | None:
    """The settings may leave a module out under its name in a wrapper. The first expert stands for all."""
    name = for_expert(module, 0)
    wrapped_names = {alias.to_other(name) for alias in model.spec.aliases if alias.is_prefix}
    return scheme_of(name) if all(map(scheme_of, wrapped_names)) else None


def _scheme_by_any_name(
    model: ModelConfig, module: str, scheme_of: SchemeLookup, quant_format: QuantFormat
) -> QuantScheme | None:
    """The settings name a module as the tool held it in memory, which need not be how the tool stored it."""
    names = [module]
    for alias in model.spec.aliases:
        names += [alias.to_other(f"{name}.")[:-1] for name in names]
    for marker in quant_format.marker_tensors:
        if stored := model.stored_tensors.get(f"{module}.{marker}"):
            names.insert(0, stored.name if stored.is_stacked else stored.name.rpartition(".")[0])
    schemes = (scheme_of(for_expert(name, 0)) for name in dict.fromkeys(names))
    return next(filter(None, schemes), None)


def _find_settings(folder: Path, hf_overrides: str | None) -> _StoredSettings:
    """A tool's own file adds what config.json leaves out, because transformers drops keys that it does not know."""
    path = folder / "config.json"
    config_json = ConfigJson(path, read_with_overrides(path, hf_overrides), is_overridden=bool(hf_overrides))
    sections = config_json.parse(_QuantizationSections)
    of_text_model = sections.text_config and sections.text_config.quantization_config
    settings = sections.quantization_config or sections.compression_config or of_text_model or {}
    nested = settings.get("quantization_config")
    if isinstance(nested, dict):  # Early versions of compressed-tensors wrote this.
        settings = settings | nested

    default_method = "unnamed"
    for quant_format in _STORED_FORMATS:
        if not quant_format.settings_file:
            continue
        tool_path = folder / quant_format.settings_file
        tool_settings = read_json(tool_path, dict[str, Any], optional=True)
        named_method = str(settings.get("quant_method", quant_format.name)).lower()
        if tool_settings and named_method == quant_format.name:
            _check_agreement(settings, tool_settings, tool_path)
            if not settings:
                path = tool_path
            default_method = quant_format.name
            settings = tool_settings | {key: value for key, value in settings.items() if value is not None}

    if not settings:
        return _StoredSettings(path, None, settings)
    method = str(settings.get("quant_method") or default_method).lower()
    return _StoredSettings(path, method.replace("compressed_tensors", "compressed-tensors"), settings)


def _check_agreement(settings: dict[str, Any], tool_settings: dict[str, Any], tool_path: Path) -> None:
    for key in ("bits", "checkpoint_format"):
        value = settings.get(key)
        tool_value = tool_settings.get(key)
        if value is not None and tool_value is not None and value != tool_value:
            problem = f"{key} is {value} in {tool_path.with_name('config.json')}, but {tool_value} in {tool_path.name}"
            raise StartupError(problem, "correct the one that is wrong")
