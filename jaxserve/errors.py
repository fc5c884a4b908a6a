"""The errors that say why a server did not start, or could not keep running."""

from collections.abc import Sequence

from jaxserve_client.errors import JaxserveError


class StartupError(JaxserveError):
    """Says what is wrong, in one line, and what to do about it."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem = " ".join(problem.split()).rstrip(".")
        self.fix = fix
        super().__init__(f"{self.problem}.\n  try: {fix}")


class EngineCrashError(StartupError):
    """The engine crashed, through no mistake in the settings or the checkpoint."""

    def __init__(self, problem: str, fix: str, last_lines: Sequence[str] = ()) -> None:
        super().__init__(problem, fix)
        self.last_lines = last_lines
