"""Describes a model's arrays on a stage's devices, and lowers programs from those descriptions alone."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jax.stages import Lowered

from jaxserve.engine.runner.programs.xla_options import with_loops
from jaxserve.engine.runner.state import DeviceBuffers
from jaxserve.layers.runtime import CACHE_AXES, Runtime
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import WeightSpecs
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve_kernels.attention import fp8
from jaxserve_kernels.delta_net.interface import StatePool
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.stages import Stage


class ProgramName(NamedTuple):
    kind: str
    bucket: int = 0  # The size that it is compiled for, if there are several.

    def __str__(self) -> str:
        return f"{self.kind}-{self.bucket}" if self.bucket else self.kind


def shaped(mesh: Mesh, shape: tuple[int, ...], dtype: str, *axes: str | None) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding(mesh, *axes))


def describe_weights(weights: WeightSpecs, mesh: Mesh, dtype: str) -> list[Any]:
    """Programs take the weights as a flat list. A call that walks a module's graph, or a dict, costs milliseconds."""
    return [shaped(mesh, weight.shape, weight.dtype or dtype, *weight.axes) for weight in weights.values()]


def describe_caches(
    model: ModelConfig, stage: Stage, runtime: Runtime, dtype: str, layout: CacheLayout, num_pages: int, num_states: int
) -> DeviceBuffers:
    mesh = runtime.mesh
    *outer_shape, head_dim = layout.array_shape(num_pages, mesh.size)
    if model.kv_format.fp8:
        kv_array = shaped(mesh, (*outer_shape, head_dim // fp8.CODES_PER_WORD), fp8.POOL_DTYPE, *CACHE_AXES)
    else:
        kv_array = shaped(mesh, (*outer_shape, head_dim), runtime.kernels.cache_dtype(dtype), *CACHE_AXES)

    num_entries = num_states + 1  # The first stands for no state.
    states = {}
    for prefix, shape in layout.states[stage].items():
        num_rows, num_columns = shape.matrix_shape
        states[prefix] = StatePool(
            matrices=shaped(mesh, (num_entries, mesh.size * num_rows, num_columns), "float32", *CACHE_AXES),
            tails=shaped(mesh, (num_entries, mesh.size * shape.tail_size), "float32", *CACHE_AXES),
        )
    return DeviceBuffers([kv_array] * layout.num_arrays[stage], states)


def lower(
    program: Callable[..., Any],
    arguments: list[Any],
    mesh: Mesh,
    compiler_options: Mapping[str, Any],
    *,
    updated: list[int],
    result: Sharding | None = None,
    has_loops: bool = False,
) -> Lowered:
    """A program returns the arguments that it has `updated` in place, and then perhaps one more array."""
    out_shardings = [jax.tree.map(lambda array: array.sharding, arguments[index]) for index in updated]
    if result:
        out_shardings.append(result)
    options = with_loops(compiler_options) if has_loops else dict(compiler_options)
    jitted = jax.jit(program, donate_argnums=updated, out_shardings=tuple(out_shardings), compiler_options=options)
    shapes = []
    for argument in arguments:
        is_from_host = isinstance(argument, np.ndarray)
        shapes.append(shaped(mesh, argument.shape, "int32") if is_from_host else argument)
    return jitted.lower(*shapes)
