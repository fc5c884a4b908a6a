"""Says which of a checkpoint's tensors `update_weights` may replace, and reads those that it has from shared memory."""

import mmap
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxserve.checkpoint.tensors import CheckpointReader, TensorSource
from jaxserve.ipc.messages import SharedTensor
from jaxserve.models.linear import ShardedLinear
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.tensor_names import for_all_experts, for_expert, stored_name
from jaxserve.models.weights import WeightSpec


class UpdatableTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # It is kept in this type, which loses nothing that the engine would keep.


def source_tensors(weight: WeightSpec) -> list[str]:
    """Returns the spec's names for the plain tensors that an array is made from. LoRA's arrays have none."""
    if weight.is_lora:
        return []
    if linear := _quantised_layer(weight):
        names = [f"{module}.weight" for module in linear.modules]
    else:
        names = list(dict.fromkeys(part.name for parts in weight.shards for part in parts))
    if not weight.stack:
        return names
    num_experts = max(span.stop for span in weight.stack.spans)
    return [for_expert(name, expert) for name in names for expert in range(num_experts)]


def _quantised_layer(weight: WeightSpec) -> ShardedLinear | None:
    """Returns the array's layer, if the array is a part of that layer's quantised matrix."""
    return None if weight.field in ("weight", "bias") else weight.linear


def updatable_tensors(
    model: ModelConfig, checkpoint: CheckpointReader | None, dtype: str
) -> dict[str, UpdatableTensor]:
    """Lists them by the checkpoint's names. A matrix that is stored or made up in quantised form is left out."""
    own_shapes = model.checkpoint_shapes()
    tensors = {}
    for weight in model.weights(model.single_stage(tp=1)).values():
        linear = _quantised_layer(weight)
        scheme = linear.scheme if linear else None
        if scheme and (scheme.layout != "float" or checkpoint is None):
            continue
        kept_dtype = "float32" if scheme or weight.dtype else dtype
        for own_name in source_tensors(weight):
            name = stored_name(model.stored_tensors, own_name)
            shape = checkpoint.headers[name].shape if checkpoint else own_shapes[for_all_experts(name)]
            tensors[name] = UpdatableTensor(shape, kept_dtype)
    return tensors


class UpdatedTensors:
    """Reads a tensor from the supervisor's shared memory if it has been updated, and otherwise from the checkpoint."""

    def __init__(self, checkpoint: TensorSource, descriptor: int, updated: Mapping[str, SharedTensor]) -> None:
        self.checkpoint = checkpoint
        self.updated = updated
        self._descriptor = descriptor

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        tensor = self.updated.get(name)
        if tensor is None:
            return self.checkpoint.read(name, index, out)
        mapped = mmap.mmap(self._descriptor, tensor.num_bytes, prot=mmap.PROT_READ, offset=tensor.offset)
        return np.frombuffer(mapped, tensor.dtype).reshape(tensor.shape)[index]
