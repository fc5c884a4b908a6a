"""Pads, fuses and places weights on a mesh, one device's shard at a time, so that no weight is ever whole anywhere.

Every engine of a host must make the same reads, because `verified.py` takes a checksum of them.
"""

import math
import threading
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
from jaxserve.checkpoint.tensors import TensorSource
from jaxserve.errors import StartupError
from jaxserve.models.linear import ShardedLinear, ShardPart
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import WeightSpec
from jaxserve_kernels.native.library import thread_count
from jaxserve_sharding.mesh import sharding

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
        self._tensors = tensors
        self._dtype = dtype
        self._shapes = model.linear_shapes()
        self._schemes = model.weight_format.schemes
        self._feature_orders: dict[str, np.ndarray] = {}  # By `ShardedLinear.ordered_by`.
        self._repacked = _Repacked()
        self.num_threads = thread_count()
        self._readers = ThreadPoolExecutor(self.num_threads)  # They share the reads of each large shard.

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
            feature_order = self.feature_order(linear)
            if feature_order is None:
                return self._assemble(weight, weight.shards[index], dtype)
            return _assemble_reordered(weight, weight.shards[index], self._tensors, dtype, feature_order)

        assert linear and linear.scheme
        if isinstance(self._tensors, DummyTensors):
            return self._tensors.quantized_shard(weight.field, weight.shard_shape, dtype, linear.shard_shape[1])
        if self._repacked.linear is not linear:
            self._repacked.shards = self._repack(linear, local_indices)
            self._repacked.linear = linear
        return self._repacked.shards[index].pop(weight.field).astype(dtype, copy=False)

    def _repack(self, linear: ShardedLinear, indices: list[int]) -> dict[int, dict[str, np.ndarray]]:
        modules = {name: self._read_quantized(name) for name in linear.modules}
        column_groups = self._column_groups(linear.modules[0])
        feature_order = self.feature_order(linear)
        return {index: repack(linear, linear.shards[index], modules, column_groups, feature_order) for index in indices}

    def _read_quantized(self, name: str) -> QuantizedModule:
        scheme = self._schemes[name]
        module = format_of(self._model).read_module(self._tensors, name, scheme, self._shapes[name])
        middle_code = 2 ** (scheme.bits - 1)
        if scheme.symmetric and module.zeros is not None and (module.zeros != middle_code).any():
            problem = f"the checkpoint's settings say that it is symmetric, but the zero points of {name} are not"
            raise StartupError(problem, 'set "sym": false in them, and check that "checkpoint_format" is right')
        return module

    def _column_groups(self, module: str) -> np.ndarray:
        """Returns the quantisation group of each of a module's columns."""
        scheme = self._schemes[module]
        if scheme.act_order_id and not isinstance(self._tensors, DummyTensors):
            return self._tensors.read(f"{module}.{format_of(self._model).group_index}", ())
        _, in_features = self._shapes[module]
        return np.arange(in_features) // (scheme.group_size or in_features)

    def _assemble(self, weight: WeightSpec, parts: Sequence[ShardPart], dtype: str) -> np.ndarray:
        """Reads the parts of a shard that is not quantised, a few rows at a time. Its padding stays zero."""
        shard = _aligned_zeros(weight.shard_shape, dtype)
        rows_per_read = max(_NUMBERS_PER_READ // math.prod(weight.shard_shape[1:]), 1)
        reads = []
        start_in_shard = 0
        for name, span, offset in parts:
            place = slice(start_in_shard, start_in_shard + span.stop - span.start)
            start_in_shard += span.size
            if span.stop == span.start:
                continue
            if weight.axis == 0:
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

        list(self._readers.map(self._read, reads))
        return shard

    def _read(self, read: _Read) -> None:
        array = self._tensors.read(read.tensor, read.part, read.destination)
        if array is not read.destination:
            read.destination[...] = array


def _assemble_reordered(
    weight: WeightSpec, parts: Sequence[ShardPart], tensors: TensorSource, dtype: str, feature_order: np.ndarray
) -> np.ndarray:
    """This is for a plain gate or up projection beside a down projection with act-order. It reads tensors whole."""
    shard = _aligned_zeros(weight.shard_shape, dtype)
    start = 0
    for name, span, offset in parts:
        rows = offset + feature_order[span.start : span.stop]
        shard[start : start + len(rows)] = tensors.read(name, ())[rows]
        start += span.size
    return shard


def _aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Returns zeros that start on a multiple of 64 bytes. A CPU device adopts such a buffer, and copies any other."""
    num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(num_bytes + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + num_bytes].view(dtype).reshape(shape)
