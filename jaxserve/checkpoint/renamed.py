"""Shows a checkpoint's tensors under the names of a model's spec, whichever layout they were saved in.

A layout may put the text model in a wrapper, or give modules other names. It may also hold all experts of a layer in
one tensor, and then each expert's part of it appears as a tensor of its own.
"""

import re
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from jaxserve.checkpoint.tensors import CheckpointReader, TensorHeader, TensorSource
from jaxserve.models.experts import ExpertsSpec
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.tensor_names import (
    ALL_EXPERTS,
    StoredTensor,
    expert_number,
    for_all_experts,
    for_expert,
    stored_name,
)

_STACKED_NAME = re.compile(r"(?P<prefix>.+\.experts)\.(?P<matrix>gate_up_proj|down_proj)(?:[._](?P<suffix>\w+))?")
_LAYER_NUMBER = re.compile(r"\.\d+\.")


def with_stored_tensors(model: ModelConfig, headers: Mapping[str, TensorHeader]) -> ModelConfig:
    """Returns the model with the place of every tensor that is not stored under its own name."""
    spec = model.spec
    experts_by_prefix = {}
    for experts in spec.expert_layers():
        prefix, _, _ = experts.expert.down.modules[0].name.partition(f".{ALL_EXPERTS}.")
        experts_by_prefix[prefix] = experts

    stored: dict[str, StoredTensor] = {}
    for name in dict.fromkeys(map(for_all_experts, headers)):
        # Despite its name, fp8's `weight_scale_inv` multiplies the codes, as any other scale does.
        own_name = re.sub("_scale_inv$", "_scale", spec.own_name(name))
        match = _STACKED_NAME.fullmatch(own_name)
        if match and match["prefix"] in experts_by_prefix and headers[name].shape:
            experts = experts_by_prefix[match["prefix"]]
            stored |= _parts_of_stack(name, headers[name].shape, match["matrix"], match["suffix"], experts)
        elif own_name != name:
            stored[own_name] = StoredTensor(name)
    return replace(model, stored_tensors=stored)


def _parts_of_stack(
    name: str, shape: tuple[int, ...], matrix: str, suffix: str | None, experts: ExpertsSpec
) -> dict[str, StoredTensor]:
    """`down_proj` has an expert's `weight`, `down_proj_bias` its `bias`, and `down_proj_scale` its `weight_scale`."""
    field = suffix or "weight"
    if field != "bias" and not field.startswith("weight"):
        field = f"weight_{field}"
    is_transposed = experts.is_stored_interleaved and field == "weight" and len(shape) == 3
    whole = StoredTensor(name, is_stacked=True, is_transposed=is_transposed)
    if matrix == "down_proj":
        return {f"{experts.expert.down.modules[0].name}.{field}": whole}

    gate, up = (f"{rows.name}.{field}" for rows in experts.expert.gate_up.modules)
    num_rows = (*_shape_of_part(whole, shape), 1)[0]
    if num_rows == 1:  # One scale serves both.
        return {gate: whole, up: whole}
    if experts.is_stored_interleaved:
        return {gate: replace(whole, rows=(0, num_rows, 2)), up: replace(whole, rows=(1, num_rows, 2))}
    half = num_rows // 2
    return {gate: replace(whole, rows=(0, half, 1)), up: replace(whole, rows=(half, num_rows, 1))}


def _shape_of_part(stored: StoredTensor, stack_shape: tuple[int, ...]) -> tuple[int, ...]:
    shape = stack_shape[:0:-1] if stored.is_transposed else stack_shape[1:]
    if stored.rows:
        return len(range(*stored.rows)), *shape[1:]
    return shape


class RenamedTensors:
    """Reads tensors by the spec's names."""

    def __init__(self, tensors: TensorSource, model: ModelConfig) -> None:
        self._tensors = tensors
        self._stored = model.stored_tensors

    def stored_name(self, name: str) -> str:
        return stored_name(self._stored, name)

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        stored = self._stored.get(for_all_experts(name))
        if not stored or not stored.is_stacked:
            return self._tensors.read(self.stored_name(name), index, out)

        expert = expert_number(name) or 0
        if stored.rows:
            rows = range(*stored.rows)[index[0] if index else slice(None)]
            index = (slice(rows.start, min(rows.stop, stored.rows[1]), rows.step), *index[1:])
        if stored.is_transposed:
            rows_slice, columns_slice, *_ = (*index, slice(None), slice(None))
            index = (columns_slice, rows_slice)
        part: np.ndarray = self._tensors.read(stored.name, (slice(expert, expert + 1), *index))[0]
        return part.T if stored.is_transposed else part


class RenamedCheckpoint(RenamedTensors):
    """Also has the headers by the spec's names. It leaves out the tensors that the spec ignores."""

    def __init__(self, checkpoint: CheckpointReader, model: ModelConfig) -> None:
        super().__init__(checkpoint, model)
        self._checkpoint = checkpoint
        self.files = checkpoint.files
        self.headers: dict[str, TensorHeader] = {}

        own_names: dict[str, list[str]] = {}
        for own_name, stored in model.stored_tensors.items():
            own_names.setdefault(stored.name, []).append(own_name)
        for name, header in checkpoint.headers.items():
            if model.spec.ignores(name):
                continue
            for own_name in own_names.get(for_all_experts(name), [name]):
                part = self._stored.get(own_name)
                if part and part.is_stacked:
                    part_header = header._replace(shape=_shape_of_part(part, header.shape))
                    self.headers |= {for_expert(own_name, expert): part_header for expert in range(header.shape[0])}
                else:
                    self.headers[for_expert(own_name, expert_number(name) or 0)] = header

    def digest(self, name: str) -> str:
        return self._checkpoint.digest(self.stored_name(name))

    def display_name(self, name: str) -> str:
        """Returns the name by which a user knows a tensor. For a missing one, that goes by the other layers' names."""
        layer = _LAYER_NUMBER.search(for_all_experts(name))
        if for_all_experts(name) in self._stored or not layer:
            return self.stored_name(name)
        for own_name, stored in self._stored.items():
            if _LAYER_NUMBER.sub(layer[0], own_name, count=1) == for_all_experts(name):
                return for_expert(_LAYER_NUMBER.sub(layer[0], stored.name, count=1), expert_number(name) or 0)
        return name
