"""The one linear layer: plain or quantised, with or without LoRA, and split by its outputs or by its inputs."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxserve.layers.runtime import Parameters, Runtime
from jaxserve.models.weights import MATRIX_AXES
from jaxserve_kernels.quantised.weight_layout import QuantisedWeight
from jaxserve_sharding.mesh import spec
from jaxserve_sharding.rules import TENSOR


class _LinearArrays(NamedTuple):
    """A layer has either `weight`, or `values` and `scales`. What it lacks is None."""

    weight: Any
    values: Any
    scales: Any
    zeros: Any
    columns: Any
    lora_a: Any  # [slots * rank, in]
    lora_b: Any  # [out, slots * rank]


class Linear(nnx.Module):
    def __init__(self, parameters: Parameters, runtime: Runtime) -> None:
        linear = parameters.linear
        assert linear
        arrays = {}
        for field in (*_LinearArrays._fields, "bias"):
            array = parameters.get(field)
            if array is not None:
                arrays[field] = nnx.Param(array)
        self.arrays = nnx.data(arrays)
        self.runtime = runtime
        self.split = linear.spec.split
        self.padded_columns = linear.packing.columns
        self.quantizes_activations = bool(linear.scheme and linear.scheme.quantizes_activations)
        self.floating = bool(linear.scheme and linear.scheme.floating)

    def __call__(self, x: jax.Array, lora_mask: jax.Array | None = None, dtype: DTypeLike | None = None) -> jax.Array:
        """x is [tokens, in]. `lora_mask` is [tokens, slots], and true where a token uses the adapter in a slot."""
        dtype = dtype or x.dtype
        arrays = _LinearArrays(*map(self._array, _LinearArrays._fields))
        is_plain = arrays.weight is not None and arrays.lora_a is None
        if is_plain and self.runtime.xla_splits_matmuls:
            y = self.runtime.kernels.matmul(x, arrays.weight, dtype)
        else:
            y = self._on_each_device(x, arrays, lora_mask, dtype, all_reduce=self.split == "input")
        bias = self._array("bias")
        return y if bias is None else y + bias

    def partial_sums(self, x: jax.Array, lora_mask: jax.Array | None) -> jax.Array:
        """Returns [devices, tokens, out], with no all-reduce. The layer is split by its inputs, and has no bias."""
        arrays = _LinearArrays(*map(self._array, _LinearArrays._fields))
        y = self._on_each_device(x, arrays, lora_mask, x.dtype, all_reduce=False)
        return y.reshape(self.runtime.mesh.size, len(x), -1)

    def _array(self, field: str) -> Any:
        return self.arrays[field][...] if field in self.arrays else None

    def _on_each_device(
        self, x: jax.Array, arrays: _LinearArrays, lora_mask: jax.Array | None, dtype: DTypeLike, *, all_reduce: bool
    ) -> jax.Array:
        out_axis, in_axis = MATRIX_AXES[self.split]
        array_specs = _LinearArrays(
            weight=spec(out_axis, in_axis),
            values=spec(out_axis, in_axis),
            scales=spec(in_axis, out_axis),
            zeros=spec(in_axis, out_axis),
            columns=spec(in_axis),
            lora_a=spec(None, in_axis),
            lora_b=spec(out_axis),
        )
        return jax.shard_map(
            partial(self._local_matmul, dtype=dtype, all_reduce=all_reduce),
            mesh=self.runtime.mesh,
            in_specs=(spec(None, in_axis), array_specs, spec()),
            out_specs=spec(None if all_reduce else in_axis, out_axis),
            check_vma=False,
        )(x, arrays, lora_mask)

    def _local_matmul(
        self, x: jax.Array, arrays: _LinearArrays, lora_mask: jax.Array | None, dtype: DTypeLike, all_reduce: bool
    ) -> jax.Array:
        """LoRA's part is added before the all-reduce, so it costs no other."""
        matmul = self.runtime.kernels.matmul
        if arrays.weight is not None:
            y = matmul(x, arrays.weight, dtype)
        else:
            y = self._quantised_matmul(x, arrays, dtype)
        if arrays.lora_a is not None and lora_mask is not None:
            # Every token is multiplied by every slot, which is cheap at these ranks, and keeps only its own result.
            low_rank = matmul(x, arrays.lora_a, x.dtype).reshape(*lora_mask.shape, -1)
            low_rank = jnp.where(lora_mask[..., None], low_rank, 0).reshape(len(x), -1)
            y += matmul(low_rank, arrays.lora_b, dtype)
        if all_reduce and self.runtime.mesh.size > 1:
            y = lax.psum(y, TENSOR)
        return y

    def _quantised_matmul(self, x: jax.Array, arrays: _LinearArrays, dtype: DTypeLike) -> jax.Array:
        if arrays.columns is None:
            x = jnp.pad(x, ((0, 0), (0, self.padded_columns - x.shape[1])))
        else:  # An index past the end stands for padding.
            x = jnp.take(x, arrays.columns, axis=1, mode="fill", fill_value=0)
        weight = QuantisedWeight(arrays.values, arrays.scales, arrays.zeros)
        kernels = self.runtime.kernels
        return kernels.quantised(
            x, weight, kernels.matmul, dtype, activations=self.quantizes_activations, floating=self.floating
        )


class FusedLinear(nnx.Module):
    """Several projections of one input. They are one matmul, unless their quantisation differs."""

    def __init__(self, parameters: Parameters, runtime: Runtime) -> None:
        parts = []
        if parameters.linear:
            parts.append(Linear(parameters, runtime))
        while (part := parameters.under(str(len(parts)))).linear:
            parts.append(Linear(part, runtime))
        self.parts = nnx.List(parts)

    def __call__(
        self, x: jax.Array, lora_mask: jax.Array | None, num_pieces: int, dtype: DTypeLike | None = None
    ) -> jax.Array:
        """Returns [tokens, pieces, features]. Each piece holds its share of every projection, end to end."""
        outputs = [part(x, lora_mask, dtype).reshape(len(x), num_pieces, -1) for part in self.parts]
        return jnp.concatenate(outputs, axis=2)
