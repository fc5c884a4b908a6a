"""Self-attention over a ragged batch and a paged KV cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers import rope
from jaxserve.layers.linear import FusedLinear, Linear
from jaxserve.layers.norm import RmsNorm
from jaxserve.layers.runtime import CACHE_AXES, Parameters, Runtime, kernel_shapes
from jaxserve.models.attention import AttentionSpec, LocalAttention
from jaxserve.models.kv_format import KvFormat
from jaxserve.models.rope import RopeSpec
from jaxserve.planning.cache_layout import CacheLayout, CachePlace
from jaxserve_kernels.attention import paged
from jaxserve_kernels.attention.paged import AttentionInputs
from jaxserve_kernels.attention.rotary import Rotation
from jaxserve_sharding.mesh import spec as partition_spec


class AttentionState(NamedTuple):
    cache: jax.Array
    # The keys and values of this step's tokens before RoPE, [tokens, kv_heads, 2, head_dim]. A layer that has none of
    # its own is given another's, with that one's cache. It stores them again, so the kernels need no such case.
    new_kv: jax.Array | None = None


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, parameters: Parameters, runtime: Runtime, page_size: int) -> None:
        self.qkv = FusedLinear(parameters.under("qkv"), runtime)
        self.q_norm = RmsNorm(spec.q_norm, parameters, "q_norm", runtime)
        self.k_norm = RmsNorm(spec.k_norm, parameters, "k_norm", runtime)
        self.v_norm = RmsNorm(spec.v_norm, parameters, "v_norm", runtime)
        self.query_growth = spec.query_growth
        self.changes_heads = bool(spec.q_norm or spec.k_norm or spec.v_norm or spec.query_growth)
        self.lends_kv = spec.lends_kv
        self.gated = spec.gated
        self.sinks = nnx.Param(parameters.get("sinks")) if spec.sinks else None
        self.output = Linear(parameters.under("output"), runtime)
        self.runtime = runtime
        self.local = spec.local(runtime.mesh.size)
        self.page_size = page_size
        self.scale = spec.softmax_scale or spec.head_dim**-0.5

    def __call__(
        self, x: jax.Array, state: AttentionState, inputs: AttentionInputs, lora_mask: jax.Array | None
    ) -> tuple[jax.Array, AttentionState]:
        """x is [tokens, hidden]. Returns the output, and the cache with these tokens' keys and values in it."""
        num_tokens = len(x)
        kv_heads = self.local.kv_heads * self.runtime.mesh.size
        # Each KV head follows its group of query heads: [tokens, kv_heads, group + 2, head_dim].
        qkv = self.qkv(x, lora_mask, kv_heads)
        qkv = qkv.reshape(num_tokens, kv_heads, -1, self.local.head_dim)
        if self.gated:
            gates, qkv = jnp.split(qkv, [self.local.group], axis=2)
        if state.new_kv is not None:
            qkv = jnp.concatenate([qkv, state.new_kv], axis=2)
        if self.changes_heads:
            queries = self._grow(self.q_norm(qkv[:, :, :-2]), inputs.positions)
            keys = self.k_norm(qkv[:, :, -2:-1])
            values = self.v_norm(qkv[:, :, -1:])
            qkv = jnp.concatenate([queries, keys, values], axis=2)
        sinks = None if self.sinks is None else self.sinks[...].reshape(kv_heads, -1)

        by_head = partition_spec(None, "kv_heads")
        cache_spec = partition_spec(*CACHE_AXES)
        attend = jax.shard_map(
            self._attend_local_heads,
            mesh=self.runtime.mesh,
            in_specs=(by_head, cache_spec, partition_spec(), partition_spec("kv_heads")),
            out_specs=(by_head, cache_spec),
            check_vma=False,
        )
        attended, cache = attend(qkv, state.cache, inputs, sinks)
        if self.gated:
            attended = (attended * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(x.dtype)
        output = self.output(attended.reshape(num_tokens, -1), lora_mask)
        return output, AttentionState(cache, qkv[:, :, -2:] if self.lends_kv else None)

    def _grow(self, queries: jax.Array, positions: jax.Array) -> jax.Array:
        if not self.query_growth:
            return queries
        rate, period = self.query_growth
        factors = 1 + rate * jnp.log1p((positions // period).astype(jnp.float32))
        return (queries * factors[:, None, None, None]).astype(queries.dtype)

    def _attend_local_heads(
        self, qkv: jax.Array, cache: jax.Array, inputs: AttentionInputs, sinks: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        inputs = inputs._replace(sinks=sinks)
        local = self.local
        in_fp8 = inputs.kv_scales is not None
        shapes = kernel_shapes(local, self.page_size, qkv.dtype.name, in_fp8=in_fp8)
        backend = self.runtime.kernels.attention[local]
        return backend.attend(qkv, cache, inputs, shapes=shapes, window=local.window, scale=self.scale)


class AttentionPlanner:
    """Works out the `AttentionInputs` of one step. Layers that have something in common share its computation."""

    def __init__(
        self,
        rows: paged.RaggedBatch,
        num_tokens: int,
        dtype: str,
        kv_format: KvFormat,
        layout: CacheLayout,
        runtime: Runtime,
    ) -> None:
        """The page table of `rows` holds the tables of all groups, one below the other."""
        self._rows = rows
        self._num_tokens = num_tokens
        self._dtype = dtype
        self._kv_format = kv_format
        self._layout = layout
        self._runtime = runtime
        self._locations: dict[CachePlace, tuple[paged.RaggedBatch, jax.Array, jax.Array]] = {}
        self._plans: dict[tuple[CachePlace, LocalAttention], Any] = {}
        self._rotations: dict[tuple[RopeSpec, int], Rotation] = {}

    def inputs_for(self, spec: AttentionSpec, prefix: str) -> AttentionInputs:
        page_size = self._layout.page_size
        # Layers that differ only in their array read the same pages.
        table = self._layout.places[prefix]._replace(array=0)
        if table not in self._locations:
            rows = self._rows_for(table)
            self._locations[table] = rows, *paged.locate(rows, self._num_tokens, page_size)
        rows, positions, pages = self._locations[table]

        local = spec.local(self._runtime.mesh.size)
        if (table, local) not in self._plans:
            shapes = kernel_shapes(local, page_size, self._dtype, in_fp8=self._kv_format.fp8)
            backend = self._runtime.kernels.attention[local]
            plan = backend.plan(rows, tokens=self._num_tokens, shapes=shapes, window=local.window)
            self._plans[table, local] = plan

        rotation = None
        if spec.rope:
            key = spec.rope, spec.head_dim
            if key not in self._rotations:
                self._rotations[key] = rope.rotation(spec.rope, spec.head_dim, positions)
            rotation = self._rotations[key]
        scales = self._kv_format.scales_of(prefix)
        kv_scales = None if scales is None else jnp.array(scales, jnp.float32)
        return AttentionInputs(positions, pages, self._plans[table, local], rotation, kv_scales)

    def _rows_for(self, place: CachePlace) -> paged.RaggedBatch:
        rows = self._rows
        lines_per_group = len(rows.page_table) // self._layout.num_groups
        first_line = place.group * lines_per_group
        if place.num_parts == 1:  # The slots are moved, because a slice of the table would be a copy.
            return rows._replace(slots=rows.slots + first_line) if first_line else rows
        # To this layer, each page of the array is several smaller pages, of which one is its own.
        group_table = rows.page_table[first_line : first_line + lines_per_group]
        return rows._replace(page_table=group_table * place.num_parts + place.part)
