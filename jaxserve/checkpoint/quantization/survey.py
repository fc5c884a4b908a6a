"""Corrects a checkpoint's quantisation settings by what its tensors show."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxserve.checkpoint.orbax.reader import Converted
from jaxserve.checkpoint.quantization.detect import with_schemes
from jaxserve.checkpoint.quantization.formats import expected_index, index_name, is_stored_plain
from jaxserve.checkpoint.tensors import Safetensors, check_headers
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig


def settle_schemes(model: ModelConfig, tensors: Safetensors | Converted, folder: Path) -> ModelConfig:
    """Settings do not always say which matrices were left alone, nor which have an order, and never which share one."""
    schemes, shapes = {}, model.linear_shapes()
    orders: dict[tuple[str, bytes], int] = {}
    for module in sorted(shapes.keys() - model.weight_format.schemes.keys()):
        if any(f"{module}.{name}" in tensors.headers for name in ("qweight", "weight_packed", "weight_scale")):
            problem = f"{module} in {folder} is quantised, but the checkpoint's settings do not say how"
            raise StartupError(problem, "the quantisation settings that came with these weights")
    for module, scheme in model.weight_format.schemes.items():
        if scheme.layout != "float" and is_stored_plain(module, tensors.headers):
            continue
        if scheme.group_size and (name := index_name(module, scheme)) in tensors.headers:
            check_headers(folder, tensors.headers, {name: expected_index(shapes[module][1])})
            groups, usual = tensors.read(name, ()), np.arange(shapes[module][1]) // scheme.group_size
            groups = usual if (groups == -1).all() else groups  # How older compressed-tensors wrote no order.
            if not np.array_equal(np.sort(groups), usual):
                problem = f"{name} in {folder} does not give each group {scheme.group_size} columns"
                raise StartupError(problem, "the quantisation settings that came with these weights")
            block = module.rpartition(".")[0]
            number = orders.setdefault((block, groups.tobytes()), 1 + sum(each == block for each, _ in orders))
            scheme = replace(scheme, act_order_id=0 if np.array_equal(groups, usual) else number)
        schemes[module] = scheme
    return with_schemes(model, model.weight_format.quantization, schemes)
