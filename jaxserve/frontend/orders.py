"""Checks a request against the model and the server's limits, and turns it into an order for the engine."""

import random
from collections.abc import Sequence
from typing import TypeVar

from jaxserve.frontend.served_model import ServedModel
from jaxserve.messages import Add, Sampling
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.requests import SamplingParams

T = TypeVar("T")

# Stops are looked for after every token, on the thread that all streams share.
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MIN_TEMPERATURE = 0.01  # As in vLLM: dividing by less overflows.


def check_ids(name: str, ids: Sequence[int], vocab: int) -> None:
    if ids and max(ids) >= vocab:
        raise InvalidRequestError(f"{name} holds the token id {max(ids)}, but the model's ids end at {vocab - 1}")


def make_order(
    request_id: int,
    prompt: list[int],
    params: SamplingParams,
    model: ServedModel,
    max_length: int,
    seeds: random.Random,
) -> Add:
    """The pool holds at least `max_length` tokens, so what passes here can always be finished."""
    vocab, room = model.architecture.vocab, max_length - len(prompt)
    if not prompt:
        raise InvalidRequestError("prompt is empty")
    if room < (params.max_tokens or 1):
        reply = f"max_tokens is {params.max_tokens}" if params.max_tokens else "a reply needs at least 1"
        raise InvalidRequestError(
            f"the prompt has {len(prompt)} tokens and {reply}, but together they may have {max_length} "
            "(the server's --max-model-len)"
        )
    check_ids("prompt", prompt, vocab)
    check_ids("stop_token_ids", params.stop_token_ids, vocab)
    if len(params.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in params.stop):
        raise InvalidRequestError(f"stop may hold {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters each")

    defaults = model.generation
    temperature = _first(params.temperature, defaults.temperature, 1.0)
    top_k = _first(params.top_k, defaults.top_k, 0)
    sampling = Sampling()  # A greedy request carries no filter, so that its batch pays for none.
    if temperature > 0:
        sampling = Sampling(
            temperature=max(temperature, MIN_TEMPERATURE),
            top_k=top_k if 0 < top_k < vocab else 0,
            top_p=_first(params.top_p, defaults.top_p, 1.0),
            min_p=_first(params.min_p, defaults.min_p, 0.0),
            seed=seeds.getrandbits(63) if params.seed is None or params.seed == -1 else params.seed,
        )
    stop_ids = frozenset() if params.ignore_eos else model.eos_ids
    return Add(request_id, prompt, [], params.max_tokens or room, stop_ids, sampling)


def _first(asked: T | None, published: T | None, neutral: T) -> T:
    return asked if asked is not None else published if published is not None else neutral
