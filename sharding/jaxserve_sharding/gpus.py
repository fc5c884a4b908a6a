"""Lists the GPUs that a deployment can be planned and compiled for, with the kernels' settings on each."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxserve_sharding.byte_sizes import GIB

GPUS_PER_HOST = 8  # What a plan assumes where --nnodes does not say.

_FIRST_CUDA_12_DRIVERS = (525, 530, 535, 545, 550, 555, 560, 565, 570, 575)  # For CUDA 12.0, 12.1 and so on.
_FIRST_CUDA_13_DRIVER = 580


class GpuTuning(NamedTuple):
    """The choices that only hardware can settle. They were made by arithmetic, and `scripts/check-gpu` tries others.

    For the Pallas attention kernels, a block counts context tokens, and stages count blocks in flight.
    """

    decode_block: int = 64
    decode_stages: int = 2
    decode_items_per_core: int = 6  # Twice the thread blocks that fit on an SM, so that short ones even out the end.
    prefill_block: int = 128
    prefill_stages: int = 2
    prefill_items_per_core: int = 4  # With fewer tiles than this for each SM, cached prefixes are split.
    # Whether XLA may choose Triton's matmuls. Without them cuBLASLt does all, and adds the residual as it does so.
    triton_matmuls: bool = False


HOPPER = GpuTuning()
AMPERE = GpuTuning(decode_items_per_core=4, prefill_block=64)


@dataclass(frozen=True)
class Gpu:
    name: str
    kind: str  # As the driver names it.
    memory: int  # Bytes that CUDA reports, which is a little less than the name says.
    bandwidth: int  # GB/s.
    teraflops: int  # For dense 16-bit matmuls.
    capability: tuple[int, int]
    cores: int  # The number of SMs.
    shared_memory: int  # Bytes that one thread block may have.
    l2_cache: int  # MiB.
    nvlinks: int  # With none, GPUs reach each other over PCIe.
    tuning: GpuTuning  # A GPU before Ampere has neither Pallas nor Triton.

    def share(self, utilization: float) -> int:
        """Returns the bytes of memory that this --gpu-memory-utilization allows."""
        return int(self.memory * utilization)


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("v100-16gb", "Tesla V100-SXM2-16GB", int(15.8 * GIB), 900, 125, (7, 0), 80, 98_304, 6, 6, AMPERE),
        Gpu("v100-32gb", "Tesla V100-SXM2-32GB", int(31.7 * GIB), 900, 125, (7, 0), 80, 98_304, 6, 6, AMPERE),
        Gpu("a100-40gb", "NVIDIA A100-SXM4-40GB", int(39.4 * GIB), 1555, 312, (8, 0), 108, 166_912, 40, 12, AMPERE),
        Gpu("a100-80gb", "NVIDIA A100-SXM4-80GB", int(79.2 * GIB), 2039, 312, (8, 0), 108, 166_912, 40, 12, AMPERE),
        Gpu("a10g", "NVIDIA A10G", int(22.0 * GIB), 600, 70, (8, 6), 80, 101_376, 6, 0, AMPERE),
        Gpu("l4", "NVIDIA L4", int(22.0 * GIB), 300, 121, (8, 9), 58, 101_376, 48, 0, AMPERE),
        Gpu("l40s", "NVIDIA L40S", int(44.5 * GIB), 864, 362, (8, 9), 142, 101_376, 96, 0, AMPERE),
        Gpu("rtx4090", "NVIDIA GeForce RTX 4090", int(23.6 * GIB), 1008, 165, (8, 9), 128, 101_376, 72, 0, AMPERE),
        Gpu("h100", "NVIDIA H100 80GB HBM3", int(79.1 * GIB), 3352, 989, (9, 0), 132, 232_448, 50, 18, HOPPER),
        Gpu("h100-pcie", "NVIDIA H100 PCIe", int(79.1 * GIB), 2039, 756, (9, 0), 114, 232_448, 50, 0, HOPPER),
        Gpu("h20", "NVIDIA H20", int(95.0 * GIB), 4000, 148, (9, 0), 78, 232_448, 50, 18, HOPPER),
        Gpu("h200", "NVIDIA H200", int(139.8 * GIB), 4800, 989, (9, 0), 132, 232_448, 50, 18, HOPPER),
    )
}


def find(kind: str) -> Gpu | None:
    """Looks up a GPU by the name that its driver gives."""
    return next((gpu for gpu in GPUS.values() if gpu.kind == kind), None)


def tuning_for(kind: str, major: int) -> GpuTuning:
    """Returns a GPU's tuning. One that the table lacks gets that of its generation."""
    gpu = find(kind)
    if gpu:
        return gpu.tuning
    return HOPPER if major == 9 else AMPERE


def cuda_of_driver(driver: int) -> tuple[int, int] | None:
    """Returns the newest CUDA version that a driver supports, or None if that is older than 12."""
    if driver >= _FIRST_CUDA_13_DRIVER:
        return 13, 0
    num_supported = sum(driver >= first_driver for first_driver in _FIRST_CUDA_12_DRIVERS)
    if not num_supported:
        return None
    return 12, num_supported - 1
