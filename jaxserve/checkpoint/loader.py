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
from jaxserve.models.matrices import Matrix, Part
from jaxserve.models.spec import ModelConfig, Scheme
from jaxserve.models.weights import ADAPTER_FIELDS, Weight
from jaxserve_sharding.mesh import sharding

_NUMBERS_A_READ = 2**22  # A read is held twice for a moment, mapped and copied.


class Loader:
    def __init__(self, model: ModelConfig, tensors: Tensors, dtype: str) -> None:
        self._tensors, self._dtype = tensors, dtype
        self._shapes, self._schemes = model.matrices(), dict(model.schemes)
        self._orders: dict[str, np.ndarray] = {}
        # Of the last quantised matrix, by device: each of its fields is kept until it is placed.
        self._repacked: tuple[Matrix | None, dict[int, dict[str, np.ndarray]]] = None, {}

    def place(self, weight: Weight, mesh: Mesh) -> jax.Array:
        own = {at: each for at, each in enumerate(mesh.devices.flat) if each.process_index == jax.process_index()}
        # Waiting frees the host's copy before the next is made.
        shards = [
            jax.device_put(self._shard(weight, at, list(own)), each).block_until_ready() for at, each in own.items()
        ]
        return jax.make_array_from_single_device_arrays(weight.shape, sharding(mesh, *weight.axes), shards)

    def order(self, matrix: Matrix | None) -> np.ndarray | None:
        """Of its split side, if that is not the published one. Once the matrix is placed, this reads nothing."""
        if not (matrix and (module := matrix.ordered_by)):
            return None
        if module not in self._orders:
            self._orders[module] = np.argsort(self._groups(module, self._schemes[module]), kind="stable")
        return self._orders[module]

    def _shard(self, weight: Weight, index: int, local: list[int]) -> np.ndarray:
        matrix, dtype = weight.matrix, weight.dtype or self._dtype
        if weight.field in ADAPTER_FIELDS:
            return _aligned_zeros(weight.shard_shape, dtype)
        if weight.field in ("weight", "bias"):
            order = self.order(matrix)
            tensors = self._tensors if order is None else _Reordered(self._tensors, order)
            return _assemble(weight, weight.shards[index], tensors, dtype)
        assert matrix and matrix.scheme
        if isinstance(self._tensors, Dummy):
            return self._tensors.quantised(weight.field, weight.shard_shape, dtype, matrix.shard_shape[1])
        if self._repacked[0] is not matrix:
            sources = {module: self._codes(module, matrix.scheme) for module in matrix.modules}
            groups, order = self._groups(matrix.modules[0], matrix.scheme), self.order(matrix)
            self._repacked = matrix, {at: repack(matrix, matrix.shards[at], sources, groups, order) for at in local}
        return self._repacked[1][index].pop(weight.field).astype(dtype, copy=False)

    def _codes(self, module: str, scheme: Scheme) -> Codes:
        codes = read_codes(self._tensors, module, scheme, self._shapes[module])
        if scheme.symmetric and codes.zeros is not None and (codes.zeros != 2 ** (scheme.bits - 1)).any():
            problem = f"the checkpoint's settings say that it is symmetric, but the zero points of {module} are not"
            raise StartupError(problem, 'set "sym": false in them, and check that "checkpoint_format" is right')
        return codes

    def _groups(self, module: str, scheme: Scheme) -> np.ndarray:
        if scheme.order and not isinstance(self._tensors, Dummy):
            return self._tensors.read(index_name(module, scheme), ())
        inputs = self._shapes[module][1]
        return np.arange(inputs) // (scheme.group or inputs)


class _Reordered:
    """For a plain gate or up beside a down with an order of its own. It reads each tensor once, and whole."""

    def __init__(self, tensors: Tensors, order: np.ndarray) -> None:
        self._tensors, self._order = tensors, order
        self._whole: dict[str, np.ndarray] = {}

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        if name not in self._whole:
            self._whole[name] = self._tensors.read(name, ())
        return self._whole[name][self._order[index[0]]]


def _assemble(weight: Weight, parts: Sequence[Part], tensors: Tensors, dtype: str) -> np.ndarray:
    shard, offset = _aligned_zeros(weight.shard_shape, dtype), 0
    step = max(_NUMBERS_A_READ // math.prod(weight.shape[1:]), 1)
    for name, span in parts:
        count = span.stop - span.start
        if weight.axis == 0:
            into, first, columns = shard[offset : offset + count], span.start, []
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
