"""The GPUs that a deployment can be planned and compiled for, and the kernels' sizes on each."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxserve_sharding.memory import GIB

GPUS_A_HOST = 8  # What a plan assumes where --nnodes does not say.


class Tiles(NamedTuple):
    """Chosen by arithmetic. `scripts/check-gpu --stage sweep` tries others on a real GPU, and prints the best."""

    decode_block: int
    decode_stages: int
    decode_items_per_core: int  # Twice the thread blocks that fit on an SM, so that short ones even out the end.
    prefill_block: int
    prefill_stages: int


HOPPER = Tiles(decode_block=64, decode_stages=2, decode_items_per_core=6, prefill_block=128, prefill_stages=2)
AMPERE = Tiles(decode_block=64, decode_stages=2, decode_items_per_core=4, prefill_block=64, prefill_stages=2)


@dataclass(frozen=True)
class Gpu:
    name: str
    kind: str  # As the driver names it.
    memory: int  # Bytes that CUDA reports, which is a little less than the name says.
    bandwidth: int  # GB/s.
    teraflops: int  # In 16 bits, dense.
    capability: tuple[int, int]
    cores: int
    shared_memory: int  # Bytes that one thread block may have.
    tiles: Tiles  # Of no use before Ampere.

    def share(self, utilization: float) -> int:
        return int(self.memory * utilization)


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("v100-16gb", "Tesla V100-SXM2-16GB", int(15.8 * GIB), 900, 125, (7, 0), 80, 98_304, AMPERE),
        Gpu("v100-32gb", "Tesla V100-SXM2-32GB", int(31.7 * GIB), 900, 125, (7, 0), 80, 98_304, AMPERE),
        Gpu("a100-40gb", "NVIDIA A100-SXM4-40GB", int(39.4 * GIB), 1555, 312, (8, 0), 108, 166_912, AMPERE),
        Gpu("a100-80gb", "NVIDIA A100-SXM4-80GB", int(79.2 * GIB), 2039, 312, (8, 0), 108, 166_912, AMPERE),
        Gpu("h100", "NVIDIA H100 80GB HBM3", int(79.1 * GIB), 3352, 989, (9, 0), 132, 232_448, HOPPER),
        Gpu("h20", "NVIDIA H20", int(95.0 * GIB), 4000, 148, (9, 0), 78, 232_448, HOPPER),
        Gpu("h200", "NVIDIA H200", int(139.8 * GIB), 4800, 989, (9, 0), 132, 232_448, HOPPER),
    )
}


def find(kind: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if gpu.kind == kind), None)


def tiles_for(kind: str, major: int) -> Tiles:
    """A GPU that the table lacks takes those of its generation."""
    gpu = find(kind)
    return gpu.tiles if gpu else HOPPER if major == 9 else AMPERE


def cuda_of_driver(driver: int) -> tuple[int, int] | None:
    """The newest CUDA that a driver supports, if that is 12 or later."""
    minors = sum(driver >= first for first in (525, 530, 535, 545, 550, 555, 560, 565, 570, 575))
    return (13, 0) if driver >= 580 else (12, minors - 1) if minors else None
