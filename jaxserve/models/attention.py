"""Describes self-attention with grouped KV heads, as the body of a residual block."""

from typing import NamedTuple

import msgspec

from jaxserve.models.linear import LinearSpec, ModuleRows, ShardPart
from jaxserve.models.rope import RopeSpec
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import NormSpec, WeightSpec, WeightSpecs, linear_weights, norm_weights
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
    has_sinks: bool = False


class QueryGrowth(NamedTuple):
    """A query is multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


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
    v_norm: NormSpec | None = None
    query_growth: QueryGrowth | None = None
    # With this, the layer has no keys and values of its own, and `qkv` has only Q. It reads those of the attention
    # block with this prefix, which has the same shape.
    kv_from: str | None = None
    lends_kv: bool = False  # A later layer names this one in `kv_from`.
    sinks: str | None = None  # This tensor has one more score for each head, which takes weight and gives no value.
    # With this, each head's query in the module of Q is followed by a gate, whose sigmoid multiplies the head's output.
    gated: bool = False

    def weights(self, tp: int, weight_format: WeightFormat) -> WeightSpecs:
        """On each device, every KV head follows its group's gates and queries, so that a shard is contiguous."""
        query, *key_and_value = self.qkv.modules
        [output] = self.output.modules
        head_split = self._head_split(tp)
        qkv_shards = []
        output_shards = []
        sink_shards = []
        for device in range(tp):
            qkv_parts = []
            output_parts = []
            sink_parts = []
            for query_heads, kv_head in head_split.spans(device):
                if self.gated:
                    gate = Span(self.head_dim, 2 * self.head_dim, self.head_dim)
                    qkv_parts += self._parts_by_head(query, query_heads, [gate], 2 * self.head_dim)
                    qkv_parts += self._parts_by_head(query, query_heads, self._rotary_order(), 2 * self.head_dim)
                else:
                    qkv_parts += self._rotary_parts(query, query_heads)
                if key_and_value:
                    key, value = key_and_value
                    qkv_parts += [*self._rotary_parts(key, kv_head), self._part(value, kv_head)]
                output_parts.append(self._part(output, query_heads))
                if self.sinks:
                    sink_parts.append(ShardPart(self.sinks, query_heads))
            qkv_shards.append(qkv_parts)
            output_shards.append(output_parts)
            sink_shards.append(sink_parts)
        weights = {
            **linear_weights("qkv", self.qkv, qkv_shards, weight_format),
            **norm_weights("q_norm", self.q_norm, tp, self._rotary_order()),
            **norm_weights("k_norm", self.k_norm, tp, self._rotary_order()),
            **norm_weights("v_norm", self.v_norm, tp),
            **linear_weights("output", self.output, output_shards, weight_format),
        }
        if self.sinks:
            num_heads = tp * head_split.local_kv_heads * head_split.group
            weights["sinks"] = WeightSpec((num_heads,), ("features",), sink_shards, dtype="float32")
        return weights

    def cache(self, tp: int) -> PagedKv | None:
        if self.kv_from:
            return None
        return PagedKv(self._head_split(tp).local_kv_heads, self.head_dim, self.window)

    def activation_bytes(self, tp: int, num_tokens: int, item_size: int, weight_format: WeightFormat) -> int:
        """The queries, keys and values are live beside the block's input."""
        local = self.local(tp)
        num_gates = local.group if self.gated else 0
        qkv_size = local.kv_heads * (num_gates + local.group + 2) * self.head_dim
        return num_tokens * (qkv_size + self.qkv.in_features) * item_size

    def local(self, tp: int) -> LocalAttention:
        head_split = self._head_split(tp)
        return LocalAttention(head_split.local_kv_heads, head_split.group, self.head_dim, self.window, bool(self.sinks))

    def _head_split(self, tp: int) -> HeadSplit:
        return HeadSplit.best(self.num_heads, self.num_kv_heads, tp)

    def _part(self, rows: ModuleRows, heads: Span) -> ShardPart:
        return ShardPart(rows.name, heads.scaled(self.head_dim), rows.first_row)

    def _rotary_order(self) -> list[Span]:
        """Returns the order of a query's or a key's dimensions on the device.

        The kernels pair each dimension of a head's first half with the same of its second. So where RoPE turns only
        the first dimensions, their two halves move to the starts of the head's. No dot product notices that.
        """
        rotary_dim = self.rope.rotary_dim(self.head_dim) if self.rope else self.head_dim
        if rotary_dim == self.head_dim:
            return [Span(0, self.head_dim, self.head_dim)]
        middle_of_rest = (rotary_dim + self.head_dim) // 2
        runs = [
            (0, rotary_dim // 2),
            (rotary_dim, middle_of_rest),
            (rotary_dim // 2, rotary_dim),
            (middle_of_rest, self.head_dim),
        ]
        return [Span(start, stop, stop - start) for start, stop in runs]

    def _rotary_parts(self, rows: ModuleRows, heads: Span) -> list[ShardPart]:
        order = self._rotary_order()
        if len(order) == 1:
            return [self._part(rows, heads)]
        return self._parts_by_head(rows, heads, order, self.head_dim)

    def _parts_by_head(self, rows: ModuleRows, heads: Span, spans: list[Span], rows_per_head: int) -> list[ShardPart]:
        """Takes the same spans of each head's rows."""
        parts = []
        for head in range(heads.start, heads.stop):
            parts += [ShardPart(rows.name, span, rows.first_row + head * rows_per_head) for span in spans]
        num_padding_heads = heads.size - (heads.stop - heads.start)
        return [*parts, self._part(rows, Span(0, 0, num_padding_heads))]
