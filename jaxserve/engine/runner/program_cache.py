"""Finds the engine's programs in the compile cache without tracing them, for a warm start or a recovery.

JAX finds a program by its HLO, which takes tracing to get. Here the key is made of everything that the HLO and its
compilation depend on, and an entry holds the program's signature and its key in JAX's cache. A program with no entry
is traced, and JAX may then still find it.
"""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

import jax
import msgspec
from jax.stages import Compiled, Lowered

from jaxserve import installation
from jaxserve.config.settings import Config
from jaxserve.engine import jax_hooks
from jaxserve.engine.runner.programs.lowering import ProgramName
from jaxserve.engine.runner.programs.stage import Programs
from jaxserve_kernels import trusted_files
from jaxserve_kernels.native.library import cpu_features

_PACKAGES = ("jax", "jaxlib", "flax", "numpy", "ml_dtypes")
_GPU_PACKAGES = (
    *(f"jax-cuda{version}-{part}" for version in (12, 13) for part in ("plugin", "pjrt")),
    *(
        f"nvidia-{part}{suffix}"
        for part in ("cublas", "cuda-nvcc", "cudnn", "nccl")
        for suffix in ("", "-cu12", "-cu13")
    ),
)
_COMPILER_VARIABLES = ("XLA_FLAGS", "PJRT_", "MOSAIC_")  # Prefixes of their names.
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_FOLDER_MODE = 0o755


def _describe_installation() -> tuple[str, dict[str, str]]:
    return installation.source_digest(), installation.versions(_PACKAGES + _GPU_PACKAGES)


# An upgrade can replace the files under a standby engine. So this describes what the process has imported.
_INSTALLATION = _describe_installation()


class ProgramCache:
    """Loading an executable runs its code, so entries are `trusted_files`. Any that cannot be used counts as absent."""

    def __init__(self, config: Config, kernels: object) -> None:
        """The repr of `kernels` must say which kernels the programs use, and with which sizes."""
        self._folder = None if config.uses_interpreter else _find_folder()  # Interpreted kernels call back into Python.
        self._environment = _describe_environment(), repr(kernels)

    def load(self, programs: Programs, name: ProgramName) -> Compiled | None:
        stored = self._read(programs, str(name))
        if stored is None:
            return None
        try:
            return jax_hooks.deserialize(stored, list(programs.runtime.mesh.devices.flat))
        except jax_hooks.NotInCacheError:
            return None
        except Exception as error:  # Whatever the reason is, a compile either mends it or reports it.
            print(f"tracing {name} again, since it could not be loaded from the compile cache: {error}")
            return None

    def compile(self, programs: Programs, name: ProgramName, lowered: Lowered) -> Compiled:
        """Compiles a program, and stores it for later engines."""
        if not self._folder:
            return lowered.compile()
        executable, serialized = jax_hooks.compile_and_serialize(lowered)
        if serialized:
            self._write(programs, str(name), serialized)
        return executable

    def load_temp_bytes(self, programs: Programs) -> int | None:
        """Returns the compiler's count of temporary memory, so that sizing the pool need load no program."""
        stored = self._read(programs, "temp-bytes")
        return None if stored is None else int(stored)

    def store_temp_bytes(self, programs: Programs, num_bytes: int) -> None:
        self._write(programs, "temp-bytes", str(num_bytes).encode())

    def _read(self, programs: Programs, name: str) -> bytes | None:
        if not self._folder:
            return None
        return trusted_files.read(self._folder / self._file_name(programs, name))

    def _write(self, programs: Programs, name: str, content: bytes) -> None:
        with contextlib.suppress(OSError):  # The folder is read-only, or its disk is full.
            if self._folder and _describe_installation() == _INSTALLATION:
                self._folder.mkdir(_FOLDER_MODE, parents=True, exist_ok=True)
                trusted_files.write(self._folder / self._file_name(programs, name), content)

    def _file_name(self, programs: Programs, name: str) -> str:
        devices = []
        for device in programs.runtime.mesh.devices.flat:
            devices.append((device.id, device.process_index, device.device_kind))
        settings = programs.stage, programs.limits, programs.dtype, sorted(programs.compiler_options.items())
        key = hashlib.sha256(repr((self._environment, devices, settings)).encode())
        key.update(msgspec.msgpack.encode(programs.model))
        return f"{name}-{key.hexdigest()[:32]}"


def _find_folder() -> Path | None:
    if not jax.config.jax_enable_compilation_cache:
        return None
    return trusted_files.cache_folder("programs")


def _describe_environment() -> dict[str, object]:
    """Returns what a program depends on besides the model, the settings and the devices."""
    client = jax.local_devices()[0].client
    variables = {name: value for name, value in os.environ.items() if name.startswith(_COMPILER_VARIABLES)}
    # The flags about caches differ with whether the folder can be written, and change no program.
    flags = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    environment: dict[str, object] = {
        "installation": _INSTALLATION,
        "python": sys.version,
        "platform": (client.platform, client.platform_version),
        "host": (jax.process_index(), jax.process_count()),
        "variables": sorted(variables.items()),
        "flags": sorted(flags.items()),
    }
    if client.platform == "cpu":
        environment["cpu"] = sorted(cpu_features())
    else:
        with contextlib.suppress(OSError):
            environment["driver"] = _DRIVER_VERSION.read_text()
    return environment
