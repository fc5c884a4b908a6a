"""Lists every array of a model on a mesh: its padded shape, its logical axes, and where its numbers come from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from jaxserve.models.matrices import Matrix, Part, embedding_matrix, list_matrices, whole_model
from jaxserve.models.spec import ModelConfig
from jaxserve_sharding.padding import Span
from jaxserve_sharding.rules import shard_shape, split_axis
from jaxserve_sharding.stages import Stage

ITEMSIZES = {"float32": 4, "int32": 4, "bfloat16": 2, "float16": 2, "uint16": 2, "int8": 1, "float8_e4m3fn": 1}
ADAPTER_FIELDS = ("lora_a", "lora_b")


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    shards: Sequence[Sequence[Part]]  # For each device, its parts of published tensors, end to end along `axis`.
    matrix: Matrix | None = None  # The linear layer that it belongs to.
    field: str = "weight"  # Or a bias, a field of `Quantised`, the index of its columns, or a factor of the adapters.
    dtype: str | None = None  # None is the type to compute in.

    @property
    def axis(self) -> int:
        return split_axis(self.axes) or 0

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return shard_shape(self.shape, self.axes, len(self.shards))


def list_weights(model: ModelConfig, stage: Stage) -> dict[str, Weight]:
    devices, weights = len(stage.devices), {}

    def whole(tensor: str, size: int) -> Weight:
        return Weight((size,), (None,), [[(tensor, Span(0, size, size))]] * devices)

    if stage.first:
        [weights["embedding.weight"]] = _arrays(embedding_matrix(model, stage))
    for index in stage.layers:
        ours, theirs = f"layers.{index}", f"model.layers.{index}"
        weights[f"{ours}.attention_norm"] = whole(f"{theirs}.input_layernorm.weight", model.embed)
        weights[f"{ours}.mlp_norm"] = whole(f"{theirs}.post_attention_layernorm.weight", model.embed)
        for norm in ("q_norm", "k_norm") if model.qk_norm else ():
            weights[f"{ours}.{norm}"] = whole(f"{theirs}.self_attn.{norm}.weight", model.head_dim)
    for name, matrix in list_matrices(model, stage).items():
        rank = 0 if name == "head" else model.adapter_slots * model.adapter_rank * len(matrix.modules)
        weights |= {f"{name}.{weight.field}": weight for weight in _arrays(matrix, rank)}
        if matrix.bias and matrix.splits_inputs:
            weights[f"{name}.bias"] = whole(f"{matrix.modules[0]}.bias", model.embed)
    if stage.last:
        weights["norm"] = whole("model.norm.weight", model.embed)
    return weights


def _arrays(matrix: Matrix, rank: int = 0) -> Iterator[Weight]:
    """`rank` is that of all adapters and modules together."""
    (out, inputs), (columns, group, gathers), scheme = matrix.shard_shape, matrix.packing, matrix.scheme
    by_out, by_in = matrix.axes

    def array(field: str, shard: tuple[int, ...], axes: tuple[str | None, ...], dtype: str | None = None) -> Weight:
        shape = tuple(size * (len(matrix.shards) if at == split_axis(axes) else 1) for at, size in enumerate(shard))
        shards = [[(f"{module}.{field}", span) for module, span in parts] for parts in matrix.shards]
        return Weight(shape, axes, shards, matrix, field, dtype)

    if scheme is None:
        yield array("weight", (out, inputs), matrix.axes)
    elif scheme.packed:
        yield array("values", (out, columns * scheme.bits // 16), matrix.axes, "uint16")
        for field in ("scales",) if scheme.symmetric else ("scales", "zeros"):
            yield array(field, (columns // group, out), (by_in, by_out))
        if gathers:
            yield array("columns", (columns,), (by_in,), "int32")
    else:
        yield array("values", (out, inputs), matrix.axes, "float8_e4m3fn" if scheme.fp8 else "int8")
        yield array("scales", (1, out), (by_in, by_out), "float32")
    if matrix.bias and not matrix.splits_inputs:
        yield array("bias", (out,), (by_out,))
    if rank:
        yield array("lora_a", (rank, inputs), (None, by_in))
        yield array("lora_b", (out, rank), (by_out, None))


def checkpoint_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint of this model would hold if it were not quantised."""
    shapes, plain = {}, msgspec.structs.replace(model, schemes=(), adapter_slots=0)
    for weight in list_weights(plain, whole_model(model, devices=1)).values():
        for tensor, span in weight.shards[0]:  # A tensor's last part ends where the tensor does.
            shapes[tensor] = (*weight.shape[: weight.axis], span.stop, *weight.shape[weight.axis + 1 :])
    return shapes


def bytes_per_device(weights: dict[str, Weight], dtype: str) -> int:
    return sum(math.prod(weight.shard_shape) * ITEMSIZES[weight.dtype or dtype] for weight in weights.values())
