"""Opens a folder's weights, whichever form they are in."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from jaxserve.architecture import Architecture
from jaxserve.checkpoint.converted import Converted, is_converted
from jaxserve.checkpoint.hub import Source
from jaxserve.checkpoint.quant_formats import index_name, is_stored_plain, stored_tensors
from jaxserve.checkpoint.tensors import DTYPES, Expected, Safetensors, check_headers, weight_files
from jaxserve.errors import StartupError
from jaxserve.models.weights import published_shapes

log = logging.getLogger("jaxserve")

Stored = Safetensors | Converted

# Older checkpoints store RoPE's frequencies, and tied ones often store the embedding twice. An index that changes no
# order is not read, and activations are scaled token by token, which needs no stored scale.
_OF_NO_USE = (
    "inv_freq",
    "lm_head.weight",
    "g_idx",
    "weight_shape",
    "input_scale",
    "input_zero_point",
)


def open_tensors(folder: Path) -> Stored:
    return Converted(folder) if is_converted(folder) else Safetensors(folder)


def expected_tensors(model: Architecture, tensors: Stored) -> dict[str, Expected]:
    expected, shapes = {name: Expected(shape) for name, shape in published_shapes(model).items()}, model.matrices()
    for module, scheme in model.schemes:
        del expected[f"{module}.weight"]
        expected |= stored_tensors(module, scheme, shapes[module], tensors.headers)
    return expected


def fetch_tensors(source: Source, model: Architecture) -> tuple[Stored, Architecture]:
    """Downloads them if need be, and checks them against the model. Returns that as the tensors show it to be."""
    source.fetch(weight_files(source.folder))
    tensors = open_tensors(source.folder)
    model = _settle(model, tensors, source.folder)
    expected = expected_tensors(model, tensors)
    check_headers(source.folder, tensors.headers, expected)
    unused = [name for name in tensors.headers if name not in expected and not name.endswith(_OF_NO_USE)]
    # Older GPTQ files have a bias of zeros for every matrix, and older symmetric ones their zero points.
    zeros = [
        name
        for name in unused
        if name.endswith((".bias", "weight_zero_point")) and tensors.headers[name].dtype in DTYPES
    ]
    others = [name for name in zeros if tensors.read(name, ()).any()]
    if others and model.quantization not in (None, "int8"):  # Its tool would apply them, where transformers does not.
        problem = f"{source.folder} has a {others[0]} that is not zero, but its config.json declares no such thing"
        raise StartupError(problem, "the config.json that came with these weights")
    if unused := [name for name in unused if name not in zeros or not model.schemes or name in others]:
        log.warning("config.json has no use for %d of the checkpoint's tensors, such as %s", len(unused), unused[0])
    return tensors, model


def _settle(model: Architecture, tensors: Stored, folder: Path) -> Architecture:
    """Settings do not always say which matrices were left alone, nor which have an order, and never which share one."""
    schemes, shapes = [], model.matrices()
    orders: dict[tuple[str, bytes], int] = {}
    for module in sorted(shapes.keys() - dict(model.schemes).keys()):
        if any(f"{module}.{name}" in tensors.headers for name in ("qweight", "weight_packed", "weight_scale")):
            problem = f"{module} in {folder} is quantised, but the checkpoint's settings do not say how"
            raise StartupError(problem, "the quantisation settings that came with these weights")
    for module, scheme in model.schemes:
        if scheme.layout != "float" and is_stored_plain(module, tensors.headers):
            continue
        if scheme.group and (name := index_name(module, scheme)) in tensors.headers:
            check_headers(folder, tensors.headers, {name: Expected((shapes[module][1],), ("I32", "I64"))})
            groups, usual = tensors.read(name, ()), np.arange(shapes[module][1]) // scheme.group
            groups = usual if (groups == -1).all() else groups  # How older compressed-tensors wrote no order.
            if not np.array_equal(np.sort(groups), usual):
                problem = f"{name} in {folder} does not give each group {scheme.group} columns"
                raise StartupError(problem, "the quantisation settings that came with these weights")
            block = module.rpartition(".")[0]
            number = orders.setdefault((block, groups.tobytes()), 1 + sum(each == block for each, _ in orders))
            scheme = replace(scheme, order=0 if np.array_equal(groups, usual) else number)
        schemes.append((module, scheme))
    return replace(model, schemes=tuple(schemes))
