"""The known signs of an engine's death, each with its cause and its fix."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class CrashSignature(NamedTuple):
    cause: str
    fix: str


HOST_MEMORY = CrashSignature(
    "the host ran out of memory", "raise the container's memory limit, or stop what else uses memory"
)
DEVICE_MEMORY = CrashSignature(
    "a GPU ran out of memory",
    "stop what else uses the GPU, or lower --gpu-memory-utilization or --max-num-batched-tokens",
)
OLD_DRIVER = CrashSignature(
    "the NVIDIA driver is too old for this CUDA",
    "driver 525 or later for the cuda12 extra, 580 for cuda13, or NVIDIA's forward-compatibility package",
)
NO_KERNEL_IMAGE = CrashSignature(
    "a CUDA library has no code for this GPU",
    "on a V100, install jaxserve with its v100 extra; else run jaxserve doctor",
)
HARDWARE = CrashSignature("a GPU has a hardware fault", "look for Xid lines in dmesg, and take the GPU out of service")
ILLEGAL_ACCESS = CrashSignature(
    "a GPU kernel made an illegal memory access",
    "--attention-backend xla; if it goes on, look for Xid lines in dmesg, which point to the GPU itself",
)
CUDA_GRAPH = CrashSignature("a CUDA graph could not be captured", "--enforce-eager, or a newer NVIDIA driver")
CUBLAS = CrashSignature(
    "cuBLAS failed in a matrix product", "pip install 'nvidia-cublas-cu12>=12.4.5.8', then jaxserve doctor"
)
SHARED_MEMORY = CrashSignature(
    "/dev/shm is full, or a mapped file was cut short", "a /dev/shm of 1 GiB or more (docker --shm-size 1g)"
)
COLLECTIVE = CrashSignature(
    "a collective between the devices failed",
    "--disable-custom-all-reduce, then NCCL_P2P_DISABLE=1; NCCL_DEBUG=WARN shows NCCL's own reason",
)
IMPORT = CrashSignature(
    "the engine could not import a package", "reinstall jaxserve into the Python that runs it, then run pip check"
)
INSTRUCTION = CrashSignature(
    "the CPU lacks an instruction", "delete the compile cache, which another kind of machine may have written"
)
OUTSIDE = CrashSignature(
    "something outside jaxserve ended it", "look for an out-of-memory kill in dmesg, or for who sent it"
)
STOPPED = CrashSignature("something outside jaxserve stopped it", "look for who sent it SIGSTOP")
HOST_LOST = CrashSignature("", "start that host's server again, or mend the network; the group then forms by itself")
PEER_LOST = CrashSignature(
    "the link to another host's engine broke", "read that host's log, and check the network between them"
)
HANG = CrashSignature("", "raise --step-timeout if steps are only slow; if not, run jaxserve doctor")
UNKNOWN = CrashSignature("", "read the engine's last lines above, and run jaxserve doctor with the same flags")

# The first to match wins. One fault makes later calls fail too, so causes stand before their usual effects.
_IN_OUTPUT = [
    (HARDWARE, r"ECC_UNCORRECTABLE|uncorrectable (ECC|NVLink)|NVLINK_UNCORRECTABLE|fallen off the bus"),
    (OLD_DRIVER, r"driver version is insufficient|INSUFFICIENT_DRIVER|UNSUPPORTED_PTX_VERSION|unsupported toolchain"),
    (NO_KERNEL_IMAGE, r"no kernel image|NO_BINARY_FOR_GPU|CUDNN_STATUS_(NOT_SUPPORTED_)?ARCH_MISMATCH"),
    (ILLEGAL_ACCESS, r"ILLEGAL_(ADDRESS|INSTRUCTION)|MISALIGNED_ADDRESS|illegal memory access|ERROR_LAUNCH_FAILED"),
    (HOST_MEMORY, r"\bMemoryError|ArrayMemoryError|std::bad_alloc|Cannot allocate memory"),
    (CUDA_GRAPH, r"STREAM_CAPTURE_|Failed to (?!launch|destroy).*(CUDA graph|stream capture)"),
    (CUDA_GRAPH, r"to (create|trace|finalize|instantiate) command buffer"),  # XLA's name for a graph.
    (DEVICE_MEMORY, r"RESOURCE_EXHAUSTED|OUT_OF_MEMORY|[Oo]ut of memory|STATUS_ALLOC_FAILED"),
    (SHARED_MEMORY, r"/dev/shm/nccl"),
    (CUBLAS, r"CUBLAS_STATUS_|cublas\w* (error|failed)"),
    (PEER_LOST, r"Gloo .* failed|ncclRemoteError|remote process exited|JAX distributed service detected"),
    (COLLECTIVE, r"NCCL (operation|error)|nccl\w+Error|Termination timeout for"),
    (IMPORT, r"^(ModuleNotFound|Import)Error|No module named"),
]
_BY_SIGNAL = {"SIGFPE": CUBLAS, "SIGBUS": SHARED_MEMORY, "SIGILL": INSTRUCTION}
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")


def read_signs(
    signal: str | None,
    lines: Sequence[str],
    *,
    gpu: bool,
    oom_kill: bool = False,
    lost_peer: bool = False,
    in_collective: bool = False,
    hung_in_step: bool = False,
) -> CrashSignature:
    """`oom_kill` says that the kernel has killed something for lack of memory since the engine began."""
    if signal in _FROM_OUTSIDE:
        return HOST_MEMORY if oom_kill and signal == "SIGKILL" else OUTSIDE
    text = "\n".join(lines)
    for sign, pattern in _IN_OUTPUT:
        if re.search(pattern, text, re.M) or (lost_peer and sign is PEER_LOST):
            return HOST_MEMORY if sign is DEVICE_MEMORY and not gpu else sign
    if signal in _BY_SIGNAL and (gpu or signal != "SIGFPE"):
        return _BY_SIGNAL[signal]
    if in_collective:
        return COLLECTIVE
    return HANG if hung_in_step else UNKNOWN
