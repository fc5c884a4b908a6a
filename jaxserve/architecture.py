"""The shape of a Llama-family model, as every part of the server sees it."""

from typing import Literal

import msgspec


class Rope(msgspec.Struct, frozen=True):
    kind: Literal["default", "linear", "llama3", "yarn"]
    theta: float
    factor: float
    original_length: int
    # Where scaling blends in, as turns that a frequency makes within the original length: all of it below `slow_turns`,
    # none above `fast_turns`.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    round_blend: bool = False  # YaRN rounds the blend's ends to whole dimensions.
    amplitude: float = 1.0  # YaRN scales queries and keys.


class Architecture(msgspec.Struct, frozen=True):
    vocab: int
    embed: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One for each layer; None is full attention.
    max_length: int
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    dtype: str  # As published.
