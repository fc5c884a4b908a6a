"""The one linear layer: plain or quantised, with or without adapters, split by its outputs or by its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.models.matrices import Matrix
from jaxserve_kernels.attention import paged
from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.native.calls import NativeMatmul
from jaxserve_kernels.quantised.backends import QuantisedMatmuls
from jaxserve_kernels.quantised.form import Quantised
from jaxserve_sharding.mesh import spec
from jaxserve_sharding.rules import TENSOR

Weights = Mapping[str, Any]  # Arrays, or their shapes alone, under the names that `list_weights` gives.


@dataclass(frozen=True)
class Runtime:
    """Where the model runs, and with which kernels."""

    mesh: Mesh
    matmul: Matmul
    attention: paged.Attention
    products: QuantisedMatmuls = field(default_factory=QuantisedMatmuls)

    @property
    def splits_products(self) -> bool:
        """Whether XLA can share a product among the devices by itself. It cannot see into a kernel."""
        return self.mesh.size == 1 or not isinstance(self.matmul, NativeMatmul)


class _Arrays(NamedTuple):
    weight: Any
    values: Any
    scales: Any
    zeros: Any
    columns: Any
    lora_a: Any  # [slots * rank, in]
    lora_b: Any  # [out, slots * rank]


class Linear(nnx.Module):
    def __init__(self, weights: Weights, name: str, matrix: Matrix, runtime: Runtime) -> None:
        found = {each: f"{name}.{each}" for each in (*_Arrays._fields, "bias")}
        self.arrays = nnx.data({each: nnx.Param(weights[key]) for each, key in found.items() if key in weights})
        self.axes, self.runtime, self.packing = matrix.axes, runtime, matrix.packing
        self.activations = bool(matrix.scheme and matrix.scheme.activations)

    def __call__(self, x: jax.Array, adapters: jax.Array | None = None, result: DTypeLike | None = None) -> jax.Array:
        """x is [tokens, in]. `adapters` is [tokens, slots], and true where a token uses a slot."""
        own, result = _Arrays(*map(self._array, _Arrays._fields)), result or x.dtype
        if own.weight is not None and own.lora_a is None and self.runtime.splits_products:
            y = self.runtime.matmul(x, own.weight, result)
        else:
            by_out, by_in = self.axes
            split, turned = spec(by_out, by_in), spec(by_in, by_out)
            specs = _Arrays(split, split, turned, turned, spec(by_in), spec(None, by_in), spec(by_out))
            y = jax.shard_map(
                lambda *given: self._on_one_device(*given, result=result),  # type: ignore[misc]
                mesh=self.runtime.mesh,
                in_specs=(spec(None, by_in), specs, spec()),
                out_specs=spec(None, by_out),
                check_vma=False,
            )(x, own, adapters)
        return y if (bias := self._array("bias")) is None else y + bias

    def _array(self, name: str) -> Any:
        return self.arrays[name][...] if name in self.arrays else None

    def _on_one_device(self, x: jax.Array, own: _Arrays, adapters: jax.Array | None, result: DTypeLike) -> jax.Array:
        """An adapter's part joins the device's own before the all-reduce, so it costs no other."""
        matmul = self.runtime.matmul
        if own.weight is not None:
            y = matmul(x, own.weight, result)
        else:
            if own.columns is None:
                taken = jnp.pad(x, ((0, 0), (0, self.packing.columns - x.shape[1])))
            else:  # An index past the end stands for padding.
                taken = jnp.take(x, own.columns, axis=1, mode="fill", fill_value=0)
            weight = Quantised(own.values, own.scales, own.zeros)
            y = self.runtime.products(taken, weight, matmul, result, activations=self.activations)
        if own.lora_a is not None and adapters is not None:
            # Every token meets every slot, which is cheap at these ranks, and keeps only what its own gives.
            low = matmul(x, own.lora_a, x.dtype).reshape(*adapters.shape, -1)
            low = jnp.where(adapters[..., None], low, 0).reshape(len(x), -1)
            y += matmul(low, own.lora_b, result)
        return lax.psum(y, TENSOR) if self.axes[0] == "embed" and self.runtime.mesh.size > 1 else y


class Fused(nnx.Module):
    """Linear layers with one input: a single one, or several whose schemes differ."""

    def __init__(self, weights: Weights, name: str, matrices: Mapping[str, Matrix], runtime: Runtime) -> None:
        names = [name] if name in matrices else [each for index in range(3) if (each := f"{name}.{index}") in matrices]
        self.parts = nnx.List([Linear(weights, each, matrices[each], runtime) for each in names])

    def __call__(self, x: jax.Array, adapters: jax.Array | None, pieces: int) -> jax.Array:
        """Returns [tokens, pieces, outputs]. Each piece holds its share of every layer's outputs, end to end."""
        return jnp.concatenate([part(x, adapters).reshape(len(x), pieces, -1) for part in self.parts], axis=2)
