"""No device, and not the host, holds more than its share and one tensor."""

import json
import multiprocessing
import re
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve.checkpoint import parallel_load
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.open import open_tensors
from jaxserve.models.weights import bytes_per_device
from jaxserve_sharding.mesh import make_mesh
from tests.support.checkpoints import CHECKPOINTS

FOLDER = CHECKPOINTS / "llama3-tiny"
MODEL = read_model_config(FOLDER)


@pytest.mark.parametrize("devices", [2, 8])
def test_each_device_holds_its_share_and_the_plan_knows_it_to_the_byte(devices):
    mesh, listed = make_mesh(jax.devices()[:devices]), MODEL.weights(MODEL.single_stage(devices))
    held = dict.fromkeys(mesh.devices.flat, 0)
    for weight in listed.values():
        for shard in WeightLoader(MODEL, open_tensors(FOLDER), "bfloat16").place(weight, mesh).addressable_shards:
            held[shard.device] += shard.data.nbytes
    assert set(held.values()) == {bytes_per_device(listed, "bfloat16")}
    on_disk = sum(path.stat().st_size for path in FOLDER.glob("*.safetensors"))
    assert max(held.values()) < 1.01 * on_disk / devices


def test_weights_are_placed_side_by_side_and_in_order_within_the_bound_on_memory(monkeypatch):
    weights = list(MODEL.weights(MODEL.single_stage(1)).values())
    bound = max(np.prod(weight.shape) for weight in weights)
    monkeypatch.setattr(parallel_load, "MAX_NUMBERS_IN_PROGRESS", bound)
    lock = threading.Lock()
    in_progress = {}
    snapshots = []

    class SlowLoader:
        num_threads = 8

        def place(self, weight, mesh):
            with lock:
                in_progress[id(weight)] = np.prod(weight.shape)
                snapshots.append(list(in_progress.values()))
            time.sleep(0.05)
            with lock:
                del in_progress[id(weight)]
            return weight

    assert list(parallel_load.place_all(SlowLoader(), weights, None)) == weights
    assert max(map(sum, snapshots)) <= bound and max(map(len, snapshots)) > 1


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_while_loading(folder, devices):
    """On a CPU the host holds every device's share, so all the rest must fit in one tensor."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    model = read_model_config(folder)
    mesh, listed = make_mesh(jax.devices()), model.weights(model.single_stage(devices))
    loader = WeightLoader(model, open_tensors(folder), "float16")
    loader.place(listed["final_norm"], mesh)
    before = resident("VmRSS")
    weights = list(parallel_load.place_all(loader, listed.values(), mesh))
    return resident("VmHWM") - before, sum(weight.nbytes for weight in weights)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("devices", [1, 4])
def test_the_hosts_memory_peaks_at_the_weights_and_one_tensor(tmp_path, devices):
    sizes = {"vocab_size": 32768, "hidden_size": 1024, "intermediate_size": 8192, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((FOLDER / "config.json").read_text()) | sizes))
    tensors = {
        name: np.ones(shape, np.float16) for name, shape in read_model_config(tmp_path).checkpoint_shapes().items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        peak, held = pool.apply(peak_while_loading, (tmp_path, devices))
    assert 0.9 * held < peak < held + max(tensor.nbytes for tensor in tensors.values())
