"""Runs the kernels' start-up checks under NVIDIA's compute-sanitizer, which finds reads and writes out of bounds."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from check_gpu.check import Check
from check_gpu.report import Figure

_CUDA_BIN = "/usr/local/cuda/bin"


def memcheck(check: Check) -> None:
    """At toy size the same program runs with no sanitizer."""
    program = [sys.executable, "-P", "-m", __name__, check.device]
    if check.toy:
        subprocess.run(program, check=True)
        check.record("the kernels' checks, with no sanitizer", Figure("passed"))
        return
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=_CUDA_BIN)
    if not sanitizer:
        check.record("memcheck", Figure("not run: compute-sanitizer, from NVIDIA's CUDA toolkit, is not installed"))
        return

    # Each array gets an allocation of its own, since an overrun within one large arena is no error. XLA probes the
    # driver with calls that may fail, and those are no errors either.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    log = check.scratch / "sanitizer.txt"
    options = ["--tool", "memcheck", "--report-api-errors", "no", "--error-exitcode", "1", "--log-file", str(log)]
    done = subprocess.run([sanitizer, *options, *program], env=environment)
    findings = log.read_text(errors="replace") if log.exists() else ""
    print(findings[:20000])
    summary = re.search(r"ERROR SUMMARY: (.*)", findings)
    clean = bool(summary and summary[1] == "0 errors") and done.returncode == 0
    check.record("memcheck", Figure(f"{summary[1] if summary else 'no summary'}, status {done.returncode}", ok=clean))


def _run_kernels(device_name: str) -> None:
    """Only this process opens the device. It runs what a server would for 4-bit Llama-3.1-8B, experts and delta-net."""
    from check_gpu.device import open_device
    from jaxserve_kernels.attention import backends, check
    from jaxserve_kernels.attention.paged import AttentionShape
    from jaxserve_kernels.delta_net import backends as delta_net
    from jaxserve_kernels.delta_net import check as delta_net_check
    from jaxserve_kernels.delta_net.shapes import DeltaNetShape
    from jaxserve_kernels.grouped import backends as grouped
    from jaxserve_kernels.grouped import check as grouped_check
    from jaxserve_kernels.grouped.shapes import StackShape
    from jaxserve_kernels.quantised import backends as matmuls
    from jaxserve_kernels.quantised import check as matmul_check
    from jaxserve_kernels.quantised.weight_layout import PackedShape

    device = open_device(Check(device_name, Path(), None))
    target = device.target._replace(cores=check.CORES)
    shapes = AttentionShape(8, 4, 128, 16, device.dtype)
    has_pallas = device_name == "cuda" and not backends.unsupported_reason("pallas", shapes, target)
    backend = "pallas" if has_pallas else "xla"
    attention = backends.load(backend, target)
    faults = [
        check.disagreement(attention, shapes, None),
        check.disagreement(attention, shapes._replace(fp8=True), 100),
    ]
    faults.append(check.disagreement(attention, shapes, 100))
    if kernel := matmuls.load(backend, target, device.dtype).kernel:
        faults.append(matmul_check.disagreement(kernel, PackedShape(192, 2304, 4, 128, True), device.dtype, (5, 64)))
    if grouped_kernel := grouped.load(backend, target).kernel:
        for packed in (None, PackedShape(256, 896, 4, 32, zeros=False, floating=True)):
            faults.append(
                grouped_check.disagreement(grouped_kernel, StackShape(256, 896, packed), device.dtype, (8, 64))
            )
        faults.append(check.disagreement(attention, shapes._replace(kv_heads=1, dim=512, sinks=True), 100))
    if has_pallas:
        state = DeltaNetShape(key_heads=2, group=3, key_dim=128, value_dim=128, conv_size=4)
        faults.append(delta_net_check.disagreement(delta_net.load(backend, target), state, device.dtype))
    if any(faults):
        sys.exit(f"a kernel is wrong: {faults}")


if __name__ == "__main__":
    _run_kernels(sys.argv[1])
