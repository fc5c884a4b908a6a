"""Reads the RoPE settings of config.json. An unknown key could change every position, so it is refused."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from jaxserve.models.hf_config import ConfigJson, Positive, Size

# Real checkpoints have these keys, which change nothing for text. The first is a note, and the others are for images.
_HARMLESS_KEYS = ("finetuned", "mrope_section", "mrope_interleaved")
_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")

Share = Annotated[float, msgspec.Meta(gt=0, le=1)]


class RopeSpec(msgspec.Struct, frozen=True):
    """Rotary position embeddings, and the scaling that stretches them over a longer context."""

    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"]
    theta: float
    factor: float = 1.0
    original_length: int = 0  # The context that the model was trained on before the scaling.
    # Count the turns that a frequency makes within the original length. With fewer than `slow_turns` it is scaled in
    # full, with more than `fast_turns` not at all, and in between it is blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    round_blend: bool = False  # YaRN rounds the ends of the blend to whole dimensions.
    amplitude: float = 1.0  # YaRN and LongRoPE multiply what they turn by this.
    # Only this share of a head's pairs of dimensions turns. The proportional kind keeps the frequencies and the pairs
    # of the whole head. The others treat the first dimensions as a smaller head.
    share: float = 1.0
    pair_factors: tuple[float, ...] = ()  # LongRoPE divides each frequency by a factor of its own.

    def rotary_dim(self, head_dim: int) -> int:
        """Returns the size of the head that the frequencies are those of."""
        return head_dim if self.kind == "proportional" else int(head_dim * self.share)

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
    partial_rotary_factor: Share | None = None
    original_max_position_embeddings: Size | None = None


class _RopeParameters(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Positive | None = None
    partial_rotary_factor: Share | None = None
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
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None


def read_rope(
    config_json: ConfigJson,
    max_positions: int,
    *,
    default_theta: float = 10000.0,
    default_share: float | None = None,
    default_length: int | None = None,
    kind_names: Mapping[str, str] = {},
) -> RopeSpec:
    """transformers 4 writes `rope_scaling`, and 5 writes `rope_parameters`. Where a file has both, the first counts.

    Only a family with a `default_share` honours `partial_rotary_factor`. `kind_names` maps its own names for kinds.
    """
    top = config_json.parse(_TopLevelKeys)
    new_style = _parse_parameters(config_json, "rope_parameters", top.rope_parameters or {}, kind_names)
    rope = new_style
    if top.rope_scaling:
        rope = _parse_parameters(config_json, "rope_scaling", top.rope_scaling, kind_names)
    share = rope.partial_rotary_factor or top.partial_rotary_factor or default_share or 1.0
    if share != 1 and not default_share and rope.rope_type != "proportional":
        raise config_json.unsupported("partial_rotary_factor", "RoPE on whole heads")
    if rope.extrapolation_factor != 1:
        raise config_json.unsupported(f"an extrapolation_factor of {rope.extrapolation_factor}", "the usual one, 1")

    kind = rope.rope_type
    theta = rope.rope_theta or top.rope_theta or new_style.rope_theta or default_theta
    original_length = top.original_max_position_embeddings or rope.original_max_position_embeddings
    original_length = original_length or default_length or max_positions

    def required(name: str) -> Any:
        value = getattr(rope, name)
        if value is None:
            raise config_json.invalid(f"asks for {kind} RoPE but gives no {name}")
        return value

    if kind == "default":
        return RopeSpec("default", theta, share=share)
    if kind == "proportional":
        return RopeSpec("proportional", theta, rope.factor or 1.0, share=share)
    if kind == "linear":
        return RopeSpec("linear", theta, required("factor"), share=share)
    if kind == "llama3":
        slow_turns = required("low_freq_factor")
        fast_turns = required("high_freq_factor")
        return RopeSpec("llama3", theta, required("factor"), original_length, slow_turns, fast_turns, share=share)
    factor = rope.factor or max_positions / original_length
    if kind == "longrope":
        # transformers changes factors once a sequence passes the original length, which no KV cache could follow.
        is_long = (config_json.max_model_len or max_positions) > original_length
        pair_factors = tuple(required("long_factor" if is_long else "short_factor"))
        amplitude = rope.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original_length, 2)))
        return RopeSpec("longrope", theta, amplitude=amplitude, share=share, pair_factors=pair_factors)
    return RopeSpec(
        "yarn",
        theta,
        factor,
        original_length,
        slow_turns=rope.beta_slow or 1.0,
        fast_turns=rope.beta_fast or 32.0,
        round_blend=rope.truncate,
        amplitude=_yarn_amplitude(rope, factor),
        share=share,
    )


def check_rope(config_json: ConfigJson, rope: RopeSpec, head_dim: int) -> None:
    """Raises StartupError unless this RoPE can turn a head of this size."""
    rotary_dim = rope.rotary_dim(head_dim)
    if head_dim % 2 or rotary_dim % 2 or not rotary_dim:
        raise config_json.invalid(f"asks for RoPE on {rotary_dim} of a head's {head_dim} dimensions: both must be even")
    if rope.kind == "longrope" and len(rope.pair_factors) != rotary_dim // 2:
        problem = f"has {len(rope.pair_factors)} numbers in short_factor or long_factor, and needs {rotary_dim // 2}"
        raise config_json.invalid(problem)


def _parse_parameters(
    config_json: ConfigJson, field: str, values: dict[str, Any], kind_names: Mapping[str, str]
) -> _RopeParameters:
    """The result has the kind in `rope_type`."""
    layer_types = [key for key, value in values.items() if isinstance(value, dict)]
    if layer_types:
        what = f"{field} for each type of layer ({', '.join(layer_types)})"
        raise config_json.unsupported(what, "one RoPE for all layers")
    kind = values.get("rope_type") or values.get("type") or "default"
    kind = kind_names.get(str(kind), kind)
    if kind not in _KINDS:
        raise config_json.unsupported(f"RoPE of the kind {kind!r}", f"RoPE of the kind {', '.join(_KINDS)}")
    known_keys = (*_RopeParameters.__struct_fields__, *_HARMLESS_KEYS)
    unknown_keys = [key for key, value in values.items() if key not in known_keys and value is not None]
    if unknown_keys:
        what = f"{', '.join(unknown_keys)} in {field}"
        raise config_json.unsupported(what, "only the RoPE settings that transformers knows")
    try:
        return msgspec.convert(values | {"rope_type": kind}, _RopeParameters)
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
