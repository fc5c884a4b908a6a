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


class Scheme(msgspec.Struct, frozen=True):
    """How one published matrix is quantised."""

    # As it is stored. The two after "awq" are those of compressed-tensors, and "float" is quantised as it is loaded.
    layout: Literal["gptq", "gptq_v2", "awq", "packed", "plain", "float"]
    bits: int
    group: int = 0  # Columns that share a scale; 0 is a whole row.
    symmetric: bool = True
    fp8: bool = False
    order: int = 0  # If not 0, an index gives each column's group. In a layer, equal numbers mean equal indices.
    activations: bool = False  # It was made to have them quantised too.

    @property
    def packed(self) -> bool:
        """On the device."""
        return bool(self.bits == 4 or self.group or not self.symmetric)


class ModelConfig(msgspec.Struct, frozen=True):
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
    quantization: str | None = None  # As --quantization names it.
    schemes: tuple[tuple[str, Scheme], ...] = ()  # For each quantised matrix, by its module's published name.
    adapter_slots: int = 0
    adapter_rank: int = 0

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The [out, in] of every published linear module."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "self_attn.q_proj": (queries, self.embed),
            "self_attn.k_proj": (keys, self.embed),
            "self_attn.v_proj": (keys, self.embed),
            "self_attn.o_proj": (self.embed, queries),
            "mlp.gate_proj": (self.mlp, self.embed),
            "mlp.up_proj": (self.mlp, self.embed),
            "mlp.down_proj": (self.embed, self.mlp),
        }
        layers = range(len(self.windows))
        shapes = {f"model.layers.{index}.{name}": shape for index in layers for name, shape in layer.items()}
        return shapes if self.tied_embeddings else shapes | {"lm_head": (self.vocab, self.embed)}
