"""Turns published codes into one device's shard of a quantised matrix, in the form that the kernels take."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxserve.checkpoint.quantization.formats import Codes
from jaxserve.errors import StartupError
from jaxserve.models.linear import ShardedLinear, ShardPart
from jaxserve_kernels.quantised.form import pack

_CODES_A_JOB = 2**20  # They stay in a core's cache from one pass to the next.
_THREADS = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))


def positions(parts: Sequence[ShardPart], order: np.ndarray | None) -> np.ndarray:
    """For each place along a shard's split side, the published row or column that it holds. Padding is -1."""
    taken = []
    for _, span, offset in parts:
        own = np.arange(span.start, span.stop) if order is None else order[span.start : span.stop]
        taken.append(np.pad(offset + own, (0, span.size - len(own)), constant_values=-1))
    return np.concatenate(taken)


def repack(
    matrix: ShardedLinear,
    parts: Sequence[ShardPart],
    sources: Mapping[str, Codes],
    groups: np.ndarray,
    order: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """By field. `groups` gives the group of each published column, and `order` that of the MLP's width."""
    scheme, (out, inputs), (width, size, gathers) = matrix.scheme, matrix.shard_shape, matrix.packing
    assert scheme
    columns, fields = positions(parts, order) if matrix.splits_inputs else np.arange(inputs), {}
    if gathers:
        fields["columns"] = _sorted_by_group(np.where(columns < 0, -1, groups[columns]), size)
        fields["columns"] = _padded(fields["columns"], width, inputs, matrix).astype(np.int32)
        columns = np.append(columns, -1)[fields["columns"]]
    columns = _padded(columns, width, -1, matrix)
    runs = np.where(columns < 0, -1, groups[columns]).reshape(-1, size)
    group_of_run = runs.max(1)
    if ((runs >= 0) & (runs != group_of_run[:, None])).any():
        raise _uneven(matrix)

    plain = "float8_e4m3fn" if scheme.fp8 else "int8"
    values = np.zeros((out, width * scheme.bits // 16), np.uint16) if scheme.packed else np.zeros((out, width), plain)
    scales, zeros = np.zeros((2, len(runs), out), np.float32)
    in_order = np.array_equal(columns, columns[0] + np.arange(width)) and columns[0] >= 0

    def convert(source: Codes, places: np.ndarray, rows: np.ndarray) -> None:
        codes = source.of_rows(rows)
        codes = codes[:, columns[0] : columns[0] + width] if in_order else codes.take(columns, axis=1)
        if scheme.packed:  # Padding has a scale of 0, or takes no input.
            values[places] = pack(codes, scheme.bits)
        else:
            codes = codes if scheme.fp8 else (codes ^ 128).view(np.int8)
            values[places] = codes if in_order else np.where(columns < 0, np.zeros((), plain), codes)

    rows = np.arange(out) if matrix.splits_inputs else positions(parts, order)
    owners = np.repeat([part.name for part in parts], [part.span.size for part in parts])
    for module, source in sources.items():
        places = rows if matrix.splits_inputs else np.flatnonzero((owners == module) & (rows >= 0))
        scales[:, places] = np.where(group_of_run < 0, 0, source.scales[rows[places]][:, group_of_run]).T
        if source.zeros is not None and not scheme.symmetric:
            zeros[:, places] = source.zeros[rows[places]][:, group_of_run].T
        jobs = np.array_split(places, len(places) * len(groups) // _CODES_A_JOB + 1) if len(places) else []
        for job in [_THREADS.submit(convert, source, each, rows[each]) for each in jobs]:
            job.result()
    return fields | {"values": values, "scales": scales, "zeros": zeros}


def _sorted_by_group(groups: np.ndarray, size: int) -> np.ndarray:
    """The places of each group in turn, padded to a multiple of `size` with the place past the end."""
    runs = (np.flatnonzero(groups == group) for group in range(groups.max() + 1))
    padded = [np.pad(run, (0, -len(run) % size), constant_values=len(groups)) for run in runs]
    return np.concatenate([np.zeros(0, int), *padded])


def _padded(values: np.ndarray, width: int, padding: int, matrix: ShardedLinear) -> np.ndarray:
    if len(values) > width:
        raise _uneven(matrix)
    return np.pad(values, (0, width - len(values)), constant_values=padding)


def _uneven(matrix: ShardedLinear) -> StartupError:
    problem = f"the index of {matrix.modules[0]} does not give each group the columns that its size implies"
    return StartupError(problem, "the quantisation settings that came with these weights")
