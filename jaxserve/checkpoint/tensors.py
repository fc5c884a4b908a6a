"""Tensors as published, read a slice at a time: from safetensors files, or made up for benchmarks."""

import contextlib
import hashlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoint.files import damaged, read_json
from jaxserve.checkpoint.held_files import HeldFiles, hold
from jaxserve.errors import StartupError

Shapes = Mapping[str, tuple[int, ...]]


class Tensors(Protocol):
    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """An empty index reads all of it."""


class Header(NamedTuple):
    file: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]


INDEX = "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32")
DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F8_E4M3": "float8_e4m3fn"}
DTYPES |= {"I8": "int8", "I32": "int32", "I64": "int64"}


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS
    or_single: bool = False  # One number, of any shape, may stand for all.


def check_headers(folder: Path, headers: Mapping[str, Header], expected: Mapping[str, Expected]) -> None:
    """Raises unless every expected tensor is there and usable."""
    for name, (shape, dtypes, or_single) in expected.items():
        if name not in headers:
            fix = "download the checkpoint again, and check that config.json is its own, with its quantisation"
            raise StartupError(f"{folder} lacks the tensor {name}", fix)
        path, dtype, found = headers[name]
        if dtype not in dtypes:
            raise StartupError(f"{name} in {path} has the type {dtype}", " or ".join(map(DTYPES.__getitem__, dtypes)))
        if shape != found and not (or_single and math.prod(found) == 1):
            problem = f"{name} in {path} has the shape {list(found)}, but config.json implies {list(shape)}"
            raise StartupError(problem, "the config.json that came with these weights")


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


class _AutoGptq(msgspec.Struct):
    bits: int | None = None
    group_size: int = -1
    model_file_base_name: str | None = None


def weight_files(folder: Path) -> list[str]:
    """Only what the index names counts, so `consolidated.safetensors` and `original/` are neither fetched nor read.

    With no index it is the one file that is there, or else each name that this file could have.
    """
    if named := read_json(folder / INDEX, _Index, optional=True).weight_map:
        return sorted(set(named.values()))
    gptq = read_json(folder / "quantize_config.json", _AutoGptq, optional=True)
    stems = ["model", gptq.model_file_base_name, gptq.bits and f"gptq_model-{gptq.bits}bit-{gptq.group_size}g"]
    names = list(dict.fromkeys(Path(f"{stem}.safetensors").name for stem in stems if stem))
    return [name for name in names if (folder / name).exists()][:1] or names


def hold_safetensors(folder: Path) -> HeldFiles:
    names = weight_files(folder)
    if names[0] == "model.safetensors" and not (folder / names[0]).exists():
        problem = f"{folder} has neither model.safetensors nor model.safetensors.index.json"
        pickles = sorted(path.name for pattern in ("*.bin", "*.pth", "*.pt") for path in folder.glob(pattern))
        if pickles:
            problem += f"; {pickles[0]} is a pickle, which can run code, and is never loaded"
        raise StartupError(problem, "a safetensors copy of the model, which transformers writes with save_pretrained()")
    return hold(folder, names)


class Safetensors:
    """Opening reads the headers alone."""

    def __init__(self, files: HeldFiles) -> None:
        self.files = files
        self.headers: dict[str, Header] = {}
        self._file_names: dict[str, str] = {}  # By tensor.
        for file_name in files.descriptors:
            path = files.folder / file_name
            with self._opened(file_name) as file:
                for name in file.keys():  # noqa: SIM118  It is no dict.
                    tensor = file.get_slice(name)
                    self.headers[name] = Header(path, tensor.get_dtype(), tuple(tensor.get_shape()))
                    self._file_names[name] = file_name

    def digest(self, name: str) -> str:
        """Of a small tensor, or of a large one's first, middle and last rows: enough to tell two models apart."""
        shape = self.headers[name].shape
        pieces: list[tuple[slice, ...]] = [()]
        if math.prod(shape) > 2**17:
            rows = max(2**14 // math.prod(shape[1:]), 1)
            pieces = [(slice(at, at + rows),) for at in sorted({0, (shape[0] - rows) // 2, shape[0] - rows})]
        sample = b"".join(self.read(name, index).tobytes() for index in pieces)
        return hashlib.sha256(sample).hexdigest()[:12]

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        _, dtype, shape = self.headers[name]
        file_name = self._file_names[name]
        # The file is mapped for one read at a time, or all of it would come to count as this process's memory.
        with self._opened(file_name) as file:
            if dtype != "F8_E4M3":
                return np.asarray(file.get_slice(name)[index] if index else file.get_tensor(name))
            descriptor = self.files.descriptors[file_name]  # The library cannot give this type to NumPy.
            size = int.from_bytes(os.pread(descriptor, 8, 0), "little")
            start = 8 + size + msgspec.json.decode(os.pread(descriptor, size, 8))[name]["data_offsets"][0]
            mapped = np.memmap(self.files.path(file_name), np.uint8, "r", start, shape)
            return np.array(mapped[index]).view(DTYPES[dtype])

    @contextlib.contextmanager
    def _opened(self, file_name: str) -> Iterator[Any]:
        try:
            with safe_open(self.files.path(file_name), framework="numpy") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise damaged(self.files.folder / file_name, error) from None


class Dummy:
    """Small random numbers: real products run slower than products of zeros, so a benchmark needs them."""

    def __init__(self, shapes: Shapes, dtype: str) -> None:
        self._shapes = shapes
        # Repeating one stretch is as fast as copying memory. Its length is prime, so that rows differ.
        self._noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(dtype)

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        shape = np.broadcast_to(0, self._shapes[name])[index].shape
        is_norm = len(shape) == 1 and not name.endswith(".bias")
        return np.ones(shape, self._noise.dtype) if is_norm else np.resize(self._noise, shape)

    def quantised(self, field: str, shape: tuple[int, ...], dtype: str, inputs: int) -> np.ndarray:
        """One device's array of a quantised matrix."""
        if field == "columns":
            return np.random.default_rng(0).permutation(shape[0]).astype(dtype) % inputs
        if field != "values":
            return np.full(shape, 8 if field == "zeros" else 2e-4, dtype)
        return np.resize(self._noise.view(dtype) if dtype == "uint16" else (self._noise * 1000).astype(dtype), shape)
