"""Describes gated delta-net, a recurrent layer in the place of attention, as the body of a residual block."""

import itertools
from collections.abc import Sequence

import msgspec

from jaxserve.models.linear import LinearSpec, ShardPart, Shards
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import NormSpec, WeightSpec, WeightSpecs, linear_weights, norm_weights
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_sharding.padding import HeadSplit, Span


class DeltaNetSpec(msgspec.Struct, frozen=True, tag=True):
    """`jaxserve_kernels/delta_net/interface.py` gives the formulas.

    `qkvz` has four modules: the rows of the queries, the keys, the values and the output's gates. `ba` has two. Either
    may have a single module in their place, in which each key head's rows of all the projections lie together.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    qkvz: LinearSpec
    ba: LinearSpec
    conv: str  # This tensor is [channels, 1, conv_size], for all queries, then all keys, and then all values.
    log_rates: str  # These two tensors have a number for each value head.
    step_biases: str
    norm: NormSpec  # It norms each value head's output.
    output: LinearSpec

    def weights(self, tp: int, weight_format: WeightFormat) -> WeightSpecs:
        """Value heads follow their key head, and are split among devices as attention's query heads are."""
        head_split = self._head_split(tp)
        heads = [head_split.spans(device) for device in range(tp)]
        local = self.cache(tp)
        [output] = self.output.modules

        def by_value_head(tensor: str, size: int) -> Shards:
            return [[ShardPart(tensor, value_heads.scaled(size)) for value_heads, _ in spans] for spans in heads]

        def one_for_each_value_head(tensor: str) -> WeightSpec:
            return WeightSpec((tp * local.value_heads,), ("features",), by_value_head(tensor, 1), dtype="float32")

        qkvz_shards = []
        ba_shards = []
        conv_shards = []
        for spans in heads:
            qkvz_parts = []
            ba_parts = []
            conv_parts = []
            for value_heads, key_head in spans:
                keys = key_head.scaled(self.key_dim)
                values = value_heads.scaled(self.value_dim)
                qkvz_parts += self._parts(self.qkvz, key_head.start, [keys, keys, values, values], self._qkvz_sizes)
                ba_parts += self._parts(self.ba, key_head.start, [value_heads] * 2, [self._group] * 2)
                for index, span in enumerate([keys, keys, values]):
                    conv_parts.append(ShardPart(self.conv, span, index * self.num_key_heads * self.key_dim))
            qkvz_shards.append(qkvz_parts)
            ba_shards.append(ba_parts)
            conv_shards.append(conv_parts)

        conv_shape = tp * local.key_heads * local.channels, 1, self.conv_size
        return {
            **linear_weights("qkvz", self.qkvz, qkvz_shards, weight_format),
            **linear_weights("ba", self.ba, ba_shards, weight_format),
            "conv": WeightSpec(conv_shape, ("features", None, None), conv_shards),
            "log_rates": one_for_each_value_head(self.log_rates),
            "step_biases": one_for_each_value_head(self.step_biases),
            **norm_weights("norm", self.norm, tp),
            **linear_weights("output", self.output, by_value_head(output.name, self.value_dim), weight_format),
        }

    def cache(self, tp: int) -> DeltaNetShape:
        """It keeps one state of this shape for a request, however long that is."""
        head_split = self._head_split(tp)
        return DeltaNetShape(head_split.local_kv_heads, head_split.group, self.key_dim, self.value_dim, self.conv_size)

    def activation_bytes(self, tp: int, num_tokens: int, item_size: int, weight_format: WeightFormat) -> int:
        """The projections are live beside the delta rule's inputs and outputs, which are float32."""
        local = self.cache(tp)
        return num_tokens * (local.key_heads * local.features * (item_size + 4) + self.qkvz.in_features * item_size)

    @property
    def _group(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def _qkvz_sizes(self) -> list[int]:
        """The rows that one key head has in each projection."""
        return [self.key_dim] * 2 + [self._group * self.value_dim] * 2

    def _head_split(self, tp: int) -> HeadSplit:
        return HeadSplit.best(self.num_value_heads, self.num_key_heads, tp)

    @staticmethod
    def _parts(linear: LinearSpec, key_head: int, spans: Sequence[Span], sizes: Sequence[int]) -> list[ShardPart]:
        """Takes a span of each projection, within one key head, which has `sizes` rows in them."""
        if len(linear.modules) > 1:
            return [
                ShardPart(rows.name, span, rows.first_row) for rows, span in zip(linear.modules, spans, strict=True)
            ]
        [rows] = linear.modules
        starts_in_head = itertools.accumulate(sizes, initial=0)
        parts = []
        for span, size, start_in_head in zip(spans, sizes, starts_in_head, strict=False):
            rows_of_other_projections = key_head * (sum(sizes) - size) + start_in_head
            parts.append(ShardPart(rows.name, span, rows_of_other_projections))
        return parts
