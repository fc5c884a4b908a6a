"""A mixture of experts.

Hidden states are whole on every device. Each device computes its own experts, or its part of every expert, and the
block's one all-reduce adds up the results. So there is no all-to-all.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxserve.layers.linear import Linear
from jaxserve.layers.mlp import Mlp
from jaxserve.layers.norm import RmsNorm
from jaxserve.layers.router import Router, Routing
from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.experts import ExpertsSpec
from jaxserve_kernels.attention.paged import take
from jaxserve_kernels.grouped.tiles import GroupedMatmul, Tiles, sort_pairs
from jaxserve_kernels.quantised.weight_layout import QuantisedWeight
from jaxserve_sharding.mesh import spec as partition_spec
from jaxserve_sharding.rules import TENSOR

Arrays = dict[str, jax.Array]  # By `WeightSpec.field`.

_NO_EXPERT = -1
_FIELDS = ("weight", "values", "scales", "zeros", "columns", "bias")


class Experts(nnx.Module):
    def __init__(self, spec: ExpertsSpec, parameters: Parameters, runtime: Runtime) -> None:
        routed = parameters.under("experts")
        shared = parameters.under("shared")
        self.router = Router(spec.router, parameters.under("router"), runtime)
        self.routed = RoutedExperts(spec, routed, runtime)
        self.routed_pre_norm = RmsNorm(spec.expert_norms.pre_norm, routed, "pre_norm", runtime)
        self.routed_post_norm = RmsNorm(spec.expert_norms.post_norm, routed, "post_norm", runtime)
        self.shared = Mlp(spec.shared, shared, runtime) if spec.shared else None
        self.shared_gate = Linear(parameters.under("shared_gate"), runtime) if spec.shared_gate else None
        self.shared_pre_norm = RmsNorm(spec.shared_norms.pre_norm, shared, "pre_norm", runtime)
        self.shared_post_norm = RmsNorm(spec.shared_norms.post_norm, shared, "post_norm", runtime)
        self.has_post_norms = bool(spec.expert_norms.post_norm or spec.shared_norms.post_norm)
        self.runtime = runtime

    def __call__(
        self, x: jax.Array, cache: None, num_real: jax.Array, lora_mask: jax.Array | None
    ) -> tuple[jax.Array, None]:
        """x is [tokens, hidden]. The tokens from `num_real` on are padding, and cause no expert to be read."""
        experts, weights = self.router(x, lora_mask)
        is_real = jnp.arange(len(x))[:, None] < num_real
        routed = self.routed(self.routed_pre_norm(x), Routing(jnp.where(is_real, experts, _NO_EXPERT), weights))
        if self.shared is None:
            return self.routed_post_norm(self._all_reduce(routed)), None

        shared = self.shared.partial_sums(self.shared_pre_norm(x), lora_mask)
        if self.shared_gate is not None:
            shared = (shared * jax.nn.sigmoid(self.shared_gate(x, lora_mask, jnp.float32))).astype(x.dtype)
        if not self.has_post_norms:
            return self._all_reduce(routed + shared), None
        routed, shared = self._all_reduce(jnp.stack([routed, shared], axis=1))
        return self.routed_post_norm(routed) + self.shared_post_norm(shared), None

    def _all_reduce(self, partial_sums: jax.Array) -> jax.Array:
        """Adds up the first axis, which has an entry on each device."""
        mesh = self.runtime.mesh
        if mesh.size == 1:
            return partial_sums[0]
        return jax.shard_map(
            lambda own: lax.psum(own[0], TENSOR),
            mesh=mesh,
            in_specs=partition_spec("features"),
            out_specs=partition_spec(),
            check_vma=False,
        )(partial_sums)


class RoutedExperts(nnx.Module):
    """Sorts the pairs of a token and an expert by their expert, multiplies them, and gathers each token's results."""

    def __init__(self, spec: ExpertsSpec, parameters: Parameters, runtime: Runtime) -> None:
        # The gate and the up projection are one matrix, unless their quantisation differs.
        names = ["gate_up"] if parameters.under("gate_up").linear else ["gate_up.0", "gate_up.1"]
        self.matrices = nnx.List([StackedLinear(parameters.under(name)) for name in [*names, "down"]])
        self.num_experts = spec.num_experts
        self.activation = spec.expert.activation
        self.runtime = runtime

    def __call__(self, x: jax.Array, routing: Routing) -> jax.Array:
        """Returns each device's part of the result, as [devices, tokens, hidden]."""
        return jax.shard_map(
            self._on_one_device,
            mesh=self.runtime.mesh,
            in_specs=(partition_spec(), partition_spec(), [matrix.partition_specs() for matrix in self.matrices]),
            out_specs=partition_spec("features"),
            check_vma=False,
        )(x, routing, [matrix.values() for matrix in self.matrices])

    def _on_one_device(self, x: jax.Array, routing: Routing, arrays: list[Arrays]) -> jax.Array:
        *gate_up, down = self.matrices
        *gate_up_arrays, down_arrays = arrays
        kernels = self.runtime.kernels
        matmul = kernels.grouped.choose([matrix.shape for matrix in self.matrices], kernels.matmul)
        device = lax.axis_index(TENSOR)

        experts = routing.experts
        if down.is_expert_parallel:
            experts -= device * down.num_local_experts
        is_here = (experts >= 0) & (experts < down.num_local_experts)
        pairs = sort_pairs(experts, down.num_local_experts, matmul.tile_rows(experts.size, self.num_experts))

        rows = take(x, pairs.tokens)
        projections = []
        for matrix, own_arrays in zip(gate_up, gate_up_arrays, strict=True):
            projection = matrix.multiply(rows, own_arrays, pairs.tiles, matmul)
            if "bias" in own_arrays:
                projection += _for_each_row(own_arrays["bias"], pairs.tiles, len(rows))
            projections.append(projection)
        gates_and_ups = jnp.concatenate(projections, axis=1).reshape(len(rows), 2, -1)
        activated = self.runtime.rowwise.activate(gates_and_ups, self.activation)
        results = down.multiply(activated, down_arrays, pairs.tiles, matmul)

        # A gather adds a token's results in the same order every time, which a scatter with atomic adds would not.
        results = take(results, pairs.rows).astype(jnp.float32)  # [tokens, top_k, hidden]
        if "bias" in down_arrays:  # Of the devices that share an expert, the first adds it.
            adds_bias = down.is_expert_parallel | (device == 0)
            results += jnp.where(adds_bias, take(down_arrays["bias"], experts), 0)
        weighted = jnp.where(is_here[..., None], results * routing.weights[..., None], 0)
        return weighted.sum(1).astype(x.dtype)[None]


