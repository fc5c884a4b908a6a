import pytest

from jaxserve.config.settings import Config
from jaxserve.supervisor.cores import cores_of_replica, thread_variables
from jaxserve.supervisor.environment import engine_environment, has_nvidia_gpu


@pytest.fixture(autouse=True)
def no_gpu_choice(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({}, False),
        ({"dev/nvidia3": ""}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x030200\n"}, True),
        ({"sys/bus/pci/devices/a/vendor": "0x10de\n", "sys/bus/pci/devices/a/class": "0x060400\n"}, False),
        ({"sys/bus/pci/devices/a/vendor": "0x8086\n", "sys/bus/pci/devices/a/class": "0x030000\n"}, False),
    ],
    ids=["nothing", "driver", "gpu-without-driver", "nvidia-bridge", "other-gpu"],
)
def test_a_gpu_is_found_even_without_its_driver_unless_the_user_hid_it(tmp_path, monkeypatch, files, found):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert has_nvidia_gpu(tmp_path) == found
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_nvidia_gpu(tmp_path)


def test_an_engine_sees_only_the_gpus_of_its_mesh_and_cannot_move_to_the_cpu(monkeypatch):
    config = Config(model="m", device="cuda", tensor_parallel_size=2, gpu_memory_utilization=0.5)
    assert engine_environment(config)["CUDA_VISIBLE_DEVICES"] == "0,1"
    for name, value in {
        "CUDA_VISIBLE_DEVICES": "5,3,1",
        "JAX_PLATFORMS": "cuda,cpu",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": ".1",
    }.items():
        monkeypatch.setenv(name, value)
    environment = engine_environment(config)
    assert (environment["CUDA_VISIBLE_DEVICES"], environment["JAX_PLATFORMS"]) == ("5,3", "cuda")
    assert {name: value for name, value in environment.items() if "MEM_FRACTION" in name} == {
        "XLA_CLIENT_MEM_FRACTION": "0.5"
    }


def test_each_replica_sees_its_own_gpus(monkeypatch):
    config = Config(model="m", device="cuda", tensor_parallel_size=2, data_parallel_size=2)
    assert [engine_environment(config, replica)["CUDA_VISIBLE_DEVICES"] for replica in (0, 1)] == ["0,1", "2,3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,0")
    assert [engine_environment(config, replica)["CUDA_VISIBLE_DEVICES"] for replica in (0, 1)] == ["7,5", "3,1"]


@pytest.mark.parametrize(("num_cores", "sizes"), [(8, [2, 3, 3]), (2, [1, 1, 1])])
def test_replicas_on_a_cpu_divide_the_cores_and_a_quota(monkeypatch, tmp_path, num_cores, sizes):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(num_cores)), raising=False)
    config = Config(model="m", device="cpu", data_parallel_size=3)
    shares = [cores_of_replica(config, replica) for replica in range(3)]
    assert [len(share) for share in shares] == sizes and set().union(*shares) == set(range(num_cores))
    assert cores_of_replica(Config(model="m", device="cpu"), 0) is None

    quota = tmp_path / "cpu.max"
    quota.write_text("max 100000")
    assert thread_variables(config, 2, quota) == {}
    quota.write_text("600000 100000")
    assert thread_variables(config, 2, quota) == ({"OMP_NUM_THREADS": "2"} if num_cores == 8 else {})
