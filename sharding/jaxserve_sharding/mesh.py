"""Makes device meshes, and turns logical axis names into shardings on them."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxserve_sharding.rules import RULES, TENSOR
from jaxserve_sharding.stages import Stage


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """Returns a mesh with one automatic axis: XLA infers the intermediate shardings, and inserts the collectives."""
    return Mesh(np.array(devices), (TENSOR,), axis_types=(AxisType.Auto,))


def stage_mesh(mesh: Mesh, stage: Stage) -> Mesh:
    """Returns the mesh of one pipeline stage's devices."""
    return make_mesh([mesh.devices[index] for index in stage.devices])


def spec(*axes: str | None) -> PartitionSpec:
    """Returns the partition spec of an array with these logical axes."""
    return PartitionSpec(*(RULES[name] for name in axes))


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, spec(*axes))
