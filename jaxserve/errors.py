"""Why a server did not start."""

from collections.abc import Sequence

from jaxserve_client.errors import JaxserveError


class StartupError(JaxserveError):
    """What is wrong, in one line, and what to do about it."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = " ".join(problem.split()).rstrip("."), fix
        super().__init__(f"{self.problem}.\n  try: {fix}")


class EngineCrashError(StartupError):
    """The engine ended by itself, through no mistake in the settings or the checkpoint."""

    def __init__(self, problem: str, fix: str, last_lines: Sequence[str] = ()) -> None:
        super().__init__(problem, fix)
        self.last_lines = last_lines
