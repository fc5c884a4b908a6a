"""Reads what GPTQ, AWQ, compressed-tensors and AutoFP8 write of their settings into a scheme for each matrix."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from jaxserve.checkpoint.files import read_json
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weight_format import QuantScheme

T = TypeVar("T")

_SUPPORTED = "a checkpoint in GPTQ (4 or 8 bits), AWQ, or compressed-tensors' W8A16, W8A8, W4A16 or FP8"

SchemeOf = Callable[[str], QuantScheme | None]
GroupSize = Annotated[int, msgspec.Meta(ge=-1)]


class _Unsupported(Exception):
    pass


class _Whole(msgspec.Struct):
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None


class _Gptq(msgspec.Struct):
    bits: int
    group_size: GroupSize = 128
    desc_act: bool = False
    sym: bool = True
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    rotation: str | None = None
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: dict[str, dict[str, Any] | bool | None] | None = None


class _Awq(msgspec.Struct):
    bits: int | None = None
    w_bit: int | None = None
    group_size: GroupSize | None = None
    q_group_size: GroupSize = 128
    zero_point: bool = True
    version: str = "gemm"
    format: str | None = None
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None


class _Arguments(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: GroupSize | None = None
    strategy: str | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: str | None = None


class _Compressed(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = ""
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


class _Fp8(msgspec.Struct):
    ignored_layers: list[str] | None = None
    weight_block_size: Any = None


def with_quantization(model: ModelConfig, folder: Path, asked: str | None) -> ModelConfig:
    """As the settings describe it. `settle` corrects that by the tensors, once they are there."""
    path, method, settings = _find(folder)
    head = model.spec.head_module
    if asked and asked != (method or "int8"):
        has = f"is quantised with {method}" if method else "is not quantised"
        fix = "leave it out, and it is detected" if method else "-q int8, which quantises as it loads"
        raise StartupError(f"--quantization is {asked}, but {folder} {has}", fix)
    if not method:
        layers = [name for name in model.linear_shapes() if asked and name != head]
        return with_schemes(model, asked, dict.fromkeys(layers, QuantScheme("float", 8)))
    try:
        if method not in _READERS:
            raise _Unsupported(f"{method} quantisation")
        scheme_of = _READERS[method](settings, head)
        schemes = {name: scheme for name in model.linear_shapes() if (scheme := scheme_of(name))}
    except _Unsupported as what:
        raise StartupError(f"{path} asks for {what}, which is not supported", _SUPPORTED) from None
    except (msgspec.ValidationError, re.error) as error:
        raise StartupError(f"the quantisation in {path} is not as expected: {error}", "correct it") from None
    return with_schemes(model, method, schemes)


def with_schemes(model: ModelConfig, method: str | None, schemes: dict[str, QuantScheme]) -> ModelConfig:
    weight_format = msgspec.structs.replace(model.weight_format, quantization=method, schemes=schemes)
    return ModelConfig(model.spec, weight_format)


def _find(folder: Path) -> tuple[Path, str | None, dict[str, Any]]:
    """The tool's own file gives what config.json leaves out: transformers drops keys that it does not know."""
    path, usual = folder / "config.json", "unnamed"
    whole = read_json(path, _Whole)
    settings = whole.quantization_config or whole.compression_config or {}
    if isinstance(inner := settings.get("quantization_config"), dict):  # As early compressed-tensors nested it.
        settings = settings | inner
    for name, writer in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        own = read_json(folder / name, dict[str, Any], optional=True)
        if own and str(settings.get("quant_method", writer)).lower() == writer:
            for key in ("bits", "checkpoint_format"):
                if None not in (values := (settings.get(key), own.get(key))) and values[0] != values[1]:
                    problem = f"{key} is {values[0]} in {folder / 'config.json'}, but {values[1]} in {name}"
                    raise StartupError(problem, "correct the one that is wrong")
            path, usual = path if settings else folder / name, writer
            settings = own | {key: value for key, value in settings.items() if value is not None}
    method = str(settings.get("quant_method") or usual).lower().replace("compressed_tensors", "compressed-tensors")
    return path, method if settings else None, settings


def _parsed(settings: dict[str, Any], kind: type[T]) -> T:
    return msgspec.convert({name: value for name, value in settings.items() if value is not None}, kind)


