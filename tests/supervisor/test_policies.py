"""What follows a death, decided on described ones."""

import pytest

from jaxserve.supervisor.crash import report, signatures
from jaxserve.supervisor.restart_policy import RestartPolicy


# The texts are in the words of CUDA, NCCL, XLA and Python.
@pytest.mark.parametrize(
    ("signal", "line", "sign"),
    [
        (
            None,
            "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes",
            signatures.DEVICE_MEMORY,
        ),
        (None, "CUBLAS_STATUS_ALLOC_FAILED", signatures.DEVICE_MEMORY),
        (None, "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 9 GiB", signatures.HOST_MEMORY),
        ("SIGABRT", "terminate called after throwing an instance of 'std::bad_alloc'", signatures.HOST_MEMORY),
        ("SIGABRT", "CUDA_ERROR_ILLEGAL_ADDRESS\nNCCL operation ncclGroupEnd() failed", signatures.ILLEGAL_ACCESS),
        (None, "CUDA error: no kernel image is available for execution on the device", signatures.NO_KERNEL_IMAGE),
        (None, "CUDA driver version is insufficient for CUDA runtime version", signatures.OLD_DRIVER),
        (None, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", signatures.OLD_DRIVER),
        (None, "INTERNAL: NCCL operation ncclAllReduce(...) failed: unhandled system error", signatures.COLLECTIVE),
        ("SIGABRT", "Termination timeout for `all reduce` of 40 seconds exceeded", signatures.COLLECTIVE),
        (None, "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-abc", signatures.SHARED_MEMORY),
        (None, "CUBLAS_STATUS_EXECUTION_FAILED", signatures.CUBLAS),
        ("SIGFPE", "", signatures.CUBLAS),
        (None, "INTERNAL: Failed to end stream capture: CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", signatures.CUDA_GRAPH),
        (None, "Failed to add conditional node to a CUDA graph: CUDA_ERROR_NOT_SUPPORTED", signatures.CUDA_GRAPH),
        (
            None,
            "Underlying backend ran out of memory trying to instantiate command buffer with 9",
            signatures.CUDA_GRAPH,
        ),
        (None, "Failed to launch CUDA graph: CUDA_ERROR_ILLEGAL_ADDRESS", signatures.ILLEGAL_ACCESS),
        (None, "CUDA_ERROR_ECC_UNCORRECTABLE", signatures.HARDWARE),
        (None, "ModuleNotFoundError: No module named 'jaxserve'", signatures.IMPORT),
        ("SIGKILL", "a warning that it was nearly out of memory", signatures.OUTSIDE),
        ("SIGSEGV", 'File "nccl.py", line 3 in all_reduce', signatures.UNKNOWN),
    ],
)
def test_a_known_sign_gives_its_cause(signal, line, sign):
    assert signatures.read_signs(signal, line.split("\n"), gpu=True, oom_kill=False) == sign


def test_the_host_is_out_of_memory_if_the_kernel_killed_or_there_is_no_gpu():
    assert signatures.read_signs("SIGKILL", [], gpu=True, oom_kill=True) == signatures.HOST_MEMORY
    lines = ["RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes"]
    assert signatures.read_signs(None, lines, gpu=False, oom_kill=False) == signatures.HOST_MEMORY


@pytest.mark.parametrize(
    ("kind", "signature"),
    [("lost_peer", signatures.PEER_LOST), ("in_collective", signatures.COLLECTIVE), ("hung_in_step", signatures.HANG)],
)
def test_what_the_engine_was_doing_gives_the_cause_unless_cuda_names_one(kind, signature):
    assert signatures.read_signs(None, ["RuntimeError: any words"], gpu=True, **{kind: True}) == signature
    assert signatures.read_signs(None, ["ECC_UNCORRECTABLE"], gpu=True, **{kind: True}) == signatures.HARDWARE


def test_the_termination_log_keeps_the_cause_within_what_kubernetes_reads_and_is_never_created(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TERMINATION_LOG", tmp_path / "log")
    lost = report.EngineCrash(
        "serving", "exited with status 1", signatures.UNKNOWN, ["龙" * 999] * 50 + ["KeyError: 'private'"]
    )
    lost.report()
    assert not (tmp_path / "log").exists()
    (tmp_path / "log").write_text("x" * 9999)
    lost.report()
    written = (tmp_path / "log").read_bytes()
    assert len(written) <= 4096 and written.endswith(b"| KeyError: 'private'\n")
    assert written.startswith(b"while serving, the engine exited with status 1: KeyError: 'private'.\n  try: ")
    assert "private" not in lost.cause


def test_deaths_in_a_row_back_off_and_then_end_but_tokens_or_a_long_life_start_the_count_again():
    restarts, pauses = RestartPolicy(gpu=False), []
    for made_tokens, lived in [(False, 1)] * 4 + [(True, 1), (False, 1), (False, 61)] + [(False, 1)] * 5:
        restarts.on_death(0, crash=True, made_tokens=made_tokens, lived=lived)
        pauses.append(restarts.pause)
    assert pauses == [0, 0, 1, 2, 0, 0, 0, 0, 1, 2, 4, None] and not restarts.safe_mode


@pytest.mark.parametrize(
    ("times", "crash", "safe"),
    [([0, 200], True, False), ([0, 200, 500], True, True), ([0, 400, 800], True, False), ([0, 1, 2], False, False)],
)
def test_a_gpu_engine_that_crashes_again_and_again_brings_safe_mode_unless_a_request_did_it(times, crash, safe):
    restarts = RestartPolicy(gpu=True)
    for now in times:
        restarts.on_death(now, crash=crash, made_tokens=True, lived=1)
    assert restarts.safe_mode == safe
    restarts.explain(2)
    assert not restarts.safe_mode


def test_a_server_on_which_every_request_is_blamed_ends():
    restarts, blamed = RestartPolicy(gpu=False), 0
    while restarts.in_a_row == 0 or restarts.pause is not None:
        for _ in range(4):
            restarts.on_death(0, crash=True, made_tokens=False, lived=1)
        restarts.explain(4)
        blamed += 1
        assert blamed < 10
    assert blamed > 3
