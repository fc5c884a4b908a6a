"""Finds a checkpoint's safetensors files, and reads slices of their tensors."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoint.files import damaged, read_json
from jaxserve.checkpoint.held_files import HeldFiles, hold
from jaxserve.checkpoint.tensors import DTYPES, TensorHeader
from jaxserve.errors import StartupError

_INDEX_FILE = "model.safetensors.index.json"

# Converted checkpoints store digests, so these two sizes are part of checkpoint format 1.
_MAX_NUMBERS_HASHED_WHOLE = 2**17
_NUMBERS_PER_SAMPLE = 2**14


class _SafetensorsIndex(msgspec.Struct):
    weight_map: dict[str, str] = {}


class _AutoGptqFileName(msgspec.Struct):
    """The settings from which AutoGPTQ makes the name of its file of weights."""

    bits: int | None = None
    group_size: int = -1
    model_file_base_name: str | None = None


def weight_files(folder: Path) -> list[str]:
    """Names the files of weights.

    With an index, only its files count, so `consolidated.safetensors` and `original/` are neither fetched nor read.
    Without one there is a single file. If that is not in the folder yet, this returns every name that it could have.
    """
    weight_map = read_json(folder / _INDEX_FILE, _SafetensorsIndex, optional=True).weight_map
    if weight_map:
        return sorted(set(weight_map.values()))

    gptq = read_json(folder / "quantize_config.json", _AutoGptqFileName, optional=True)
    stems = ["model"]
    if gptq.model_file_base_name:
        stems.append(gptq.model_file_base_name)
    if gptq.bits:
        stems.append(f"gptq_model-{gptq.bits}bit-{gptq.group_size}g")
    candidates = list(dict.fromkeys(Path(f"{stem}.safetensors").name for stem in stems))
    for name in candidates:
        if (folder / name).exists():
            return [name]
    return candidates


def hold_safetensors(folder: Path) -> HeldFiles:
    """Opens the folder's files of weights."""
    names = weight_files(folder)
    if names[0] == "model.safetensors" and not (folder / names[0]).exists():
        problem = f"{folder} has neither model.safetensors nor {_INDEX_FILE}"
        pickles = [*folder.glob("*.bin"), *folder.glob("*.pth"), *folder.glob("*.pt")]
        if pickles:
            problem += f"; {min(pickles).name} is a pickle, which can run code, and is never loaded"
        raise StartupError(problem, "a safetensors copy of the model, which transformers writes with save_pretrained()")
    return hold(folder, names)


class SafetensorsReader:
    """Reads tensors from open safetensors files. Creating it reads only their headers."""

    def __init__(self, files: HeldFiles) -> None:
        self.files = files
        self.headers: dict[str, TensorHeader] = {}
        self._file_names: dict[str, str] = {}  # By tensor.
        for file_name in files.descriptors:
            path = files.folder / file_name
            with self._open(file_name) as file:
                for name in file.keys():  # noqa: SIM118  It is not a dict.
                    tensor = file.get_slice(name)
                    self.headers[name] = TensorHeader(path, tensor.get_dtype(), tuple(tensor.get_shape()))
                    self._file_names[name] = file_name

    def digest(self, name: str) -> str:
        """Hashes all of a small tensor, or the first, middle and last rows of a large one."""
        shape = self.headers[name].shape
        indices: list[tuple[slice, ...]] = [()]
        if math.prod(shape) > _MAX_NUMBERS_HASHED_WHOLE:
            num_rows = max(_NUMBERS_PER_SAMPLE // math.prod(shape[1:]), 1)
            last_start = shape[0] - num_rows
            indices = [(slice(start, start + num_rows),) for start in sorted({0, last_start // 2, last_start})]
        sample = b"".join(self.read(name, index).tobytes() for index in indices)
        return hashlib.sha256(sample).hexdigest()[:12]

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # The file is mapped for one read at a time, or all of it would come to count as this process's memory.
        with self._open(self._file_names[name]) as file:
            if self.headers[name].dtype == "F8_E4M3":
                return self._read_fp8(name, index)
            return np.asarray(file.get_slice(name)[index] if index else file.get_tensor(name))

    def _read_fp8(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """The safetensors library cannot give fp8 to NumPy, so this finds the bytes by the file's header."""
        _, dtype, shape = self.headers[name]
        file_name = self._file_names[name]
        descriptor = self.files.descriptors[file_name]
        header_size = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        header = msgspec.json.decode(os.pread(descriptor, header_size, 8))
        start = 8 + header_size + header[name]["data_offsets"][0]
        mapped = np.memmap(self.files.path(file_name), np.uint8, "r", start, shape)
        return np.array(mapped[index]).view(DTYPES[dtype])

    @contextlib.contextmanager
    def _open(self, file_name: str) -> Iterator[Any]:
        try:
            with safe_open(self.files.path(file_name), framework="numpy") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise damaged(self.files.folder / file_name, error) from None
