"""Checks a request against the model and the server's limits, and turns it into one engine request for each choice."""

import itertools
import random
from collections.abc import Collection
from typing import TypeVar

import msgspec

from jaxserve.frontend.inputs.embedding_inputs import encode_inputs
from jaxserve.frontend.inputs.prompt_length import PromptLimit, PromptTooLongError
from jaxserve.frontend.inputs.served_model import ServedModel
from jaxserve.frontend.inputs.token_filter import make_token_filter
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, ThinkingBudget
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError
from jaxserve_client.keywords import SamplingParams
from jaxserve_client.requests import Chat, CheckedRequest

T = TypeVar("T")

MIN_TEMPERATURE = 0.01  # This is vLLM's floor. Dividing logits by less overflows.
# A larger penalty, or one below its inverse, overflows in float32. No sampled token would change beyond these.
MAX_REPETITION_PENALTY = 1e20

# Each choice carries its own copy of these to the engine, so the limits are on their size times the number of choices.
MAX_PROMPT_TOKENS = 2**23
MAX_LIST_ENTRIES = 2**18
MAX_GRAMMAR_CHARACTERS = 2**25

_SUPPRESSING_BIAS = -100.0  # The lowest that a request may give.


class InputProcessor:
    """Validates requests and fills in their defaults.

    The KV cache holds at least `max_length` tokens, so the engine can finish any request that passes here.
    """

    def __init__(
        self, model: ServedModel, max_length: int, max_logprobs: int, seed: int | None, *, has_priorities: bool = False
    ) -> None:
        self._model = model
        self._vocab_size = model.vocab_size
        self._max_length = max_length
        self._max_logprobs = min(max_logprobs, model.vocab_size)
        self._has_priorities = has_priorities
        self._request_ids = itertools.count()
        self._group_ids = itertools.count()
        self._seeds = random.Random(seed)

    def encode(self, request: CheckedRequest) -> list[list[int]]:
        """Returns the token ids of the request's prompts. They are truncated only if the request asks for it."""
        self._check_task(request)
        limit = self._prompt_limit(request.sampling)
        try:
            if request.embedding:
                return encode_inputs(self._model, list(request.prompts), request.options, limit)
            return [self._model.encode(prompt, request.options, limit) for prompt in request.prompts]
        except PromptTooLongError:
            amount = f"more than {self._max_length} tokens"
            raise self._too_long_error(_prompt_field(request), amount) from None

    def check_prompts(self, request: CheckedRequest) -> None:
        """Raises the error that a prompt's own tokens would cause."""
        for prompt in self.encode(request):
            self._max_tokens(_prompt_field(request), prompt, request.sampling)

    def make_engine_requests(
        self,
        request: CheckedRequest,
        prompts: list[list[int]],
        lora_key: str = "",
        grammar: str = "",
        api_key: int = 0,
        thinking_budget: ThinkingBudget | None = None,
        cache_epoch: str = "",
        seeds: random.Random | None = None,
    ) -> list[list[EngineRequest]]:
        """Returns, for each prompt, an engine request for each of its choices.

        `api_key` is the number of the client's key. Only requests with the same `cache_epoch` share cached prefixes.
        If the request has no seed, each prompt draws one from `seeds`, or else from the server's own sequence.
        """
        params = request.sampling
        self._check_params(request, grammar)
        stop_ids = self._requested_stop_ids(params)
        sampling = self._sampling_options(params, ending_ids=stop_ids | self._model.eos_ids)
        if not params.ignore_eos:
            stop_ids |= self._model.eos_ids

        token_filter = make_token_filter(params, self._model.tokenizer, self._vocab_size)

        field = _prompt_field(request)
        token_limits = [self._max_tokens(field, prompt, params) for prompt in prompts]
        _check_total_size(field, prompts, params, grammar)

        cache_salt = params.cache_salt or ""
        if api_key:  # Different API keys never share a cached prefix.
            cache_salt = f"{api_key}:{cache_salt}"
        group_id = next(self._group_ids)

        requests_by_prompt = []
        for prompt, max_tokens in zip(prompts, token_limits, strict=True):
            seed = self._seed(params, seeds or self._seeds)
            engine_requests = [
                EngineRequest(
                    id=next(self._request_ids),
                    prompt=prompt,
                    output=[],
                    max_tokens=max_tokens,
                    stop_ids=stop_ids,
                    sampling=msgspec.structs.replace(sampling, seed=seed, choice=choice),
                    cache_salt=cache_epoch + cache_salt,
                    lora_key=lora_key,
                    grammar=grammar,
                    group=group_id,
                    thinking_budget=thinking_budget,
                    token_filter=token_filter,
                    priority=params.priority or 0,
                )
                for choice in range(choices_per_prompt(params))
            ]
            requests_by_prompt.append(engine_requests)
        return requests_by_prompt

    def _check_task(self, request: CheckedRequest) -> None:
        """An engine either generates or embeds."""
        spec = self._model.model_config.spec
        if not request.embedding:
            if spec.pooling:
                raise invalid("model", "makes embeddings and no text: call /v1/embeddings, Embed or embed")
            return
        if not spec.pooling:
            raise invalid("model", "generates text; for embeddings, serve an embedding model or add --runner pooling")
        if not request.prompts:
            raise invalid("input", "is empty")
        if (request.embedding.dimensions or 0) > spec.hidden_size:
            raise invalid("dimensions", f"is {request.embedding.dimensions}, but the model has {spec.hidden_size}")

    def _check_params(self, request: CheckedRequest, grammar: str) -> None:
        params = request.sampling
        uses_prompt = request.echo or request.embedding or params.prompt_logprobs is not None
        if params.max_tokens == 0 and not uses_prompt:
            raise invalid("max_tokens", "must be at least 1, unless the prompt is echoed or scored")
        if params.priority and not self._has_priorities:
            raise invalid("priority", "must be 0, unless the server has --scheduling-policy priority")
        logprobs_field = "logprob_token_ids" if params.logprob_token_ids else "logprobs"
        counts = {logprobs_field: params.num_logprobs, "prompt_logprobs": params.prompt_logprobs}
        for field, count in counts.items():
            if count is not None and count > self._max_logprobs:
                raise invalid(
                    field, f"asks for {count} tokens, but the server's --max-logprobs allows {self._max_logprobs}"
                )
        if grammar and params.ignore_eos:
            raise invalid("ignore_eos", "cannot be set for a reply that follows a schema or a grammar, which ends it")
        for tokens in request.resume:
            check_token_ids("resume", tokens, self._vocab_size)
        check_token_ids("stop_token_ids", params.stop_token_ids, self._vocab_size)
        check_token_ids("allowed_token_ids", params.allowed_token_ids, self._vocab_size)
        check_token_ids("logprob_token_ids", params.logprob_token_ids, self._vocab_size)
        check_token_ids("logit_bias", params.logit_bias or (), self._vocab_size)

    def _requested_stop_ids(self, params: SamplingParams) -> frozenset[int]:
        """Returns `stop_token_ids`, and the ids of stop strings that are special tokens, which may have no text."""
        special = self._model.tokenizer.special
        special_stop_ids = [special[stop] for stop in params.stop if stop in special]
        return frozenset([*params.stop_token_ids, *special_stop_ids])

    def _sampling_options(self, params: SamplingParams, ending_ids: frozenset[int]) -> SamplingOptions:
        """Returns the sampling options, with defaults from generation_config.json. The seed is set later."""
        defaults = self._model.generation_config

        banned_ids: frozenset[int] = frozenset()
        if params.min_tokens:
            banned_ids = frozenset(token for token in ending_ids if 0 <= token < self._vocab_size)
        if len(banned_ids) == self._vocab_size:
            raise invalid("min_tokens", "cannot be reached, because every token is a stop id")

        temperature = _with_default(params.temperature, defaults.temperature, 1.0)
        if temperature:
            temperature = max(temperature, MIN_TEMPERATURE)
            top_k = _with_default(params.top_k, defaults.top_k, 0)
            top_p = _with_default(params.top_p, defaults.top_p, 1.0)
            min_p = _with_default(params.min_p, defaults.min_p, 0.0)
        else:  # A greedy request carries no filter, so that its batch pays for none.
            top_k = 0
            top_p = 1.0
            min_p = 0.0

        suppressed = [token for token in defaults.suppress_tokens or () if token < self._vocab_size]
        repetition_penalty = _with_default(params.repetition_penalty, defaults.repetition_penalty, 1.0)
        repetition_penalty = max(repetition_penalty, 1 / MAX_REPETITION_PENALTY)
        repetition_penalty = min(repetition_penalty, MAX_REPETITION_PENALTY)

        logprobs = params.num_logprobs
        if logprobs is None and choices_per_prompt(params) > params.n:
            logprobs = 0  # `best_of` ranks the choices by the logprobs of their tokens.

        return SamplingOptions(
            temperature=temperature,
            top_k=top_k if 0 < top_k < self._vocab_size else 0,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            frequency_penalty=_with_default(params.frequency_penalty, defaults.frequency_penalty, 0.0),
            presence_penalty=_with_default(params.presence_penalty, defaults.presence_penalty, 0.0),
            logit_bias=dict.fromkeys(suppressed, _SUPPRESSING_BIAS) | dict(params.logit_bias or {}),
            min_tokens=params.min_tokens,
            min_tokens_banned_ids=banned_ids,
            logprobs=logprobs,
            logprob_token_ids=list(params.logprob_token_ids),
        )

    def _seed(self, params: SamplingParams, seeds: random.Random) -> int:
        if params.seed is None or params.seed == -1:
            return seeds.getrandbits(63)
        return params.seed

    def _prompt_limit(self, params: SamplingParams) -> PromptLimit:
        truncate_to = params.truncate_prompt_tokens
        if truncate_to is None or truncate_to > self._max_length:
            return PromptLimit(self._max_length, truncates=False)
        if truncate_to > 0:
            return PromptLimit(truncate_to, truncates=True)
        # With -1, the prompt keeps as many tokens as leave room for the reply.
        reply_tokens = params.max_tokens
        if reply_tokens is None or reply_tokens >= self._max_length:
            reply_tokens = max(params.min_tokens, 1)
        return PromptLimit(max(self._max_length - reply_tokens, 1), truncates=True)

    def _max_tokens(self, field: str, prompt: list[int], params: SamplingParams) -> int:
        """Checks a prompt, and returns how many tokens the engine may generate after it within the context."""
        if not prompt:
            raise invalid(field, "is empty")
        room = self._max_length - len(prompt)
        num_required = 0 if params.max_tokens == 0 else max(params.min_tokens, 1)
        if room < num_required:
            for_reply = f" and the reply needs {num_required}" if num_required else ""
            raise self._too_long_error(field, f"{len(prompt)} tokens{for_reply}")
        check_token_ids(field, prompt, self._vocab_size)
        defaults = self._model.generation_config
        max_tokens = _with_default(params.max_tokens, defaults.max_new_tokens, room)
        max_tokens = min(max_tokens, room)
        return max(max_tokens, num_required, 1)

    def _too_long_error(self, field: str, amount: str) -> InvalidRequestError:
        limit = f"this model's maximum context length is {self._max_length} tokens (--max-model-len)"
        return InvalidRequestError(f"{field} has {amount}, but {limit}", field, context_exceeded=True)


