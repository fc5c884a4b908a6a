"""Keeps the engines' outputs from taking all of the front end's time.

Several replicas can make tokens faster than one core handles them. The event loop would then hardly ever write to a
client or accept a request. So the outputs wait in their sockets, which in the end slows the engines.
"""

MAX_SHARE = 0.75  # Of the time. The rest is enough, since a stream's waiting tokens are merged into one write.
_BURST_SECONDS = 0.02  # Outputs may run this far ahead of their share before any waits.
_MAX_COUNTED_SECONDS = 0.05  # If an output took longer than this, the process was held up by something else.


class OutputPacer:
    """All replicas of a server share one."""

    def __init__(self) -> None:
        self._even_at = 0.0  # When the outputs so far will have had no more than their share.

    def pause_after(self, start: float, end: float) -> float:
        """Takes the times between which an output was handled. Returns the seconds to wait before reading the next."""
        seconds = min(end - start, _MAX_COUNTED_SECONDS)
        self._even_at = max(self._even_at, end - seconds) + seconds / MAX_SHARE
        ahead = self._even_at - end
        return ahead if ahead > _BURST_SECONDS else 0
