"""Doctor's rules, on described machines. The first five are those on which other servers failed."""

import pytest

from jaxserve.config.settings import Config
from jaxserve.doctor.machine import DriverInfo, GpuInfo, MachineInfo
from jaxserve.doctor.rules import check_machine

GIB = 2**30
KINDS = {"H100": ((9, 0), 79), "H20": ((9, 0), 95), "H200": ((9, 0), 140), "A100": ((8, 0), 79), "V100": ((7, 0), 16)}
KINDS |= {"GeForce RTX 4090": ((8, 9), 23), "L4": ((8, 9), 22)}
PACKAGES = dict.fromkeys(("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda12-pjrt"), "0.12.1")
PACKAGES |= {"nvidia-cublas-cu12": "12.9.1.4", "nvidia-cudnn-cu12": "9.29.0.1"}
CUDA13 = {
    "jax-cuda12-plugin": None,
    "jax-cuda13-plugin": "0.12.1",
    "jax-cuda13-pjrt": "0.12.1",
    "nvidia-cublas": "13.0",
}


def machine(*kinds, cuda=(12, 8), packages=(), shm=8 * GIB, used=0.5, peers=True):
    gpus = [
        GpuInfo(f"NVIDIA {kind}", KINDS[kind][0], KINDS[kind][1] * GIB, int((KINDS[kind][1] - used) * GIB), peers)
        for kind in kinds
    ]
    return MachineInfo(
        DriverInfo(cuda, gpus), {name: at for name, at in (PACKAGES | dict(packages)).items() if at}, shm
    )


def with_dead_gpu(described):
    gpu = described.driver.gpus[-1]
    gpu.error = "CUDA_ERROR_ECC_UNCORRECTABLE"
    gpu.free_bytes = 0
    return described


OLD_CUBLAS, OLD_CUDNN = {"nvidia-cublas-cu12": "12.3.4.1"}, {"nvidia-cudnn-cu12": "9.10.2.21"}
MACHINES = {
    "all-reduce-on-two-h100s": (
        machine("H100", "H100", shm=64 * 2**20, peers=False),
        {},
        {"peer access": "warn NVLink", "/dev/shm": "warn --shm-size"},
    ),
    "no-start-on-an-h20": (
        machine("H20", cuda=(12, 2), packages=OLD_CUBLAS),
        {},
        {"driver": "warn 545", "cublas": "fail >=12.4.5.8"},
    ),
    "no-kernel-image-on-v100s": (machine(*["V100"] * 4), {}, {"cudnn": "fail v100 extra"}),
    "half-installed-packages": (machine("A100", packages={"jax-cuda12-pjrt": None}), {}, {"plugin": "fail ==0.12.1"}),
    "cublas-fault-in-service": (
        machine("H20", packages={"nvidia-cublas-cu12": "12.4.5.7"}),
        {},
        {"cublas": "fail >=12.4.5.8"},
    ),
    "two-rtx-4090s": (
        machine(*["GeForce RTX 4090"] * 2, peers=False),
        {},
        {"peer access": "warn --pipeline-parallel-size"},
    ),
    "healthy-h100s": (machine("H100", "H100"), {}, {}),
    "healthy-h20": (machine("H20", cuda=(12, 3), packages={"nvidia-cublas-cu12": "12.4.5.8"}, shm=0), {}, {}),
    "healthy-v100": (machine("V100", packages=OLD_CUDNN), {}, {}),
    "healthy-cuda-13": (machine("H100", cuda=(13, 0), packages=CUDA13), {}, {}),
    "an-h200-is-no-h20": (machine("H200", packages=OLD_CUBLAS), {}, {}),
    "driver-470": (machine("A100", cuda=(11, 4)), {}, {"driver": "fail 525 or later, or NVIDIA's cuda-compat"}),
    "cuda-13-on-driver-535": (machine("H100", cuda=(12, 2), packages=CUDA13), {}, {"driver": "fail 580"}),
    "cuda-13-on-a-v100": (
        machine("V100", cuda=(13, 0), packages=CUDA13),
        {},
        {"plugin": "fail v100", "cudnn": "warn v100"},
    ),
    "no-plugin": (machine("H100", packages={"jax-cuda12-plugin": None}), {}, {"plugin": "fail cuda12 extra"}),
    "older-plugin": (machine("H100", packages={"jax-cuda12-plugin": "0.11.2"}), {}, {"plugin": "fail ==0.12.1"}),
    "both-plugins": (
        machine("H100", cuda=(13, 0), packages=CUDA13 | {"jax-cuda12-plugin": "0.12.1"}),
        {},
        {"plugin": "fail uninstall"},
    ),
    "bfloat16-on-a-v100": (machine("V100", packages=OLD_CUDNN), {"dtype": "bfloat16"}, {"dtype": "fail float16"}),
    "busy-gpu": (machine("H100", used=39), {}, {"gpu memory": "fail --gpu-memory-utilization 0.5,"}),
    "busy-gpu-as-advised": (machine("H100", used=39), {"gpu_memory_utilization": 0.5}, {}),
    "too-few-gpus": (machine("H100"), {"tensor_parallel_size": 2}, {"gpus": "fail --tensor-parallel-size 1"}),
    "too-few-for-the-replicas": (
        machine(*["H100"] * 5),
        {"tensor_parallel_size": 2, "data_parallel_size": 4},
        {"gpus": "fail --data-parallel-size 2"},
    ),
    "a-dead-gpu-in-the-only-replica": (with_dead_gpu(machine("H100", "H100")), {}, {"gpu memory": "fail another"}),
    "a-dead-gpu-in-one-of-two-replicas": (
        with_dead_gpu(machine("H100", "H100")),
        {"tensor_parallel_size": 1, "data_parallel_size": 2},
        {"replicas": "warn Xid"},
    ),
    "mixed-gpus": (machine("H100", "A100"), {}, {"gpus": "fail CUDA_VISIBLE_DEVICES"}),
    "no-driver": (
        MachineInfo(DriverInfo(installed=False, error="any words"), PACKAGES, 0),
        {"tensor_parallel_size": 1},
        {"driver": "fail install the NVIDIA driver"},
    ),
    "no-fabric-manager": (
        MachineInfo(DriverInfo((12, 8), error="CUDA_ERROR_SYSTEM_NOT_READY"), PACKAGES, 0),
        {"tensor_parallel_size": 8},
        {"driver": "fail fabricmanager"},
    ),
}


@pytest.mark.parametrize(("described", "settings", "wanted"), MACHINES.values(), ids=MACHINES)
def test_exactly_what_is_wrong_is_found_with_its_fix(described, settings, wanted):
    config = Config(**{"tensor_parallel_size": len(described.driver.gpus)} | settings)
    found = {finding.check: finding for finding in check_machine(described, config) if finding.status != "ok"}
    assert found.keys() == wanted.keys()
    for check, verdict in wanted.items():
        status, words = verdict.split(" ", 1)
        assert found[check].status == status and words in found[check].fix


def test_auto_is_float16_on_a_v100():
    assert "--dtype auto is float16" in [finding.detail for finding in check_machine(machine("V100"), Config())]


def test_a_gpu_that_plan_knows_is_given_its_name_there():
    [gpus] = [finding for finding in check_machine(machine("L4"), Config(device="cuda")) if finding.check == "gpus"]
    assert gpus.detail.endswith("compute capability 8.9; jaxserve plan knows it as --gpu l4")
