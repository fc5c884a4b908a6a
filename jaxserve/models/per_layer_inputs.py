"""Describes per-layer embeddings, by which a token gives each layer a small input of its own, as in Gemma 4 E2B."""

import msgspec

from jaxserve.models.linear import LinearSpec
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import NormSpec, WeightSpecs, whole_linear_weights
from jaxserve_kernels.activation import Activation


class PerLayerEmbeddingSpec(msgspec.Struct, frozen=True):
    """A token's inputs, for all layers end to end, are its row of a table plus a projection of its embedding."""

    table: LinearSpec  # Like the embedding, it is [vocabulary, features].
    projection: LinearSpec
    norm: NormSpec  # Its size is that of one layer's input.


class PerLayerInputSpec(msgspec.Struct, frozen=True, tag=True):
    """The body projection(activation(gate(x), the layer's input)). It is small, so every device computes all of it."""

    layer: int
    gate: LinearSpec
    projection: LinearSpec
    activation: Activation

    def weights(self, tp: int, weight_format: WeightFormat) -> WeightSpecs:
        gate = whole_linear_weights("gate", self.gate, tp, weight_format)
        return gate | whole_linear_weights("projection", self.projection, tp, weight_format)

    def cache(self, tp: int) -> None:
        return None

    def activation_bytes(self, tp: int, num_tokens: int, item_size: int, weight_format: WeightFormat) -> int:
        return num_tokens * (2 * self.gate.out_features + self.gate.in_features) * item_size
