"""Joins a step's grammars, thinking budgets and token filters into one mask for each sampled row that needs it."""

from collections.abc import Callable, Mapping

from jaxserve.engine.scheduler.grammar_masks import GrammarError, GrammarState
from jaxserve.engine.scheduler.request import ScheduledRequest
from jaxserve.engine.scheduler.step import ON_DEVICE, GrammarMasks, Step
from jaxserve.engine.scheduler.token_filter import is_empty
from jaxserve.ipc.messages import EngineOutput

_NO_TOKEN_LEFT = "allowed_token_ids and bad_words leave no token that may come next"


class StepMasks:
    def __init__(
        self,
        requests: Mapping[int, ScheduledRequest],
        remove: Callable[[int], None],
        recompute: Callable[[ScheduledRequest], None],
    ) -> None:
        """All three are the scheduler's. `recompute` drops a request's tokens in flight, to sample them again later."""
        self._requests = requests
        self._remove = remove
        self._recompute = recompute

    def for_step(self, step: Step, output: EngineOutput) -> GrammarMasks:
        """Returns the masks for the oldest step in flight. The tokens of all earlier steps have reached the host."""
        masks = GrammarMasks([], [])
        for first_row in step.grammar_rows:
            request = self._requests.get(step.sample_rows[first_row].request_id)
            if request is None or request.num_to_discard:
                continue
            draft_rows = step.sample_rows[first_row + 1 : first_row + 1 + step.num_drafts.get(request.id, 0)]
            drafts = [row.draft for row in draft_rows]
            if ON_DEVICE in drafts:  # They have come with the output of the step before.
                drafts = request.drafts[: len(drafts)]
            try:
                bits = self._for_request(request, drafts)
            except GrammarError as error:
                output.grammar_errors[request.id] = str(error)
                self._remove(request.id)
                continue
            masks.rows += range(first_row, first_row + len(bits))
            masks.bits += bits
        return masks

    def _for_request(self, request: ScheduledRequest, drafts: list[int]) -> list[bytes]:
        """Returns a mask for the request's next token, and perhaps for those after its drafts."""
        bits = []
        if request.grammar:
            bits = _masks_in_time(request.grammar, request.tokens, drafts)
            if not bits:
                self._recompute(request)
                return []
        if request.thinking_budget and (forced := request.thinking_budget.mask(request.tokens)):
            return [forced]
        if request.token_filter:
            bits = request.token_filter.masks(request.tokens, drafts, bits)
            if is_empty(bits[0]):
                raise GrammarError(_NO_TOKEN_LEFT)
        return bits


def _masks_in_time(grammar: GrammarState, tokens: list[int], drafts: list[int]) -> list[bytes]:
    """Returns no mask if that would hold up the step, or if the grammar first needs a new lexer."""
    if grammar.would_stall:
        return []
    try:
        return grammar.masks(tokens, drafts)
    except GrammarError:
        if grammar.restart(len(tokens)):
            return []
        raise
