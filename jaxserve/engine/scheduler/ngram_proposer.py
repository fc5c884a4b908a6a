"""Proposes draft tokens by prompt lookup: the tokens that followed the latest n-gram the last time that it occurred."""

import sys

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.scheduler.proposer import ScheduledRow
from jaxserve.engine.scheduler.step import Step

_FIRST_REQUIRED_STREAK = 3
_MAX_REQUIRED_STREAK = 15
_SURE_STREAK = 48  # A copy that has gone on for this long seldom ends within the next drafts.


class NgramProposer:
    """A wrong draft costs time, while a prediction that is only watched costs none.

    So drafting starts once a match has predicted some tokens correctly, and drafts at most as many as it has predicted.
    The required streak falls while a request's drafts are accepted, and rises when they are rejected.
    """

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        self._text = ""  # It has a character for each token, since `str.rfind` is fast and needs no index.
        self._source = 0  # The next token is expected to repeat the one at this position. 0 is no match.
        self._streak = 0
        self._required_streak = _FIRST_REQUIRED_STREAK
        self._follows_miss = False  # The drafts in flight were made for another place, and will be rejected.

    @property
    def wants_result(self) -> bool:
        """Without it, the next drafts assume that all were accepted, and a miss then costs a step."""
        return self._streak < _SURE_STREAK

    def propose(self, tokens: list[int], num_in_flight: int, max_drafts: int) -> list[int]:
        new_tokens = tokens[len(self._text) :]
        if new_tokens:
            self._text += "".join([chr(token % sys.maxunicode) for token in new_tokens])
            if self._source and tokens[self._source : self._source + len(new_tokens)] == new_tokens:
                self._source += len(new_tokens)
                self._streak += len(new_tokens)
            else:
                self._source = self._find_match()
                self._streak = 0
        if not self._source or self._streak < self._required_streak:
            return []

        count = min(max_drafts, self._settings.num_speculative_tokens)
        if self._required_streak:
            count = min(count, self._streak)
        if self._follows_miss:
            num_in_flight = min(num_in_flight, 1)
        period = len(tokens) - self._source  # A copy that catches up with itself repeats.
        return [tokens[self._source + offset % period] for offset in range(num_in_flight, num_in_flight + count)]

    def schedule(self, step: Step, row: ScheduledRow) -> int:
        """Prompt lookup has no work for the device."""
        return 0

    def record_acceptance(self, num_drafted: int, num_accepted: int, *, more_in_flight: bool) -> None:
        follows_miss = self._follows_miss
        num_assumed = 0 if follows_miss else num_drafted
        self._follows_miss = more_in_flight and num_accepted != num_assumed
        if follows_miss:
            return
        if num_accepted == 0:
            self._required_streak = min(2 * self._required_streak + 1, _MAX_REQUIRED_STREAK)
        elif num_accepted == num_drafted:
            self._required_streak //= 4
        elif 2 * num_accepted >= num_drafted:
            self._required_streak //= 2

    def _find_match(self) -> int:
        """Returns the end of the latest among the longest matches, or 0 if there is none."""
        match_end = 0
        search_end = len(self._text) - 1
        for length in range(self._settings.prompt_lookup_min, self._settings.prompt_lookup_max + 1):
            start = self._text.rfind(self._text[-length:], 0, search_end)
            if start < 0:
                break
            match_end = start + length
            search_end = match_end  # A longer match can end no later than a shorter one.
        return match_end
