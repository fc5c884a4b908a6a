"""Describes what an EAGLE-3 head has beyond an ordinary decoder: the way in for the target's hidden states."""

import msgspec

from jaxserve.models.linear import LinearSpec
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import NormSpec, WeightSpecs, norm_weights, vector_weights, whole_linear_weights

TARGET_OFFSETS = "d2t"  # The name of that tensor in every layout.


class Eagle3Spec(msgspec.Struct, frozen=True):
    """The head's first layer attends over a token's embedding and a hidden state, side by side, each with its norm.

    The hidden state is `fc` of the target's features at the token before. In later draft steps it is the head's own
    output of the step before.
    """

    # Each feature is the target's residual stream at the input of one of these layers. The number of layers stands
    # for the last layer's output, before the final norm.
    target_layers: tuple[int, ...]
    fc: LinearSpec  # From the features, side by side, to one hidden state.
    input_norm: NormSpec | None  # This norms all features together, before `fc`.
    feature_norms: tuple[NormSpec, ...]  # One for each feature, before `fc`, or none.
    hidden_norm: NormSpec  # This norms the hidden state. The first block's `pre_norm` norms the embedding.
    norm_before_residual: bool  # The first block's residual is the hidden state after `hidden_norm`, and not before.
    norm_output: bool  # The next draft step gets the output after the final norm, and not before.
    # With a reduced vocabulary, row `i` of the head is the target's token `i + offsets[i]`. This names that tensor.
    target_offsets: str | None
    has_embedding: bool  # Without one, it uses the target's.
    borrows_head: bool = False  # Its checkpoint has no `lm_head`, so that array is loaded from the target's.

    @property
    def feature_size(self) -> int:
        """The target's hidden size. The head's own may be smaller."""
        return self.fc.in_features // len(self.target_layers)

    def weights(self, tp: int, weight_format: WeightFormat, draft_vocab_size: int) -> WeightSpecs:
        """All of these are whole on every device."""
        weights = whole_linear_weights("fc", self.fc, tp, weight_format)
        weights |= norm_weights("input_norm", self.input_norm, tp)
        for index, norm in enumerate(self.feature_norms):
            weights |= norm_weights(f"feature_norms.{index}", norm, tp)
        weights |= norm_weights("hidden_norm", self.hidden_norm, tp)
        weights |= vector_weights("target_offsets", self.target_offsets, draft_vocab_size, tp, "int32")
        return weights
