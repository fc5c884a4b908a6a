"""Defines what every quantisation format provides, and the few helpers that the formats share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from jaxserve.checkpoint.tensors import ExpectedTensor, TensorHeader, TensorSource
from jaxserve.models.hf_config import Size
from jaxserve.models.weight_format import QuantScheme
from jaxserve_sharding.padding import ceil_div

T = TypeVar("T")

MatrixShape = tuple[int, int]  # [out_features, in_features]
GroupSize = Annotated[int, msgspec.Meta(ge=-1)]  # In a tool's settings, -1 makes a whole row one group.
BlockShape = tuple[Size, Size]  # The rows and the columns that share a scale.
SchemeLookup = Callable[[str], QuantScheme | None]  # Takes a module's name. None means that it is not quantised.

INT32 = ("I32",)
MATCHING_SETTINGS = "the quantisation settings that came with these weights"  # The fix for several errors.


class UnsupportedQuantization(Exception):
    """Names what the settings ask for, in words that fit "... asks for X, which is not supported"."""


class QuantizedModule(NamedTuple):
    """One linear module of a checkpoint. A weight is (code - zero) * scale, with those of its row and group.

    The codes stay as they are stored, and only the rows that are asked for are unpacked.
    """

    read_rows: Callable[[np.ndarray], np.ndarray]  # Returns [rows, in] of unsigned codes, or of fp8 numbers.
    scales: np.ndarray  # [out, groups]
    zeros: np.ndarray | None  # [out, groups]. None means that every zero point is the middle code.


@dataclass(frozen=True)
class QuantFormat:
    """How one tool describes and stores quantised modules. A tensor is named by what follows `MODULE.`."""

    name: str  # As `quant_method` and --quantization spell it.
    # Takes the tool's settings and the name of the model's head. It, or its result, may raise UnsupportedQuantization.
    read_settings: Callable[[dict[str, Any], str], SchemeLookup]
    # Lists the tensors that a module must have, other than its group index.
    expected_tensors: Callable[[str, QuantScheme, MatrixShape, Mapping[str, TensorHeader]], dict[str, ExpectedTensor]]
    read_module: Callable[[TensorSource, str, QuantScheme, MatrixShape], QuantizedModule]
    settings_file: str | None = None  # The tool's own file beside config.json.
    group_index: str | None = None  # The tensor that gives each column's group, with act-order.
    marker_tensors: tuple[str, ...] = ()  # Only a quantised module has any of these.
    unused_tensors: tuple[str, ...] = ()  # A module may have these to no effect.


def parse_settings(settings: dict[str, Any], settings_type: type[T]) -> T:
    """Converts a tool's settings to a struct. A null counts as absent."""
    present = {name: value for name, value in settings.items() if value is not None}
    return msgspec.convert(present, settings_type)


def is_listed(module: str, names: Iterable[str]) -> bool:
    """Returns whether one of the names is this module's, or that of a module around it, with or without its prefix."""
    return any(f".{name.strip('.')}." in f".{module}." for name in names)


def count_groups(scheme: QuantScheme, in_features: int) -> int:
    return ceil_div(in_features, scheme.group_size or in_features)


def expected_scales(scheme: QuantScheme, shape: MatrixShape) -> ExpectedTensor:
    """Describes `weight_scale`. If a row has only one scale, the whole module may share it."""
    out_features, in_features = shape
    grid = ceil_div(out_features, scheme.block_rows), count_groups(scheme, in_features)
    return ExpectedTensor(grid, may_be_scalar=not scheme.group_size)


def read_scales(tensors: TensorSource, module: str, scheme: QuantScheme, shape: MatrixShape) -> np.ndarray:
    """Returns `weight_scale` as [out, groups]."""
    out_features, in_features = shape
    stored = tensors.read(f"{module}.weight_scale", ()).astype(np.float32)
    by_block = np.reshape(stored, (-1, count_groups(scheme, in_features)))
    rows_per_block = out_features if len(by_block) == 1 else scheme.block_rows
    return np.repeat(by_block, rows_per_block, axis=0)[:out_features]


def count_words(num_codes: int, bits: int) -> int:
    """Returns how many 32-bit words hold these codes."""
    return ceil_div(num_codes * bits, 32)


def unpack_words(words: np.ndarray, bits: int, num_codes: int) -> np.ndarray:
    """Unpacks each row of 32-bit words into `num_codes` bytes, from the low bits up."""
    codes = np.ascontiguousarray(words, "<i4").view(np.uint8)
    if bits == 4:
        pairs = codes.astype("<u2")
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)  # Each nibble gets a byte of its own.
    return codes[:, :num_codes]


def expected_group_index(in_features: int) -> ExpectedTensor:
    return ExpectedTensor((in_features,), ("I32", "I64"))
