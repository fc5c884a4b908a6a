"""Pads, fuses and places one adapter's factors, as the loader does the matrices that they change."""

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.checkpoint.quantization.repack import positions
from jaxserve.ipc.messages import LoraAdapter
from jaxserve.models.weights import Weight
from jaxserve_sharding.mesh import sharding


def place_factor(
    adapter: LoraAdapter, stack: Weight, rank: int, order: np.ndarray | None, mesh: Mesh, dtype: str
) -> jax.Array:
    """One slot of `stack`. Each module of a fused matrix has `rank` lines of it, and what it leaves unused is zero."""
    matrix, first = stack.linear, stack.field == "lora_a"
    assert matrix
    side, split = int(first), first == matrix.splits_inputs  # A is [rank, in], and B is [out, rank].
    shape = len(matrix.modules) * rank, stack.shard_shape[side]

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        parts, made = matrix.shards[(index[side].start or 0) // shape[1] if index else 0], np.zeros(shape, dtype)
        for number, module in enumerate(matrix.modules):
            if change := adapter.modules.get(module):
                factor = change.a if first else change.b
                whole = np.frombuffer(factor.data, factor.dtype).reshape(factor.rank, -1)
                if split:
                    owned = np.repeat([part.name == module for part in parts], [part.span.size for part in parts])
                    taken = np.where(owned, positions(parts, order), -1)
                    whole = np.where(taken < 0, 0, whole[:, taken].astype(np.float32))
                made[number * rank :][: factor.rank] = whole if first else whole.astype(np.float32) * change.scale
        return made if first else np.ascontiguousarray(made.T)

    slot = (shape[0], stack.shape[1]) if first else (stack.shape[0], shape[0])
    return jax.make_array_from_callback(slot, sharding(mesh, *stack.axes), shard)
