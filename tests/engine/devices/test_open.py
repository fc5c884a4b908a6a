from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.engine.devices import open as devices
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import Start
from jaxserve_kernels.quantised.backends import eight_bit_types
from jaxserve_kernels.target import pallas_unsupported_reason
from tests.support.checkpoints import CHECKPOINTS


def choose(asked, published, capability):
    told = []
    spec = replace(read_model_config(CHECKPOINTS / "llama3-tiny").spec, dtype=published)
    return devices.choose_dtype(asked, spec, capability, told.append), " ".join(notice.text for notice in told)


@pytest.mark.parametrize(
    ("published", "capability", "dtype"),
    [("bfloat16", 9, "bfloat16"), ("float16", 9, "float16"), ("float32", 8, "bfloat16"), ("bfloat16", 7, "float16")],
)
def test_auto_on_a_gpu_is_a_sixteen_bit_type_that_it_has_and_a_change_is_told(published, capability, dtype):
    chosen, told = choose("auto", published, capability)
    assert (chosen, bool(told)) == (dtype, dtype != published)


@pytest.mark.parametrize(
    ("kind", "capability", "sms", "has_pallas", "has_99_kib", "has_fp8"),
    [
        ("NVIDIA A10G", "8.6", 80, True, True, False),
        ("NVIDIA L4", "8.9", 58, True, True, True),
        ("NVIDIA L40S", "8.9", 142, True, True, True),
        ("NVIDIA GeForce RTX 4090", "8.9", 128, True, True, True),
        ("NVIDIA H100 PCIe", "9.0", 114, True, False, True),
        ("NVIDIA A100-SXM4-40GB", "8.0", 108, True, False, False),
        ("Orin", "8.7", 132, False, False, False),
        ("NVIDIA B200", "10.0", 132, False, False, True),
    ],
)
def test_a_gpu_gets_the_pallas_kernels_only_if_they_were_compiled_for_its_capability(
    kind, capability, sms, has_pallas, has_99_kib, has_fp8
):
    target = devices.gpu_target(SimpleNamespace(device_kind=kind, compute_capability=capability), print)
    assert (target.cores, target.has_small_shared_memory) == (sms, has_99_kib)
    assert ("compute capability" not in str(pallas_unsupported_reason("pallas", "bfloat16", target))) == has_pallas
    assert ("float8_e4m3fn" in eight_bit_types(target, "bfloat16")) == has_fp8


def test_bfloat16_on_a_v100_is_refused():
    with pytest.raises(StartupError, match="--dtype float16"):
        choose("bfloat16", "bfloat16", 7)


@pytest.mark.parametrize(
    ("published", "dtype"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "float32")]
)
def test_auto_on_a_cpu_follows_from_the_checkpoint_alone_and_a_change_is_told(published, dtype):
    chosen, told = choose("auto", published, None)
    assert (chosen, bool(told)) == (dtype, dtype != published)
    assert choose("float16", published, None) == ("float16", "")


@pytest.mark.parametrize(
    ("name", "settings", "threads"),
    [
        ("llama3-tiny", {}, "1"),
        ("mistral-tiny", {}, "1"),  # It is float16, and so runs in float32.
        ("llama3-tiny", {"dtype": "float16"}, None),
        ("llama3-tiny", {"linear_backend": "xla"}, None),
        ("llama3-tiny", {"tensor_parallel_size": 2}, None),
        ("mistral-tiny-gptq", {"dtype": "float32"}, None),
    ],
)
def test_xla_keeps_its_threads_wherever_it_has_much_to_do(monkeypatch, name, settings, threads):
    monkeypatch.setattr(devices.os, "environ", environment := dict(devices.os.environ, OMP_NUM_THREADS="2"))
    monkeypatch.setattr(devices, "has_matrix_instructions", lambda: False)
    config = Config(device="cpu", **settings)
    devices.leave_cores_to_kernels(Start(config, read_model_config(CHECKPOINTS / name, config), "", {}), lambda _: None)
    assert environment.get("PJRT_NPROC") == threads
