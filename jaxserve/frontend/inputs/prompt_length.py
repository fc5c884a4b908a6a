"""Tokenizes a text for a context of limited length, at a cost that the context bounds however long the text is."""

from typing import NamedTuple

from jaxserve.tokenizer.tokenizer import Tokenizer

_BLOCK_CHARACTERS = 2**16
_SLACK_TOKENS = 64  # Cutting a text in two adds fewer tokens than this, even within a special token.
_USUAL_CHARACTERS_PER_TOKEN = 6  # A text that is no longer than this for each token allowed is tokenized at once.


class PromptLimit(NamedTuple):
    tokens: int
    truncates: bool  # Otherwise a longer prompt is an error.


class TooLong(Exception):
    """The text has more tokens than the limit. They were not all counted."""


def encode_text(tokenizer: Tokenizer, text: str, *, add_bos: bool, limit: PromptLimit | None) -> list[int]:
    if limit and (start := _start_of_enough(tokenizer, text, limit.tokens)) is not None:
        if not limit.truncates:
            raise TooLong
        text = text[max(start - _BLOCK_CHARACTERS, 0) :]  # The tokens next to the cut may differ from the whole text's.
    ids = tokenizer.encode(text, add_bos)
    opening = tokenizer.opening_ids if add_bos else []
    if opening and ids[: 2 * len(opening)] == opening * 2:  # A text that starts with BOS is given no second one.
        ids = ids[len(opening) :]
    return truncated(ids, limit, keep_first=len(opening))


def truncated(ids: list[int], limit: PromptLimit | None, *, keep_first: int = 0) -> list[int]:
    if not (limit and limit.truncates and len(ids) > limit.tokens):
        return ids
    keep_first = min(keep_first, limit.tokens)
    keep_last = limit.tokens - keep_first
    return ids[:keep_first] + ids[len(ids) - keep_last :]


def _start_of_enough(tokenizer: Tokenizer, text: str, tokens: int) -> int | None:
    """Returns a place from which the rest of a long text has more than so many tokens, if it finds one."""
    if len(text) <= max(_USUAL_CHARACTERS_PER_TOKEN * tokens, _BLOCK_CHARACTERS):
        return None
    at_least = 0
    for end in range(len(text), 0, -_BLOCK_CHARACTERS):
        start = max(end - _BLOCK_CHARACTERS, 0)
        at_least += len(tokenizer.encode(text[start:end], False)) - _SLACK_TOKENS
        if at_least > tokens:
            return start
    return None
