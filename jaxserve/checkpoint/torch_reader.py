"""Reads the file that `torch.save` writes, without PyTorch, because some EAGLE-3 heads are published only in it.

The file is a zip archive, with a pickle that lists the tensors and an uncompressed member for each of their buffers.
A pickle can call whatever it names. Here it can name only the few things that describe a tensor, so it runs no code.
"""

import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from jaxserve.checkpoint.files import damaged
from jaxserve.checkpoint.held_files import HeldFiles
from jaxserve.checkpoint.tensors import DTYPES, TensorHeader, sample_digest
from jaxserve.errors import StartupError
from jaxserve.models.hf_config import Count

TORCH_FILE = "pytorch_model.bin"

_USE_SAFETENSORS = "a safetensors copy of it, as model.safetensors in the same folder"
_PICKLE_START = b"\x80"
# The header before a member's data ends with the sizes of its name and of its extra field.
_LOCAL_HEADER = struct.Struct("<26xHH")

# The type of each kind of buffer, as safetensors spells it.
_STORAGE_TYPES = {
    "BFloat16Storage": "BF16",
    "HalfStorage": "F16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "IntStorage": "I32",
    "LongStorage": "I64",
    "BoolStorage": "BOOL",
}


class _TorchTensor(NamedTuple):
    """A view of one buffer. The offset and the strides count numbers, and not bytes."""

    dtype: str
    buffer: str
    offset: Count
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]


class _Extent(NamedTuple):
    """Where a buffer lies in the file, in bytes."""

    start: int
    size: int


class TorchReader:
    """Reads tensors from an open pytorch_model.bin. Creating it reads only the list of them."""

    def __init__(self, files: HeldFiles) -> None:
        self.files = files
        self._path = files.folder / TORCH_FILE
        if os.pread(files.descriptors[TORCH_FILE], 1, 0) == _PICKLE_START:
            raise StartupError(f"{self._path} is in the format from before PyTorch 1.6", _USE_SAFETENSORS)
        try:
            with zipfile.ZipFile(files.path(TORCH_FILE)) as archive:
                self._tensors, self._extents = self._read_archive(archive)
        except StartupError:
            raise
        except Exception as error:  # A damaged pickle can fail in any way.
            raise damaged(self._path, error) from None
        self.headers = {
            name: TensorHeader(self._path, tensor.dtype, tensor.shape) for name, tensor in self._tensors.items()
        }

    def digest(self, name: str) -> str:
        return sample_digest(self, name)

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        """The map is dropped at once, as it counts as memory. NumPy refuses a view that leaves its buffer."""
        tensor = self._tensors[name]
        extent = self._extents[tensor.buffer]
        dtype = np.dtype(DTYPES[tensor.dtype])
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        try:
            buffer = np.memmap(self.files.path(TORCH_FILE), np.uint8, "r", extent.start, (extent.size,))
            view = np.ndarray(tensor.shape, dtype, buffer, tensor.offset * dtype.itemsize, strides)
        except (OSError, ValueError, TypeError) as error:
            raise damaged(self._path, f"{name}: {error}") from None
        return np.array(view[index], order="C")

    def _read_archive(self, archive: zipfile.ZipFile) -> tuple[dict[str, _TorchTensor], dict[str, _Extent]]:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}  # All share one folder.
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise StartupError(f"{self._path} was saved on a big-endian machine", _USE_SAFETENSORS)
        with archive.open(members["data.pkl"]) as file:
            content = _TensorUnpickler(file, self._path).load()
        try:
            tensors = msgspec.convert(content, dict[str, _TorchTensor])
        except msgspec.ValidationError:
            raise StartupError(f"{self._path} holds other things than tensors by name", _USE_SAFETENSORS) from None
        extents = {tensor.buffer: self._locate(members[f"data/{tensor.buffer}"]) for tensor in tensors.values()}
        return tensors, extents

    def _locate(self, member: zipfile.ZipInfo) -> _Extent:
        if member.compress_type != zipfile.ZIP_STORED:
            raise StartupError(f"{self._path} is compressed, which torch.save never does", _USE_SAFETENSORS)
        header = os.pread(self.files.descriptors[TORCH_FILE], _LOCAL_HEADER.size, member.header_offset)
        name_size, extra_size = _LOCAL_HEADER.unpack(header)
        return _Extent(member.header_offset + _LOCAL_HEADER.size + name_size + extra_size, member.file_size)


class _TensorUnpickler(pickle.Unpickler):
    """Imports nothing. Each name that a file of tensors needs has a stand-in here, and any other name is refused."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: (*storage, offset, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        problem = f"{self._path} is a pickle that would call {module}.{name}, and only plain tensors are loaded"
        raise StartupError(problem, _USE_SAFETENSORS)

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        """Returns the type of a buffer, and its name in the archive."""
        _, dtype, buffer, _device, _size = pid
        return dtype, buffer
