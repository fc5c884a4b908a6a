"""Decides where a call goes next when a server fails it, and what a stream that was cut off asks for there."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxserve_client import wire
from jaxserve_client.errors import DeadlineExceededError, OverloadedError, UnavailableError
from jaxserve_client.replies import Chunk, Logprob
from jaxserve_client.requests import Request
from jaxserve_client.v1 import inference_pb2 as pb

log = logging.getLogger("jaxserve")

_PAUSE = 0.25  # Between two rounds of the addresses.


class Servers:
    """A client's addresses. Calls start at the one that answered last."""

    def __init__(self, addresses: Sequence[str], resume_timeout: float) -> None:
        self.addresses, self.resume_timeout = addresses, resume_timeout
        self.preferred = 0


class Tries:
    """One call. Until a server has accepted it, each address is tried once. After that, they are tried in rounds."""

    def __init__(self, servers: Servers, timeout: float | None = None) -> None:
        self._servers, self._index = servers, servers.preferred
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._failures = 0  # Since the last sign of progress.
        self._give_up: float | None = None
        self._refusal: Exception | None = None
        self.accepted = False

    @property
    def address(self) -> str:
        return self._servers.addresses[self._index]

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def on_progress(self) -> None:
        self._failures, self._give_up, self._servers.preferred = 0, None, self._index

    def on_error(self, failure: Any) -> float:
        """Moves to the next address and returns the seconds to wait before trying it, or raises the typed error."""
        error, count = wire.decode_error(failure, self.address), len(self._servers.addresses)
        if not isinstance(error, UnavailableError | OverloadedError):
            raise error from None
        self._failures, self._index = self._failures + 1, (self._index + 1) % count
        if not self.accepted:
            if not isinstance(self._refusal, OverloadedError):  # A full queue is the answer that says when to return.
                self._refusal = error
            if self._failures < count:
                return 0
            raise self._refusal from None
        now, patience = time.monotonic(), self._servers.resume_timeout
        if self._give_up is None:
            self._give_up, self._refusal = now + patience, error
            if patience:
                log.warning("%s; trying to resume the stream for %g s", error, patience)
        elif wire.as_dict(failure.trailing_metadata()).get(wire.STATE_TRAILER) == "starting":
            self._give_up += _PAUSE  # A server that is on its way back is worth waiting for.
        if now >= self._give_up:
            tried = f"; no server took the stream on within {patience:g} s" if patience else ""
            raise UnavailableError(f"{self._refusal}{tried}") from None
        if self.timeout == 0:
            raise DeadlineExceededError(f"the timeout passed while no server could go on: {self._refusal}") from None
        return 0 if self._failures <= count or self._failures % count else _PAUSE


class ResumableStream(Tries):
    """Keeps what has arrived, so that another server can go on from there."""

    def __init__(self, servers: Servers, request: Request, timeout: float | None) -> None:
        super().__init__(servers, timeout)
        self._request = request
        self._tokens: list[list[int]] = [[] for _ in range(request.sampling.n)]
        self._finished: set[int] = set()
        self._prompt_logprobs: list[Logprob] | None = None

    @property
    def done(self) -> bool:
        return len(self._finished) == len(self._tokens)

    def message(self) -> pb.GenerateRequest:
        """With `best_of`, choices come whole and at the end, so the same seed is all that it takes."""
        ranked = (self._request.sampling.best_of or 0) > len(self._tokens)
        return wire.encode_request(
            replace(self._request, resume=self._tokens if any(self._tokens) and not ranked else ())
        )

    def on_headers(self, metadata: Any) -> None:
        if seed := wire.as_dict(metadata).get(wire.SEED_HEADER):
            self.accepted = True
            self._request = replace(self._request, sampling=replace(self._request.sampling, seed=int(seed)))

    def on_message(self, message: pb.GenerateResponse) -> Chunk | None:
        """None for a keep-alive, and for the end of a choice that had ended before the stream was resumed."""
        self.on_progress()
        if message.index in self._finished or not (message.token_ids or message.finish_reason):
            return None
        chunk = wire.decode_chunk(message, self._prompt_logprobs)
        self._prompt_logprobs = self._prompt_logprobs or chunk.prompt_logprobs
        self._tokens[chunk.index] += chunk.token_ids
        if chunk.finish_reason:
            self._finished.add(chunk.index)
        return chunk
