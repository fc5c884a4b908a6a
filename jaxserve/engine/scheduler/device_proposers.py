"""The proposers whose drafts are made on the device, right after a step's tokens are sampled.

The drafts stay there for the next step to check. So the host only says which tokens the drafter reads, and how many it
drafts.
"""

from collections import deque

from jaxserve.engine.kv_cache.manager import KvCacheManager
from jaxserve.engine.scheduler.draft_policy import DraftPolicy
from jaxserve.engine.scheduler.proposer import ScheduledRow
from jaxserve.engine.scheduler.request import ScheduledRequest
from jaxserve.engine.scheduler.step import ON_DEVICE, DrafterRow, Step


class DeviceProposer:
    """What a draft model and an EAGLE-3 head have in common."""

    wants_result = False  # The device knows it before it drafts again.

    def __init__(self, request: ScheduledRequest, policy: DraftPolicy, cache: KvCacheManager) -> None:
        self._request = request
        self._policy = policy
        self._cache = cache
        self._num_drafts = 0  # This many are drafted after its latest row.

    def propose(self, tokens: list[int], num_in_flight: int, max_drafts: int) -> list[int]:
        count = min(self._num_drafts, max_drafts)
        return [ON_DEVICE] * count if num_in_flight else self._request.drafts[:count]

    def record_acceptance(self, num_drafted: int, num_accepted: int, *, more_in_flight: bool) -> None:
        self._policy.record(num_drafted, num_accepted)

    def _reserve_drafts(self) -> int:
        """Returns how many tokens may be drafted after the one that the new row samples, and gets their pages."""
        request = self._request
        length = request.most_computed
        room = request.max_length - length - 2  # This row and the next each sample a token of their own.
        wanted = min(self._policy.num_drafts, room)
        if wanted <= 0 or request.num_uncomputed > 0 or not request.may_have_drafts:
            return 0
        return min(wanted, self._cache.reserve(request, length + wanted) - length)

    def _row(self, start: int, end: int, token_index: int = 0) -> DrafterRow:
        """Returns a row of the request's tokens from position `start` to `end`."""
        request = self._request
        tokens = request.tokens[start:end]
        tokens += [ON_DEVICE] * (end - start - len(tokens))
        return DrafterRow(request.id, request.slot, tokens, end, token_index)

    def _draft(self, step: Step, token_index: int = 0) -> None:
        """Has the drafter read what the step samples for the request, and draft after it."""
        position = self._request.num_computed
        row = self._row(position, position + 1, token_index)
        row.num_drafts = self._num_drafts
        step.draft_rows.append(row)


class Eagle3Proposer(DeviceProposer):
    """A head reads each hidden state of the target with the token after it.

    Hidden states last for one step, so the head reads every row, even while nothing is drafted.
    """

    def schedule(self, step: Step, row: ScheduledRow) -> int:
        self._num_drafts = self._reserve_drafts()
        num_filled = self._request.num_computed - row.start
        if self._num_drafts:
            num_filled -= 1
            self._draft(step, row.token_index + num_filled)
        if num_filled:
            step.fill_rows.append(self._row(row.start + 1, row.start + 1 + num_filled, row.token_index))
        return self._num_drafts


class DraftModelProposer(DeviceProposer):
    """A draft model needs only the tokens. So it costs nothing while nothing is drafted, and catches up later."""

    def __init__(self, request: ScheduledRequest, policy: DraftPolicy, cache: KvCacheManager, max_fill: int) -> None:
        """`max_fill` is the most tokens that a step's `fill_rows` may have."""
        super().__init__(request, policy, cache)
        self._max_fill = max_fill
        self._num_read = 0  # Like `num_computed`, this leaves out the drafts in flight.
        self._reads_accepted: deque[bool] = deque()  # For each row with drafts in flight: whether it is drafted after.

    def schedule(self, step: Step, row: ScheduledRow) -> int:
        request = self._request
        is_decoding = row.start >= request.num_prompt_tokens  # The first token does not wait for the draft model.
        num_drafts = self._reserve_drafts() if is_decoding else 0
        if num_drafts and not self._is_caught_up:
            self._catch_up(step)
        self._num_drafts = num_drafts if self._is_caught_up else 0
        if self._num_drafts:
            self._draft(step)
            self._num_read += 1
            self._cache.mark_draft_kv(request, self._num_read)
        if request.id in step.num_drafts:
            self._reads_accepted.append(self._num_drafts > 0)
        return self._num_drafts

    def record_acceptance(self, num_drafted: int, num_accepted: int, *, more_in_flight: bool) -> None:
        super().record_acceptance(num_drafted, num_accepted, more_in_flight=more_in_flight)
        if self._reads_accepted.popleft():
            self._num_read += num_accepted

    @property
    def _is_caught_up(self) -> bool:
        return self._num_read >= self._request.num_computed

    def _catch_up(self, step: Step) -> None:
        """Has the draft model read the tokens that it has missed, as far as the step has room."""
        request = self._request
        if request.num_drafts_in_flight:  # Then the host does not know how many there are.
            return
        self._num_read = max(self._num_read, self._cache.count_draft_kv(request))
        num_unread = request.num_computed - self._num_read
        room = self._max_fill - sum(len(other.tokens) for other in step.fill_rows)
        if num_unread and room and self._policy.is_worth_catching_up(num_unread, request.max_new_tokens):
            end = self._num_read + min(num_unread, room)
            step.fill_rows.append(self._row(self._num_read, end))
            self._num_read = end
            self._cache.mark_draft_kv(request, end)
