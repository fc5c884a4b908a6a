"""Chooses how many tokens a drafter drafts: the number with which the requests get the most tokens a second."""

import numpy as np

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.ipc.messages import StepCosts
from jaxserve.planning.limits import Limits, bucket

# The estimate of acceptance starts here, as if from this many drafts. Real drafts count for less with every step, so
# where drafting has stopped for want of acceptance, the estimate rises again until a few drafts are tried.
_ASSUMED_ACCEPTANCE = 0.8
_ASSUMED_DRAFTS = 4
_DECAY = 0.99

_MIN_GAIN = 1.1  # Drafting must promise this much, since the costs were measured on short contexts.


class DraftPolicy:
    """Without `costs`, the settings must give a number for every batch size."""

    def __init__(self, settings: SpeculativeConfig, limits: Limits, costs: StepCosts | None) -> None:
        self._settings = settings
        self._limits = limits
        self._costs = costs
        self._seconds: dict[int, list[float]] = {}  # By batch size: a step's time with no drafts, with one, and so on.
        self._num_accepted = 0.0
        self._num_checked = 0.0  # A draft after a rejected one is not checked.
        self._seconds_saved = 0.0  # For each token that is generated.
        self.num_drafts = 0  # For each request of the step that is being built.

    @property
    def acceptance(self) -> float:
        """The chance that a draft is accepted if those before it are."""
        num_accepted = self._num_accepted + _ASSUMED_ACCEPTANCE * _ASSUMED_DRAFTS
        return num_accepted / (self._num_checked + _ASSUMED_DRAFTS)

    def record(self, num_drafted: int, num_accepted: int) -> None:
        self._num_accepted += num_accepted
        self._num_checked += min(num_accepted + 1, num_drafted)

    def choose(self, batch_size: int) -> None:
        """Sets `num_drafts` for the next step."""
        self._num_accepted *= _DECAY
        self._num_checked *= _DECAY
        most = self._most_drafts(batch_size)
        if self._costs is None or not most:
            self.num_drafts = min(self._settings.fixed_drafts(batch_size) or 0, most)
            return

        if batch_size not in self._seconds:
            counts = range(most + 1)
            self._seconds[batch_size] = [self._step_seconds(self._costs, batch_size, count) for count in counts]
        acceptance = self.acceptance
        num_tokens = 0.0
        seconds_per_token = []
        for count, seconds in enumerate(self._seconds[batch_size]):
            num_tokens += acceptance**count
            seconds_per_token.append(seconds / num_tokens / batch_size)
        best = min(seconds_per_token)
        self.num_drafts = seconds_per_token.index(best) if best * _MIN_GAIN < seconds_per_token[0] else 0
        self._seconds_saved = seconds_per_token[0] - best

    def is_worth_catching_up(self, num_unread: int, num_to_generate: int) -> bool:
        """Returns whether drafts for the rest of a reply would repay the drafter's reading of what came before."""
        if self._costs is None:
            return True
        largest_size, seconds = max(self._costs.draft.items())
        return num_unread * seconds / largest_size < num_to_generate * self._seconds_saved

    def _most_drafts(self, batch_size: int) -> int:
        if batch_size > self._limits.max_draft_rows:
            return 0
        return min(self._limits.max_drafts, self._limits.max_sample_rows // batch_size - 1)

    def _step_seconds(self, costs: StepCosts, batch_size: int, num_drafts: int) -> float:
        num_tokens = batch_size * (1 + num_drafts)
        if self._limits.gpu:  # A CPU's matmul skips the padding.
            num_tokens = bucket(self._limits.token_buckets, num_tokens)
        return _interpolate(costs.target, num_tokens) + num_drafts * _interpolate(costs.draft, batch_size)


def _interpolate(seconds: dict[int, float], size: int) -> float:
    """Past the largest size that was measured, arithmetic is taken to be all that counts."""
    sizes = sorted(seconds)
    times = [seconds[each] for each in sizes]
    return float(np.interp(size, sizes, times)) * max(size / sizes[-1], 1)
