"""Pads, fuses and places weights on a mesh, one device's shard at a time, so that no weight is ever whole anywhere.

Every engine of a host must make the same reads, because `verified.py` takes a checksum of them.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.checkpoint.dummy import DummyTensors
from jaxserve.checkpoint.quantization.detect import format_of
from jaxserve.checkpoint.quantization.format import QuantizedModule
from jaxserve.checkpoint.quantization.repack import repack
from jaxserve.checkpoint.renamed import RenamedTensors
from jaxserve.checkpoint.tensors import TensorSource
from jaxserve.checkpoint.updates import UpdatedTensors
from jaxserve.errors import StartupError
from jaxserve.models.linear import ShardedLinear, ShardPart
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.tensor_names import for_all_experts
from jaxserve.models.weights import WeightSpec
from jaxserve_kernels.native.library import thread_count
from jaxserve_sharding.mesh import sharding
from jaxserve_sharding.padding import Span

_NUMBERS_PER_READ = 2**22  # Reads are small because each may be held twice for a moment: mapped, and copied.


class _Read(NamedTuple):
    tensor: str
    part: tuple[slice, ...]
    destination: np.ndarray


class _Repacked(threading.local):
    """All fields of a quantised matrix are made at once. They wait here, by shard, until this thread places each."""

    linear: ShardedLinear | None = None
    shards: dict[int, dict[str, np.ndarray]]


class WeightLoader:
    """Reads a model's weights from a checkpoint onto this host's devices. Several threads may place weights at once."""

    def __init__(self, model: ModelConfig, tensors: TensorSource, dtype: str) -> None:
        self._model = model
        checkpoint = tensors.checkpoint if isinstance(tensors, UpdatedTensors) else tensors
        self._dummy = checkpoint if isinstance(checkpoint, DummyTensors) else None
        self._tensors = tensors if self._dummy else RenamedTensors(tensors, model)
        self._dtype = dtype
        self._shapes = model.linear_shapes()
        self._schemes = model.weight_format.schemes
        self._feature_orders: dict[str, np.ndarray] = {}  # By `ShardedLinear.ordered_by`.
        self._repacked = _Repacked()
        self.num_threads = thread_count()
        # They share the reads of each large shard, and its experts.
        self._readers = ThreadPoolExecutor(self.num_threads)

    def place(self, weight: WeightSpec, mesh: Mesh) -> jax.Array:
        devices = list(mesh.devices.flat)
        local_indices = [index for index, device in enumerate(devices) if device.process_index == jax.process_index()]
        shards = []
        for index in local_indices:
            shard = jax.device_put(self._make_shard(weight, index, local_indices), devices[index])
            shards.append(shard.block_until_ready())  # Waiting frees the host's copy before the next one is made.
        return jax.make_array_from_single_device_arrays(weight.shape, sharding(mesh, *weight.axes), shards)

    def feature_order(self, linear: ShardedLinear | None) -> np.ndarray | None:
        """Returns the order of a layer's split axis, or None if it is the checkpoint's.

        Once the layer is placed, this reads nothing.
        """
        if linear is None or not linear.ordered_by:
            return None
        module = linear.ordered_by
        if module not in self._feature_orders:
            self._feature_orders[module] = np.argsort(self._column_groups(module), kind="stable")
        return self._feature_orders[module]

    def _make_shard(self, weight: WeightSpec, index: int, local_indices: list[int]) -> np.ndarray:
        linear = weight.linear
        dtype = weight.dtype or self._dtype
        if weight.is_lora:
            return _aligned_zeros(weight.shard_shape, dtype)
        if weight.field in ("weight", "bias"):
            return self._assemble(weight, index, dtype)

        assert linear and linear.scheme
        if self._dummy:
            return self._dummy.quantized_shard(weight.field, weight.shard_shape, dtype, linear.shard_shape[1])
        if self._repacked.linear is not linear:
            if weight.stack:
                self._repacked.shards = self._repack_experts(linear, weight.stack.spans, local_indices)
            else:
                self._repacked.shards = self._repack(linear, local_indices)
            self._repacked.linear = linear
        shard = self._repacked.shards[index].pop(weight.field, None)
        if shard is None:  # All of this device's experts are padding.
            return _aligned_zeros(weight.shard_shape, dtype)
        return shard.astype(dtype, copy=False)

    def _repack_experts(
        self, linear: ShardedLinear, spans: Sequence[Span], indices: list[int]
    ) -> dict[int, dict[str, np.ndarray]]:
        """Reads each expert once, for all of this host's devices that hold a part of it."""
        holders: dict[int, list[int]] = defaultdict(list)
        for index in indices:
            for expert in range(spans[index].start, spans[index].stop):
                holders[expert].append(index)
        stacks: dict[int, dict[str, np.ndarray]] = {index: {} for index in indices}
        allocating = threading.Lock()

        def repack_expert(expert: int) -> None:
            for index, fields in self._repack(linear.for_expert(expert), holders[expert]).items():
                for field, array in fields.items():
                    with allocating:
                        if field not in stacks[index]:
                            stacks[index][field] = _aligned_zeros((spans[index].size, *array.shape), array.dtype.name)
                    stacks[index][field][expert - spans[index].start] = array

        list(self._readers.map(repack_expert, holders))
        return stacks

    def _repack(self, linear: ShardedLinear, indices: list[int]) -> dict[int, dict[str, np.ndarray]]:
        modules = {name: self._read_quantized(name) for name in linear.modules}
        column_groups = self._column_groups(linear.modules[0])
        feature_order = self.feature_order(linear)
        return {index: repack(linear, linear.shards[index], modules, column_groups, feature_order) for index in indices}

    def _read_quantized(self, name: str) -> QuantizedModule:
        scheme = self._schemes[for_all_experts(name)]
        shape = self._shapes[for_all_experts(name)]
        module = format_of(self._model, scheme).read_module(self._tensors, name, scheme, shape)
        middle_code = 2 ** (scheme.bits - 1)
        if scheme.symmetric and module.zeros is not None and (module.zeros != middle_code).any():
            problem = f"the checkpoint's settings say that it is symmetric, but the zero points of {name} are not"
            raise StartupError(problem, 'set "sym": false in them, and check that "checkpoint_format" is right')
        return module

    def _column_groups(self, module: str) -> np.ndarray:
        """Returns the quantisation group of each of a module's columns."""
        scheme = self._schemes[for_all_experts(module)]
        if scheme.act_order_id and not self._dummy:
            return self._tensors.read(f"{module}.{format_of(self._model, scheme).group_index}", ())
        _, in_features = self._shapes[for_all_experts(module)]
        return np.arange(in_features) // (scheme.group_size or in_features)

    def _assemble(self, weight: WeightSpec, index: int, dtype: str) -> np.ndarray:
        """Reads a shard that is not quantised. Its padding stays zero."""
        shard = _aligned_zeros(weight.shard_shape, dtype)
        pieces = [(weight, shard)]
        if weight.stack:
            span = weight.stack.spans[index]
            experts = map(weight.stack.one_expert.for_expert, range(span.start, span.stop))
            pieces = list(zip(experts, shard, strict=False))

        reads = []
        for piece, destination in pieces:
            feature_order = self.feature_order(piece.linear)
            if feature_order is None:
                reads += _list_reads(piece.shards[index], piece.axis, destination)
            else:
                _read_reordered(piece.shards[index], self._tensors, feature_order, destination)
        list(self._readers.map(self._read, reads))
        return shard

    def _read(self, read: _Read) -> None:
        array = self._tensors.read(read.tensor, read.part, read.destination)
        if array is not read.destination:
            read.destination[...] = array


