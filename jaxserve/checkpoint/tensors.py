"""Defines how a checkpoint's tensors are read, a slice at a time, and checks their names, types and shapes."""

import hashlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import ml_dtypes  # noqa: F401  Importing it teaches NumPy bfloat16 and fp8.
import numpy as np

from jaxserve.checkpoint.held_files import HeldFiles
from jaxserve.errors import StartupError

# NumPy's name for each type that can be read, by safetensors' name.
DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}
FLOATS = ("BF16", "F16", "F32")

# Converted checkpoints store digests, so these two sizes are part of checkpoint format 1.
_MAX_NUMBERS_HASHED_WHOLE = 2**17
_NUMBERS_PER_SAMPLE = 2**14


class TensorHeader(NamedTuple):
    """What a checkpoint says of one tensor."""

    file: Path
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]


class ExpectedTensor(NamedTuple):
    """What the model needs one tensor to be."""

    shape: tuple[int, ...]
    dtypes: tuple[str, ...] = FLOATS
    may_be_scalar: bool = False  # One number, in a tensor of any rank, may stand for all.


class TensorSource(Protocol):
    """All that the weight loader needs of a checkpoint."""

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        """Returns a slice of a tensor. An empty index reads all of it. Several threads may read at once.

        `out` is where the caller wants the slice. A source that can save a copy by it fills `out`, and returns it.
        """


class CheckpointReader(TensorSource, Protocol):
    """An open checkpoint, in safetensors files or converted."""

    files: HeldFiles
    headers: dict[str, TensorHeader]

    def digest(self, name: str) -> str:
        """Returns a short hash of a tensor, which is enough to tell two models apart."""


def sample_digest(checkpoint: CheckpointReader, name: str) -> str:
    """Hashes all of a small tensor, or the first, middle and last rows of a large one."""
    shape = checkpoint.headers[name].shape
    indices: list[tuple[slice, ...]] = [()]
    if math.prod(shape) > _MAX_NUMBERS_HASHED_WHOLE:
        num_rows = max(_NUMBERS_PER_SAMPLE // math.prod(shape[1:]), 1)
        last_start = shape[0] - num_rows
        indices = [(slice(start, start + num_rows),) for start in sorted({0, last_start // 2, last_start})]
    sample = b"".join(checkpoint.read(name, index).tobytes() for index in indices)
    return hashlib.sha256(sample).hexdigest()[:12]


def check_headers(
    folder: Path,
    headers: Mapping[str, TensorHeader],
    expected: Mapping[str, ExpectedTensor],
    display_name: Callable[[str], str] = str,
) -> None:
    """Raises StartupError unless every expected tensor is there, with a usable type and shape."""
    for name, wanted in expected.items():
        if name not in headers:
            fix = "download the checkpoint again, and check that config.json is its own, with its quantisation"
            raise StartupError(f"{folder} lacks the tensor {display_name(name)}", fix)
        path, dtype, shape = headers[name]
        if dtype not in wanted.dtypes:
            fix = " or ".join(DTYPES[allowed] for allowed in wanted.dtypes)
            raise StartupError(f"{display_name(name)} in {path} has the type {dtype}", fix)
        is_allowed_scalar = wanted.may_be_scalar and math.prod(shape) == 1
        if shape != wanted.shape and not is_allowed_scalar:
            problem = f"{display_name(name)} in {path} has the shape {list(shape)}"
            problem += f", but config.json implies {list(wanted.shape)}"
            raise StartupError(problem, "the config.json that came with these weights")
