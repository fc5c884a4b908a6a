"""Writes a converted checkpoint: beside its place first, and into it only once all of it is on the disk."""

import contextlib
import fcntl
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from jaxserve.checkpoint.open import Stored
from jaxserve.checkpoint.orbax.reader import FORMAT, MANIFEST, WEIGHTS, Entry, Manifest
from jaxserve.checkpoint.tensors import DTYPES
from jaxserve.errors import StartupError
from jaxserve_sharding.memory import format_bytes


def check_destination(out: Path) -> None:
    with _writing(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise StartupError(f"{out} exists already, and convert overwrites nothing", "another OUT, or remove it")
        if out.exists() and (os.path.ismount(out) or out.samefile(".")):
            problem = f"{out} is in use as a mount or as the working folder"
            raise StartupError(problem, f"a new folder in it: {out / 'model'}")


def write(
    out: Path, tensors: Stored, names: Sequence[str], files: Mapping[str, Path], progress: Callable[[int, int], None]
) -> int:
    """Takes the tensors with these names, and copies of `files`. Progress and the result are bytes of weights."""
    from jaxserve.checkpoint.orbax.writer import write_tensors  # Imports JAX, which a mistake need not wait for.

    headers = {name: tensors.headers[name] for name in names}
    sizes = {name: math.prod(each.shape) * np.dtype(DTYPES[each.dtype]).itemsize for name, each in headers.items()}
    total, done = sum(sizes.values()), 0

    def read(name: str) -> np.ndarray:
        nonlocal done
        progress(done, total)
        done += sizes[name]
        return tensors.read(name, ())

    with _staged(out) as folder:
        if (free := shutil.disk_usage(folder).free) < total:
            problem = f"the weights take {format_bytes(total)}, but {out.parent} has {format_bytes(free)} free"
            raise StartupError(problem, "an OUT on a larger disk")
        for name, path in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        write_tensors(folder / WEIGHTS, names, read)
        stored = sorted(path for path in (folder / WEIGHTS).rglob("*") if path.is_file())
        manifest = Manifest(
            FORMAT,
            {name: Entry(header.dtype, header.shape, tensors.digest(name)) for name, header in headers.items()},
            dict.fromkeys(files) | {str(path.relative_to(folder)): path.stat().st_size for path in stored},
        )
        _flush(*folder.rglob("*"))
        (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest) + b"\n")
    progress(total, total)
    return total


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{out} cannot be written: {error}", "check its disk and its permissions") from None


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder is cleared only if its manifest shows that a run left it unfinished, and no run holds that."""
    folder, unfinished = out.with_name(f"{out.name}.partial"), msgspec.json.encode(Manifest(FORMAT))
    marker = folder / MANIFEST
    with _writing(out):
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (marker.exists() and marker.read_bytes() in (b"", unfinished)):
            raise StartupError(f"{folder} is in the way, and is not one that convert has left unfinished", "move it")
        with marker.open("ab") as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"another jaxserve convert is writing {out}", "wait for it") from None
            try:
                marker.write_bytes(unfinished)
                _clear(folder)
                yield folder
                _flush(marker, folder)
                folder.rename(out)
            except BaseException as error:
                with contextlib.suppress(OSError):
                    _clear(folder)
                    if isinstance(error, Exception):  # After a signal Orbax may still be writing, so the marker stays.
                        shutil.rmtree(folder)
                raise
        _flush(out.parent)


def _clear(folder: Path) -> None:
    for left in set(folder.iterdir()) - {folder / MANIFEST}:
        shutil.rmtree(left) if left.is_dir() else left.unlink()


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
