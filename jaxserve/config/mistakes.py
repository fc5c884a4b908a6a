"""The errors with which all mistakes in the settings are reported together."""

from collections.abc import Sequence

from jaxserve.errors import StartupError


def no_model_error(num_api_keys: int) -> StartupError:
    fix = "HuggingFaceTB/SmolLM2-135M-Instruct as the first argument"
    if num_api_keys > 1:  # The model's name was probably taken for one more key.
        fix = "MODEL before --api-key, which takes several keys"
    return StartupError("no model was given", fix)


class Conflict(StartupError):
    """Settings that are each valid, but not together."""

    def __init__(self, settings: Sequence[str], problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.settings = settings


class SettingsError(StartupError):
    """One or more mistakes. Its text has the problem and the fix of each."""

    def __init__(self, mistakes: Sequence[StartupError]) -> None:
        problems = "; ".join(mistake.problem for mistake in mistakes)
        fixes = "; ".join(mistake.fix for mistake in mistakes)
        super().__init__(problems, fixes)
        self.mistakes = mistakes

    def __str__(self) -> str:
        return "\nerror: ".join(map(str, self.mistakes))
