"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

from jaxserve.errors import StartupError


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None  # Every warning and failure has one.

    @classmethod
    def of(cls, check: str, error: StartupError) -> "Finding":
        return cls(check, "fail", error.problem, error.fix)
