"""Holds a drafter's arrays, and launches its programs after each step's sampling."""

import jax

from jaxserve.engine.runner import packing
from jaxserve.engine.runner.executables import Executables
from jaxserve.engine.runner.state import DeviceBuffers, SlotState
from jaxserve.engine.scheduler.step import Step
from jaxserve.planning.limits import Limits, bucket


class DraftRunner:
    def __init__(
        self, limits: Limits, executables: Executables, weights: list[jax.Array], buffers: DeviceBuffers
    ) -> None:
        self._limits = limits
        self._executables = executables
        self._weights = weights
        self.buffers = buffers

    def borrow(self, weights: list[jax.Array]) -> None:
        """Replaces the last of its weights, which are the model's own."""
        num_own = len(self._weights) - len(weights)
        self._weights = self._weights[:num_own] + weights

    def fill(self, step: Step, slots: SlotState, features: jax.Array | None) -> None:
        num_tokens = sum(len(row.tokens) + step.num_drafts.get(row.request_id, 0) for row in step.fill_rows)
        size = bucket(self._limits.fill_buckets, num_tokens)
        packed = packing.pack_drafter_rows(step.fill_rows, size, self._limits.max_rows(size), self._limits)
        [self.buffers] = self._executables.fill[size](self._weights, self.buffers, slots, features, packed)

    def draft(self, step: Step, slots: SlotState, features: jax.Array | None) -> tuple[SlotState, jax.Array]:
        """Returns the slots with their new drafts, and a copy of those that is on its way to the host."""
        size = bucket(self._limits.draft_buckets, len(step.draft_rows))
        packed = packing.pack_drafter_rows(step.draft_rows, size, size, self._limits)
        self.buffers, slots, drafts = self._executables.draft[size](
            self._weights, self.buffers, slots, features, packed
        )
        drafts.copy_to_host_async()
        return slots, drafts
