"""Describes a gated MLP, down(activation(gate(x), up(x))), as the body of a residual block."""

from collections.abc import Sequence

import msgspec

from jaxserve.models.linear import LinearSpec, ShardPart
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import WeightSpecs, linear_weights
from jaxserve_kernels.activation import SILU, Activation
from jaxserve_sharding.padding import ALIGNMENT, Span, even_spans


class MlpSpec(msgspec.Struct, frozen=True, tag=True):
    gate_up: LinearSpec  # Its modules are the rows of the gate and of the up projection, in that order.
    down: LinearSpec
    activation: Activation = SILU

    @property
    def intermediate_size(self) -> int:
        return self.down.in_features

    def weights(self, tp: int, weight_format: WeightFormat) -> WeightSpecs:
        alignment = max(ALIGNMENT, weight_format.largest_group_size)  # A shard ends where a quantisation group does.
        return self.sharded_weights(even_spans(self.intermediate_size, tp, alignment), weight_format)

    def sharded_weights(self, spans: Sequence[Span], weight_format: WeightFormat) -> WeightSpecs:
        """Each device holds its span of the gate's rows, and then the same rows of the up projection."""
        [down] = self.down.modules
        gate_up_shards = []
        down_shards = []
        for span in spans:
            gate_up_shards.append([ShardPart(rows.name, span, rows.first_row) for rows in self.gate_up.modules])
            down_shards.append([ShardPart(down.name, span)])

        # The intermediate features may be in any order. Sorted by the act-order groups of the down projection, each
        # shard has whole groups, and needs no index.
        down_scheme = weight_format.schemes.get(down.name)
        ordered_by = down.name if down_scheme and down_scheme.act_order_id else None
        return {
            **linear_weights("gate_up", self.gate_up, gate_up_shards, weight_format, ordered_by),
            **linear_weights("down", self.down, down_shards, weight_format, ordered_by),
        }

    def cache(self, tp: int) -> None:
        return None

    def activation_bytes(self, tp: int, num_tokens: int, item_size: int, weight_format: WeightFormat) -> int:
        """The factors are fitted to the compiler's count for a whole forward pass."""
        features = even_spans(self.intermediate_size, tp)[0].size + self.gate_up.in_features
        bytes_per_feature = 3 * item_size
        if weight_format.quantizes_activations:  # An 8-bit matmul gives 32-bit results.
            bytes_per_feature += 4
        return num_tokens * features * bytes_per_feature
