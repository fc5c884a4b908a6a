"""Describes self-attention with grouped KV heads, as the body of a residual block."""

from typing import NamedTuple

import msgspec

from jaxserve.models.linear import LinearSpec, ModuleRows, ShardPart
from jaxserve.models.rope import RopeSpec
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import NormSpec, WeightSpecs, linear_weights, norm_weights
from jaxserve_sharding.padding import HeadSplit, Span


class PagedKv(NamedTuple):
    """What an attention layer caches on one device: a key and a value for each token and KV head."""

    kv_heads: int
    head_dim: int
    window: int | None  # Only this many of the latest tokens are read. None is all of them.


class LocalAttention(NamedTuple):
    """An attention layer as one device's kernel sees it. Layers that are equal in this can share a kernel."""

    kv_heads: int
    group: int  # The number of query heads for each KV head.
    head_dim: int
    window: int | None


class AttentionSpec(msgspec.Struct, frozen=True, tag=True):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv: LinearSpec  # Its modules are the rows of Q, of K and of V, in that order.
    output: LinearSpec
    rope: RopeSpec | None
    window: int | None = None  # With a sliding window, a token sees itself and the `window - 1` before it.
    softmax_scale: float | None = None  # None is 1 / sqrt(head_dim).
    q_norm: NormSpec | None = None  # These norm each head, before RoPE.
    k_norm: NormSpec | None = None

    def weights(self, tp: int, weight_format: WeightFormat) -> WeightSpecs:
        """On each device, every KV head follows its group of query heads, so that a shard is contiguous."""
        query, key, value = self.qkv.modules
        [output] = self.output.modules
        head_split = self._head_split(tp)
        qkv_shards = []
        output_shards = []
        for device in range(tp):
            qkv_parts = []
            output_parts = []
            for query_heads, kv_head in head_split.spans(device):
                qkv_parts += [self._part(query, query_heads), self._part(key, kv_head), self._part(value, kv_head)]
                output_parts.append(self._part(output, query_heads))
            qkv_shards.append(qkv_parts)
            output_shards.append(output_parts)
        return {
            **linear_weights("qkv", self.qkv, qkv_shards, weight_format),
            **norm_weights("q_norm", self.q_norm, tp),
            **norm_weights("k_norm", self.k_norm, tp),
            **linear_weights("output", self.output, output_shards, weight_format),
        }

    def cache(self, tp: int) -> PagedKv:
        return PagedKv(self._head_split(tp).local_kv_heads, self.head_dim, self.window)

    def activation_bytes(self, tp: int, num_tokens: int, item_size: int, weight_format: WeightFormat) -> int:
        """The queries, keys and values are live beside the block's input."""
        local = self.local(tp)
        qkv_size = local.kv_heads * (local.group + 2) * self.head_dim
        return num_tokens * (qkv_size + self.qkv.in_features) * item_size

    def local(self, tp: int) -> LocalAttention:
        head_split = self._head_split(tp)
        return LocalAttention(head_split.local_kv_heads, head_split.group, self.head_dim, self.window)

    def _head_split(self, tp: int) -> HeadSplit:
        return HeadSplit.best(self.num_heads, self.num_kv_heads, tp)

    def _part(self, rows: ModuleRows, heads: Span) -> ShardPart:
        return ShardPart(rows.name, heads.scaled(self.head_dim), rows.first_row)
