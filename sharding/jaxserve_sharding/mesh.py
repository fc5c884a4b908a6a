"""Meshes, and the shardings that the axis rules give on them."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxserve_sharding.rules import RULES, TENSOR
from jaxserve_sharding.stages import Stage


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """The axis is automatic: XLA works out the shardings in between, and inserts the collectives."""
    return Mesh(np.array(devices), (TENSOR,), axis_types=(AxisType.Auto,))


def stage_mesh(whole: Mesh, stage: Stage) -> Mesh:
    return make_mesh([whole.devices[index] for index in stage.devices])


def spec(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(RULES[name] for name in axes))


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    return NamedSharding(mesh, spec(*axes))
