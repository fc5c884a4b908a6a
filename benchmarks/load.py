"""Times the loader on one checkpoint in both forms, safetensors and converted, and `convert` itself.

The checkpoint has the sizes of Llama-3.1-8B with fewer layers, and random weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from launch import print_header, print_row, ratios, spread
from safetensors.numpy import save_file

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.dummy import DummyTensors
from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.open import open_tensors
from jaxserve.checkpoint.parallel_load import place_all
from jaxserve.checkpoint.verified import VerifiedTensors
from jaxserve_kernels.native.library import thread_count
from jaxserve_sharding.mesh import make_mesh

CHECKPOINTS = Path(__file__).parents[1] / "tests" / "checkpoints"


def write_checkpoint(folder: Path, layers: int) -> None:
    config = json.loads((CHECKPOINTS / "llama-3.1-8b-shape" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    (folder / "tokenizer.json").write_bytes((CHECKPOINTS / "llama3-tiny" / "tokenizer.json").read_bytes())
    shapes = read_model_config(folder).checkpoint_shapes()
    source = DummyTensors(shapes, "bfloat16")
    tensors = {name: source.read(name, (slice(None),)) for name in shapes}
    save_file(tensors, folder / "model.safetensors")


def evict(folder: Path) -> None:
    """Drops the folder's files from the page cache. A virtual disk may have a cache of its own."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_load(folder: Path, devices: int) -> float:
    model = read_model_config(folder)
    mesh = make_mesh(jax.devices()[:devices])
    began = time.perf_counter()
    tensors = VerifiedTensors(open_tensors(folder).files, None)
    loader = WeightLoader(model, tensors, "bfloat16")
    weights = model.weights(model.single_stage(devices)).values()
    arrays = list(place_all(loader, weights, mesh))
    tensors.verify()
    seconds = time.perf_counter() - began
    del arrays  # Freeing them is not timed.
    return seconds


def time_copy(num_bytes: int, *, fresh: bool) -> float:
    """Returns the seconds that all cores need to copy this much, into memory that is new or that was used before."""
    source = np.ones(num_bytes, np.uint8)
    destination = np.empty_like(source) if fresh else np.ones_like(source)
    num_threads = thread_count()
    began = time.perf_counter()
    with ThreadPoolExecutor(num_threads) as threads:
        list(threads.map(np.copyto, np.array_split(destination, num_threads), np.array_split(source, num_threads)))
    return time.perf_counter() - began


def time_convert(original: Path, converted: Path) -> None:
    """Runs `jaxserve convert`, and prints its time and its peak memory."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "jaxserve", "convert", original, converted])
    _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    peak_gib = usage.ru_maxrss / 2**20
    print(f"convert took {seconds:.0f} s, and {peak_gib:.1f} GiB at its peak\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    parser.add_argument("--make", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.make:
        write_checkpoint(args.make, args.layers)
        return
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        original = Path(scratch, "original")
        converted = Path(scratch, "converted")
        original.mkdir()
        # Another process writes the checkpoint, because a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, __file__, f"--layers={args.layers}", f"--make={original}"], check=True)
        time_convert(original, converted)
        num_bytes = (original / "model.safetensors").stat().st_size
        copies = [time_copy(num_bytes, fresh=False) for _ in range(args.rounds)]
        print(f"a copy of {num_bytes / 2**30:.1f} GiB into memory in use takes {spread(copies, 2)} s\n")
        print_header("devices", "page cache", "safetensors, s", "converted, s", "a copy, s", "share of the copy's rate")
        for devices in (1, 8):
            for page_cache in ("cold", "warm"):
                seconds: dict[Path, list[float]] = {original: [], converted: []}
                copies = []
                for _ in range(args.rounds):
                    copies.append(time_copy(num_bytes, fresh=True))
                    for folder in (original, converted):
                        if page_cache == "cold":
                            evict(folder)
                        seconds[folder].append(time_load(folder, devices))
                times = [spread(each, 1) for each in (seconds[original], seconds[converted], copies)]
                print_row(devices, page_cache, *times, spread(ratios(copies, seconds[original]), 2))


if __name__ == "__main__":
    main()
