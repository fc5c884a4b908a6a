"""Builds the kernels for this very CPU at their first use, keeps the result, and registers it with XLA.

So the wheel stays pure Python, the vectors are the machine's widest, and the headers are those of its own jaxlib.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib.version

from jaxserve_kernels.native import stored_library

SOURCES = Path(__file__).parent
HANDLERS = ("jaxserve_product", "jaxserve_attention")
MOST_THREADS = 32  # A product has few more tasks than this, and an idle helper spins.
BUILD_SECONDS = 120  # Several times what a build takes on one busy core.

_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w")


class Unavailable(Exception):
    """Says why, in words that follow "the kernel does not apply:"."""


def cpu_features() -> set[str]:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^(?:flags|Features)\s*:(.*)", info.read_text() if info.exists() else "", re.MULTILINE)
    return set(found[1].split()) if found else set()


def has_bfloat16_instructions() -> bool:
    return "avx512_bf16" in cpu_features() or has_matrix_instructions()


def has_matrix_instructions() -> bool:
    """For bfloat16: Intel's AMX or ARM's, which XLA uses and the kernels do not."""
    return not cpu_features().isdisjoint(("amx_bf16", "bf16"))


@functools.cache
def unsupported_reason() -> str | None:
    """Registers the kernels, once. Returns what stood in the way, if anything."""
    try:
        library = load(_cache_folder())
    except Unavailable as reason:
        return str(reason)
    except OSError as error:
        return f"it could not be built or loaded ({error})"
    library.start_threads(thread_count())
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return None


def load(folder: Path | None) -> ctypes.CDLL:
    """Needs no compiler if the folder has a sound library from the same sources, for the same CPU.

    Without a folder that can be written, every process builds its own.
    """
    name = _file_name()
    if folder and (kept := stored_library.load(folder / name)):
        return kept
    with tempfile.TemporaryDirectory() as scratch:
        built = build(Path(scratch))
        if folder:
            with contextlib.suppress(OSError):  # The folder is read-only, or its disk is full.
                stored_library.store(built.read_bytes(), folder / name)
            if kept := stored_library.load(folder / name):  # The temporary folder may not allow code to run.
                return kept
        return ctypes.CDLL(str(built))


def build(folder: Path) -> Path:
    path, given = folder / _file_name(), _given_compiler()
    compiler = given or [next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")]
    if not shutil.which(name := compiler[0]):
        raise Unavailable(f"it is built at the first start, and there is no C++ compiler ({name}); install g++")
    # CXX may start with a launcher such as ccache, and its flags beat ours.
    words = next((at for at, word in enumerate(compiler) if word.startswith("-")), len(compiler))
    tuned = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = [*_FLAGS, tuned, *compiler[words:], "-I", jax.ffi.include_dir()]
    command = [*compiler[:words], *flags, str(SOURCES / "handlers.cc"), "-o", str(path)]
    status, output = _run_compiler(command)
    if status or not path.exists():
        lines = [line for line in output.splitlines() if "error" in line] or [f"status {status}"]
        raise Unavailable(f"{name} could not build it ({lines[0][:200]}); CXX names another compiler")
    return path


def _run_compiler(command: list[str]) -> tuple[int, str]:
    """Returns its status and its errors. It gets a process group, so that the deadline ends its own children too."""
    compiler = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace", process_group=0
    )
    try:
        _, errors = compiler.communicate(timeout=BUILD_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(compiler.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            compiler.communicate(timeout=5)
        raise Unavailable(f"{command[0]} did not build it in {BUILD_SECONDS} s; CXX names another compiler") from None
    return compiler.returncode, errors


def thread_count(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """OMP_NUM_THREADS, or else the cores that this process may use. Beyond a container's quota, all would be paused."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(given):
        return min(int(given), os.cpu_count() or 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # There is no quota.
        allowed, period = map(int, quota.read_text().split())
        cores = min(cores, math.ceil(allowed / period))
    return min(cores, MOST_THREADS)


def _given_compiler() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise Unavailable(f"CXX is not a command ({error})") from None


def _file_name() -> str:
    sources = [path.read_text() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cc")]
    machine = platform.machine(), platform.libc_ver(), sorted(cpu_features())
    key = repr((sources, _FLAGS, _given_compiler(), jaxlib.version.__version__, machine))
    return f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"


def _cache_folder() -> Path | None:
    """Within JAX's compile cache, if that is on a disk."""
    if not (cache := jax.config.jax_compilation_cache_dir) or "://" in cache:
        return None
    with contextlib.suppress(OSError):
        Path(cache, "native").mkdir(parents=True, exist_ok=True)
    return Path(cache, "native").absolute()
