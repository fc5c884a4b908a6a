"""Lists every weight of a model on a mesh: its padded shape, its logical axes, and where its numbers come from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.architecture import Architecture
from jaxserve_sharding.padding import HeadSplit, Span, even_spans
from jaxserve_sharding.rules import shard_shape, split_axis
from jaxserve_sharding.stages import Stage

Part = tuple[str, Span]  # A published tensor, and what a shard takes of it along the split axis.


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    shards: Sequence[Sequence[Part]]  # For each device, its parts, end to end along `axis`.

    @property
    def axis(self) -> int:
        return split_axis(self.axes) or 0

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return shard_shape(self.shape, self.axes, len(self.shards))


def whole_model(model: Architecture, devices: int) -> Stage:
    return Stage(range(len(model.windows)), range(devices))


def list_weights(model: Architecture, stage: Stage) -> dict[str, Weight]:
    """Matrices are [out, in]. Fused ones are interleaved so that each device's rows are contiguous."""
    devices = len(stage.devices)
    split = HeadSplit.best(model.heads, model.kv_heads, devices)
    heads = [
        [(q.scaled(model.head_dim), kv.scaled(model.head_dim)) for q, kv in split.spans(d)] for d in range(devices)
    ]
    weights: dict[str, Weight] = {}

    def whole(name: str, tensor: str, size: int) -> None:
        weights[name] = Weight((size,), (None,), [[(tensor, Span(0, size, size))]] * devices)

    def matrix(name: str, axes: tuple[str, str], shards: list[list[Part]], *, bias: bool = False) -> None:
        def named(suffix: str) -> list[list[Part]]:
            return [[(tensor + suffix, span) for tensor, span in parts] for parts in shards]

        size = devices * sum(span.size for _, span in shards[0])
        shape = (model.embed, size) if axes[0] == "embed" else (size, model.embed)
        weights[f"{name}.weight"] = Weight(shape, axes, named(".weight"))
        if bias and axes[0] == "embed":
            whole(f"{name}.bias", shards[0][0][0] + ".bias", model.embed)
        elif bias:
            weights[f"{name}.bias"] = Weight((size,), axes[:1], named(".bias"))

    vocab, mlp = even_spans(model.vocab, devices), even_spans(model.mlp, devices)
    if stage.first:
        matrix("embedding", ("vocab", "embed"), [[("model.embed_tokens", span)] for span in vocab])
    for index in stage.layers:
        ours, theirs = f"layers.{index}", f"model.layers.{index}"
        q, k, v, o = (f"{theirs}.self_attn.{name}_proj" for name in "qkvo")
        gate, up, down = (f"{theirs}.mlp.{name}_proj" for name in ("gate", "up", "down"))
        qkv = [[part for group, kv in own for part in ((q, group), (k, kv), (v, kv))] for own in heads]
        output = [[(o, group) for group, _ in own] for own in heads]
        whole(f"{ours}.attention_norm", f"{theirs}.input_layernorm.weight", model.embed)
        matrix(f"{ours}.qkv", ("kv_heads", "embed"), qkv, bias=model.qkv_bias)
        if model.qk_norm:
            whole(f"{ours}.q_norm", f"{theirs}.self_attn.q_norm.weight", model.head_dim)
            whole(f"{ours}.k_norm", f"{theirs}.self_attn.k_norm.weight", model.head_dim)
        matrix(f"{ours}.output", ("embed", "heads"), output, bias=model.output_bias)
        whole(f"{ours}.mlp_norm", f"{theirs}.post_attention_layernorm.weight", model.embed)
        matrix(f"{ours}.gate_up", ("mlp", "embed"), [[(gate, span), (up, span)] for span in mlp], bias=model.mlp_bias)
        matrix(f"{ours}.down", ("embed", "mlp"), [[(down, span)] for span in mlp], bias=model.mlp_bias)
    if stage.last:
        whole("norm", "model.norm.weight", model.embed)
    if stage.last and not (model.tied_embeddings and stage.first):
        head = "model.embed_tokens" if model.tied_embeddings else "lm_head"
        matrix("head", ("vocab", "embed"), [[(head, span)] for span in vocab])
    return weights


def published_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint of this model must hold."""
    shapes = {}
    for weight in list_weights(model, whole_model(model, devices=1)).values():
        for tensor, span in weight.shards[0]:  # A tensor's last part ends where the tensor does.
            shapes[tensor] = (*weight.shape[: weight.axis], span.stop, *weight.shape[weight.axis + 1 :])
    return shapes


def numbers_per_device(weights: dict[str, Weight]) -> int:
    return sum(math.prod(weight.shard_shape) for weight in weights.values())
