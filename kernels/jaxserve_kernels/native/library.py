"""Builds the kernels for this CPU when they are first used, caches the library, and registers it with XLA.

So the wheel stays pure Python, the vectors are the machine's widest, and the headers are those of its own jaxlib.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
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

from jaxserve_kernels import trusted_files
from jaxserve_kernels.native.cpu_quota import QUOTA_FILE, cores_in_quota

SOURCES = Path(__file__).parent
HANDLERS = (
    "jaxserve_matmul",
    "jaxserve_grouped_matmul",
    "jaxserve_attention",
    "jaxserve_delta_net",
    "jaxserve_rms_norm",
    "jaxserve_activate",
)
MAX_THREADS = 32  # A matmul has few more tasks than this, and an idle worker thread spins.
BUILD_SECONDS = 120  # Several times what a build takes on one busy core.

_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", "-w")
_X86_FLAGS = ("-march=native", "-mprefer-vector-width=512")  # Compilers would keep plain loops to 256 bits.


class NativeUnavailable(Exception):
    """Says why the library cannot be built, in words that follow "the kernel does not apply:"."""


def cpu_features() -> set[str]:
    path = Path("/proc/cpuinfo")
    cpuinfo = path.read_text() if path.exists() else ""
    match = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)
    return set(match[1].split()) if match else set()


def has_matrix_instructions() -> bool:
    """Returns whether the CPU has AMX, or ARM's like of it, for bfloat16. XLA uses those, and the kernels do not."""
    return not cpu_features().isdisjoint(("amx_bf16", "bf16"))


@functools.cache
def unsupported_reason() -> str | None:
    """Loads and registers the kernels, once. Returns why that failed, or None."""
    try:
        library = load(_cache_folder())
    except NativeUnavailable as reason:
        return str(reason)
    except OSError as error:
        return f"it could not be built or loaded ({error})"
    library.start_threads(thread_count())
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return None


def load(folder: Path | None) -> ctypes.CDLL:
    """Loads the library that is cached in this folder for these sources and this CPU, or else builds and caches it.

    Without a folder that can be written, every process builds its own.
    """
    name = _file_name()
    if folder:
        cached = _load_cached(folder / name)
        if cached:
            return cached
    with tempfile.TemporaryDirectory() as scratch:
        built = build(Path(scratch))
        if folder:
            with contextlib.suppress(OSError):  # The folder is read-only, or its disk is full.
                trusted_files.write(folder / name, built.read_bytes(), mode=0o755)
            # The cached copy is preferred, because the temporary folder may not allow code to run.
            cached = _load_cached(folder / name)
            if cached:
                return cached
        return ctypes.CDLL(str(built))


def _load_cached(path: Path) -> ctypes.CDLL | None:
    """Returns None if the library is absent, damaged, not to be trusted, or needs a newer C++ runtime.

    The dynamic loader ignores the digest at the file's end. It would map a library that was cut short, and the process
    would end with SIGBUS.
    """
    opened = trusted_files.open_checked(path)
    if opened is None:
        return None
    descriptor, _ = opened
    try:
        # It is loaded by its descriptor, since whoever can write the folder could swap the file after the checks.
        # The descriptor stays open, or a later library with the same number would be mistaken for this one.
        return ctypes.CDLL(f"/dev/fd/{descriptor}")
    except OSError:
        os.close(descriptor)
        return None


def build(folder: Path) -> Path:
    """Compiles the library into this folder, and returns its path."""
    path = folder / _file_name()
    compiler = _compiler_from_environment() or [_default_compiler()]
    name = compiler[0]
    if not shutil.which(name):
        reason = f"it is built at the first start, and there is no C++ compiler ({name}); install g++"
        raise NativeUnavailable(reason)

    # CXX may start with a launcher such as ccache. Its flags go after ours, so that they win.
    program = list(itertools.takewhile(lambda word: not word.startswith("-"), compiler))
    user_flags = compiler[len(program) :]
    cpu_flags = _X86_FLAGS if platform.machine() == "x86_64" else ("-mcpu=native",)
    flags = [*_FLAGS, *cpu_flags, *user_flags, "-I", jax.ffi.include_dir()]
    status, output = _run_compiler([*program, *flags, str(SOURCES / "handlers.cc"), "-o", str(path)])
    if status or not path.exists():
        error_lines = [line for line in output.splitlines() if "error" in line]
        cause = error_lines[0][:200] if error_lines else f"status {status}"
        raise NativeUnavailable(f"{name} could not build it ({cause}); CXX names another compiler")
    return path


def _default_compiler() -> str:
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return name
    return "c++"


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
        reason = f"{command[0]} did not build it in {BUILD_SECONDS} s; CXX names another compiler"
        raise NativeUnavailable(reason) from None
    return compiler.returncode, errors


def thread_count(quota: Path = QUOTA_FILE) -> int:
    """Returns OMP_NUM_THREADS, or else the number of cores that this process may use.

    That respects a container's CPU quota, because with more threads all of them would be throttled.
    """
    cores = os.cpu_count() or 1
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return min(int(requested), cores)
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    return min(cores, cores_in_quota(quota) or cores, MAX_THREADS)


def _compiler_from_environment() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise NativeUnavailable(f"CXX is not a command ({error})") from None


def _file_name() -> str:
    """Returns a name that changes with anything that the library depends on."""
    sources = [path.read_text() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cc")]
    machine = platform.machine(), platform.libc_ver(), sorted(cpu_features())
    key = repr((sources, _FLAGS, _X86_FLAGS, _compiler_from_environment(), jaxlib.version.__version__, machine))
    return f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"


def _cache_folder() -> Path | None:
    folder = trusted_files.cache_folder("native")
    if folder:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
    return folder
