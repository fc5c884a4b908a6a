"""Identifies what is installed: jaxserve's own source, and the libraries that compile and run its programs."""

import contextlib
import hashlib
import importlib.metadata
from collections.abc import Iterable
from pathlib import Path

import jaxserve_kernels
import jaxserve_sharding

_SOURCE_SUFFIXES = (".py", ".h", ".cc")


def source_digest() -> str:
    """Hashes the installed source, because installs from two commits can have the same version."""
    digest = hashlib.sha256()
    for folder in (str(Path(__file__).parent), *jaxserve_kernels.__path__, *jaxserve_sharding.__path__):
        for path in sorted(Path(folder).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                digest.update(path.read_bytes())
    return digest.hexdigest()


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Returns the version of each of these packages that is installed."""
    found = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
