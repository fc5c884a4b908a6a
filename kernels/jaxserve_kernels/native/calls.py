"""Wraps the native kernels as JAX functions of one device's arrays. `library.unsupported_reason` registers them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve_kernels import matmul
from jaxserve_kernels.activation import Activation
from jaxserve_kernels.attention import xla
from jaxserve_kernels.attention.paged import AttentionInputs, AttentionShape, RaggedBatch
from jaxserve_kernels.delta_net.interface import DeltaNetInputs, Segments, StatePool
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.grouped.shapes import StackShape
from jaxserve_kernels.grouped.tiles import Stack, Tiles

FEW_ROWS = 64

# This stands for an argument that is None. An empty array would crash the compiler of jax 0.11, in a `shard_map`.
_ABSENT = np.zeros(1, np.float32)


@dataclass(frozen=True)
class NativeMatmul:
    """The matmul in C++. Rows of zeros at the end of x cost nothing."""

    few_rows_only: bool = False  # On a CPU with matrix instructions, XLA is faster for many rows of bfloat16.

    def __call__(self, x: jax.Array, weight: jax.Array, out_dtype: DTypeLike) -> jax.Array:
        if self.few_rows_only and len(x) > FEW_ROWS and x.dtype == jnp.bfloat16:
            return matmul.on_cpu(x, weight, out_dtype)
        if weight.dtype == jnp.int8:
            x = x.astype(jnp.float32)
        else:
            weight = weight.astype(x.dtype)
        kernel_dtype = x.dtype if x.dtype == out_dtype else jnp.float32
        call = jax.ffi.ffi_call("jaxserve_matmul", jax.ShapeDtypeStruct((len(x), len(weight)), kernel_dtype))
        return call(x, weight).astype(out_dtype)


@dataclass(frozen=True)
class NativeGroupedMatmul:
    """The same matmul for each expert in use. A tile is one row, so there is no padding to multiply."""

    def tile_rows(self, num_pairs: int, num_experts: int) -> int:
        return 1

    def __call__(self, x: jax.Array, stack: Stack, tiles: Tiles, shape: StackShape) -> jax.Array:
        call = jax.ffi.ffi_call("jaxserve_grouped_matmul", jax.ShapeDtypeStruct((len(x), shape.out), x.dtype))
        return call(x, stack, tiles.experts, tiles.num_used)


@dataclass(frozen=True)
class NativeRowwise:
    """The norm and the activation in C++."""

    def rms_norm(self, x: jax.Array, scale: jax.Array, eps: float, offset: float = 0.0) -> jax.Array:
        call = jax.ffi.ffi_call("jaxserve_rms_norm", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return call(x, scale.astype(x.dtype), eps=np.float32(eps), offset=np.float32(offset))

    def activate(self, x: jax.Array, activation: Activation) -> jax.Array:
        *rows, _, width = x.shape
        call = jax.ffi.ffi_call("jaxserve_activate", jax.ShapeDtypeStruct((*rows, width), x.dtype))
        numbers = activation._replace(limit=activation.limit or np.inf)._asdict()
        attributes: dict[str, Any] = {name: np.float32(number) for name, number in numbers.items()}
        return call(x, **attributes)


@dataclass(frozen=True)
class NativeAttention:
    """Attention in C++, which divides its own work and so needs no plan but the batch."""

    def pool_dtype(self, dtype: str) -> str:
        return xla.FOR_CPU.pool_dtype(dtype)  # Other layers may have XLA's backend, and share the pool.

    def plan(self, batch: RaggedBatch, *, tokens: int, shapes: AttentionShape, window: int | None) -> RaggedBatch:
        return batch

    def attend(
        self,
        qkv: jax.Array,
        cache: jax.Array,
        inputs: AttentionInputs,
        *,
        shapes: AttentionShape,
        window: int | None,
        scale: float,
    ) -> tuple[jax.Array, jax.Array]:
        output_type = jax.ShapeDtypeStruct((len(qkv), shapes.kv_heads, shapes.group, shapes.dim), qkv.dtype)
        cache_type = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
        call = jax.ffi.ffi_call("jaxserve_attention", (output_type, cache_type), input_output_aliases={1: 1})
        cos, sin = inputs.rotation or (_ABSENT, _ABSENT)
        kv_scales = _ABSENT if inputs.kv_scales is None else inputs.kv_scales
        sinks = _ABSENT if inputs.sinks is None else inputs.sinks
        attributes: dict[str, Any] = {
            "page_size": np.int64(shapes.page_size),
            "window": np.int64(min(window or 0, 2**31 - 1)),  # The kernel compares in 32 bits, and 0 is no limit.
            "scale": np.float32(scale),
            "has_rope": inputs.rotation is not None,
            "is_fp8": inputs.kv_scales is not None,
            "has_sinks": inputs.sinks is not None,
        }
        output, cache = call(qkv, cache, *inputs.plan, cos, sin, kv_scales, sinks, **attributes)
        return output, cache


@dataclass(frozen=True)
class NativeDeltaNet:
    """Gated delta-net in C++, which needs no plan but the segments."""

    def plan(self, segments: Segments, *, tokens: int) -> Segments:
        return segments

    def run(
        self, inputs: DeltaNetInputs, pool: StatePool, plan: Segments, *, shape: DeltaNetShape, eps: float
    ) -> tuple[jax.Array, StatePool]:
        output_type = jax.ShapeDtypeStruct((len(inputs.qkvz), shape.value_heads, shape.value_dim), inputs.qkvz.dtype)
        pool_types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in pool]
        aliases = {len(inputs): 1, len(inputs) + 1: 2}
        call = jax.ffi.ffi_call("jaxserve_delta_net", (output_type, *pool_types), input_output_aliases=aliases)
        output, matrices, tails = call(*inputs, *pool, *plan, eps=np.float32(eps))
        return output, StatePool(matrices, tails)
