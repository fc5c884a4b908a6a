"""Decides which of a lost engine's prompts may move to another replica, and which could crash that one too.

A prompt has proved itself once each of its running choices has got a few tokens from the engine. Such a prompt moves
at once, but only from the first crash that it may have caused. The others stay until the crash is diagnosed. If a
request may have caused it, they wait for the replica's next engine, where `crash_isolation.py` finds the culprit.
"""

from collections.abc import Collection

from jaxserve.frontend.crash_isolation import TOKENS_TO_CLEAR
from jaxserve.frontend.killer_requests import are_alike
from jaxserve.frontend.live import LiveChoice, LivePrompt


class Quarantine:
    """The prompts that must stay on one replica."""

    def __init__(self, replica: int) -> None:
        self._replica = replica
        self.prompts: set[LivePrompt] = set()
        # These two describe a silence whose cause is not known yet.
        self._running: set[LivePrompt] = set()
        self._doubtful: set[LivePrompt] = set()

    def __contains__(self, prompt: LivePrompt) -> bool:
        return prompt in self.prompts or prompt in self._doubtful

    def on_silent(self, running_choices: Collection[LiveChoice]) -> None:
        """Takes the choices that may have been in a step when the engine fell silent."""
        for choice in running_choices:
            has_proved_itself = len(choice.stream.tokens) - choice.num_tokens_when_sent >= TOKENS_TO_CLEAR
            if not has_proved_itself or choice.prompt.crashed_replicas:
                self._doubtful.add(choice.prompt)
        self._running = {choice.prompt for choice in running_choices}
        for prompt in self._running:
            prompt.crashed_replicas.append(self._replica)

    def on_diagnosis(self, *, request_may_be_cause: bool) -> None:
        if request_may_be_cause:
            self.prompts |= self._doubtful
        else:
            for prompt in self._running:
                prompt.crashed_replicas.remove(self._replica)
        self._running = set()
        self._doubtful = set()

    def add_if_alike(self, prompt: LivePrompt) -> bool:
        """Keeps a prompt that is another attempt at one that is kept here. Returns whether it is."""
        for kept in (self.prompts, self._doubtful):
            if any(are_alike(prompt, other) for other in kept):
                kept.add(prompt)
                return True
        return False
