"""Decides which of a lost engine's prompts may move to another replica, and which could crash that one too.

A prompt has proved itself once each of its running choices has got a few tokens from the engine, or once a repeat of it
has. Such a prompt moves at once, but only from the first crash that it may have caused. The others stay until the crash
is diagnosed. If a request may have caused it, they wait for the replica's next engine, where `crash_isolation.py` finds
the culprit.
"""

from collections.abc import Collection

from jaxserve.frontend.crash_isolation import TOKENS_TO_CLEAR
from jaxserve.frontend.killer_requests import fingerprint
from jaxserve.frontend.live import LiveChoice, LivePrompt


class Quarantine:
    """The prompts that must stay on one replica. It is true while any of them waits for a verdict."""

    def __init__(self, replica: int) -> None:
        self._replica = replica
        # These two map each prompt's fingerprint to its attempts. One that has ended stays, as it may be sent again.
        self._suspects: dict[bytes, set[LivePrompt]] = {}
        self._doubtful: dict[bytes, set[LivePrompt]] = {}  # Those of a silence whose cause is not known yet.
        self._running: set[LivePrompt] = set()  # All that may have caused that silence.

    def __bool__(self) -> bool:
        return bool(self._suspects)

    def __contains__(self, prompt: LivePrompt) -> bool:
        key = prompt.fingerprint  # Any prompt that is kept here has one.
        if key is None:
            return False
        return prompt in self._suspects.get(key, ()) or prompt in self._doubtful.get(key, ())

    def clear(self) -> None:
        self._suspects.clear()

    def on_silent(self, running_choices: Collection[LiveChoice]) -> None:
        """Takes the choices that may have been in a step when the engine fell silent."""
        self._running = {choice.prompt for choice in running_choices}
        new = {choice.prompt for choice in running_choices if not _has_proved_itself(choice)}
        unproven = _without_repeats(new, self._running - new)
        for prompt in self._running:
            if prompt in unproven or prompt.crashed_replicas:
                self._doubtful.setdefault(fingerprint(prompt), set()).add(prompt)
            prompt.crashed_replicas.append(self._replica)

    def on_diagnosis(self, *, request_may_be_cause: bool) -> None:
        if request_may_be_cause:
            for key, attempts in self._doubtful.items():
                self._suspects.setdefault(key, set()).update(attempts)
        else:
            for prompt in self._running:
                prompt.crashed_replicas.remove(self._replica)
        self._running = set()
        self._doubtful = {}

    def add_if_repeat(self, prompt: LivePrompt) -> bool:
        """Keeps a prompt that is another attempt at one that is kept here, unless it is well into its reply.

        Returns whether it is kept.
        """
        for kept in (self._suspects, self._doubtful):
            if kept and fingerprint(prompt) in kept and not _is_under_way(prompt):
                kept[fingerprint(prompt)].add(prompt)
                return True
        return False


def _has_proved_itself(choice: LiveChoice) -> bool:
    return len(choice.stream.tokens) - choice.num_tokens_when_sent >= TOKENS_TO_CLEAR


def _is_under_way(prompt: LivePrompt) -> bool:
    return any(len(choice.stream.tokens) >= TOKENS_TO_CLEAR for choice in prompt.choices.values())


def _without_repeats(prompts: set[LivePrompt], others: set[LivePrompt]) -> set[LivePrompt]:
    """Returns the prompts that repeat none of the others. Of those, it hashes only the ones of a matching length."""
    lengths = {len(prompt.params.prompt) for prompt in prompts}
    known = {fingerprint(other) for other in others if len(other.params.prompt) in lengths}
    return {prompt for prompt in prompts if fingerprint(prompt) not in known}
