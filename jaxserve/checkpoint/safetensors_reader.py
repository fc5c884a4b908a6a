"""Finds a checkpoint's safetensors files, and reads slices of their tensors."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoint.files import damaged, read_json
from jaxserve.checkpoint.held_files import HeldFiles, hold
from jaxserve.checkpoint.tensors import DTYPES, TensorHeader, sample_digest
from jaxserve.errors import StartupError
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.registry import build_spec

_INDEX_FILE = "model.safetensors.index.json"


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
    Nor is a file that holds only tensors which the model ignores, such as those of a vision tower.
    Without one there is a single file. If that is not in the folder yet, this returns every name that it could have.
    """
    weight_map = read_json(folder / _INDEX_FILE, _SafetensorsIndex, optional=True).weight_map
    if weight_map:
        return _files_in_use(folder, weight_map)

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


def _files_in_use(folder: Path, weight_map: Mapping[str, str]) -> list[str]:
    path = folder / "config.json"
    try:
        spec = build_spec(ConfigJson(path, read_json(path, dict[str, Any])))
    except StartupError:  # That is reported when the config is read for the model.
        return sorted(set(weight_map.values()))
    files: set[str] = set()
    for name, file in weight_map.items():
        if file not in files and not spec.ignores(name):
            files.add(file)
    return sorted(files or set(weight_map.values()))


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
        self._offsets: dict[str, int] = {}
        for file_name in files.descriptors:
            path = files.folder / file_name
            with self._open(file_name) as file:
                for name in file.keys():  # noqa: SIM118  It is not a dict.
                    tensor = file.get_slice(name)
                    self.headers[name] = TensorHeader(path, tensor.get_dtype(), tuple(tensor.get_shape()))
                    self._file_names[name] = file_name
                self._offsets |= self._read_offsets(file_name)

    def digest(self, name: str) -> str:
        return sample_digest(self, name)

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        """The safetensors library has checked the file. It is not used to read, because it holds the GIL and copies."""
        path, dtype_name, shape = self.headers[name]
        dtype = np.dtype(DTYPES[dtype_name])
        slice_shape = np.broadcast_to(0, shape)[index].shape
        if out is None or out.dtype != dtype or not out.flags.c_contiguous:
            out = np.empty(slice_shape, dtype)
        if not out.size:
            return out

        first_row = index[0].indices(shape[0])[0] if index else 0
        offset = self._offsets[name] + first_row * math.prod(shape[1:]) * dtype.itemsize
        file_name = self._file_names[name]
        try:
            if slice_shape[1:] == shape[1:]:
                _read_exactly(self.files.descriptors[file_name], offset, out)
            else:  # Mapping whole rows reads only these columns. The map is dropped at once, as it counts as memory.
                bits = f"u{dtype.itemsize}"
                rows = np.memmap(self.files.path(file_name), bits, "r", offset, (len(out), *shape[1:]))
                out.view(bits)[...] = rows[:, *index[1:]]
        except (OSError, ValueError) as error:
            raise damaged(path, error) from None
        return out

    def _read_offsets(self, file_name: str) -> dict[str, int]:
        """Returns where each tensor starts in a file, which the safetensors library does not tell."""
        descriptor = self.files.descriptors[file_name]
        header_size = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        header = msgspec.json.decode(os.pread(descriptor, header_size, 8))
        header.pop("__metadata__", None)
        return {name: 8 + header_size + entry["data_offsets"][0] for name, entry in header.items()}

    @contextlib.contextmanager
    def _open(self, file_name: str) -> Iterator[Any]:
        try:
            with safe_open(self.files.path(file_name), framework="numpy") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise damaged(self.files.folder / file_name, error) from None


def _read_exactly(descriptor: int, offset: int, out: np.ndarray) -> None:
    unfilled = out.reshape(-1).view(np.uint8)
    while len(unfilled):  # One call reads at most 2 GiB.
        num_read = os.preadv(descriptor, [unfilled.data], offset)
        if not num_read:
            raise ValueError("it ends too early")
        offset += num_read
        unfilled = unfilled[num_read:]
