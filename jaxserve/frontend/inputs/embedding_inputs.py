"""Tokenizes the inputs of an embedding model as sentence-transformers does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jaxserve.frontend.inputs.prompt_length import PromptLimit, PromptTooLongError, start_over_limit
from jaxserve.frontend.inputs.served_model import ServedModel
from jaxserve.models.pooling import PoolingSpec
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.requests import Chat, CheckedPrompt, Message


def encode_inputs(
    model: ServedModel, inputs: list[CheckedPrompt], options: PromptOptions, limit: PromptLimit
) -> list[list[int]]:
    """Truncation keeps an input's start, and the special tokens that end every text: last-token pooling reads them."""
    pooling = model.model_config.spec.pooling
    assert pooling
    encode = partial(_encode_text, model, pooling, options)
    ending = _common_ending(encode) if limit.truncates and model.tokenizer.pieces else []
    encoded = []
    for text_or_ids in inputs:
        if isinstance(text_or_ids, list):
            encoded.append(_truncate(text_or_ids, limit, ending=[]))
            continue
        assert isinstance(text_or_ids, str)
        long_start = start_over_limit(model.tokenizer, text_or_ids, limit.num_tokens)
        if long_start and not limit.truncates:
            raise PromptTooLongError
        encoded.append(_truncate(encode(long_start or text_or_ids), limit, ending))
    return encoded


def _encode_text(model: ServedModel, pooling: PoolingSpec, options: PromptOptions, text: str) -> list[int]:
    if pooling.as_chat:
        messages = [Message("system", pooling.prompt)] if pooling.prompt else []
        return model.encode(Chat([*messages, Message("user", text)]), replace(options, add_generation_prompt=False))
    if options.split_special_tokens:
        text = model.tokenizer.escaper.escape(text)
    return model.tokenizer.encode(pooling.prompt + text, options.add_special_tokens is not False)


def _common_ending(encode: Callable[[str], list[int]]) -> list[int]:
    """Returns the tokens that the tokenizer or the chat template puts after any text."""
    ending: list[int] = []
    for token, other in zip(reversed(encode("a")), reversed(encode("1")), strict=False):
        if token != other:
            break
        ending.insert(0, token)
    return ending


def _truncate(token_ids: list[int], limit: PromptLimit, ending: list[int]) -> list[int]:
    if not limit.truncates or len(token_ids) <= limit.num_tokens:
        return token_ids
    ending = ending[-limit.num_tokens :]
    return token_ids[: limit.num_tokens - len(ending)] + ending
