"""Tokenizes and truncates a prompt, at a cost that the context length bounds however long the text is."""

from typing import NamedTuple

from jaxserve.tokenizer.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 2**16
_SLACK_TOKENS = 64  # Splitting a text in two adds fewer tokens than this, even within a special token.
# A text with at most this many characters for each token of the limit is tokenized whole, without counting first.
_USUAL_CHARACTERS_PER_TOKEN = 6


class PromptLimit(NamedTuple):
    """The most tokens that a prompt may have, and what happens to a longer one."""

    num_tokens: int
    truncates: bool  # If false, a longer prompt is an error.


class PromptTooLongError(Exception):
    """The text has more tokens than the limit. They were not all counted."""


def encode_text(tokenizer: Tokenizer, text: str, *, add_bos: bool, limit: PromptLimit | None) -> list[int]:
    """Returns the text's token ids. Of a text far over the limit, only the end is tokenized."""
    if limit:
        suffix_start = _find_suffix_over_limit(tokenizer, text, limit.num_tokens)
        if suffix_start is not None:
            if not limit.truncates:
                raise PromptTooLongError
            # One more block is kept, because the tokens next to the cut may differ from those of the whole text.
            text = text[max(suffix_start - _BLOCK_CHARACTERS, 0) :]
    token_ids = tokenizer.encode(text, add_bos)
    bos_ids = tokenizer.bos_ids if add_bos else []
    if bos_ids and token_ids[: 2 * len(bos_ids)] == bos_ids * 2:  # A text that starts with BOS gets no second one.
        token_ids = token_ids[len(bos_ids) :]
    return truncate(token_ids, limit, keep_first=len(bos_ids))


def truncate(token_ids: list[int], limit: PromptLimit | None, *, keep_first: int = 0) -> list[int]:
    """Returns the first `keep_first` ids and as many of the last as fit, if the limit asks for truncation."""
    if limit is None or not limit.truncates or len(token_ids) <= limit.num_tokens:
        return token_ids
    keep_first = min(keep_first, limit.num_tokens)
    keep_last = limit.num_tokens - keep_first
    return token_ids[:keep_first] + token_ids[len(token_ids) - keep_last :]


def start_over_limit(tokenizer: Tokenizer, text: str, max_tokens: int) -> str | None:
    """Returns a start of a long text that surely has more than `max_tokens`, if it finds one."""
    length = max(_USUAL_CHARACTERS_PER_TOKEN * max_tokens, _BLOCK_CHARACTERS)
    while length < len(text):
        if len(tokenizer.encode(text[:length], False)) - _SLACK_TOKENS > max_tokens:
            return text[:length]
        length *= 2
    return None


def _find_suffix_over_limit(tokenizer: Tokenizer, text: str, max_tokens: int) -> int | None:
    """Returns an offset from which the rest of a long text surely has more than `max_tokens`, if it finds one."""
    if len(text) <= max(_USUAL_CHARACTERS_PER_TOKEN * max_tokens, _BLOCK_CHARACTERS):
        return None
    lower_bound = 0
    for end in range(len(text), 0, -_BLOCK_CHARACTERS):
        start = max(end - _BLOCK_CHARACTERS, 0)
        block_ids = tokenizer.encode(text[start:end], False)
        lower_bound += len(block_ids) - _SLACK_TOKENS
        if lower_bound > max_tokens:
            return start
    return None
