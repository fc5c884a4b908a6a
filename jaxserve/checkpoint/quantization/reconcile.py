"""Corrects a checkpoint's quantisation settings by what its tensors show.

The settings do not always say which modules were left plain, or which have act-order. They never say which modules
share one act-order index.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxserve.checkpoint.quantization.detect import format_of, has_quantized_tensors, with_quantization, with_schemes
from jaxserve.checkpoint.quantization.format import MATCHING_SETTINGS, expected_group_index
from jaxserve.checkpoint.tensors import FLOATS, CheckpointReader, TensorHeader, check_headers
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.tensor_names import for_expert


def reconcile_schemes(model: ModelConfig, tensors: CheckpointReader, folder: Path) -> ModelConfig:
    """Returns the model with the schemes that its tensors really have."""
    model = with_quantization(model, folder, model.weight_format.quantization, tensors.headers)
    shapes = model.linear_shapes()
    expert_modules = model.expert_modules()
    for members in expert_modules.values():
        _check_experts_are_alike(members, tensors.headers, folder)
    for module in sorted(shapes.keys() - model.weight_format.schemes.keys()):
        if has_quantized_tensors(for_expert(module, 0), tensors.headers):
            problem = f"{module} in {folder} is quantised, but the checkpoint's settings do not say how"
            raise StartupError(problem, MATCHING_SETTINGS)

    schemes = {}
    # The distinct indices are numbered from 1 within each parent module, so that equal layers get equal schemes.
    index_ids_by_parent: dict[str, dict[bytes, int]] = defaultdict(dict)
    for module, scheme in model.weight_format.schemes.items():
        members = expert_modules.get(module, [module])
        if scheme.layout != "float" and _is_stored_plain(members[0], tensors.headers):
            continue
        index_names = [f"{member}.{format_of(model, scheme).group_index}" for member in members]
        if scheme.group_size and index_names[0] in tensors.headers:
            _, in_features = shapes[module]
            groups = np.stack(
                [_read_group_index(tensors, name, in_features, scheme.group_size, folder) for name in index_names]
            )
            index_ids = index_ids_by_parent[module.rpartition(".")[0]]
            index_id = index_ids.setdefault(hashlib.sha256(groups.tobytes()).digest(), 1 + len(index_ids))
            is_in_order = np.array_equal(groups, np.sort(groups))
            scheme = replace(scheme, act_order_id=0 if is_in_order else index_id)
        schemes[module] = scheme
    return with_schemes(model, model.weight_format.quantization, schemes)


def _check_experts_are_alike(modules: Sequence[str], headers: Mapping[str, TensorHeader], folder: Path) -> None:
    """A device holds the same module of all experts in one array."""
    plain = [module for module in modules if _is_stored_plain(module, headers)]
    quantised = [module for module in modules if has_quantized_tensors(module, headers)]
    if plain and quantised:
        problem = f"{quantised[0]} in {folder} is quantised and {plain[0]} is not, which is not supported"
        raise StartupError(problem, "a checkpoint in which all experts of a layer are quantised alike")


def _is_stored_plain(module: str, headers: Mapping[str, TensorHeader]) -> bool:
    weight = headers.get(f"{module}.weight")
    return bool(weight and weight.dtype in FLOATS and f"{module}.weight_scale" not in headers)


def _read_group_index(
    tensors: CheckpointReader, name: str, in_features: int, group_size: int, folder: Path
) -> np.ndarray:
    """Returns the group of each column, and checks that the groups have the right size."""
    check_headers(folder, tensors.headers, {name: expected_group_index(in_features)})
    groups = tensors.read(name, ())
    groups_in_order = np.arange(in_features) // group_size
    if (groups == -1).all():  # Older versions of compressed-tensors wrote this for a module without act-order.
        return groups_in_order
    if not np.array_equal(np.sort(groups), groups_in_order):
        raise StartupError(f"{name} in {folder} does not give each group {group_size} columns", MATCHING_SETTINGS)
    return groups
