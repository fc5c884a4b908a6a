"""Reads the folder that `convert` writes: an Orbax checkpoint, the model's small files, and a manifest of it all.

It is read with TensorStore, in which Orbax keeps arrays, because Orbax itself restores only whole tensors or even
shares of them, and a shard here is made of padded and fused parts.
"""

import functools
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jaxserve.checkpoint.files import read_json
from jaxserve.checkpoint.held_files import HeldFiles, hold
from jaxserve.checkpoint.tensors import Header
from jaxserve.errors import StartupError

FORMAT = 1
MANIFEST, WEIGHTS = "jaxserve.json", "weights"
OCDBT_MANIFEST = f"{WEIGHTS}/manifest.ocdbt"

_AGAIN = "run jaxserve convert again, or copy the whole folder again"
_CACHE_BYTES = 2**27  # Consecutive reads, and the shards of neighbouring devices, share chunks.


class Entry(msgspec.Struct):
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    digest: str  # As `Safetensors.digest` gave it, so that one host may read either form.


class _Version(msgspec.Struct):
    format: int


class Manifest(_Version):
    """It is written first with its version alone, and again when all else is on the disk."""

    tensors: dict[str, Entry] = {}
    files: dict[str, int | None] = {}  # With its size, unless it is one that a user may edit, such as the template.


def is_converted(folder: Path) -> bool:
    if (folder / MANIFEST).exists():
        return True
    if (folder / WEIGHTS / "_METADATA").exists() and not any(folder.glob("*.safetensors")):
        raise StartupError(f"{folder} is half-written: it has Orbax weights, but no {MANIFEST}", _AGAIN)
    return False


def read_manifest(folder: Path) -> Manifest:
    """Refuses a folder that is newer than this code, or is not whole."""
    if (version := read_json(folder / MANIFEST, _Version).format) != FORMAT:
        kind = "newer" if version > FORMAT else "unknown"
        problem = f"{folder} is in the {kind} checkpoint format {version}, and this jaxserve reads format {FORMAT}"
        raise StartupError(problem, "upgrade jaxserve, or convert the model again with this one")
    manifest = read_json(folder / MANIFEST, Manifest)
    if not manifest.files:
        raise StartupError(f"{folder} is half-written: jaxserve convert has not finished it", _AGAIN)
    for name, size in manifest.files.items():
        path = folder / name
        found = path.stat().st_size if path.is_file() else None
        if found is None or size not in (None, found):
            state = "is missing" if found is None else f"has {found} of its {size} bytes"
            raise StartupError(f"{folder} is half-written: {name} {state}", _AGAIN)
    return manifest


class Converted:
    """Opening reads the manifest alone."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self.files = hold(folder, [name for name in manifest.files if name.startswith(f"{WEIGHTS}/")])
        self._entries = manifest.tensors
        self.headers = {name: Header(folder / WEIGHTS, each.dtype, each.shape) for name, each in self._entries.items()}
        self._arrays = OrbaxArrays(self.files)

    def digest(self, name: str) -> str:
        return self._entries[name].digest

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        return self._arrays.read(name, index)


class OrbaxArrays:
    """Reads the arrays of an Orbax checkpoint from its open files, and from nothing else."""

    def __init__(self, files: HeldFiles) -> None:
        self._files = files
        self._opened: dict[str, Any] = {}

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        try:
            return np.asarray(self._open(name)[index].read().result())
        except ValueError as error:
            cause = f"{name}: {str(error).partition(' [')[0][:200]}"
            raise StartupError(f"{self._files.folder / WEIGHTS} is damaged ({cause})", _AGAIN) from None

    def _open(self, name: str) -> Any:
        import tensorstore

        if name not in self._opened:
            spec = {"driver": "zarr3", "recheck_cached_data": False}
            spec["fill_missing_data_reads"] = False  # A chunk that is lost must not read as zeros.
            self._opened[name] = tensorstore.open(
                spec, read=True, kvstore=self._store / f"{name}/", context=self._context
            ).result()
        return self._opened[name]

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

        return tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})
