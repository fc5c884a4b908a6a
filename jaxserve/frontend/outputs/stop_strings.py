"""Finds stop strings in streamed text, and holds back only the text that may still become one."""

from collections.abc import Sequence


class StopStrings:
    """Matches the stop strings of one choice."""

    def __init__(self, stops: Sequence[str], *, include_in_output: bool) -> None:
        self._stops = stops
        self._include_in_output = include_in_output
        # The longest suffix of the text so far that is the start of a stop string. It is held back from the reader,
        # unless stop strings are included in the output.
        self._tail = ""

    def push(self, new_text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that may be sent now, and the stop string that ended it, if one did."""
        if not self._stops:
            return new_text, None
        num_old = len(self._tail)
        text = self._tail + new_text

        matches = []
        for stop in self._stops:
            earliest_start = max(num_old - len(stop) + 1, 0)  # A match must end in the new text.
            start = text.find(stop, earliest_start)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches and may_stop:
            # The first match to end wins, so the result does not depend on how tokens split the text.
            end, start, stop = min(matches)
            self._tail = ""
            if self._include_in_output:
                return text[num_old:end], stop
            return text[:start], stop

        tail_start = 0
        while tail_start < len(text) and not self._may_become_stop(text[tail_start:]):
            tail_start += 1
        self._tail = text[tail_start:]
        if self._include_in_output:
            return new_text, None
        return text[:tail_start], None

    def flush(self) -> str:
        """Returns the text that was held back."""
        return "" if self._include_in_output else self._tail

    def _may_become_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
