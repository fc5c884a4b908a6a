"""Llama, and its variations Mistral, Qwen2 and Qwen3, over a ragged batch and a paged KV pool."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers import rope
from jaxserve.layers.linear import Fused, Linear, Runtime, Weights
from jaxserve.models.matrices import Matrix, head_matrix, list_matrices
from jaxserve.models.spec import ModelConfig
from jaxserve_kernels.attention import paged
from jaxserve_sharding.mesh import sharding, spec
from jaxserve_sharding.padding import HeadSplit
from jaxserve_sharding.stages import Stage

# A pool is held as [pages, kv_heads * 2 * page_size, dim], and unfolded for the kernels. With one KV head a device,
# XLA would give the axis of length 1 a layout of its own, and copy the pool to get back.
POOL_AXES = (None, "kv_heads")

Matrices = Mapping[str, Matrix]


class Batch(NamedTuple):
    """What a layer needs to know of the step's tokens."""

    positions: jax.Array
    pages: jax.Array
    rotation: rope.Rotation
    plan: Any  # Attention's, for this layer's window.
    adapters: jax.Array | None  # [tokens, slots]


def attention_shapes(model: ModelConfig, devices: int, page_size: int, dtype: str) -> paged.Shapes:
    split = HeadSplit.best(model.heads, model.kv_heads, devices)
    return paged.Shapes(split.local_kv_heads, split.group, model.head_dim, page_size, dtype)


