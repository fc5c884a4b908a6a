"""Tensors as published, read a slice at a time: from safetensors files, or made up for benchmarks."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.checkpoint.files import damaged, read_json
from jaxserve.errors import StartupError

Shapes = Mapping[str, tuple[int, ...]]


class Tensors(Protocol):
    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray: ...


class Header(NamedTuple):
    file: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]


DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def check_headers(folder: Path, headers: Mapping[str, Header], expected: Shapes) -> list[str]:
    """Raises unless every expected tensor is there and usable. Returns the names of those that nothing expects."""
    for name, shape in expected.items():
        if name not in headers:
            fix = "download the checkpoint again, and check that it is not quantised and that config.json is its own"
            raise StartupError(f"{folder} lacks the tensor {name}", fix)
        path, dtype, found = headers[name]
        if dtype not in DTYPES:
            raise StartupError(f"{name} in {path} has the type {dtype}", "bfloat16, float16 or float32 weights")
        if found != shape:
            problem = f"{name} in {path} has the shape {list(found)}, but config.json implies {list(shape)}"
            raise StartupError(problem, "the config.json that came with these weights")
    # Older checkpoints store RoPE's frequencies, and tied ones often store the embedding twice.
    return [name for name in headers if name not in expected and not name.endswith(("inv_freq", "lm_head.weight"))]


class _Index(msgspec.Struct):
    weight_map: dict[str, str] = {}


def weight_files(folder: Path) -> list[str]:
    """Only what the index names counts, so `consolidated.safetensors` and `original/` are neither fetched nor read."""
    index = read_json(folder / "model.safetensors.index.json", _Index, optional=True)
    return sorted(set(index.weight_map.values())) or ["model.safetensors"]


class Safetensors:
    """Opening reads the headers alone."""

    def __init__(self, folder: Path) -> None:
        self.headers: dict[str, Header] = {}
        files = weight_files(folder)
        if files == ["model.safetensors"] and not (folder / files[0]).exists():
            pickles = sorted(path.name for pattern in ("*.bin", "*.pth", "*.pt") for path in folder.glob(pattern))
            raise StartupError(
                f"{folder} has neither model.safetensors nor model.safetensors.index.json; "
                f"{pickles[0] if pickles else 'a .bin file'} is a pickle, which can run code, and is never loaded",
                "a safetensors copy of the model, which transformers writes with save_pretrained()",
            )
        for path in (folder / name for name in files):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118  It is no dict.
                    tensor = file.get_slice(name)
                    self.headers[name] = Header(path, tensor.get_dtype(), tuple(tensor.get_shape()))

    def digest(self, name: str) -> str:
        """Of a small tensor, or of a large one's first, middle and last rows: enough to tell two models apart."""
        shape = self.headers[name].shape
        rows = shape[0] if math.prod(shape) <= 2**17 else max(2**14 // math.prod(shape[1:]), 1)
        starts = sorted({0, (shape[0] - rows) // 2, shape[0] - rows})
        sample = b"".join(self.read(name, (slice(start, start + rows),)).tobytes() for start in starts)
        return hashlib.sha256(sample).hexdigest()[:12]

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        # The file is mapped for one read at a time, or all of it would come to count as this process's memory.
        with _opened(self.headers[name].file) as file:
            return np.asarray(file.get_slice(name)[index])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise damaged(path, error) from None


class Dummy:
    """Small random numbers: real products run slower than products of zeros, so a benchmark needs them."""

    def __init__(self, shapes: Shapes, dtype: str) -> None:
        self._shapes = shapes
        # Repeating one stretch is as fast as copying memory. Its length is prime, so that rows differ.
        self._noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(dtype)

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        shape = np.broadcast_to(0, self._shapes[name])[index].shape
        return np.ones(shape, self._noise.dtype) if name.endswith("norm.weight") else np.resize(self._noise, shape)
