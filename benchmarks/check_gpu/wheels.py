"""Brings along the few packages that a machine set up for JAX usually lacks, and uses them without installing them."""

import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from check_gpu import ROOT

# gRPC's add-ons each demand a grpcio as new as themselves, so these are the oldest that jaxserve supports.
_OLDEST = ["grpcio-health-checking==1.66.2", "grpcio-reflection==1.66.2"]
_AS_TESTED = ["llguidance", "msgspec"]
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36))]

# What the stages import, directly or through jaxserve.
_MODULES = """
    absl aiohttp flax google.protobuf grpc grpc_health grpc_reflection jax jinja2 llguidance ml_dtypes msgspec numpy
    prometheus_client rich safetensors sentencepiece tensorstore tokenizers xxhash yaml
""".split()  # noqa: SIM905


def download(folder: Path, python_version: str) -> int:
    """Replaces the folder's wheels with those for that Python on x86-64 Linux. Returns pip's exit status."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.whl"):
        if _project(old).replace("_", "-") in [re.split("==", each)[0] for each in _OLDEST + _AS_TESTED]:
            old.unlink()
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", *(f"--platform={platform}" for platform in _PLATFORMS)]
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    tested = [pin for pin in pins if pin.partition("==")[0] in _AS_TESTED]
    return subprocess.run([*command, f"--dest={folder}", *_OLDEST, *tested]).returncode


def unpack_missing(folder: Path, into: Path) -> None:
    """Puts on the import path each wheel whose package this interpreter lacks."""
    for wheel in sorted(folder.glob("*.whl")):
        try:
            importlib.metadata.version(_project(wheel))
        except importlib.metadata.PackageNotFoundError:
            built_for = re.search(r"-cp3(\d+)-cp3", wheel.name)
            if not built_for or int(built_for[1]) == sys.version_info.minor:
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(into)
    sys.path.append(str(into))


def missing_modules() -> list[str]:
    return [module for module in _MODULES if not _can_find(module)]


def _can_find(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def _project(wheel: Path) -> str:
    return wheel.name.partition("-")[0]
