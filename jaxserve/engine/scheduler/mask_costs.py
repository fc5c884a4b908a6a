"""Decides which grammars are too slow for a step to wait for their masks.

Times are the CPU time of the thread that did the work, so a busy machine does not add to them.
"""

from dataclasses import dataclass

STEP_ALLOWANCE = 0.01  # Seconds that the masks of one grammar may take in each step.
MASK_ALLOWANCE = 0.0005  # Seconds that a mask may take, however many requests share the step's allowance.
SLOW_DEBT = 0.1
MAX_DEBT = 0.3


@dataclass
class MaskCosts:
    """Time beyond the allowance is a debt, which cheap masks pay off. So a few costly masks change nothing."""

    requests: int = 0  # How many have begun to follow the grammar, and have not ended.
    debt: float = 0.0
    slow: bool = False  # The grammar's masks are computed on a thread, and its requests skip steps meanwhile.

    @property
    def exhausted(self) -> bool:
        """Whether even the steps that are in flight already should not wait for the grammar."""
        return self.debt >= MAX_DEBT

    def charge(self, seconds: float) -> None:
        allowance = max(STEP_ALLOWANCE / max(self.requests, 1), MASK_ALLOWANCE)
        debt = self.debt + seconds - allowance
        self.debt = min(max(debt, 0.0), MAX_DEBT)
        if debt >= SLOW_DEBT:
            self.slow = True
        elif debt <= 0:
            self.slow = False
