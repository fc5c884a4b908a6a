"""Writes a converted checkpoint: first to OUT.partial, which is renamed to OUT once all of it is on the disk."""

import contextlib
import fcntl
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from jaxserve.checkpoint.orbax.reader import FORMAT, MANIFEST, WEIGHTS, Manifest, ManifestEntry
from jaxserve.checkpoint.tensors import DTYPES, CheckpointReader
from jaxserve.errors import StartupError
from jaxserve_sharding.byte_sizes import format_bytes


def check_destination(out: Path) -> None:
    """Raises StartupError unless a new folder can be renamed to `out`."""
    with _explain_write_errors(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise StartupError(f"{out} exists already, and convert overwrites nothing", "another OUT, or remove it")
        if out.exists() and (os.path.ismount(out) or out.samefile(".")):
            problem = f"{out} is in use as a mount or as the working folder"
            raise StartupError(problem, f"a new folder in it: {out / 'model'}")


def write(
    out: Path,
    tensors: CheckpointReader,
    names: Sequence[str],
    files: Mapping[str, Path],
    progress: Callable[[int, int], None],
) -> int:
    """Writes the tensors with these names, and copies of `files`. Returns the bytes of weights that it wrote.

    `progress` is called with the bytes that are done, and with the total.
    """
    # This imports JAX, which a command with a mistake in it should not have to wait for.
    from jaxserve.checkpoint.orbax.writer import write_tensors

    sizes = {}
    for name in names:
        header = tensors.headers[name]
        sizes[name] = math.prod(header.shape) * np.dtype(DTYPES[header.dtype]).itemsize
    total_bytes = sum(sizes.values())
    done_bytes = 0

    def read(name: str) -> np.ndarray:
        nonlocal done_bytes
        progress(done_bytes, total_bytes)
        done_bytes += sizes[name]
        return tensors.read(name, ())

    with _staging_folder(out) as folder:
        free_bytes = shutil.disk_usage(folder).free
        if free_bytes < total_bytes:
            problem = f"the weights take {format_bytes(total_bytes)}"
            problem += f", but {out.parent} has {format_bytes(free_bytes)} free"
            raise StartupError(problem, "an OUT on a larger disk")
        for name, path in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        write_tensors(folder / WEIGHTS, names, read)
        manifest = _make_manifest(folder, tensors, names, list(files))
        _flush(*folder.rglob("*"))
        (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest) + b"\n")
    progress(total_bytes, total_bytes)
    return total_bytes


def _make_manifest(folder: Path, tensors: CheckpointReader, names: Sequence[str], small_files: list[str]) -> Manifest:
    entries = {}
    for name in names:
        header = tensors.headers[name]
        entries[name] = ManifestEntry(header.dtype, header.shape, tensors.digest(name))
    file_sizes: dict[str, int | None] = dict.fromkeys(small_files)
    for path in sorted((folder / WEIGHTS).rglob("*")):
        if path.is_file():
            file_sizes[str(path.relative_to(folder))] = path.stat().st_size
    return Manifest(FORMAT, entries, file_sizes)


@contextlib.contextmanager
def _explain_write_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{out} cannot be written: {error}", "check its disk and its permissions") from None


@contextlib.contextmanager
def _staging_folder(out: Path) -> Iterator[Path]:
    """Yields OUT.partial, empty and locked, and renames it to OUT on success.

    An existing one is emptied only if its manifest shows that an earlier run left it unfinished, and it is not locked.
    """
    folder = out.with_name(f"{out.name}.partial")
    unfinished = msgspec.json.encode(Manifest(FORMAT))
    marker = folder / MANIFEST
    with _explain_write_errors(out):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (marker.exists() and marker.read_bytes() in (b"", unfinished)):
            raise StartupError(f"{folder} is in the way, and is not one that convert has left unfinished", "move it")
        with marker.open("ab") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"another jaxserve convert is writing {out}", "wait for it") from None
            try:
                marker.write_bytes(unfinished)
                _remove_all_but_manifest(folder)
                yield folder
                _flush(marker, folder)
                folder.rename(out)
            except BaseException as error:
                with contextlib.suppress(OSError):
                    _remove_all_but_manifest(folder)
                    if isinstance(error, Exception):  # After a signal Orbax may still be writing, so the marker stays.
                        shutil.rmtree(folder)
                raise
        _flush(out.parent)


def _remove_all_but_manifest(folder: Path) -> None:
    for path in set(folder.iterdir()) - {folder / MANIFEST}:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
