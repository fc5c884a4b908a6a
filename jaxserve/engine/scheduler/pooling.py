"""Pools a prompt's hidden states into its embedding, over as many steps as the prompt takes."""

import numpy as np

from jaxserve.engine.scheduler.step import PoolRow
from jaxserve.models.pooling import PoolingMode


class PoolingState:
    """An embedding is the mean over the prompt's last tokens: all of them, or only the very last.

    Each token is pooled once. So a request that was preempted goes on with its sum, and the prefix cache serves the
    tokens that need no pooling.
    """

    def __init__(self, mode: PoolingMode, num_prompt_tokens: int) -> None:
        self._num_prompt_tokens = num_prompt_tokens
        self._first_position = 0 if mode == "mean" else num_prompt_tokens - 1
        self.next_position = self._first_position  # The tokens before it need no pooling, or have been scheduled.
        self._sum = np.zeros(1)

    def schedule(self, request_id: int, end: int, end_in_step: int) -> PoolRow | None:
        """Returns what to pool of a chunk that ends at this position, and at this index among the step's tokens."""
        num_tokens = end - self.next_position
        if num_tokens <= 0:
            return None
        self.next_position = end
        return PoolRow(request_id, end_in_step - num_tokens, num_tokens, is_last=end == self._num_prompt_tokens)

    def add(self, row_sum: np.ndarray) -> None:
        self._sum = self._sum + row_sum

    def embedding(self) -> bytes:
        mean = self._sum / (self._num_prompt_tokens - self._first_position)
        return mean.astype(np.float32).tobytes()