class StackedLinear(nnx.Module):
    """The same linear layer of all experts."""

    def __init__(self, parameters: Parameters) -> None:
        weights = {field: weight for field in _FIELDS if (weight := parameters.weights.get(parameters.prefix + field))}
        matrix = weights.get("weight") or weights["values"]
        assert matrix.linear
        self.arrays = nnx.data({field: nnx.Param(parameters.get(field)) for field in weights})
        self.axes = tuple((field, weight.axes) for field, weight in weights.items())
        self.shape = matrix.linear.stack_shape
        self.num_local_experts = matrix.shard_shape[0]
        self.is_expert_parallel = matrix.axes[0] == "experts"

    def values(self) -> Arrays:
        return {field: array[...] for field, array in self.arrays.items()}

    def partition_specs(self) -> dict[str, Any]:
        return {field: partition_spec(*axes) for field, axes in self.axes}

    def multiply(self, x: jax.Array, arrays: Arrays, tiles: Tiles, matmul: GroupedMatmul) -> jax.Array:
        """Runs on one device, with its shards of the arrays. It leaves out the bias."""
        if "weight" in arrays:
            return matmul(x, arrays["weight"], tiles, self.shape)
        if "columns" in arrays:  # Each expert has its own act-order. An index past the end stands for padding.
            columns = _for_each_row(arrays["columns"], tiles, len(x))
            x = jnp.take_along_axis(x, columns, axis=1, mode="fill", fill_value=0)
        else:
            x = jnp.pad(x, ((0, 0), (0, self.shape.columns - x.shape[1])))
        return matmul(x, QuantisedWeight(arrays["values"], arrays["scales"], arrays.get("zeros")), tiles, self.shape)


def _for_each_row(vectors: jax.Array, tiles: Tiles, num_rows: int) -> jax.Array:
    """Takes a vector for each expert, and returns that of each row's expert."""
    return jnp.repeat(take(vectors, tiles.experts), num_rows // len(tiles.experts), axis=0)
