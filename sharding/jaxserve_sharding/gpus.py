"""The GPUs that a deployment can be planned for."""

from dataclasses import dataclass

from jaxserve_sharding.memory import GIB


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int  # Bytes that CUDA reports, which is a little less than the name says.
    capability: tuple[int, int]


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("v100-16gb", int(15.8 * GIB), (7, 0)),
        Gpu("v100-32gb", int(31.7 * GIB), (7, 0)),
        Gpu("a100-40gb", int(39.4 * GIB), (8, 0)),
        Gpu("a100-80gb", int(79.2 * GIB), (8, 0)),
        Gpu("h100", int(79.1 * GIB), (9, 0)),
        Gpu("h20", int(95.0 * GIB), (9, 0)),
        Gpu("h200", int(139.8 * GIB), (9, 0)),
    )
}
