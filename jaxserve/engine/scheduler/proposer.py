"""The interface of what proposes a running request's draft tokens: prompt lookup, a draft model or an EAGLE-3 head."""

from typing import NamedTuple, Protocol

from jaxserve.engine.scheduler.step import Step


class ScheduledRow(NamedTuple):
    """The row that a request has just been given in a step."""

    start: int  # The position of its first token.
    token_index: int  # That token's index among the step's tokens.


class Proposer(Protocol):
    @property
    def wants_result(self) -> bool:
        """Whether its next drafts would be much better if it knew the result of its latest."""

    def propose(self, tokens: list[int], num_in_flight: int, max_drafts: int) -> list[int]:
        """Returns what may follow `tokens` and those in flight. `num_in_flight` counts the drafts among those too."""

    def schedule(self, step: Step, row: ScheduledRow) -> int:
        """Adds the drafter's work after this row to the step. Returns how many tokens past the row it writes KV for."""

    def record_acceptance(self, num_drafted: int, num_accepted: int, *, more_in_flight: bool) -> None:
        """With `more_in_flight`, the next drafts were proposed before this result was known."""
