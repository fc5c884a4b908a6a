"""Collects what is reported about one request, from its arrival at an API to its end."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxserve.frontend.live import LiveRequest
from jaxserve.frontend.metrics import SERVER_ERRORS
from jaxserve_client.errors import JaxserveError


class Timings(NamedTuple):
    """The seconds from a request's arrival in the front end to each event. None means that it never came."""

    first_step: float | None = None
    first_token: float | None = None
    last_token: float | None = None


class TokenCounts(NamedTuple):
    """The sums over a request's prompts and choices."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


@dataclass(eq=False, slots=True)
class RequestRecord:
    """An API makes one for each request, and has it reported with `RequestReporter.reporting`."""

    request_id: str
    call: str  # The HTTP method and path, or the name of the RPC.
    headers: Mapping[str, str] = field(default_factory=dict)  # Only the trace context is read from them.
    is_inference: bool = False  # It asks the model to run, and so gets a span even if it is refused.
    is_probe: bool = False  # It is a health check or a scrape.
    start_time: float = field(default_factory=time.monotonic)
    status: str = ""  # HTTP sets its own. Any other request gets the name of a gRPC status when it ends.
    error: Exception | None = None
    live: LiveRequest | None = None  # The front end sets this when it has accepted the request.
    seconds: float = 0  # From its start to its end.

    @property
    def server_at_fault(self) -> bool:
        """Whether the request failed through no mistake of its client."""
        if isinstance(self.error, JaxserveError):
            return isinstance(self.error, SERVER_ERRORS)
        return self.status in ("500", "UNKNOWN")

    @property
    def finish_reasons(self) -> list[str]:
        choices = self.live.stream.choices if self.live else []
        return sorted({choice.finish_reason for choice in choices if choice.finish_reason})

    @property
    def num_recoveries(self) -> int:
        """How often the request went on with another engine."""
        events = self.live.recovery_events if self.live else []
        return sum(event.name != "engine_crashed" for event in events)

    def token_counts(self) -> TokenCounts:
        if not self.live:
            return TokenCounts()
        stream = self.live.stream
        num_generated = sum(len(choice.tokens) for choice in stream.choices)  # The client may not have read them all.
        return TokenCounts(stream.usage.prompt_tokens, stream.usage.cached_tokens, num_generated)

    def timings(self) -> Timings:
        """Of several choices, the earliest first step and first token count, and the latest last token."""
        choices = self.live.choice_times if self.live else []
        first_steps = [times.first_step - times.arrival for times in choices if times.first_step]
        first_tokens = [times.first_token - times.arrival for times in choices if times.first_token]
        last_tokens = [times.last_token - times.arrival for times in choices if times.last_token]
        return Timings(min(first_steps, default=None), min(first_tokens, default=None), max(last_tokens, default=None))
