"""The result of one of doctor's checks."""

from dataclasses import dataclass
from typing import Literal

from jaxserve.errors import StartupError


@dataclass(frozen=True)
class Finding:
    """One line of doctor's output. Its fields are the keys of `doctor --json`."""

    check: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None  # Every warning and failure has one.

    @classmethod
    def from_error(cls, check: str, error: StartupError) -> "Finding":
        return cls(check, "fail", error.problem, error.fix)
