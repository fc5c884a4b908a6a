"""How a crash is diagnosed from its signal and output, and how it is reported."""

import pytest

from jaxserve.supervisor.crash import report, signatures


# The texts are in the words of CUDA, NCCL, XLA and Python.
@pytest.mark.parametrize(
    ("signal", "line", "signature"),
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
        ("SIGKILL", "a warning that it was nearly out of memory", signatures.KILLED),
        ("SIGSEGV", 'File "nccl.py", line 3 in all_reduce', signatures.UNKNOWN),
    ],
)
def test_a_known_signature_gives_its_cause(signal, line, signature):
    assert signatures.diagnose(signal, line.split("\n"), gpu=True, oom_kill=False) == signature


def test_the_host_is_out_of_memory_if_the_kernel_killed_or_there_is_no_gpu():
    assert signatures.diagnose("SIGKILL", [], gpu=True, oom_kill=True) == signatures.HOST_MEMORY
    lines = ["RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes"]
    assert signatures.diagnose(None, lines, gpu=False, oom_kill=False) == signatures.HOST_MEMORY


@pytest.mark.parametrize(
    ("kind", "signature"),
    [("lost_peer", signatures.PEER_LOST), ("in_collective", signatures.COLLECTIVE), ("hung_in_step", signatures.HANG)],
)
def test_what_the_engine_was_doing_gives_the_cause_unless_cuda_names_one(kind, signature):
    assert signatures.diagnose(None, ["RuntimeError: any words"], gpu=True, **{kind: True}) == signature
    assert signatures.diagnose(None, ["ECC_UNCORRECTABLE"], gpu=True, **{kind: True}) == signatures.HARDWARE


def test_the_termination_log_keeps_the_cause_within_what_kubernetes_reads_and_is_never_created(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "TERMINATION_LOG", tmp_path / "log")
    crash = report.EngineCrash(
        "serving", "exited with status 1", signatures.UNKNOWN, ["龙" * 999] * 50 + ["KeyError: 'private'"]
    )
    crash.report()
    assert not (tmp_path / "log").exists()
    (tmp_path / "log").write_text("x" * 9999)
    crash.report()
    written = (tmp_path / "log").read_bytes()
    assert len(written) <= 4096 and written.endswith(b"| KeyError: 'private'\n")
    assert written.startswith(b"while serving, the engine exited with status 1: KeyError: 'private'.\n  try: ")
    assert "private" not in crash.cause
