"""Pads, fuses and places weights on a mesh, one device's shard at a time, so that no weight is ever whole anywhere."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.checkpoint.quantization.formats import Codes, index_name, read_codes
from jaxserve.checkpoint.quantization.repack import repack
from jaxserve.checkpoint.tensors import Dummy, Tensors
from jaxserve.errors import StartupError
from jaxserve.models.linear import ShardedLinear, ShardPart
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weight_format import QuantScheme
from jaxserve.models.weights import Weight
from jaxserve_sharding.mesh import sharding

_NUMBERS_A_READ = 2**22  # A read is held twice for a moment, mapped and copied.


class Loader:
    def __init__(self, model: ModelConfig, tensors: Tensors, dtype: str) -> None:
        self._tensors, self._dtype = tensors, dtype
        self._shapes, self._schemes = model.linear_shapes(), model.weight_format.schemes
        self._orders: dict[str, np.ndarray] = {}
        # Of the last quantised matrix, by device: each of its fields is kept until it is placed.
        self._repacked: tuple[ShardedLinear | None, dict[int, dict[str, np.ndarray]]] = None, {}

    def place(self, weight: Weight, mesh: Mesh) -> jax.Array:
        own = {at: each for at, each in enumerate(mesh.devices.flat) if each.process_index == jax.process_index()}
        # Waiting frees the host's copy before the next is made.
        shards = [
            jax.device_put(self._shard(weight, at, list(own)), each).block_until_ready() for at, each in own.items()
        ]
        return jax.make_array_from_single_device_arrays(weight.shape, sharding(mesh, *weight.axes), shards)

    def feature_order(self, matrix: ShardedLinear | None) -> np.ndarray | None:
        """Of its split side, if that is not the published one. Once the matrix is placed, this reads nothing."""
        if not (matrix and (module := matrix.ordered_by)):
            return None
        if module not in self._orders:
            self._orders[module] = np.argsort(self._groups(module, self._schemes[module]), kind="stable")
        return self._orders[module]

    def _shard(self, weight: Weight, index: int, local: list[int]) -> np.ndarray:
        matrix, dtype = weight.linear, weight.dtype or self._dtype
        if weight.is_lora:
            return _aligned_zeros(weight.shard_shape, dtype)
        if weight.field in ("weight", "bias"):
            order = self.feature_order(matrix)
            if order is None:
                return _assemble(weight, weight.shards[index], self._tensors, dtype)
            return _assemble_reordered(weight, weight.shards[index], self._tensors, dtype, order)
        assert matrix and matrix.scheme
        if isinstance(self._tensors, Dummy):
            return self._tensors.quantised(weight.field, weight.shard_shape, dtype, matrix.shard_shape[1])
        if self._repacked[0] is not matrix:
            sources = {module: self._codes(module, matrix.scheme) for module in matrix.modules}
            groups, order = self._groups(matrix.modules[0], matrix.scheme), self.feature_order(matrix)
            self._repacked = matrix, {at: repack(matrix, matrix.shards[at], sources, groups, order) for at in local}
        return self._repacked[1][index].pop(weight.field).astype(dtype, copy=False)

    def _codes(self, module: str, scheme: QuantScheme) -> Codes:
        codes = read_codes(self._tensors, module, scheme, self._shapes[module])
        if scheme.symmetric and codes.zeros is not None and (codes.zeros != 2 ** (scheme.bits - 1)).any():
            problem = f"the checkpoint's settings say that it is symmetric, but the zero points of {module} are not"
            raise StartupError(problem, 'set "sym": false in them, and check that "checkpoint_format" is right')
        return codes

    def _groups(self, module: str, scheme: QuantScheme) -> np.ndarray:
        if scheme.act_order_id and not isinstance(self._tensors, Dummy):
            return self._tensors.read(index_name(module, scheme), ())
        inputs = self._shapes[module][1]
        return np.arange(inputs) // (scheme.group_size or inputs)


def _assemble_reordered(
    weight: Weight, parts: Sequence[ShardPart], tensors: Tensors, dtype: str, order: np.ndarray
) -> np.ndarray:
    """This is for a plain gate or up projection beside a down projection with act-order. It reads tensors whole."""
    shard = _aligned_zeros(weight.shard_shape, dtype)
    start = 0
    for name, span, offset in parts:
        rows = offset + order[span.start : span.stop]
        shard[start : start + len(rows)] = tensors.read(name, ())[rows]
        start += span.size
    return shard


def _assemble(weight: Weight, parts: Sequence[ShardPart], tensors: Tensors, dtype: str) -> np.ndarray:
    shard, offset = _aligned_zeros(weight.shard_shape, dtype), 0
    step = max(_NUMBERS_A_READ // math.prod(weight.shape[1:]), 1)
    for name, span, first_row in parts:
        count = span.stop - span.start
        if weight.axis == 0:
            into, first, columns = shard[offset : offset + count], first_row + span.start, []
        else:
            into, first, columns = shard[:, offset : offset + count], 0, [slice(span.start, span.stop)]
        for row in range(0, len(into) if count else 0, step):
            rows = into[row : row + step]
            rows[:] = tensors.read(name, (slice(first + row, first + row + len(rows)), *columns))
        offset += span.size
    return shard


def _aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """A CPU device adopts a buffer that starts on a multiple of 64, and copies any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