def choices_per_prompt(params: SamplingParams) -> int:
    """Returns how many choices the engine generates for each prompt. With `best_of`, the client gets fewer."""
    return params.best_of or params.n


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    if token_ids and max(token_ids) >= vocab_size:
        raise invalid(field, f"holds the token id {max(token_ids)}, but the model's ids end at {vocab_size - 1}")


def _check_total_size(prompt_field: str, prompts: list[list[int]], params: SamplingParams, grammar: str) -> None:
    """Refuses a request whose engine requests would be too large together."""
    num_prompt_tokens = sum(map(len, prompts))
    if choices_per_prompt(params) * num_prompt_tokens > MAX_PROMPT_TOKENS:
        raise invalid(prompt_field, f"may have {MAX_PROMPT_TOKENS} tokens in all, counted once for each choice")

    num_choices = choices_per_prompt(params) * len(prompts)
    if num_choices * len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise invalid("n", f"is too high: a grammar may have {MAX_GRAMMAR_CHARACTERS} characters over all choices")

    list_lengths = {
        "logit_bias": len(params.logit_bias or ()),
        "stop_token_ids": len(params.stop_token_ids),
        "stop": len(params.stop),
        "allowed_token_ids": len(params.allowed_token_ids),
        "logprob_token_ids": len(params.logprob_token_ids),
        "bad_words": sum(map(len, params.bad_words)),
    }
    if num_choices * sum(list_lengths.values()) > MAX_LIST_ENTRIES:
        longest_field = max(list_lengths, key=lambda field: list_lengths[field])
        problem = f"is too long: lists may have {MAX_LIST_ENTRIES} entries in all, counted once for each choice"
        raise invalid(longest_field, problem)


def _prompt_field(request: CheckedRequest) -> str:
    """Returns the name that errors use for the request's prompt."""
    if request.prompt_field:
        return request.prompt_field
    return "messages" if isinstance(request.prompts[0], Chat) else "prompt"


def _with_default(requested: T | None, model_default: T | None, fallback: T) -> T:
    if requested is not None:
        return requested
    if model_default is not None:
        return model_default
    return fallback