def _list_reads(parts: Sequence[ShardPart], axis: int, shard: np.ndarray) -> list[_Read]:
    """Cuts the parts of a shard, which lie end to end along `axis`, into reads of a few rows."""
    rows_per_read = max(_NUMBERS_PER_READ // math.prod(shard.shape[1:]), 1)
    reads = []
    start_in_shard = 0
    for name, span, offset in parts:
        place = slice(start_in_shard, start_in_shard + span.stop - span.start)
        start_in_shard += span.size
        if span.stop == span.start:
            continue
        if axis == 0:
            destination = shard[place]
            first_row = offset + span.start
            columns = []
        else:
            destination = shard[:, place]
            first_row = 0
            columns = [slice(span.start, span.stop)]
        for start in range(0, len(destination), rows_per_read):
            stop = min(start + rows_per_read, len(destination))
            index = slice(first_row + start, first_row + stop), *columns
            reads.append(_Read(name, index, destination[start:stop]))
    return reads


def _read_reordered(
    parts: Sequence[ShardPart], tensors: TensorSource, feature_order: np.ndarray, shard: np.ndarray
) -> None:
    """This is for a plain gate or up projection beside a down projection with act-order. It reads tensors whole."""
    start = 0
    for name, span, offset in parts:
        rows = offset + feature_order[span.start : span.stop]
        shard[start : start + len(rows)] = tensors.read(name, ())[rows]
        start += span.size


def _aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Returns zeros that start on a multiple of 64 bytes. A CPU device adopts such a buffer, and copies any other."""
    num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(num_bytes + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + num_bytes].view(dtype).reshape(shape)
