"""Reads a checkpoint's small files, and says what is wrong with a damaged one."""

from pathlib import Path
from typing import TypeVar

import msgspec

from jaxserve.errors import StartupError

T = TypeVar("T")

_LFS_POINTER = b"version https://git-lfs"


def damaged(path: Path, cause: object) -> StartupError:
    """Returns the error for a file that could not be read or parsed."""
    try:
        with path.open("rb") as file:
            is_lfs_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except FileNotFoundError:
        return StartupError(f"{path} is missing", "download or copy the checkpoint again")
    except OSError as error:
        return StartupError(f"{path} cannot be read: {error.strerror}", "check the file and its permissions")
    if is_lfs_pointer:
        return StartupError(f"{path} is a Git LFS pointer, not the file itself", f"git -C {path.parent} lfs pull")
    return StartupError(f"{path} is cut off or damaged ({cause})", "download or copy it again")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise damaged(path, error) from None


def read_json(path: Path, result_type: type[T], *, optional: bool = False) -> T:
    """Reads a JSON file as `result_type`. An optional file that is absent reads as an empty object."""
    text = "{}" if optional and not path.exists() else read_text(path)
    try:
        return msgspec.json.decode(text, type=result_type)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not as expected: {error}", "correct it, or download it again") from None
    except msgspec.DecodeError as error:
        raise damaged(path, error) from None