def _gptq(settings: dict[str, Any], head: str) -> SchemeOf:
    def scheme_of(name: str) -> QuantScheme | None:
        given = _parsed(settings, _Gptq)
        listed = [each for row in given.modules_in_block_to_quantize or () for each in row]
        if not given.lm_head if name == head else listed and not name.endswith(tuple(listed)):
            return None
        for pattern, changes in (given.dynamic or {}).items():  # The first that matches counts.
            if re.match(pattern.removeprefix("+:").removeprefix("-:"), name):
                if pattern.startswith("-:") or changes is False:
                    return None
                given = _parsed(settings | (changes if isinstance(changes, dict) else {}), _Gptq)
                break
        layout = "marlin" if given.is_marlin_format else given.checkpoint_format or given.format or "gptq"
        if layout not in ("gptq", "gptq_v2") or given.pack_dtype != "int32" or given.rotation:
            raise _Unsupported(
                f"GPTQ in the format {layout}, in {given.pack_dtype}" + ", rotated" * bool(given.rotation)
            )
        if given.bits not in (4, 8):
            raise _Unsupported(f"GPTQ with {given.bits} bits")
        group = max(given.group_size, 0)
        return QuantScheme(
            "gptq" if layout == "gptq" else "gptq_v2",
            given.bits,
            group,
            given.sym,
            act_order_id=int(given.desc_act and group > 0),
        )

    return scheme_of


def _awq(settings: dict[str, Any], head: str) -> SchemeOf:
    given = _parsed(settings, _Awq)
    layout = "llm-awq" if given.backend == "llm-awq" else (given.format or given.version).lower()
    if (bits := given.bits or given.w_bit or 4) != 4 or layout != "gemm":
        raise _Unsupported(f"AWQ with {bits} bits in the layout {layout}")
    scheme = QuantScheme("awq", 4, max(given.group_size or given.q_group_size, 0), symmetric=False)
    if not given.zero_point:
        raise _Unsupported("AWQ without zero points")
    skipped = [head, *(given.modules_to_not_convert or ())]
    return lambda name: None if any(each in name for each in skipped) else scheme


def _compressed(settings: dict[str, Any], head: str) -> SchemeOf:
    given = _parsed(settings, _Compressed)
    sparse = (given.sparsity_config or {}).get("format", "dense") != "dense"
    for what, present in (
        ("a quantised KV cache", given.kv_cache_scheme),
        ("transforms", given.transform_config),
        ("sparse storage", sparse),
    ):
        if present:
            raise _Unsupported(what)

    def matches(target: str, name: str) -> bool:
        return bool(re.match(target[3:], name)) if target.startswith("re:") else target in (name, "Linear")

    # A name beats a pattern, and a pattern beats the class.
    targets = [(target, group) for group in given.config_groups.values() for target in group.targets]
    targets.sort(key=lambda each: (each[0] == "Linear", each[0].startswith("re:"), each[0]))

    def scheme_of(name: str) -> QuantScheme | None:
        group = next((group for target, group in targets if matches(target, name)), None)
        if not group or not group.weights or any(matches(each, name) for each in given.ignore or ()):
            return None
        return _compressed_scheme(group, group.weights, group.format or given.format)

    return scheme_of


def _compressed_scheme(group: _Group, weights: _Arguments, stored: str) -> QuantScheme:
    size, inputs = max(weights.group_size or 0, 0), group.input_activations
    strategy, kind = weights.strategy or ("group" if size else "tensor"), (weights.type, weights.num_bits)
    fp8, packed = kind == ("float", 8), stored == "pack-quantized"
    if stored not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"):
        raise _Unsupported(f"compressed-tensors' format {stored}")
    if kind not in (("int", 4), ("int", 8), ("float", 8)) or (fp8 and packed):
        raise _Unsupported(f"{weights.type}{weights.num_bits} weights in the format {stored}")
    if strategy not in ("tensor", "channel", "group") or (strategy == "group" and (fp8 or not size)):
        raise _Unsupported(f"{weights.type}{weights.num_bits} weights with the strategy {strategy}")
    if (
        group.output_activations
        or (inputs and (inputs.type, inputs.num_bits) != kind)
        or (fp8 and not weights.symmetric)
    ):
        named = f"{inputs.type}{inputs.num_bits}" if inputs else "16-bit"
        raise _Unsupported(f"{weights.type}{weights.num_bits} weights with {named} inputs, or quantised outputs")
    if inputs and inputs.num_bits != 8:
        raise _Unsupported(f"activations of {inputs.num_bits} bits")
    size = size if strategy == "group" else 0
    order = int(size > 0 and weights.actorder in (True, "group", "dynamic"))
    return QuantScheme(
        "packed" if packed else "plain", weights.num_bits, size, weights.symmetric, fp8, order, bool(inputs)
    )


def _fp8(settings: dict[str, Any], head: str) -> SchemeOf:
    given = _parsed(settings, _Fp8)
    if given.weight_block_size:
        raise _Unsupported("fp8 weights in blocks")
    skipped = [head, *(given.ignored_layers or ())]
    return lambda name: None if name in skipped else QuantScheme("plain", 8, fp8=True, quantizes_activations=True)


_READERS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "fp8": _fp8}
