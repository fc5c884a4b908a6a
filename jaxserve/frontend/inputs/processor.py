"""Checks a request against the model and the server's limits, and turns it into orders for the engine."""

import itertools
import random
from collections.abc import Collection
from typing import TypeVar

import msgspec

from jaxserve.frontend.inputs.prompt_length import PromptLimit, TooLong
from jaxserve.frontend.inputs.served_model import ServedModel
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import SamplingParams
from jaxserve_client.requests import Chat, Request

T = TypeVar("T")

MIN_TEMPERATURE = 0.01  # As in vLLM: dividing by less overflows.
REPETITION_BOUND = 1e20  # Likewise in float32, for this and its inverse. No choice changes beyond them.

# Each choice carries its own copy of these to the engine, so what counts is their size times the number of choices.
MAX_PROMPT_TOKENS = 2**23
MAX_LIST_ENTRIES = 2**18
MAX_GRAMMAR_CHARACTERS = 2**25


def check_ids(name: str, ids: Collection[int], vocab: int) -> None:
    if ids and max(ids) >= vocab:
        raise invalid(name, f"holds the token id {max(ids)}, but the model's ids end at {vocab - 1}")


class InputProcessor:
    """The pool holds at least `max_length` tokens, so what passes here can always be finished."""

    def __init__(self, model: ServedModel, max_length: int, max_logprobs: int, seed: int | None) -> None:
        self._model, self._max_length = model, max_length
        self._max_logprobs = min(max_logprobs, model.model_config.vocab)
        self._ids, self._seeds = itertools.count(), random.Random(seed)
        self._groups = itertools.count()

    def encode(self, request: Request) -> list[list[int]]:
        """Returns the token ids of the request's prompts, which are cut only if the request says so."""
        limit = self._prompt_limit(request.sampling)
        try:
            return [self._model.encode(prompt, request.options, limit) for prompt in request.prompts]
        except TooLong:
            raise self._too_long(_prompt_field(request), f"more than {self._max_length} tokens") from None

    def make(
        self, request: Request, prompts: list[list[int]], adapter: str = "", grammar: str = "", api_key: int = 0
    ) -> list[list[EngineRequest]]:
        """Returns an order for each choice of each prompt. `api_key` numbers the key, since keys share no prefix."""
        params, model = request.sampling, self._model
        if params.max_tokens == 0 and not request.echo and params.prompt_logprobs is None:
            raise invalid("max_tokens", "must be at least 1, unless the prompt is echoed or scored")
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise invalid(name, f"may ask for {self._max_logprobs} tokens (the server's --max-logprobs)")
        if grammar and params.ignore_eos:
            raise invalid("ignore_eos", "cannot be set for a reply that follows a schema or a grammar, which ends it")
        for tokens in request.resume:
            check_ids("resume", tokens, model.model_config.vocab)
        check_ids("stop_token_ids", params.stop_token_ids, model.model_config.vocab)
        # A special token may have no text to match, so as a stop string it is matched by its id.
        special = model.tokenizer.special
        stop_ids = frozenset([*params.stop_token_ids, *(special[stop] for stop in params.stop if stop in special)])
        sampling = self._sampling(params, stop_ids | model.eos_ids)
        stop_ids |= frozenset() if params.ignore_eos else model.eos_ids

        group = next(self._groups)
        salt = params.cache_salt or ""
        if api_key:
            salt = f"{api_key}:{salt}"

        def choices(prompt: list[int], max_tokens: int) -> list[EngineRequest]:
            seed = self._seeds.getrandbits(63) if params.seed is None or params.seed == -1 else params.seed
            return [
                EngineRequest(
                    id=next(self._ids),
                    prompt=prompt,
                    output=[],
                    max_tokens=max_tokens,
                    stop_ids=stop_ids,
                    sampling=msgspec.structs.replace(sampling, seed=seed, choice=choice),
                    cache_salt=salt,
                    adapter=adapter,
                    grammar=grammar,
                    group=group,
                )
                for choice in range(params.best_of or params.n)
            ]

        name = _prompt_field(request)
        max_tokens = [self._max_tokens(name, prompt, params) for prompt in prompts]
        each = params.best_of or params.n
        if each * sum(map(len, prompts)) > MAX_PROMPT_TOKENS:
            raise invalid(name, f"may have {MAX_PROMPT_TOKENS} tokens in all, counted once for each choice")
        if each * len(prompts) * len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise invalid("n", f"is too high: a grammar may have {MAX_GRAMMAR_CHARACTERS} characters over all choices")
        lists = {field: len(getattr(params, field) or ()) for field in ("logit_bias", "stop_token_ids", "stop")}
        if each * len(prompts) * sum(lists.values()) > MAX_LIST_ENTRIES:
            complaint = f"is too long: lists may have {MAX_LIST_ENTRIES} entries in all, counted once for each choice"
            raise invalid(max(lists, key=lists.__getitem__), complaint)
        return list(map(choices, prompts, max_tokens))

    def _prompt_limit(self, params: SamplingParams) -> PromptLimit:
        if params.truncate_prompt_tokens is None or params.truncate_prompt_tokens > self._max_length:
            return PromptLimit(self._max_length, truncates=False)
        if params.truncate_prompt_tokens > 0:
            return PromptLimit(params.truncate_prompt_tokens, truncates=True)
        reply = params.max_tokens
        if reply is None or reply >= self._max_length:
            reply = max(params.min_tokens, 1)
        return PromptLimit(max(self._max_length - reply, 1), truncates=True)

    def _max_tokens(self, name: str, prompt: list[int], params: SamplingParams) -> int:
        """Returns the most tokens that the engine makes after this prompt, which is no more than there is room for."""
        if not prompt:
            raise invalid(name, "is empty")
        room = self._max_length - len(prompt)
        needed = 0 if params.max_tokens == 0 else max(params.min_tokens, 1)
        if room < needed:
            raise self._too_long(name, f"{len(prompt)} tokens and the reply needs {needed}")
        check_ids(name, prompt, self._model.model_config.vocab)
        wanted = _first(params.max_tokens, self._model.generation.max_new_tokens, room)
        return max(min(wanted, room), needed, 1)

    def _too_long(self, name: str, amount: str) -> InvalidRequestError:
        limit = f"this model's maximum context length is {self._max_length} tokens (--max-model-len)"
        return invalid(name, f"has {amount}, but {limit}")

    def _sampling(self, params: SamplingParams, ending_ids: frozenset[int]) -> SamplingOptions:
        defaults, vocab = self._model.generation, self._model.model_config.vocab
        check_ids("logit_bias", params.logit_bias or (), vocab)
        min_tokens_banned_ids = frozenset(token for token in ending_ids if params.min_tokens and 0 <= token < vocab)
        if len(min_tokens_banned_ids) == vocab:
            raise invalid("min_tokens", "cannot be reached, because every token is a stop id")
        temperature = _first(params.temperature, defaults.temperature, 1.0)
        top_k = _first(params.top_k, defaults.top_k, 0)
        repetition = _first(params.repetition_penalty, defaults.repetition_penalty, 1.0)
        ranks = (params.best_of or 0) > params.n
        return SamplingOptions(
            temperature=temperature and max(temperature, MIN_TEMPERATURE),
            # A greedy request carries no filter, so that its batch pays for none.
            top_k=top_k if temperature and 0 < top_k < vocab else 0,
            top_p=_first(params.top_p, defaults.top_p, 1.0) if temperature else 1.0,
            min_p=_first(params.min_p, defaults.min_p, 0.0) if temperature else 0.0,
            repetition_penalty=min(max(repetition, 1 / REPETITION_BOUND), REPETITION_BOUND),
            frequency_penalty=_first(params.frequency_penalty, defaults.frequency_penalty, 0.0),
            presence_penalty=_first(params.presence_penalty, defaults.presence_penalty, 0.0),
            logit_bias=dict(params.logit_bias or {}),
            min_tokens=params.min_tokens,
            min_tokens_banned_ids=min_tokens_banned_ids,
            logprobs=0 if params.logprobs is None and ranks else params.logprobs,
        )


def _prompt_field(request: Request) -> str:
    return "messages" if isinstance(request.prompts[0], Chat) else "prompt"


def _first(asked: T | None, published: T | None, neutral: T) -> T:
    return asked if asked is not None else published if published is not None else neutral
