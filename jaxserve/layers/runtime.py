"""What every layer is given: its weights, the mesh, and the kernels to compute with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jax.sharding import Mesh

from jaxserve.models.attention import LocalAttention
from jaxserve.models.linear import ShardedLinear
from jaxserve.models.weights import WeightSpecs
from jaxserve_kernels.attention.paged import AttentionBackend, AttentionShape
from jaxserve_kernels.delta_net.interface import DeltaNetBackend
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_kernels.grouped.backends import GroupedMatmuls
from jaxserve_kernels.matmul import Matmul
from jaxserve_kernels.native.calls import NativeMatmul, NativeRowwise
from jaxserve_kernels.quantised.backends import QuantisedMatmuls
from jaxserve_kernels.rowwise import Rowwise, XlaRowwise

CACHE_AXES = (None, "kv_heads")


def kernel_shapes(local: LocalAttention, page_size: int, dtype: str, *, in_fp8: bool) -> AttentionShape:
    return AttentionShape(local.kv_heads, local.group, local.head_dim, page_size, dtype, in_fp8, local.has_sinks)


@dataclass(frozen=True)
class Kernels:
    matmul: Matmul
    attention: Mapping[LocalAttention, AttentionBackend]  # For each shape of attention in the model.
    quantised: QuantisedMatmuls = field(default_factory=QuantisedMatmuls)
    grouped: GroupedMatmuls = field(default_factory=GroupedMatmuls)
    delta_net: Mapping[DeltaNetShape, DeltaNetBackend] = field(default_factory=dict)

    def cache_dtype(self, dtype: str) -> str:
        """Returns the type of the KV cache's arrays, which layers with different backends may share."""
        preferred = {backend.pool_dtype(dtype) for backend in self.attention.values()}
        return preferred.pop() if len(preferred) == 1 else dtype


@dataclass(frozen=True, eq=False)
class Runtime:
    """Where one pipeline stage runs, and with which kernels."""

    mesh: Mesh
    kernels: Kernels

    @property
    def xla_splits_matmuls(self) -> bool:
        """Whether XLA can divide a matmul among the devices by itself. It cannot see into a kernel of ours."""
        return self.mesh.size == 1 or not isinstance(self.kernels.matmul, NativeMatmul)

    @property
    def rowwise(self) -> Rowwise:
        """The native norm and activation go with the native matmul, where XLA need not divide them among devices."""
        is_native = self.mesh.size == 1 and isinstance(self.kernels.matmul, NativeMatmul)
        return NativeRowwise() if is_native else XlaRowwise()


@dataclass(frozen=True)
class Parameters:
    """The arrays of a stage, seen from one module: `get("weight")` under the prefix "head." finds "head.weight".

    A module takes its arrays from this and keeps no names. So `jax.jit` finds layers of the same shape equal, and
    traces only one of them.
    """

    weights: WeightSpecs
    arrays: Mapping[str, Any]
    prefix: str = ""

    def under(self, name: str) -> "Parameters":
        return Parameters(self.weights, self.arrays, f"{self.prefix}{name}.")

    def get(self, name: str) -> Any:
        return self.arrays.get(self.prefix + name)

    @property
    def linear(self) -> ShardedLinear | None:
        """The linear layer whose matrix is directly under this prefix, if there is one."""
        matrix = self.weights.get(f"{self.prefix}weight") or self.weights.get(f"{self.prefix}values")
        return matrix.linear if matrix else None
