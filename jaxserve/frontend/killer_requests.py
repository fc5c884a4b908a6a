"""Remembers the requests that were found to crash engines, so that sending one again crashes no more."""

import hashlib
from collections.abc import Callable

import msgspec

from jaxserve.frontend.live import LivePrompt
from jaxserve_client.errors import InternalError

MAX_REMEMBERED = 1024
MEMORY_SECONDS = 24 * 3600  # A request can be blamed for a failing GPU's crashes, so it is not refused for ever.


def fingerprint(prompt: LivePrompt) -> bytes:
    """Returns a hash of what the engine is sent for a prompt, without what differs from one attempt to the next.

    It covers the cache salt, which holds the API key's number. So no client learns what another has sent.
    """
    if prompt.fingerprint is None:
        params = prompt.params
        sampling = msgspec.structs.replace(params.sampling, seed=0, choice=0, logit_bias={})
        rest = msgspec.structs.replace(params, id=0, group=None, priority=0, output=[], sampling=sampling)
        biases = sorted(params.sampling.logit_bias.items())  # msgspec sorts only those dicts whose keys are strings.
        encoded = msgspec.msgpack.encode((rest, biases, prompt.request.stream.num_prompt_logprobs), order="sorted")
        prompt.fingerprint = hashlib.sha256(encoded).digest()
    return prompt.fingerprint


def are_alike(first: LivePrompt, second: LivePrompt) -> bool:
    """Returns whether one prompt is another attempt at the other. It hashes nothing unless their tokens are equal."""
    return first.params.prompt == second.params.prompt and fingerprint(first) == fingerprint(second)


class KillerRequests:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._blame_times: dict[bytes, float] = {}  # By fingerprint, oldest first.

    def remember(self, prompt: LivePrompt) -> None:
        key = fingerprint(prompt)
        self._blame_times.pop(key, None)
        self._blame_times[key] = self._clock()
        if len(self._blame_times) > MAX_REMEMBERED:
            del self._blame_times[next(iter(self._blame_times))]

    def __contains__(self, prompt: LivePrompt) -> bool:
        self._forget_expired()
        return bool(self._blame_times) and fingerprint(prompt) in self._blame_times

    def _forget_expired(self) -> None:
        while self._blame_times:
            key, blame_time = next(iter(self._blame_times.items()))
            if self._clock() - blame_time < MEMORY_SECONDS:
                return
            del self._blame_times[key]


def refusal() -> InternalError:
    problem = "a request with the same prompt and options has killed engines, so this one is not run"
    return InternalError(f"{problem}; it is remembered for {MEMORY_SECONDS // 3600} hours")
