"""Reads the RoPE settings of config.json. An unknown key could change every position, so it is refused."""

import math
from typing import Any, Literal

import msgspec

from jaxserve.models.hf_config import ConfigJson, Positive, Size

# Real checkpoints have these keys, which change nothing for text. The first is a note, and the others are for images.
_HARMLESS_KEYS = ("finetuned", "mrope_section", "mrope_interleaved")


class RopeSpec(msgspec.Struct, frozen=True):
    """Rotary position embeddings, and the scaling that stretches them over a longer context."""

    kind: Literal["default", "linear", "llama3", "yarn"]
    theta: float
    factor: float = 1.0
    original_length: int = 0  # The context that the model was trained on before the scaling.
    # Count the turns that a frequency makes within the original length. With fewer than `slow_turns` it is scaled in
    # full, with more than `fast_turns` not at all, and in between it is blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    round_blend: bool = False  # YaRN rounds the ends of the blend to whole dimensions.
    amplitude: float = 1.0  # YaRN multiplies queries and keys by this.

    def max_model_len(self, max_positions: int) -> int:
        """Returns the longest context, which linear and YaRN scaling stretch beyond `max_position_embeddings`."""
        if self.kind == "linear":
            return max(max_positions, int(max_positions * self.factor))
        if self.kind == "yarn":
            return max(max_positions, int(self.original_length * self.factor))
        return max_positions


class _TopLevelKeys(msgspec.Struct):
    rope_theta: Positive | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None


class _RopeParameters(msgspec.Struct):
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


def read_rope(config_json: ConfigJson, max_positions: int) -> RopeSpec:
    """transformers 4 writes `rope_scaling`, and 5 writes `rope_parameters`. Where a file has both, the first counts."""
    top = config_json.parse(_TopLevelKeys)
    new_style = _parse_parameters(config_json, "rope_parameters", top.rope_parameters or {})
    rope = new_style
    if top.rope_scaling:
        rope = _parse_parameters(config_json, "rope_scaling", top.rope_scaling)
    if (rope.partial_rotary_factor or top.partial_rotary_factor or 1) != 1:
        raise config_json.unsupported("partial_rotary_factor", "RoPE on whole heads")
    if rope.extrapolation_factor != 1:
        raise config_json.unsupported(f"an extrapolation_factor of {rope.extrapolation_factor}", "the usual one, 1")

    kind = rope.rope_type or rope.type or "default"
    theta = rope.rope_theta or top.rope_theta or new_style.rope_theta or 10000.0
    original_length = top.original_max_position_embeddings or rope.original_max_position_embeddings or max_positions

    def required(name: str) -> float:
        value = getattr(rope, name)
        if value is None:
            raise config_json.invalid(f"asks for {kind} RoPE but gives no {name}")
        return float(value)

    if kind == "default":
        return RopeSpec("default", theta)
    if kind == "linear":
        return RopeSpec("linear", theta, required("factor"))
    if kind == "llama3":
        slow_turns = required("low_freq_factor")
        fast_turns = required("high_freq_factor")
        return RopeSpec("llama3", theta, required("factor"), original_length, slow_turns, fast_turns)
    factor = rope.factor or max_positions / original_length
    return RopeSpec(
        "yarn",
        theta,
        factor,
        original_length,
        slow_turns=rope.beta_slow or 1.0,
        fast_turns=rope.beta_fast or 32.0,
        round_blend=rope.truncate,
        amplitude=_yarn_amplitude(rope, factor),
    )


def _parse_parameters(config_json: ConfigJson, field: str, values: dict[str, Any]) -> _RopeParameters:
    layer_types = [key for key, value in values.items() if isinstance(value, dict)]
    if layer_types:
        what = f"{field} for each type of layer ({', '.join(layer_types)})"
        raise config_json.unsupported(what, "one RoPE for all layers")
    kind = values.get("rope_type") or values.get("type") or "default"
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise config_json.unsupported(f"RoPE of the kind {kind!r}", "default, linear, llama3 or yarn RoPE")
    known_keys = (*_RopeParameters.__struct_fields__, *_HARMLESS_KEYS)
    unknown_keys = [key for key, value in values.items() if key not in known_keys and value is not None]
    if unknown_keys:
        what = f"{', '.join(unknown_keys)} in {field}"
        raise config_json.unsupported(what, "only the RoPE settings that transformers knows")
    try:
        return msgspec.convert(values, _RopeParameters)
    except msgspec.ValidationError as error:
        raise config_json.invalid(f"has a {field} that is not as expected: {error}") from None


def _yarn_amplitude(rope: _RopeParameters, factor: float) -> float:
    def gain(scale: float) -> float:
        return 0.1 * scale * math.log(max(factor, 1)) + 1

    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * gain(rope.mscale) / gain(rope.mscale_all_dim)
    return rope.attn_factor * gain(1)
