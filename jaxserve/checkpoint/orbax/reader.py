"""Reads the folder that `convert` writes: an Orbax checkpoint, the model's small files, and a manifest of it all.

It is read with TensorStore, in which Orbax keeps arrays, because Orbax itself restores only whole tensors or even
shares of them, and a shard here is made of padded and fused parts.
"""

import functools
import os
import threading
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jaxserve.checkpoint.files import read_json
from jaxserve.checkpoint.held_files import HeldFiles, hold
from jaxserve.checkpoint.tensors import TensorHeader
from jaxserve.errors import StartupError

FORMAT = 1
MANIFEST = "jaxserve.json"
WEIGHTS = "weights"
OCDBT_MANIFEST = f"{WEIGHTS}/manifest.ocdbt"

_CONVERT_AGAIN = "run jaxserve convert again, or copy the whole folder again"
# Consecutive reads, and the shards of neighbouring devices, share chunks. Each reading thread needs a row of them.
_CACHE_BYTES_PER_THREAD = 2**26


class ManifestEntry(msgspec.Struct):
    """What the manifest says of one tensor."""

    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    digest: str  # As `SafetensorsReader.digest` gave it, so that the hosts of one server may mix both forms.


class _ManifestVersion(msgspec.Struct):
    format: int


class Manifest(_ManifestVersion):
    """The contents of jaxserve.json. It is written first with only its version, and again once all else is on disk."""

    tensors: dict[str, ManifestEntry] = {}
    files: dict[str, int | None] = {}  # Each file's size, or None for one that a user may edit, such as the template.


def is_converted(folder: Path) -> bool:
    if (folder / MANIFEST).exists():
        return True
    if (folder / WEIGHTS / "_METADATA").exists() and not any(folder.glob("*.safetensors")):
        raise StartupError(f"{folder} is half-written: it has Orbax weights, but no {MANIFEST}", _CONVERT_AGAIN)
    return False


def read_manifest(folder: Path) -> Manifest:
    """Reads the manifest, and refuses a folder that is incomplete or is in another format."""
    version = read_json(folder / MANIFEST, _ManifestVersion).format
    if version != FORMAT:
        kind = "newer" if version > FORMAT else "unknown"
        problem = f"{folder} is in the {kind} checkpoint format {version}, and this jaxserve reads format {FORMAT}"
        raise StartupError(problem, "upgrade jaxserve, or convert the model again with this one")
    manifest = read_json(folder / MANIFEST, Manifest)
    if not manifest.files:
        raise StartupError(f"{folder} is half-written: jaxserve convert has not finished it", _CONVERT_AGAIN)
    for name, expected_size in manifest.files.items():
        path = folder / name
        if not path.is_file():
            raise StartupError(f"{folder} is half-written: {name} is missing", _CONVERT_AGAIN)
        size = path.stat().st_size
        if expected_size is not None and size != expected_size:
            problem = f"{folder} is half-written: {name} has {size} of its {expected_size} bytes"
            raise StartupError(problem, _CONVERT_AGAIN)
    return manifest


class ConvertedReader:
    """Reads tensors from a converted checkpoint. Creating it reads only the manifest."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self.files = hold(folder, [name for name in manifest.files if name.startswith(f"{WEIGHTS}/")])
        self._entries = manifest.tensors
        self.headers = {
            name: TensorHeader(folder / WEIGHTS, entry.dtype, entry.shape) for name, entry in self._entries.items()
        }
        self._arrays = OrbaxArrays(self.files)

    def digest(self, name: str) -> str:
        return self._entries[name].digest

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        return self._arrays.read(name, index)


class OrbaxArrays:
    """Reads the arrays of an Orbax checkpoint from its open files, and from nothing else."""

    def __init__(self, files: HeldFiles) -> None:
        self._files = files
        self._arrays_by_name: dict[str, Any] = {}
        self._opening = threading.Lock()
        self._num_threads = min(os.cpu_count() or 1, 16)

    def read(self, name: str, index: tuple[slice, ...], out: np.ndarray | None = None) -> np.ndarray:
        try:
            with self._opening:
                array = self._open(name)
            return np.asarray(array[index].read().result())
        except ValueError as error:
            cause = f"{name}: {str(error).partition(' [')[0][:200]}"
            raise StartupError(f"{self._files.folder / WEIGHTS} is damaged ({cause})", _CONVERT_AGAIN) from None

    def _open(self, name: str) -> Any:
        import tensorstore

        if name not in self._arrays_by_name:
            spec = {"driver": "zarr3", "recheck_cached_data": False}
            spec["fill_missing_data_reads"] = False  # A chunk that is lost must not read as zeros.
            opening = tensorstore.open(spec, read=True, kvstore=self._store / f"{name}/", context=self._context)
            self._arrays_by_name[name] = opening.result()
        return self._arrays_by_name[name]

    @functools.cached_property
    def _store(self) -> Any:
        import tensorstore

        # This stack maps each file's name to the path of its descriptor.
        layers = [
            {"exact": name, "strip_prefix": len(name), "base": {"driver": "file", "path": self._files.path(name)}}
            for name in self._files.descriptors
        ]
        base = {"driver": "kvstack", "layers": layers, "path": f"{WEIGHTS}/"}
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=self._context).result()

    @functools.cached_property
    def _context(self) -> Any:
        import tensorstore

        return tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES_PER_THREAD * self._num_threads}})
