"""The known signatures of an engine crash, each with its cause and its fix."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class CrashSignature(NamedTuple):
    """One kind of crash, in the words that a user is shown."""

    cause: str  # It is empty where the way in which the engine ended is all that is known.
    fix: str


HOST_MEMORY = CrashSignature(
    cause="the host ran out of memory",
    fix="raise the container's memory limit, or stop what else uses memory",
)
DEVICE_MEMORY = CrashSignature(
    cause="a GPU ran out of memory",
    fix="stop what else uses the GPU, or lower --gpu-memory-utilization or --max-num-batched-tokens",
)
OLD_DRIVER = CrashSignature(
    cause="the NVIDIA driver is too old for this CUDA",
    fix="driver 525 or later for the cuda12 extra, 580 for cuda13, or NVIDIA's forward-compatibility package",
)
NO_KERNEL_IMAGE = CrashSignature(
    cause="a CUDA library has no code for this GPU",
    fix="on a V100, install jaxserve with its v100 extra; else run jaxserve doctor",
)
HARDWARE = CrashSignature(
    cause="a GPU has a hardware fault",
    fix="look for Xid lines in dmesg, and take the GPU out of service",
)
ILLEGAL_ACCESS = CrashSignature(
    cause="a GPU kernel made an illegal memory access",
    fix="--attention-backend xla; if it goes on, look for Xid lines in dmesg, which point to the GPU itself",
)
CUDA_GRAPH = CrashSignature(
    cause="a CUDA graph could not be captured",
    fix="--enforce-eager, or a newer NVIDIA driver",
)
CUBLAS = CrashSignature(
    cause="cuBLAS failed in a matmul",
    fix="pip install 'nvidia-cublas-cu12>=12.4.5.8', then jaxserve doctor",
)
SHARED_MEMORY = CrashSignature(
    cause="/dev/shm is full, or a mapped file was cut short",
    fix="a /dev/shm of 1 GiB or more (docker --shm-size 1g)",
)
COLLECTIVE = CrashSignature(
    cause="a collective between the devices failed",
    fix="--disable-custom-all-reduce, then NCCL_P2P_DISABLE=1; NCCL_DEBUG=WARN shows NCCL's own reason",
)
IMPORT = CrashSignature(
    cause="the engine could not import a package",
    fix="reinstall jaxserve into the Python that runs it, then run pip check",
)
ILLEGAL_INSTRUCTION = CrashSignature(
    cause="the CPU lacks an instruction",
    fix="delete the compile cache, which another kind of machine may have written",
)
KILLED = CrashSignature(
    cause="something outside jaxserve ended it",
    fix="look for an out-of-memory kill in dmesg, or for who sent it",
)
STOPPED = CrashSignature(
    cause="something outside jaxserve stopped it",
    fix="look for who sent it SIGSTOP",
)
HOST_LOST = CrashSignature(
    cause="",
    fix="start that host's server again, or repair the network; the group then forms by itself",
)
PEER_LOST = CrashSignature(
    cause="the link to another host's engine broke",
    fix="read that host's log, and check the network between them",
)
HANG = CrashSignature(
    cause="",
    fix="raise --step-timeout if steps are only slow; if not, run jaxserve doctor",
)
UNKNOWN = CrashSignature(
    cause="",
    fix="read the engine's last lines above, and run jaxserve doctor with the same flags",
)

# What CUDA, NCCL, XLA and Python print. The first match wins. One fault makes later calls fail
# too, so causes come before their usual effects.
_OUTPUT_PATTERNS = [
    (HARDWARE, r"ECC_UNCORRECTABLE|uncorrectable (ECC|NVLink)|NVLINK_UNCORRECTABLE|fallen off the bus"),
    (OLD_DRIVER, r"driver version is insufficient|INSUFFICIENT_DRIVER|UNSUPPORTED_PTX_VERSION|unsupported toolchain"),
    (NO_KERNEL_IMAGE, r"no kernel image|NO_BINARY_FOR_GPU|CUDNN_STATUS_(NOT_SUPPORTED_)?ARCH_MISMATCH"),
    (ILLEGAL_ACCESS, r"ILLEGAL_(ADDRESS|INSTRUCTION)|MISALIGNED_ADDRESS|illegal memory access|ERROR_LAUNCH_FAILED"),
    (HOST_MEMORY, r"\bMemoryError|ArrayMemoryError|std::bad_alloc|Cannot allocate memory"),
    (CUDA_GRAPH, r"STREAM_CAPTURE_|Failed to (?!launch|destroy).*(CUDA graph|stream capture)"),
    (CUDA_GRAPH, r"to (create|trace|finalize|instantiate) command buffer"),  # XLA's name for a CUDA graph.
    (DEVICE_MEMORY, r"RESOURCE_EXHAUSTED|OUT_OF_MEMORY|[Oo]ut of memory|STATUS_ALLOC_FAILED"),
    (SHARED_MEMORY, r"/dev/shm/nccl"),
    (CUBLAS, r"CUBLAS_STATUS_|cublas\w* (error|failed)"),
    (PEER_LOST, r"Gloo .* failed|ncclRemoteError|remote process exited|JAX distributed service detected"),
    (COLLECTIVE, r"NCCL (operation|error)|nccl\w+Error|Termination timeout for"),
    (IMPORT, r"^(ModuleNotFound|Import)Error|No module named"),
]
_EXTERNAL_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")


def diagnose(
    signal: str | None,
    lines: Sequence[str],
    *,
    gpu: bool,
    oom_kill: bool = False,
    lost_peer: bool = False,
    in_collective: bool = False,
    hung_in_step: bool = False,
) -> CrashSignature:
    """Returns the signature that fits the signal that ended an engine, and its last lines of output.

    Args:
        gpu: The engine ran on GPUs.
        oom_kill: Linux has killed some process for lack of memory since the engine started.
        lost_peer: The engine said that its link to another host's engine broke.
        in_collective: The engine was in a phase of start-up that tests a collective.
        hung_in_step: The engine was serving, and missed the deadline of a step.
    """
    if signal == "SIGKILL" and oom_kill:
        return HOST_MEMORY
    if signal in _EXTERNAL_SIGNALS:
        return KILLED

    output = "\n".join(lines)
    for signature, pattern in _OUTPUT_PATTERNS:
        if signature is PEER_LOST and lost_peer:
            return signature
        if not re.search(pattern, output, re.MULTILINE):
            continue
        if signature is DEVICE_MEMORY and not gpu:
            return HOST_MEMORY
        return signature

    if signal == "SIGFPE" and gpu:
        return CUBLAS
    if signal == "SIGBUS":
        return SHARED_MEMORY
    if signal == "SIGILL":
        return ILLEGAL_INSTRUCTION
    if in_collective:
        return COLLECTIVE
    if hung_in_step:
        return HANG
    return UNKNOWN
