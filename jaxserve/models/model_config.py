"""Joins a model's spec to the formats of its weights and its KV cache, and lists all of those weights."""

import hashlib

import msgspec
from msgspec.structs import replace

from jaxserve.models.kv_format import KvFormat
from jaxserve.models.linear import LinearSpec, ModuleRows, ShardPart
from jaxserve.models.spec import ModelSpec
from jaxserve.models.tensor_names import StoredTensor, for_expert
from jaxserve.models.weight_format import QuantScheme, WeightFormat
from jaxserve.models.weights import (
    WeightSpecs,
    linear_weights,
    norm_weights,
    under,
    vector_weights,
    whole_linear_weights,
)
from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.quantised.weight_layout import PackedShape, fp8_rows_as_packed
from jaxserve_sharding.padding import even_spans
from jaxserve_sharding.stages import Stage


class ModelConfig(msgspec.Struct, frozen=True):
    """All that the engine is told of a model."""

    spec: ModelSpec
    weight_format: WeightFormat = WeightFormat()
    kv_format: KvFormat = KvFormat()
    # The tensors that the checkpoint has under other names, or within others, by the spec's names.
    stored_tensors: dict[str, StoredTensor] = {}
    # The draft model or EAGLE-3 head. It is whole in the last pipeline stage, and `weights` leaves it out.
    draft: "ModelConfig | None" = None
    hf_overrides: str | None = None  # As JSON. The quantisation's settings are read again once the tensors are known.

    def single_stage(self, tp: int) -> Stage:
        return Stage(range(len(self.spec.layers)), range(tp))

    def weights(self, stage: Stage) -> WeightSpecs:
        """Lists every array that a pipeline stage holds."""
        spec = self.spec
        tp = len(stage.devices)
        weights: WeightSpecs = {}
        has_embedding = spec.eagle is None or spec.eagle.has_embedding
        if (stage.first and has_embedding) or (stage.last and self.lends_embedding):
            weights |= self.embedding_weights(tp)
        if spec.eagle:
            weights |= under("eagle", spec.eagle.weights(tp, self.weight_format, spec.head.out_features))
        if per_layer := spec.per_layer_embedding:
            weights |= self._vocabulary_weights("per_layer.table", per_layer.table, tp)
            weights |= whole_linear_weights("per_layer.projection", per_layer.projection, tp, self.weight_format)
            weights |= norm_weights("per_layer.norm", per_layer.norm, tp)
        for prefix, block in spec.blocks(stage.layers):
            block_weights = norm_weights("pre_norm", block.pre_norm, tp)
            block_weights |= block.body.weights(tp, self.weight_format)
            block_weights |= norm_weights("post_norm", block.post_norm, tp)
            block_weights |= vector_weights("output_scale", block.output_scale, 1, tp)
            weights |= under(prefix, block_weights)
        if stage.last:
            weights |= norm_weights("final_norm", spec.final_norm, tp)
            if self.head_name(stage) == "head" and not spec.pooling:
                head = self._embedding_as_linear() if spec.tie_word_embeddings else spec.head
                weights |= self._vocabulary_weights("head", head, tp)
        return weights

    def embedding_weights(self, tp: int) -> WeightSpecs:
        return self._vocabulary_weights("embedding", self._embedding_as_linear(), tp)

    @property
    def lends_embedding(self) -> bool:
        """Whether its EAGLE head has no embedding of its own."""
        return bool(self.draft and self.draft.spec.eagle and not self.draft.spec.eagle.has_embedding)

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The layers whose inputs its EAGLE head reads, if it has one."""
        return self.draft.spec.eagle.target_layers if self.draft and self.draft.spec.eagle else ()

    def schemes_with_draft(self) -> set[QuantScheme]:
        """Returns the kinds of quantisation that it and its draft have between them."""
        draft_schemes = self.draft.schemes_with_draft() if self.draft else set()
        return set(self.weight_format.schemes.values()) | draft_schemes

    def head_name(self, stage: Stage) -> str:
        """Returns the prefix of the head's weights. A stage with the embedding holds no second copy of a tied one."""
        return "embedding" if self.spec.tie_word_embeddings and stage.first else "head"

    def padded_vocab_size(self, tp: int) -> int:
        return even_spans(self.spec.vocab_size, tp)[0].size * tp

    def packed_shapes(self, tp: int) -> set[PackedShape]:
        """Returns the shapes of the matrices that a device holds packed, other than those of experts."""
        shapes = set()
        if self.weight_format.has_packed_weights:
            for weight in self.weights(self.single_stage(tp)).values():
                if weight.linear and weight.linear.packed_shape and not weight.stack:
                    shapes.add(weight.linear.packed_shape)
        return shapes

    def fp8_row_shapes(self, tp: int, *, has_fp8_matmul: bool) -> set[PackedShape]:
        """Returns the shapes of the fp8 matrices that are not packed, and that meet 16-bit activations."""
        if not self.weight_format.schemes:
            return set()
        shapes = set()
        for weight in self.weights(self.single_stage(tp)).values():
            linear = weight.linear
            if linear and linear.scheme and weight.dtype == "float8_e4m3fn":
                if has_fp8_matmul and linear.scheme.quantizes_activations:
                    continue
                shapes.add(fp8_rows_as_packed(*linear.shard_shape))
        return shapes

    def stack_shapes(self, tp: int) -> set[StackShape]:
        """Returns the shapes of the experts' matrices on a device."""
        shapes = set()
        for experts in self.spec.expert_layers():
            for weight in experts.weights(tp, self.weight_format).values():
                if weight.stack and weight.linear:
                    shapes.add(weight.linear.stack_shape)
        return shapes

    def expert_modules(self) -> dict[str, list[str]]:
        """Returns the modules of the single experts, by the name that stands for them all."""
        modules = {}
        for experts in self.spec.expert_layers():
            for rows in (*experts.expert.gate_up.modules, *experts.expert.down.modules):
                modules[rows.name] = [for_expert(rows.name, expert) for expert in range(experts.num_experts)]
        return modules

    def checkpoint_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the tensors that a checkpoint of this model would hold if it were not quantised.

        Here and in `linear_shapes`, one name with ALL_EXPERTS in it stands for those of all of a layer's experts.
        """
        shapes: dict[str, tuple[int, ...]] = {}
        for array in self._plain_weights().values():
            weight = array.stack.one_expert if array.stack else array
            for part in weight.shards[0]:
                shape = list(weight.shape)
                shape[weight.axis] = part.offset + part.span.stop
                shapes[part.name] = max(tuple(shape), shapes.get(part.name, ()))
        return shapes

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Returns the [out, in] of each linear module in the checkpoint, the head among them unless it is tied."""
        shapes: dict[str, tuple[int, int]] = {}
        for name, weight in self._plain_weights().items():
            if weight.linear and not name.startswith(("embedding.", "per_layer.table.")):
                linear = weight.linear.spec
                for rows in linear.modules:
                    shape = rows.first_row + rows.num_rows, linear.in_features
                    shapes[rows.name] = max(shape, shapes.get(rows.name, shape))
        return shapes

    def describe(self) -> dict[str, str]:
        """Returns short values that differ between two models that compute differently. LoRA slots do not count."""
        attention_layers = self.spec.attention_layers()
        values = msgspec.structs.asdict(self.spec)
        values["layers"] = len(self.spec.layers)
        values["norm_eps"] = values.pop("final_norm").eps
        for key in ("head", "aliases", "eagle"):
            del values[key]
        if self.spec.eagle:
            values["digest of the EAGLE-3 settings"] = _digest(self.spec.eagle)
        values["RoPE"] = list(dict.fromkeys(attention.rope for attention in attention_layers))
        values["sliding windows"] = list(dict.fromkeys(attention.window for attention in attention_layers))
        values["quantization"] = self.weight_format.quantization
        values["digest of the layers' shapes"] = _digest((self.spec.layers, self.spec.final_norm, self.spec.head))
        values["digest of the quantisation settings"] = _digest(self.weight_format.schemes)
        values["digest of the KV cache's format"] = _digest(self.kv_format)
        return {name: str(value) for name, value in values.items()}

    def _plain_weights(self) -> WeightSpecs:
        return ModelConfig(self.spec).weights(self.single_stage(tp=1))

    def _embedding_as_linear(self) -> LinearSpec:
        spec = self.spec
        return LinearSpec((ModuleRows(spec.embedding, spec.vocab_size),), spec.hidden_size, "output")

    def _vocabulary_weights(self, name: str, linear: LinearSpec, tp: int) -> WeightSpecs:
        """The embedding and the head are split along the vocabulary, and take no LoRA."""
        [rows] = linear.modules
        shards = [[ShardPart(rows.name, span, rows.first_row)] for span in even_spans(rows.num_rows, tp)]
        return linear_weights(name, linear, shards, replace(self.weight_format, lora_slots=0))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()[:12]
