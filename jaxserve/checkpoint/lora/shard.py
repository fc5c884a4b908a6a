"""Pads, fuses and places a LoRA adapter's factors, just as the loader does with the matrices that they change."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.checkpoint.quantization.repack import PADDING, comes_from, source_indices
from jaxserve.ipc.messages import LoraAdapter
from jaxserve.models.linear import ShardPart
from jaxserve.models.weights import WeightSpec
from jaxserve_sharding.mesh import sharding


def place_factor(
    adapter: LoraAdapter, weight: WeightSpec, max_rank: int, feature_order: np.ndarray | None, mesh: Mesh, dtype: str
) -> jax.Array:
    """Returns what one slot of `weight` holds for this adapter. A is [rank, in], and B is [out, rank].

    Each module of a fused matrix gets `max_rank` of the slot's rank, and what it leaves unused is zero. B includes the
    adapter's scale.
    """
    linear = weight.linear
    assert linear
    is_a = weight.field == "lora_a"
    feature_axis = 1 if is_a else 0
    is_split = is_a == linear.splits_inputs  # A is split along with the inputs, and B along with the outputs.
    slot_rank = len(linear.modules) * max_rank
    num_shard_features = weight.shard_shape[feature_axis]

    def make_shard(index: tuple[slice, ...] | None) -> np.ndarray:
        first_feature = 0
        if index:
            first_feature = index[feature_axis].start or 0
        parts = linear.shards[first_feature // num_shard_features]
        shard = np.zeros((slot_rank, num_shard_features), dtype)  # B is built transposed, as the adapter holds it.
        for module_index, module in enumerate(linear.modules):
            update = adapter.modules.get(module)
            if update is None:
                continue
            factor = update.a if is_a else update.b
            values = np.frombuffer(factor.data, factor.dtype).reshape(factor.rank, -1)
            if is_split:
                values = _take_features(values, module, parts, feature_order)
            if not is_a:
                values = values.astype(np.float32) * update.scale
            start = module_index * max_rank
            shard[start : start + factor.rank] = values
        return shard if is_a else np.ascontiguousarray(shard.T)

    slot_shape = (slot_rank, weight.shape[1]) if is_a else (weight.shape[0], slot_rank)
    return jax.make_array_from_callback(slot_shape, sharding(mesh, *weight.axes), make_shard)


def _take_features(
    values: np.ndarray, module: str, parts: Sequence[ShardPart], feature_order: np.ndarray | None
) -> np.ndarray:
    """Returns a shard's columns of [rank, features]. Padding and the columns of other modules are zero."""
    features = np.where(comes_from(module, parts), source_indices(parts, feature_order), PADDING)
    return np.where(features == PADDING, 0, values[:, features].astype(np.float32))
