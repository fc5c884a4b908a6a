"""Describes a mixture of experts, as the body of a residual block: a router, its experts, and perhaps a shared MLP."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from jaxserve.models.linear import LinearSpec
from jaxserve.models.mlp import MlpSpec
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import (
    NormSpec,
    WeightSpecs,
    norm_weights,
    stack_weights,
    under,
    vector_weights,
    whole_linear_weights,
)
from jaxserve_kernels.grouped.shapes import MAX_TILE_ROWS, MIN_TILE_ROWS, WORD_ALIGNMENT, choose_tile_rows, max_tiles
from jaxserve_sharding.padding import Span, even_spans


class RouterSpec(msgspec.Struct, frozen=True):
    """Gives each expert a score, and chooses a token's best `top_k`. Their scores weigh their outputs."""

    linear: LinearSpec
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # The chosen scores are divided by their sum.
    norm: NormSpec | None = None  # It applies to the router's input alone.
    logit_scale: float = 1.0
    selection_bias: str | None = None  # This tensor is added to the scores for the choice, but not for the weights.
    # The experts form this many groups. A token chooses from the `top_groups` whose two best scores are highest.
    num_groups: int = 1
    top_groups: int = 1
    weight_scale: float = 1.0
    expert_scales: str | None = None  # This tensor has one more factor on each expert's weight.

    @property
    def num_experts(self) -> int:
        return self.linear.out_features

    def weights(self, tp: int, weight_format: WeightFormat) -> WeightSpecs:
        """Every device routes every token for itself."""
        return {
            **norm_weights("norm", self.norm, tp),
            **whole_linear_weights("linear", self.linear, tp, weight_format),
            **vector_weights("selection_bias", self.selection_bias, self.num_experts, tp, "float32"),
            **vector_weights("expert_scales", self.expert_scales, self.num_experts, tp, "float32"),
        }


class BranchNorms(msgspec.Struct, frozen=True):
    """The norms before and after one of two branches that run side by side."""

    pre_norm: NormSpec | None = None
    post_norm: NormSpec | None = None

    def weights(self, tp: int) -> WeightSpecs:
        return norm_weights("pre_norm", self.pre_norm, tp) | norm_weights("post_norm", self.post_norm, tp)


class ExpertsSpec(msgspec.Struct, frozen=True, tag=True):
    """The weighted sum of a token's chosen experts, plus the shared MLP, which takes every token."""

    router: RouterSpec
    expert: MlpSpec  # The names of its modules have ALL_EXPERTS in the place of an expert's number.
    shared: MlpSpec | None = None  # It has no biases.
    shared_gate: LinearSpec | None = None  # The sigmoid of its one output multiplies the shared MLP's.
    expert_norms: BranchNorms = BranchNorms()
    shared_norms: BranchNorms = BranchNorms()
    # A checkpoint may hold all experts in two tensors, of which the first has the gate's rows and then the up
    # projection's. With this, those two are [experts, in, out], and the gate and the up projection alternate.
    is_stored_interleaved: bool = False

    @property
    def num_experts(self) -> int:
        return self.router.num_experts

    def is_expert_parallel(self, tp: int, weight_format: WeightFormat) -> bool:
        """Returns whether each device holds whole experts, and not a part of every expert.

        That happens unasked if equal parts would cut through a quantisation group.
        """
        if tp == 1:
            return False
        group_size = self._group_size(weight_format)
        cuts_a_group = group_size > 1 and self.expert.intermediate_size % (tp * group_size) != 0
        return weight_format.expert_parallel or cuts_a_group

    def weights(self, tp: int, weight_format: WeightFormat) -> WeightSpecs:
        is_parallel = self.is_expert_parallel(tp, weight_format)
        one_expert = self.expert.sharded_weights(self._spans(tp, weight_format), replace(weight_format, lora_slots=0))
        weights = under("router", self.router.weights(tp, weight_format))
        weights |= under("experts", stack_weights(one_expert, self.num_experts, is_parallel))
        weights |= under("experts", self.expert_norms.weights(tp))
        if self.shared:
            weights |= under("shared", self.shared.weights(tp, weight_format) | self.shared_norms.weights(tp))
        if self.shared_gate:
            weights |= whole_linear_weights("shared_gate", self.shared_gate, tp, weight_format)
        return weights

    def cache(self, tp: int) -> None:
        return None

    def activation_bytes(self, tp: int, num_tokens: int, item_size: int, weight_format: WeightFormat) -> int:
        """There is a row for every pair of a token and an expert, since one device could get them all."""
        num_pairs = num_tokens * self.router.top_k
        local_experts = self.num_experts
        if self.is_expert_parallel(tp, weight_format):
            local_experts = even_spans(self.num_experts, tp, alignment=1)[0].size
        tile_rows = choose_tile_rows(num_pairs, self.num_experts, MIN_TILE_ROWS, MAX_TILE_ROWS)
        num_rows = max_tiles(num_pairs, local_experts, tile_rows) * tile_rows
        hidden_size = self.expert.gate_up.in_features
        features = hidden_size + 2 * self._spans(tp, weight_format)[0].size
        routed = (num_rows * features + 2 * num_tokens * hidden_size) * item_size
        if not self.shared:
            return routed
        return max(routed, self.shared.activation_bytes(tp, num_tokens, item_size, weight_format))

    def _group_size(self, weight_format: WeightFormat) -> int:
        """Returns how many of the intermediate features share a scale in the checkpoint, or 1 if none or all do."""
        scheme = weight_format.schemes.get(self.expert.down.modules[0].name)
        return scheme.device_group_size if scheme and scheme.group_size else 1

    def _spans(self, tp: int, weight_format: WeightFormat) -> list[Span]:
        """Returns each device's part of an expert's intermediate features."""
        size = self.expert.intermediate_size
        alignment = max(WORD_ALIGNMENT, self._group_size(weight_format))
        if self.is_expert_parallel(tp, weight_format):
            return even_spans(size, 1, alignment) * tp
        return even_spans(size, tp, alignment)
