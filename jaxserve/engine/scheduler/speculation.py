"""Speculative decoding: extends decode rows with draft tokens, and takes in how many of them were accepted."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.kv_cache.manager import KvCacheManager
from jaxserve.engine.scheduler.device_proposers import DraftModelProposer, Eagle3Proposer
from jaxserve.engine.scheduler.draft_policy import DraftPolicy
from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from jaxserve.engine.scheduler.proposer import Proposer, ScheduledRow
from jaxserve.engine.scheduler.request import ScheduledRequest
from jaxserve.engine.scheduler.step import SampleRow, Step, StepOutput
from jaxserve.ipc.messages import EngineOutput, StepCosts
from jaxserve.planning.limits import Limits

# Waiting for a step's result costs every request the host's time, which is about a tenth of a step. It saves a step
# for those whose drafts then miss. So it pays if at least one request in this many wants it.
_REQUESTS_PER_WAIT = 4


class RowExtension(NamedTuple):
    num_drafts: int
    reach: int  # The step may write the request's KV, or the drafter's, up to this length.


class Speculation:
    def __init__(
        self, settings: SpeculativeConfig, limits: Limits, cache: KvCacheManager, costs: StepCosts | None
    ) -> None:
        self._settings = settings
        self._limits = limits
        self._cache = cache
        self._policy = DraftPolicy(settings, limits, costs)
        self._spare_rows = 0  # Of the step that is being built. Drafts take only what no request may need.
        self._num_wanting_result = 0  # Among its rows.
        self.awaited_step: Step | None = None  # Nothing should be scheduled until its output has come.

    def make_proposer(self, request: ScheduledRequest) -> Proposer:
        if self._settings.method == "eagle3":
            return Eagle3Proposer(request, self._policy, self._cache)
        if self._settings.method == "draft_model":
            return DraftModelProposer(request, self._policy, self._cache, self._limits.max_num_batched_tokens)
        return NgramProposer(self._settings)

    def begin_step(self, num_requests: int) -> None:
        """`num_requests` counts those that wait too."""
        batch_size = min(num_requests, self._limits.max_num_seqs)
        self._num_wanting_result = 0
        self._spare_rows = self._limits.max_sample_rows - batch_size
        if batch_size and self._limits.cache.draft:
            self._policy.choose(batch_size)

    def extend_row(
        self, step: Step, request: ScheduledRequest, start: int, token_index: int, budget: int
    ) -> RowExtension:
        """Adds drafts to the request's new row, which is the step's last, and then the drafter's work after it."""
        assert request.proposer
        num_drafts = 0
        is_decode = request.num_computed == start + 1 and request.num_uncomputed <= 0
        if is_decode and request.may_have_drafts:
            num_drafts = self._add_drafts(step, request, request.proposer, budget)
        num_ahead = request.proposer.schedule(step, ScheduledRow(start, token_index))
        return RowExtension(num_drafts, request.most_computed + num_ahead)

    def finish_step(self, step: Step) -> None:
        step.draft_rows.sort(key=lambda row: -row.num_drafts)
        if self._num_wanting_result * _REQUESTS_PER_WAIT >= step.num_rows:
            self.awaited_step = step

    def update_from_output(
        self,
        step: Step,
        step_output: StepOutput,
        requests: Mapping[int, ScheduledRequest],
        num_accepted: Mapping[int, int],
        output: EngineOutput,
    ) -> None:
        """`num_accepted` has the requests with drafts in this step that had not ended before it."""
        if step is self.awaited_step:
            self.awaited_step = None
        for request_id, count in num_accepted.items():
            num_drafted = step.num_drafts[request_id]
            output.drafts.append((num_drafted, count))
            if request := requests.get(request_id):
                request.num_drafts_in_flight -= num_drafted
                if request.proposer:
                    self._cache.accept_drafts(request, count)
                    more_in_flight = request.num_drafts_in_flight > 0
                    request.proposer.record_acceptance(num_drafted, count, more_in_flight=more_in_flight)
        for row, drafts in zip(step.draft_rows, step_output.drafts, strict=True):
            if request := requests.get(row.request_id):
                request.drafts = drafts

    def _add_drafts(self, step: Step, request: ScheduledRequest, proposer: Proposer, budget: int) -> int:
        length = request.most_computed
        max_drafts = min(self._spare_rows, budget - len(step.tokens), request.max_length - length - 1)
        if max_drafts <= 0:
            return 0
        drafts = proposer.propose(request.tokens, length - len(request.tokens), max_drafts)
        if not drafts or (request.thinking_budget and request.thinking_budget.may_force(length + len(drafts))):
            return 0
        del drafts[self._cache.allocate_drafts(request, length, len(drafts)) :]

        logprobs = request.params.sampling.logprobs
        for position, draft in enumerate(drafts, request.num_computed + 1):
            step.sample_rows.append(SampleRow(request.id, request.slot, len(step.tokens), position, logprobs, draft))
            step.tokens.append(draft)
        if drafts:
            step.num_drafts[request.id] = len(drafts)
            request.num_drafts_in_flight += len(drafts)
            self._spare_rows -= len(drafts)
            self._num_wanting_result += proposer.wants_result
        return len(drafts)
