"""Decides what follows an engine crash: how long to back off, whether to use safe mode, and when to give up."""

import dataclasses
from typing import NamedTuple

from jaxserve.config.settings import Config

# The seconds before the next engine starts, for each crash in a row. One more, and the replica is given up.
# Isolating a request that crashes engines takes four crashes, so there must be room for those.
BACKOFF_SECONDS = (0.0, 0.0, 1.0, 2.0, 4.0)
# An idle engine that lives this long resets the count of crashes in a row. A busy one does so with its first token.
STABLE_SECONDS = 60
# This many crashes while serving, within this window, turn safe mode on.
SAFE_MODE_CRASHES = 3
SAFE_MODE_WINDOW_SECONDS = 600
# How many requests may be blamed with no token generated between them. If every request crashes
# engines, the requests are not at fault.
MAX_BLAMED_REQUESTS = 3
# Other replicas take the traffic while this one runs suspects, so a sound replica may go without a token for longer.
MAX_BLAMED_REQUESTS_WITH_PEERS = 10
# A replica that is left out is tried again after the first of these, and then at intervals that double up to the last.
FIRST_RETRY_SECONDS = 60.0
MAX_RETRY_SECONDS = 900.0


class _PastCrash(NamedTuple):
    time: float
    engine_at_fault: bool


class RestartPolicy:
    """Counts crashes. `engine_at_fault` is false for those that safe mode could not prevent, such as a SIGKILL."""

    def __init__(self, *, gpu: bool, has_peers: bool = False) -> None:
        self._gpu = gpu
        self._max_blamed_requests = MAX_BLAMED_REQUESTS_WITH_PEERS if has_peers else MAX_BLAMED_REQUESTS
        self._needs_safe_mode = False
        self._serving_crashes: list[_PastCrash] = []
        self._num_blamed_requests = 0
        self.crashes_in_a_row = 0

    def on_failed_start(self, *, engine_at_fault: bool) -> None:
        """Records an engine that was lost before it was ready."""
        if engine_at_fault:
            self._needs_safe_mode = True
        self.crashes_in_a_row += 1

    def on_crash(self, now: float, *, engine_at_fault: bool, made_tokens: bool, uptime: float) -> None:
        """Records an engine that was lost while it was serving."""
        self._serving_crashes.append(_PastCrash(now, engine_at_fault))
        if made_tokens or uptime >= STABLE_SECONDS:
            self.crashes_in_a_row = 0
            self._num_blamed_requests = 0
        self.crashes_in_a_row += 1

    def on_graph_failure(self) -> None:
        """Turns safe mode on at once, because the next engine would capture the same CUDA graph."""
        self._needs_safe_mode = True

    def on_request_blamed(self, num_crashes: int) -> None:
        """Forgets the last `num_crashes` crashes: one request caused them, and it has been failed."""
        self._num_blamed_requests += 1
        if self._num_blamed_requests <= self._max_blamed_requests:
            del self._serving_crashes[-num_crashes:]
            self.crashes_in_a_row = 1

    def on_request_blamed_elsewhere(self) -> None:
        """Forgets one crash: a request that moved on from it has been found to crash another replica too."""
        del self._serving_crashes[-1:]

    @property
    def backoff(self) -> float | None:
        """The seconds to wait before the next engine starts, or None if it is time to give up."""
        if self.crashes_in_a_row > len(BACKOFF_SECONDS):
            return None
        return BACKOFF_SECONDS[self.crashes_in_a_row - 1]

    @property
    def distrusts_cache(self) -> bool:
        """Whether to drop what the earlier engines stored in the host cache, since it may be what kills engines."""
        return self.crashes_in_a_row > 1

    @property
    def safe_mode(self) -> bool:
        """Whether the next engine should run in safe mode, which only GPUs have."""
        if not self._gpu:
            return False
        return self._needs_safe_mode or self._crashes_often()

    def _crashes_often(self) -> bool:
        times = [crash.time for crash in self._serving_crashes if crash.engine_at_fault]
        spans = zip(times, times[SAFE_MODE_CRASHES - 1 :], strict=False)
        return any(last - first <= SAFE_MODE_WINDOW_SECONDS for first, last in spans)


def in_safe_mode(config: Config) -> Config:
    """Turns off custom kernels, CUDA graphs and the custom all-reduce. A kernel that the user named stays."""
    return dataclasses.replace(
        config,
        attention_backend=_safe_backend(config.attention_backend),
        linear_backend=_safe_backend(config.linear_backend),
        enforce_eager=True,
        disable_custom_all_reduce=True,
    )


def _safe_backend(backend: str) -> str:
    return "xla" if backend == "auto" else backend
