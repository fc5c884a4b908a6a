"""Checkpoints that store Q, K and V, or gate and up, in one module, against those that store them apart."""

import jax
import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.lora.shard import place_factor
from jaxserve.checkpoint.open import open_checked_tensors
from jaxserve.ipc.messages import LoraAdapter, LoraFactor, LoraUpdate
from jaxserve.models.attention import AttentionSpec
from jaxserve.models.linear import ModuleRows
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weight_format import WeightFormat
from jaxserve_sharding.mesh import make_mesh
from tests.support.checkpoints import CHECKPOINTS, copy

OUTPUT_AXES = {"weight": 0, "bias": 0, "qweight": 1, "qzeros": 1, "scales": 1}


def fuse_linear(linear, tensors):
    name, modules, first_row = f"{linear.modules[0].name}_fused", [], 0
    for rows in linear.modules:
        modules.append(ModuleRows(name, rows.num_rows, first_row))
        first_row += rows.num_rows
    for field in (*OUTPUT_AXES, "g_idx"):
        if f"{linear.modules[0].name}.{field}" in tensors:
            parts = [tensors.pop(f"{rows.name}.{field}") for rows in linear.modules]
            tensors[f"{name}.{field}"] = parts[0] if field == "g_idx" else np.concatenate(parts, OUTPUT_AXES[field])
    return replace(linear, modules=tuple(modules))


def write_fused(name, tmp_path):
    """Returns the folder of a fused copy of the checkpoint, and its model."""
    folder = copy(name, tmp_path)
    model, tensors = read_model_config(folder), load_file(folder / "model.safetensors")

    def fuse_block(block):
        field = "qkv" if isinstance(block.body, AttentionSpec) else "gate_up"
        return replace(block, body=replace(block.body, **{field: fuse_linear(getattr(block.body, field), tensors)}))

    spec = replace(model.spec, layers=tuple(tuple(map(fuse_block, layer)) for layer in model.spec.layers))
    save_file(tensors, folder / "model.safetensors")
    schemes = model.weight_format.schemes
    modules = ModelConfig(spec).linear_shapes()
    schemes = {name: schemes[name.removesuffix("_fused")] for name in modules if name.removesuffix("_fused") in schemes}
    return folder, ModelConfig(spec, replace(model.weight_format, schemes=schemes))


def load(folder, model, devices):
    tensors, model = open_checked_tensors(folder, model)
    loader, mesh = WeightLoader(model, tensors, "float32"), make_mesh(jax.devices()[:devices])
    return {
        name: np.asarray(loader.place(weight, mesh))
        for name, weight in model.weights(model.single_stage(devices)).items()
    }


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("name", ["mistral-tiny", "mistral-tiny-gptq"])
def test_fused_modules_give_the_same_arrays_as_separate_ones(tmp_path, name, devices):
    expected = load(CHECKPOINTS / name, read_model_config(CHECKPOINTS / name), devices)
    actual = load(*write_fused(name, tmp_path), devices)
    assert actual.keys() == expected.keys()
    assert [key for key in expected if not np.array_equal(actual[key], expected[key])] == []


@pytest.mark.parametrize("block", ["layers.0.0.qkv", "layers.0.1.gate_up"])
def test_a_lora_adapter_on_a_fused_module_is_sharded_as_its_weight_is(tmp_path, block):
    folder, model = write_fused("mistral-tiny", tmp_path)
    tensors, _ = open_checked_tensors(folder, model)
    weights = ModelConfig(model.spec, WeightFormat(lora_slots=1, max_lora_rank=2)).weights(model.single_stage(3))
    [module] = weights[f"{block}.weight"].linear.modules
    # B is the weight's first two columns, so it must come out as those columns of the sharded weight.
    b = tensors.read(f"{module}.weight", ()).astype(np.float32)[:, :2].T
    factor = LoraFactor("float32", 2, b.tobytes())
    adapter, mesh = LoraAdapter("", {module: LoraUpdate(factor, factor, 1.0)}), make_mesh(jax.devices()[:3])
    placed = place_factor(adapter, weights[f"{block}.lora_b"], 2, None, mesh, "float32")
    weight = WeightLoader(model, tensors, "float32").place(weights[f"{block}.weight"], mesh)
    np.testing.assert_array_equal(placed, np.asarray(weight)[:, :2])
