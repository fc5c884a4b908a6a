"""Lists a model's linear layers on a mesh: which published rows or columns each device takes, and in what form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxserve.models.spec import ModelConfig, Scheme
from jaxserve_kernels.quantised.form import BLOCK, RUN, Shape
from jaxserve_sharding.padding import ALIGNMENT, HeadSplit, Span, even_spans
from jaxserve_sharding.stages import Stage

Part = tuple[str, Span]  # A published module or tensor, and what a shard takes of it along the split axis.

_LARGEST_GROUP = 128  # On a device. A larger one has its scale repeated.


class Packing(NamedTuple):
    """The columns of a quantised matrix on one device."""

    columns: int
    group: int
    gathers: bool = False  # They are sorted by group, and an index takes the inputs to them.


@dataclass(frozen=True)
class Matrix:
    """[out, in]. One side is split across the devices, and the other is as wide as the embedding."""

    axes: tuple[str, str]
    shards: Sequence[Sequence[Part]]  # For each device, its parts, end to end.
    embed: int
    bias: bool = False
    scheme: Scheme | None = None
    ordered_by: str | None = None  # The split side is the MLP's width, sorted by this module's groups.

    @property
    def splits_inputs(self) -> bool:
        return self.axes[0] == "embed"

    @cached_property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.shards[0]))

    @cached_property
    def shard_shape(self) -> tuple[int, int]:
        size = sum(span.size for _, span in self.shards[0])
        return (self.embed, size) if self.splits_inputs else (size, self.embed)

    @cached_property
    def packing(self) -> Packing:
        scheme, columns = self.scheme, self.shard_shape[1]
        if not (scheme and scheme.packed):
            return Packing(columns, columns)
        group = math.gcd(scheme.group, _LARGEST_GROUP)
        gathers = bool(scheme.order) and not (self.splits_inputs and self.ordered_by)
        if self.splits_inputs and gathers and len(self.shards) > 1:
            # Each shard has some columns of every group, and each such run is padded to a multiple of a short one.
            group, published = math.gcd(group, RUN), max(span.stop for parts in self.shards for _, span in parts)
            columns += (group - 1) * -(-published // scheme.group)
        elif self.splits_inputs and not gathers:
            group = math.gcd(group, *(edge for parts in self.shards for edge in _edges(parts)))
        multiple = BLOCK if columns >= 2 * BLOCK else math.lcm(group, 4 * RUN)
        return Packing(-(-columns // multiple) * multiple, group, gathers)

    @property
    def packed_shape(self) -> Shape | None:
        if not (self.scheme and self.scheme.packed):
            return None
        columns, group, _ = self.packing
        return Shape(self.shard_shape[0], columns, self.scheme.bits, group, not self.scheme.symmetric)


def _edges(parts: Sequence[Part]) -> list[int]:
    """What the size of a shard's groups must divide, so that none spans two published groups, or one and padding."""
    edges, offset = [], 0
    for _, span in parts:
        if span.stop > span.start:
            edges += [offset, span.start, span.stop if span.stop - span.start < span.size else 0]
        offset += span.size
    return edges


def whole_model(model: ModelConfig, devices: int) -> Stage:
    return Stage(range(len(model.windows)), range(devices))


def packed_shapes(model: ModelConfig, devices: int) -> set[Shape]:
    matrices = list_matrices(model, whole_model(model, devices)).values() if model.schemes else ()
    return {shape for matrix in matrices if (shape := matrix.packed_shape)}


def embedding_matrix(model: ModelConfig, stage: Stage) -> Matrix:
    shards = [[("model.embed_tokens", span)] for span in even_spans(model.vocab, len(stage.devices))]
    return Matrix(("vocab", "embed"), shards, model.embed)


def head_matrix(model: ModelConfig, stage: Stage) -> tuple[str, Matrix]:
    """With its name. A stage that has the embedding holds no second copy of a tied one."""
    own = list_matrices(model, stage).get("head")
    return ("head", own) if own else ("embedding", embedding_matrix(model, stage))


def mlp_spans(model: ModelConfig, devices: int) -> list[Span]:
    """With grouped weights, shards end where groups do."""
    groups = (math.gcd(scheme.group, _LARGEST_GROUP) for _, scheme in model.schemes if scheme.packed)
    return even_spans(model.mlp, devices, max([ALIGNMENT, *groups]))


def list_matrices(model: ModelConfig, stage: Stage) -> dict[str, Matrix]:
    """Q, K and V are fused, and gate and up, where their schemes match: interleaved, so that a shard is contiguous."""
    devices, schemes = len(stage.devices), dict(model.schemes)
    split, mlp = HeadSplit.best(model.heads, model.kv_heads, devices), mlp_spans(model, devices)
    heads = [
        [(q.scaled(model.head_dim), kv.scaled(model.head_dim)) for q, kv in split.spans(d)] for d in range(devices)
    ]
    matrices: dict[str, Matrix] = {}

    def add(name: str, axes: tuple[str, str], shards: list[list[Part]], bias: bool, order: str | None = None) -> None:
        modules = list(dict.fromkeys(module for module, _ in shards[0]))
        if len({schemes.get(module) for module in modules}) == 1:
            matrices[name] = Matrix(axes, shards, model.embed, bias, schemes.get(modules[0]), order)
            return
        for index, module in enumerate(modules):
            add(f"{name}.{index}", axes, [[part for part in own if part[0] == module] for own in shards], bias, order)

    for index in stage.layers:
        ours, theirs = f"layers.{index}", f"model.layers.{index}"
        q, k, v, o = (f"{theirs}.self_attn.{name}_proj" for name in "qkvo")
        gate, up, down = (f"{theirs}.mlp.{name}_proj" for name in ("gate", "up", "down"))
        qkv = [[part for group, kv in own for part in ((q, group), (k, kv), (v, kv))] for own in heads]
        # The order of the MLP's width is free. Sorted by down's groups, each shard has whole ones and needs no index.
        order = down if down in schemes and schemes[down].order else None
        add(f"{ours}.qkv", ("kv_heads", "embed"), qkv, model.qkv_bias)
        add(
            f"{ours}.output", ("embed", "heads"), [[(o, group) for group, _ in own] for own in heads], model.output_bias
        )
        add(f"{ours}.gate_up", ("mlp", "embed"), [[(gate, span), (up, span)] for span in mlp], model.mlp_bias, order)
        add(f"{ours}.down", ("embed", "mlp"), [[(down, span)] for span in mlp], model.mlp_bias, order)
    if stage.last and not (model.tied_embeddings and stage.first):
        head = "model.embed_tokens" if model.tied_embeddings else "lm_head"
        add("head", ("vocab", "embed"), [[(head, span)] for span in even_spans(model.vocab, devices)], False)
    return matrices
