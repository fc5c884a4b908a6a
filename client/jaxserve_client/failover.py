"""Chooses the next server when a call fails, and builds the request that resumes an interrupted stream."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxserve_client import wire, wire_errors
from jaxserve_client.errors import DeadlineExceededError, JaxserveError, OverloadedError, UnavailableError
from jaxserve_client.list_call import ListCall
from jaxserve_client.replies import Chunk, Logprob
from jaxserve_client.requests import CheckedRequest
from jaxserve_client.v1 import inference_pb2 as pb

log = logging.getLogger("jaxserve")

_ROUND_PAUSE_SECONDS = 0.25  # The wait between two rounds of trying every address.


@dataclass
class ServerList:
    """The addresses of a client, which all its calls share."""

    addresses: Sequence[str]
    resume_timeout: float
    preferred: int = 0  # The index of the server that answered last. Calls start there.


class Failover:
    """Moves one call from server to server.

    Until a server has accepted the call, each address is tried once. After that, they are tried in rounds, until the
    resume timeout has passed. Once one prompt of a list has been accepted, the others wait for a lost server too.
    """

    def __init__(self, servers: ServerList, timeout: float | None = None, list_call: ListCall | None = None) -> None:
        self._servers = servers
        self._list_call = list_call
        self._index = servers.preferred
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._accepted = False
        self._num_failures = 0  # Since a server last answered.
        self._resume_deadline: float | None = None
        self._error_to_report: JaxserveError | None = None

    @property
    def address(self) -> str:
        return self._servers.addresses[self._index]

    @property
    def timeout(self) -> float | None:
        """The seconds that are left of the caller's timeout."""
        if self._deadline is None:
            return None
        return max(self._deadline - time.monotonic(), 0)

    def on_progress(self) -> None:
        self._num_failures = 0
        self._resume_deadline = None
        self._servers.preferred = self._index

    def on_error(self, rpc_error: Any) -> float:
        """Moves to the next address and returns the seconds to wait before trying it, or raises the SDK's error."""
        error = wire_errors.decode_error(rpc_error, self.address)
        if not isinstance(error, UnavailableError | OverloadedError):
            raise error from None
        num_servers = len(self._servers.addresses)
        self._num_failures += 1
        self._index = (self._index + 1) % num_servers

        if not self._accepted:
            # An OverloadedError is preferred to any other, because it says when to try again.
            if not isinstance(self._error_to_report, OverloadedError):
                self._error_to_report = error
            if self._num_failures < num_servers:
                return 0
            list_is_accepted = self._list_call and self._list_call.is_accepted
            if isinstance(self._error_to_report, OverloadedError) or not list_is_accepted:
                raise self._error_to_report from None

        self._check_resume_deadline(error)
        ends_a_round = self._num_failures % num_servers == 0
        if ends_a_round and self._num_failures > num_servers:
            return _ROUND_PAUSE_SECONDS
        return 0

    def _check_resume_deadline(self, error: JaxserveError) -> None:
        """Starts the resume timeout at the first failure, and raises when it or the caller's timeout has passed."""
        now = time.monotonic()
        resume_timeout = self._servers.resume_timeout
        if self._resume_deadline is None:
            self._resume_deadline = now + resume_timeout
            self._error_to_report = error
            if resume_timeout:
                self._warn(error, now)
        elif isinstance(error, OverloadedError) and self._list_call:
            self._resume_deadline = now + resume_timeout  # The list's own prompts may be what fills the queue.
        elif isinstance(error, UnavailableError) and error.kind == "starting":
            self._resume_deadline += _ROUND_PAUSE_SECONDS  # Waiting for a server that is starting does not count.

        message = str(self._error_to_report)
        if now >= self._resume_deadline:
            if resume_timeout:
                message += f"; no server took the stream on within {resume_timeout:g} s"
            raise UnavailableError(message) from None
        if self.timeout == 0:
            raise DeadlineExceededError(f"the timeout passed while no server could go on: {message}") from None

    def _warn(self, error: JaxserveError, now: float) -> None:
        resume_timeout = self._servers.resume_timeout
        if not self._list_call:
            log.warning("%s; trying to resume the stream for %g s", error, resume_timeout)
        elif now >= self._list_call.quiet_until:
            self._list_call.quiet_until = now + resume_timeout
            log.warning("%s; trying to resume the list for %g s", error, resume_timeout)


class ResumableStream(Failover):
    """Keeps the tokens that a stream has received, so that another server can continue after them."""

    def __init__(
        self, servers: ServerList, request: CheckedRequest, timeout: float | None, list_call: ListCall | None = None
    ) -> None:
        super().__init__(servers, timeout, list_call)
        self._request = request
        self.headers = request.headers
        self._tokens: list[list[int]] = [[] for _ in range(request.sampling.n)]  # One list for each choice.
        self._finished: set[int] = set()
        self._prompt_logprobs: list[Logprob] | None = None

    @property
    def done(self) -> bool:
        return len(self._finished) == len(self._tokens)

    def request_message(self) -> pb.GenerateRequest:
        """Returns the request to send, which resumes after the tokens received so far."""
        request = self._request
        # With `best_of`, choices arrive whole and at the end, so repeating the request with its seed is enough.
        if any(self._tokens) and not request.sampling.ranks_choices:
            request = replace(request, resume=self._tokens)
        return wire.encode_request(request)

    def on_headers(self, metadata: Any) -> None:
        """Keeps the seed that the server chose. Its header also means that the request was accepted."""
        seed = wire.metadata_dict(metadata).get(wire.SEED_HEADER)
        if seed:
            self._accepted = True
            sampling = replace(self._request.sampling, seed=int(seed))
            self._request = replace(self._request, sampling=sampling)
            if self._list_call:
                self._list_call.on_accepted(int(seed))

    def on_message(self, message: pb.GenerateResponse) -> Chunk | None:
        """Returns the message as a chunk, or None if it holds nothing new."""
        self.on_progress()
        if message.index in self._finished:  # A resumed stream repeats the end of a choice that had finished.
            return None
        if not message.token_ids and not message.finish_reason:  # It is a keep-alive.
            return None
        chunk = wire.decode_chunk(message, self._prompt_logprobs)
        self._prompt_logprobs = self._prompt_logprobs or chunk.prompt_logprobs
        self._tokens[chunk.index] += chunk.token_ids
        if chunk.finish_reason:
            self._finished.add(chunk.index)
        return chunk
