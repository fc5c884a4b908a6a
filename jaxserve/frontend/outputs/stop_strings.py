"""Finds stop strings in text as it arrives, holding back only what may yet become one."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops, self._include = stops, include
        self._tail = ""  # The longest end of the text that a stop string starts with.

    def push(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that may be sent now, and the stop string that ended it, if one did."""
        if not self._stops:
            return text, None
        old, text = len(self._tail), self._tail + text
        sent = old if self._include else 0  # With `include`, there is no reason to hold anything back.
        # A match must end in the new text. The first to end wins, so it does not matter how tokens cut the text.
        starts = ((text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if found and may_stop:
            end, start, stop = min(found)
            self._tail = ""
            return text[sent : end if self._include else start], stop
        start = 0
        while start < len(text) and not self._may_become_stop(text[start:]):
            start += 1
        self._tail = text[start:]
        return text[sent:] if self._include else text[:start], None

    def _may_become_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)

    def flush(self) -> str:
        return "" if self._include else self._tail
