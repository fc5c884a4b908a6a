"""How each tool stores a quantised matrix: the tensors that it must have, and how to read their codes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxserve.checkpoint.tensors import FLOATS, Expected, Header, Tensors
from jaxserve.models.weight_format import QuantScheme

_AWQ_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # Its nibbles hold outputs 0, 2, 4, 6, 1, 3, 5, 7.
_ROWS_A_READ = 1024
# GPTQ v1 stores each zero point less one. GPTQModel takes this from the whole word, so a 0 borrows from the next field.
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Codes(NamedTuple):
    """A published matrix. A weight is (code - zero) * scale, with the zero and the scale of its row and group."""

    of_rows: Callable[[np.ndarray], np.ndarray]  # [rows, in], unsigned; or for fp8 the numbers themselves.
    scales: np.ndarray  # [out, groups]
    zeros: np.ndarray | None  # None is the middle code.


def expected_index(columns: int) -> Expected:
    return Expected((columns,), ("I32", "I64"))


def index_name(module: str, scheme: QuantScheme) -> str:
    """Of the tensor that gives each column's group."""
    return f"{module}.g_idx" if scheme.layout.startswith("gptq") else f"{module}.weight_g_idx"


def is_stored_plain(module: str, headers: Mapping[str, Header]) -> bool:
    """Whatever the settings say of it."""
    weight = headers.get(f"{module}.weight")
    return bool(weight and weight.dtype in FLOATS and f"{module}.weight_scale" not in headers)


def stored_tensors(
    module: str, scheme: QuantScheme, shape: tuple[int, int], headers: Mapping[str, Header]
) -> dict[str, Expected]:
    (out, inputs), words = shape, ("I32",)
    groups, across, down = (
        -(-inputs // (scheme.group_size or inputs)),
        -(-inputs * scheme.bits // 32),
        -(-out * scheme.bits // 32),
    )
    if scheme.layout == "float":
        tensors = {"weight": Expected(shape)}
    elif scheme.layout in ("packed", "plain"):
        packed, one = scheme.layout == "packed", not scheme.group_size
        plain = Expected(shape, ("F8_E4M3",) if scheme.fp8 else ("I8",))
        tensors = {"weight_packed": Expected((out, across), words)} if packed else {"weight": plain}
        tensors["weight_scale"] = Expected((out, groups), or_single=one)
        if not scheme.symmetric:
            points = headers.get(f"{module}.weight_zero_point")
            in_words = points and points.dtype == "I32"  # Older versions did not pack them.
            tensors["weight_zero_point"] = (
                Expected((down, groups), words) if in_words else Expected((out, groups), ("I8",), one)
            )
    else:
        weight = Expected((inputs, down) if scheme.layout == "awq" else (across, out), words)
        tensors = {"qweight": weight, "qzeros": Expected((groups, down), words), "scales": Expected((groups, out))}
    named = {f"{module}.{name}": expected for name, expected in tensors.items()}
    return named | ({index_name(module, scheme): expected_index(inputs)} if scheme.act_order_id else {})


def read_codes(tensors: Tensors, module: str, scheme: QuantScheme, shape: tuple[int, int]) -> Codes:
    """Holds the matrix as it is stored, and unpacks only the rows that are asked for."""
    (out, inputs), bits, middle = shape, scheme.bits, 2 ** (scheme.bits - 1)

    def read(name: str) -> np.ndarray:
        return tensors.read(f"{module}.{name}", ())

    if scheme.layout == "float":
        return _quantise(tensors, f"{module}.weight", shape)
    if scheme.layout == "awq":
        words, outputs = np.ascontiguousarray(read("qweight").T), np.arange(out)
        zeros = _awq_rows(read("qzeros").T, outputs)
        return Codes(lambda rows: _awq_rows(words, rows), read("scales").T.astype(np.float32), zeros)
    if scheme.layout in ("gptq", "gptq_v2"):
        words = np.ascontiguousarray(read("qweight").T)
        packed_zeros = read("qzeros")
        if scheme.layout == "gptq":
            packed_zeros = packed_zeros + np.int32(_ONE_IN_EACH_FIELD[bits])
        zeros = _unpack(packed_zeros, bits, out).T
        return Codes(lambda rows: _unpack(words[rows], bits, inputs), read("scales").T.astype(np.float32), zeros)

    groups = -(-inputs // (scheme.group_size or inputs))

    def for_each_row(table: np.ndarray) -> np.ndarray:
        return np.broadcast_to(table.reshape(-1, groups), (out, groups))

    scales, points = for_each_row(read("weight_scale").astype(np.float32)), None
    if not scheme.symmetric:
        points = read("weight_zero_point")
        packed = points.dtype == np.int32
        points = _unpack(points.T, bits, out).T if packed else for_each_row(points.astype(np.int16) + middle)
    stored = read("weight_packed" if scheme.layout == "packed" else "weight")
    if scheme.layout == "packed":
        return Codes(lambda rows: _unpack(stored[rows], bits, inputs), scales, points)
    return Codes(
        lambda rows: stored[rows] if scheme.fp8 else stored[rows].view(np.uint8) + np.uint8(middle), scales, points
    )


def _unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Along the last axis, from the low bits up."""
    octets = np.ascontiguousarray(words, "<i4").view(np.uint8)
    if bits == 4:
        wide = octets.astype("<u2")
        octets = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    return octets[:, :count]


def _awq_rows(words: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (words[rows // 8].view(np.uint32) >> _AWQ_SHIFTS[rows % 8, None]).astype(np.uint8) & 15


def _quantise(tensors: Tensors, name: str, shape: tuple[int, int]) -> Codes:
    """To the nearest of 255 levels, with a scale for each whole row, so that every mesh gets the same weights."""
    codes, scales = np.empty(shape, np.uint8), np.empty((shape[0], 1), np.float32)
    for start in range(0, shape[0], _ROWS_A_READ):
        rows = slice(start, min(start + _ROWS_A_READ, shape[0]))
        wide = tensors.read(name, (rows,)).astype(np.float32)
        scales[rows] = np.abs(wide).max(1, keepdims=True) / 127
        with np.errstate(invalid="ignore"):  # A weight that is not finite lives on in its scale.
            codes[rows] = np.rint(wide / np.maximum(scales[rows], 1e-30)) + 128
    return Codes(codes.__getitem__, scales, None)