class RmsNorm(nnx.Module):
    def __init__(self, scale: Any, eps: float) -> None:
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return (normed * self.scale[...]).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, model: ModelConfig, weights: Weights, matrices: Matrices, index: int, runtime: Runtime) -> None:
        name, window = f"layers.{index}", model.windows[index]
        self.qkv = Fused(weights, f"{name}.qkv", matrices, runtime)
        self.q_norm = RmsNorm(weights[f"{name}.q_norm"], model.norm_eps) if model.qk_norm else None
        self.k_norm = RmsNorm(weights[f"{name}.k_norm"], model.norm_eps) if model.qk_norm else None
        self.output = Linear(weights, f"{name}.output", matrices[f"{name}.output"], runtime)
        self.window, self.runtime, self.dim = window, runtime, model.head_dim
        self.kv_heads = HeadSplit.best(model.heads, model.kv_heads, runtime.mesh.size).kv_heads

    def __call__(self, x: jax.Array, pool: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        # Each KV head follows its group of query heads.
        qkv = self.qkv(x, batch.adapters, self.kv_heads).reshape(len(x), self.kv_heads, -1, self.dim)
        q, k, v = qkv[:, :, :-2], qkv[:, :, -2], qkv[:, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rope.rotate(q, batch.rotation), rope.rotate(k, batch.rotation)

        def own_heads(q: jax.Array, k: jax.Array, v: jax.Array, pool: jax.Array, batch: Batch) -> Any:
            unfolded = pool.reshape(len(pool), k.shape[1], 2, -1, self.dim)
            unfolded = paged.write(unfolded, k, v, batch.pages, batch.positions)
            attended = self.runtime.attention.attend(q, unfolded, batch.plan, window=self.window)
            return attended, unfolded.reshape(pool.shape)

        heads, pages = spec(None, "kv_heads"), spec(*POOL_AXES)
        attended, pool = jax.shard_map(
            own_heads,
            mesh=self.runtime.mesh,
            in_specs=(heads, heads, heads, pages, spec()),
            out_specs=(heads, pages),
            check_vma=False,
        )(q, k, v, pool, batch)
        return self.output(attended.reshape(len(x), -1), batch.adapters), pool


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, matrices: Matrices, name: str, runtime: Runtime) -> None:
        self.gate_up = Fused(weights, f"{name}.gate_up", matrices, runtime)
        self.down = Linear(weights, f"{name}.down", matrices[f"{name}.down"], runtime)
        self.devices = runtime.mesh.size

    def __call__(self, x: jax.Array, adapters: jax.Array | None) -> jax.Array:
        both = self.gate_up(x, adapters, self.devices).reshape(len(x), self.devices, 2, -1).astype(jnp.float32)
        gated = jax.nn.silu(both[:, :, 0]) * both[:, :, 1]
        return self.down(gated.astype(x.dtype).reshape(len(x), -1), adapters)


class Layer(nnx.Module):
    def __init__(self, model: ModelConfig, weights: Weights, matrices: Matrices, index: int, runtime: Runtime) -> None:
        name = f"layers.{index}"
        self.attention_norm = RmsNorm(weights[f"{name}.attention_norm"], model.norm_eps)
        self.attention = Attention(model, weights, matrices, index, runtime)
        self.mlp_norm = RmsNorm(weights[f"{name}.mlp_norm"], model.norm_eps)
        self.mlp = Mlp(weights, matrices, name, runtime)
        self.whole = sharding(runtime.mesh)

    @jax.jit  # Layers that are alike are traced once.
    def __call__(self, x: jax.Array, pool: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """x is [tokens, embed] and whole on every device, which takes one all-reduce after each half of the layer."""
        attended, pool = self.attention(self.attention_norm(x), pool, batch)
        x = jax.lax.with_sharding_constraint(x + attended, self.whole)
        return jax.lax.with_sharding_constraint(x + self.mlp(self.mlp_norm(x), batch.adapters), self.whole), pool


class Llama(nnx.Module):
    """The embedding and the layers, or the part of them that one stage runs."""

    def __init__(self, model: ModelConfig, stage: Stage, weights: Weights, runtime: Runtime) -> None:
        matrices = list_matrices(model, stage)
        self.embedding = nnx.Param(weights["embedding.weight"]) if stage.first else None
        self.layers = nnx.List([Layer(model, weights, matrices, index, runtime) for index in stage.layers])
        self.model, self.runtime = model, runtime
        self.windows = tuple(model.windows[index] for index in stage.layers)

    def __call__(
        self, x: jax.Array, pools: list[jax.Array], rows: paged.Rows, adapters: jax.Array | None = None
    ) -> tuple[jax.Array, list[jax.Array]]:
        """x is the tokens of all requests end to end, or after the first stage their hidden states.

        There is a pool for each layer. `adapters` gives each token's slot, counted from 1. Returns [tokens, embed].
        """
        model, devices = self.model, self.runtime.mesh.size
        if self.embedding is not None:  # Padding stays zeros through every layer, and the native product skips those.
            x = jnp.where(jnp.arange(len(x))[:, None] < rows.offsets[-1], self.embedding[...][x], 0)
        page_size = pools[0].shape[1] // (2 * HeadSplit.best(model.heads, model.kv_heads, devices).kv_heads)
        shapes = attention_shapes(model, devices, page_size, x.dtype.name)
        positions, pages = paged.locate(rows, len(x), page_size)
        rotation = rope.rotation(model.rope, model.head_dim, positions)
        plans = {
            window: self.runtime.attention.plan(rows, tokens=len(x), shapes=shapes, window=window)
            for window in dict.fromkeys(self.windows)
        }
        uses = None if adapters is None else adapters[:, None] == 1 + jnp.arange(model.adapter_slots)
        pools = list(pools)
        for index, window in enumerate(self.windows):
            batch = Batch(positions, pages, rotation, plans[window], uses)
            x, pools[index] = self.layers[index](x, pools[index], batch)
        return x, pools


class Head(nnx.Module):
    """Stands apart, so that the programs that sample are given only its few weights."""

    def __init__(self, model: ModelConfig, stage: Stage, weights: Weights, runtime: Runtime) -> None:
        self.norm = RmsNorm(weights["norm"], model.norm_eps)
        self.linear = Linear(weights, *head_matrix(model, stage), runtime)
        self.vocab, self.split = model.vocab, sharding(runtime.mesh, None, "vocab")

    def __call__(self, hidden: jax.Array) -> jax.Array:
        """Returns [rows, padded vocabulary] in float32, split across the devices. Padding is -inf."""
        logits = self.linear(self.norm(hidden), result=jnp.float32)
        logits = jnp.where(jnp.arange(logits.shape[1]) < self.vocab, logits, -jnp.inf)
        return jax.lax.with_sharding_constraint(logits, self.split)
