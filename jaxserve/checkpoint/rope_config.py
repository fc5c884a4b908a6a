"""Reads the RoPE settings of config.json. A key that is not known could change every position, so it is refused."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jaxserve.checkpoint.files import read_json, unsupported
from jaxserve.errors import StartupError
from jaxserve.models.spec import Rope

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

# Published models have these, and they change nothing for text. The first is a note, and the others are for images.
_HARMLESS_KEYS = ("finetuned", "mrope_section", "mrope_interleaved")


class _TopLevel(msgspec.Struct):
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None


class _Parameters(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: float | None = None
    attn_factor: float = 1.0  # YaRN's authors and vLLM multiply the amplitude by this. transformers does not know it.
    extrapolation_factor: float = 1.0
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


def read_rope(path: Path, max_positions: int) -> Rope:
    top = read_json(path, _TopLevel)
    parameters = _parse(path, "rope_parameters", top.rope_parameters or {})
    given = _parse(path, "rope_scaling", top.rope_scaling) if top.rope_scaling else parameters
    kind = given.rope_type or given.type or "default"
    if (given.partial_rotary_factor or top.partial_rotary_factor or 1) != 1:
        raise unsupported(path, "partial_rotary_factor", "RoPE on whole heads")
    if given.extrapolation_factor != 1:
        raise unsupported(path, f"an extrapolation_factor of {given.extrapolation_factor}", "the usual one, 1")

    def required(name: str) -> float:
        if (value := getattr(given, name)) is None:
            raise StartupError(f"{path} asks for {kind} RoPE but gives no {name}", "correct it")
        return float(value)

    original = top.original_max_position_embeddings or given.original_max_position_embeddings or max_positions
    theta = given.rope_theta or top.rope_theta or parameters.rope_theta or 10000.0
    if kind == "default":
        return Rope("default", theta, 1.0, original)
    if kind == "linear":
        return Rope("linear", theta, required("factor"), original)
    if kind == "llama3":
        turns = required("low_freq_factor"), required("high_freq_factor")
        return Rope("llama3", theta, required("factor"), original, *turns)
    factor = given.factor or max_positions / original
    turns = given.beta_slow or 1.0, given.beta_fast or 32.0
    return Rope("yarn", theta, factor, original, *turns, given.truncate, _yarn_amplitude(given, factor))


def _parse(path: Path, field: str, given: dict[str, Any]) -> _Parameters:
    if layer_types := [key for key, value in given.items() if isinstance(value, dict)]:
        raise unsupported(path, f"{field} for each type of layer ({', '.join(layer_types)})", "one RoPE for all layers")
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise unsupported(path, f"RoPE of the kind {kind!r}", "default, linear, llama3 or yarn RoPE")
    known = (*_Parameters.__struct_fields__, *_HARMLESS_KEYS)
    if unknown := [key for key, value in given.items() if key not in known and value is not None]:
        raise unsupported(path, f"{', '.join(unknown)} in {field}", "only the RoPE settings that transformers knows")
    try:
        return msgspec.convert(given, _Parameters)
    except msgspec.ValidationError as error:
        raise StartupError(
            f"{field} in {path} is not as expected: {error}", "correct it, or download it again"
        ) from None


def _yarn_amplitude(given: _Parameters, factor: float) -> float:
    def gain(scale: float) -> float:
        return 0.1 * scale * math.log(max(factor, 1)) + 1

    if given.attention_factor is not None:
        return given.attention_factor
    if given.mscale and given.mscale_all_dim:
        return given.attn_factor * gain(given.mscale) / gain(given.mscale_all_dim)
    return given.attn_factor * gain(1)
