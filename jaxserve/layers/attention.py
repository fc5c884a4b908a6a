"""Self-attention over a ragged batch and a paged KV cache."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers import rope
from jaxserve.layers.linear import FusedLinear, Linear
from jaxserve.layers.norm import RmsNorm
from jaxserve.layers.runtime import CACHE_AXES, Parameters, Runtime, kernel_shapes
from jaxserve.models.attention import AttentionSpec, LocalAttention
from jaxserve.models.rope import RopeSpec
from jaxserve.planning.cache_layout import CacheLayout, CachePlace
from jaxserve_kernels.attention import paged
from jaxserve_sharding.mesh import spec as partition_spec


class AttentionInputs(NamedTuple):
    """What an attention layer needs to know of the step's tokens."""

    positions: jax.Array  # [tokens]
    pages: jax.Array  # [tokens], the page that takes each token's key and value
    plan: Any  # How the backend divides the work.
    rotation: rope.Rotation | None


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, parameters: Parameters, runtime: Runtime, page_size: int) -> None:
        self.qkv = FusedLinear(parameters.under("qkv"), runtime)
        self.q_norm = RmsNorm(spec.q_norm, parameters, "q_norm")
        self.k_norm = RmsNorm(spec.k_norm, parameters, "k_norm")
        self.output = Linear(parameters.under("output"), runtime)
        self.runtime = runtime
        self.local = spec.local(runtime.mesh.size)
        self.page_size = page_size
        # The kernels scale scores by 1 / sqrt(head_dim), so any other scale is applied to the queries.
        self.query_scale = spec.softmax_scale and spec.softmax_scale * math.sqrt(spec.head_dim)

    def __call__(
        self, x: jax.Array, cache: jax.Array, inputs: AttentionInputs, lora_mask: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """x is [tokens, hidden]. Returns the output, and the cache with these tokens' keys and values in it."""
        num_tokens = len(x)
        kv_heads = self.local.kv_heads * self.runtime.mesh.size
        # Each KV head follows its group of query heads: [tokens, kv_heads, group + 2, head_dim].
        qkv = self.qkv(x, lora_mask, kv_heads).reshape(num_tokens, kv_heads, -1, self.local.head_dim)
        queries = self.q_norm(qkv[:, :, :-2])
        keys = self.k_norm(qkv[:, :, -2])
        values = qkv[:, :, -1]
        if self.query_scale:
            queries = queries.astype(jnp.float32) * self.query_scale
        if inputs.rotation:
            queries = rope.rotate(queries, inputs.rotation)
            keys = rope.rotate(keys, inputs.rotation)

        by_head = partition_spec(None, "kv_heads")
        attended, cache = jax.shard_map(
            self._attend_local_heads,
            mesh=self.runtime.mesh,
            in_specs=(by_head, by_head, by_head, partition_spec(*CACHE_AXES), partition_spec()),
            out_specs=(by_head, partition_spec(*CACHE_AXES)),
            check_vma=False,
        )(queries.astype(x.dtype), keys, values, cache, inputs)
        return self.output(attended.reshape(num_tokens, -1), lora_mask), cache

    def _attend_local_heads(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, cache: jax.Array, inputs: AttentionInputs
    ) -> tuple[jax.Array, jax.Array]:
        local = self.local
        pool = cache.reshape(-1, local.kv_heads, 2, self.page_size, local.head_dim)
        pool = paged.write(pool, keys, values, inputs.pages, inputs.positions)
        backend = self.runtime.kernels.attention[local]
        attended = backend.attend(queries, pool, inputs.plan, window=local.window)
        return attended, pool.reshape(cache.shape)


class AttentionPlanner:
    """Works out the `AttentionInputs` of one step. Layers that have something in common share its computation."""

    def __init__(
        self, rows: paged.RaggedBatch, num_tokens: int, dtype: str, layout: CacheLayout, runtime: Runtime
    ) -> None:
        """The page table of `rows` holds the tables of all groups, one below the other."""
        self._rows = rows
        self._num_tokens = num_tokens
        self._dtype = dtype
        self._layout = layout
        self._runtime = runtime
        self._locations: dict[CachePlace, tuple[paged.RaggedBatch, jax.Array, jax.Array]] = {}
        self._plans: dict[tuple[CachePlace, LocalAttention], Any] = {}
        self._rotations: dict[tuple[RopeSpec, int], rope.Rotation] = {}

    def inputs_for(self, spec: AttentionSpec, place: CachePlace) -> AttentionInputs:
        page_size = self._layout.page_size
        table = place._replace(array=0)  # Layers that differ only in their array read the same pages.
        if table not in self._locations:
            rows = self._rows_for(table)
            self._locations[table] = rows, *paged.locate(rows, self._num_tokens, page_size)
        rows, positions, pages = self._locations[table]

        local = spec.local(self._runtime.mesh.size)
        if (table, local) not in self._plans:
            shapes = kernel_shapes(local, page_size, self._dtype)
            backend = self._runtime.kernels.attention[local]
            self._plans[table, local] = backend.plan(rows, tokens=self._num_tokens, shapes=shapes, window=local.window)

        rotation = None
        if spec.rope:
            if (spec.rope, spec.head_dim) not in self._rotations:
                self._rotations[spec.rope, spec.head_dim] = rope.rotation(spec.rope, spec.head_dim, positions)
            rotation = self._rotations[spec.rope, spec.head_dim]
        return AttentionInputs(positions, pages, self._plans[table, local], rotation)

    def _rows_for(self, place: CachePlace) -> paged.RaggedBatch:
        rows = self._rows
        lines_per_group = len(rows.page_table) // self._layout.num_groups
        first_line = place.group * lines_per_group
        if place.num_parts == 1:  # The slots are moved, because a slice of the table would be a copy.
            return rows._replace(slots=rows.slots + first_line) if first_line else rows
        # To this layer, each page of the array is several smaller pages, of which one is its own.
        group_table = rows.page_table[first_line : first_line + lines_per_group]
        return rows._replace(page_table=group_table * place.num_parts + place.part)
