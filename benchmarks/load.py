"""Times the loader on one checkpoint in both forms, safetensors and converted, and `convert` itself.

The checkpoint has the sizes of Llama-3.1-8B with fewer layers, and random weights.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from launch import spread
from safetensors.numpy import save_file

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.dummy import DummyTensors
from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.open import open_tensors
from jaxserve_sharding.mesh import make_mesh

CHECKPOINTS = Path(__file__).parents[1] / "tests" / "checkpoints"


def make(folder: Path, layers: int) -> None:
    config = json.loads((CHECKPOINTS / "llama-3.1-8b-shape" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    (folder / "tokenizer.json").write_bytes((CHECKPOINTS / "llama3-tiny" / "tokenizer.json").read_bytes())
    shapes = read_model_config(folder).checkpoint_shapes()
    made_up = DummyTensors(shapes, "bfloat16")
    save_file({name: made_up.read(name, (slice(None),)) for name in shapes}, folder / "model.safetensors")


def evict(folder: Path) -> None:
    """From this machine's page cache. A virtual disk may have a cache of its own."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(folder: Path, devices: int) -> float:
    model, mesh, began = read_model_config(folder), make_mesh(jax.devices()[:devices]), time.perf_counter()
    loader = WeightLoader(model, open_tensors(folder), "bfloat16")
    for weight in model.weights(model.single_stage(devices)).values():
        loader.place(weight, mesh)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    parser.add_argument("--make", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.make:
        return make(args.make, args.layers)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        original, converted = Path(scratch, "original"), Path(scratch, "converted")
        original.mkdir()
        # In a process of its own, because a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, __file__, f"--layers={args.layers}", f"--make={original}"], check=True)
        began = time.perf_counter()
        convert = subprocess.Popen([sys.executable, "-m", "jaxserve", "convert", original, converted])
        usage: resource.struct_rusage = os.wait4(convert.pid, 0)[2]
        print(f"convert took {time.perf_counter() - began:.0f} s, and {usage.ru_maxrss / 2**20:.1f} GiB at its peak\n")
        print("| devices | page cache | safetensors, s | converted, s |\n| --- | --- | --- | --- |")
        for devices in (1, 8):
            for cold in (True, False):
                times: dict[Path, list[float]] = {original: [], converted: []}
                for folder in [original, converted] * args.rounds:
                    if cold:
                        evict(folder)
                    times[folder].append(load(folder, devices))
                figures = " | ".join(spread(each, 1) for each in times.values())
                print(f"| {devices} | {'cold' if cold else 'warm'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
