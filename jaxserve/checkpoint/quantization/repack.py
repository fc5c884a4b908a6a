"""Turns a checkpoint's quantised modules into one device's shard of a matrix, in the form that the kernels take."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxserve.checkpoint.quantization.format import MATCHING_SETTINGS, QuantizedModule
from jaxserve.errors import StartupError
from jaxserve.models.linear import ShardedLinear, ShardPart
from jaxserve_kernels.quantised.weight_layout import pack

PADDING = -1  # Stands for a row, column or group of a shard that comes from nowhere in the checkpoint.

_CODES_PER_JOB = 2**20  # So few stay in a core's cache from one pass over them to the next.
_THREADS = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))


def source_indices(parts: Sequence[ShardPart], feature_order: np.ndarray | None) -> np.ndarray:
    """Returns, for each place along a shard's split axis, the checkpoint's row or column that it holds, or PADDING."""
    pieces = []
    for _, span, offset in parts:
        if feature_order is None:
            indices = np.arange(span.start, span.stop)
        else:
            indices = feature_order[span.start : span.stop]
        pieces.append(np.pad(offset + indices, (0, span.size - len(indices)), constant_values=PADDING))
    return np.concatenate(pieces)


def comes_from(module: str, parts: Sequence[ShardPart]) -> np.ndarray:
    """Returns, for each place along a shard's split axis, whether it belongs to a part of this module."""
    return np.repeat([part.name == module for part in parts], [part.span.size for part in parts])


def repack(
    linear: ShardedLinear,
    parts: Sequence[ShardPart],
    modules: Mapping[str, QuantizedModule],
    column_groups: np.ndarray,
    feature_order: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """Returns the arrays of the shard that consists of `parts`, by their `WeightSpec.field`.

    `column_groups` gives the quantisation group of each column in the checkpoint. `feature_order` is the order of the
    split axis, if that is not the checkpoint's.
    """
    scheme = linear.scheme
    assert scheme
    num_rows, num_inputs = linear.shard_shape
    num_columns, group_size, gathers = linear.packing
    fields: dict[str, np.ndarray] = {}

    # These give the checkpoint's row and column for each row and column of the shard.
    if linear.splits_inputs:
        rows = np.arange(num_rows)
        columns = source_indices(parts, feature_order)
    else:
        rows = source_indices(parts, feature_order)
        columns = np.arange(num_inputs)
    if gathers:
        gather_index = _sort_by_group(_groups_of(columns, column_groups), group_size)
        fields["columns"] = _pad_columns(gather_index, num_inputs, linear).astype(np.int32)
        columns = np.append(columns, PADDING)[fields["columns"]]
    columns = _pad_columns(columns, PADDING, linear)
    groups = _source_groups(columns, column_groups, linear)

    if scheme.packed:
        values = np.zeros((num_rows, num_columns * scheme.bits // 16), np.uint16)
    else:
        values = np.zeros((num_rows, num_columns), "float8_e4m3fn" if scheme.floating else "int8")
    scales = np.zeros((len(groups), num_rows), np.float32)
    zeros = np.zeros((len(groups), num_rows), np.float32)
    first_column = columns[0]
    num_real = int(np.count_nonzero(columns != PADDING))
    is_contiguous = np.array_equal(columns[:num_real], first_column + np.arange(num_real))

    def fill_values(module: QuantizedModule, shard_rows: np.ndarray) -> None:
        codes = module.read_rows(rows[shard_rows])
        if is_contiguous:  # Any padding is at the end.
            codes = codes[:, first_column : first_column + num_real]
            if num_real < num_columns:
                codes = np.pad(codes, ((0, 0), (0, num_columns - num_real)))
        else:
            codes = codes.take(columns, axis=1)
        if scheme.packed:  # A padding column may hold any code: its scale is 0, or its input is.
            values[shard_rows] = pack(codes.view(np.uint8), scheme.bits)
            return
        if not scheme.floating:
            codes = (codes ^ 128).view(np.int8)  # This subtracts the middle code.
        if num_real < num_columns:
            codes = np.where(columns == PADDING, np.zeros((), values.dtype), codes)
        values[shard_rows] = codes

    for name, module in modules.items():
        shard_rows = rows if linear.splits_inputs else np.flatnonzero(comes_from(name, parts) & (rows != PADDING))
        if not len(shard_rows):
            continue
        module_rows = rows[shard_rows]
        scales[:, shard_rows] = np.where(groups == PADDING, 0, module.scales[module_rows][:, groups]).T
        if module.zeros is not None and not scheme.symmetric:
            zeros[:, shard_rows] = module.zeros[module_rows][:, groups].T
        num_jobs = len(shard_rows) * len(column_groups) // _CODES_PER_JOB + 1
        jobs = [_THREADS.submit(fill_values, module, job_rows) for job_rows in np.array_split(shard_rows, num_jobs)]
        for job in jobs:
            job.result()
    if not scheme.symmetric:
        fields["zeros"] = zeros
    return fields | {"values": values, "scales": scales}


def _groups_of(columns: np.ndarray, column_groups: np.ndarray) -> np.ndarray:
    return np.where(columns == PADDING, PADDING, column_groups[columns])


def _source_groups(columns: np.ndarray, column_groups: np.ndarray, linear: ShardedLinear) -> np.ndarray:
    """Returns the checkpoint's group for each of the shard's groups, none of which may mix two."""
    candidates = _groups_of(columns, column_groups).reshape(-1, linear.packing.group_size)
    groups: np.ndarray = candidates.max(1)
    if ((candidates != PADDING) & (candidates != groups[:, None])).any():
        raise _uneven_groups_error(linear)
    return groups


def _sort_by_group(groups: np.ndarray, group_size: int) -> np.ndarray:
    """Lists the places of each group in turn. Each list is padded to a multiple of `group_size` with `len(groups)`."""
    pieces = [np.zeros(0, int)]
    for group in range(groups.max() + 1):
        places = np.flatnonzero(groups == group)
        pieces.append(np.pad(places, (0, -len(places) % group_size), constant_values=len(groups)))
    return np.concatenate(pieces)


def _pad_columns(indices: np.ndarray, padding: int, linear: ShardedLinear) -> np.ndarray:
    num_missing = linear.packing.columns - len(indices)
    if num_missing < 0:
        raise _uneven_groups_error(linear)
    return np.pad(indices, (0, num_missing), constant_values=padding)


def _uneven_groups_error(linear: ShardedLinear) -> StartupError:
    problem = f"the index of {linear.modules[0]} does not give each group the columns that its size implies"
    return StartupError(problem, MATCHING_SETTINGS)
