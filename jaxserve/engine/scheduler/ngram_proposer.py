"""Guesses a request's next tokens: those that followed the last time that its latest few occurred."""

import sys

from jaxserve.config.speculative import SpeculativeConfig

_FIRST_PATIENCE, _MOST_PATIENCE = 3, 15


class NgramProposer:
    """A wrong draft costs time, and a guess that is only watched costs none. So until a request's drafts have proved
    good, a place in its text has to foretell some tokens first, and is trusted for only as many again."""

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        self._text = ""  # A character for each token, since `str.rfind` needs no index and is quick.
        self._source = 0  # Where the next token is expected to be copied from. 0 is nowhere.
        self._streak, self._patience = 0, _FIRST_PATIENCE  # Tokens that it has foretold, and that it has to.

    def propose(self, tokens: list[int], pending: int, most: int) -> list[int]:
        """What may follow `tokens` and the `pending` ones that are still on the device."""
        if new := tokens[len(self._text) :]:
            self._text += "".join([chr(token % sys.maxunicode) for token in new])
            if self._source and tokens[self._source : self._source + len(new)] == new:
                self._source, self._streak = self._source + len(new), self._streak + len(new)
            else:
                self._source, self._streak = self._look_up(), 0
        if not self._source or self._streak < self._patience:
            return []
        period = len(tokens) - self._source  # A copy that catches up with itself repeats.
        count = min(most, self._settings.num_speculative_tokens, self._streak if self._patience else most)
        return [tokens[self._source + at % period] for at in range(pending, pending + count)]

    def judge(self, drafted: int, accepted: int) -> None:
        if not accepted:
            self._patience = min(2 * self._patience + 1, _MOST_PATIENCE)
        elif 2 * accepted >= drafted:
            self._patience //= 4 if accepted == drafted else 2

    def _look_up(self) -> int:
        """The end of the latest among the longest matches. One that is longer can end no later than a shorter one."""
        found, end = 0, len(self._text) - 1
        for length in range(self._settings.prompt_lookup_min, self._settings.prompt_lookup_max + 1):
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            found = end = start + length
        return found
