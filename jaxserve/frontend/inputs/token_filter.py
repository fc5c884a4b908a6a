"""Turns a request's `allowed_token_ids` and `bad_words` into the token ids that the engine filters by."""

from jaxserve.ipc.messages import TokenFilter
from jaxserve.tokenizer.tokenizer import NO_TOKENIZER, Tokenizer
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import SamplingParams


def make_token_filter(params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> TokenFilter | None:
    if not params.allowed_token_ids and not params.bad_words:
        return None
    if params.bad_words and tokenizer is NO_TOKENIZER:
        raise invalid("bad_words", "need a tokenizer, and this server has none")
    spellings = {spelling for word in params.bad_words for spelling in _spellings(word, tokenizer)}
    bad_words = [list(spelling) for spelling in sorted(spellings) if max(spelling) < vocab_size]
    return TokenFilter(vocab_size, list(params.allowed_token_ids), bad_words)


def _spellings(word: str, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Returns the word's tokens at the start of a text, after a space, and after a line break.

    The last differs from the first where the tokenizer puts a space before every text.
    """
    word = word.lstrip() or word
    first = tokenizer.encode(word, False)
    if not first:
        raise invalid("bad_words", f"has {word[:64]!r}, which makes no token")
    spellings = [first, tokenizer.encode(f" {word}", False)]
    line_break = tokenizer.encode("\n", False)
    after_line_break = tokenizer.encode(f"\n{word}", False)
    if after_line_break[: len(line_break)] == line_break:
        spellings.append(after_line_break[len(line_break) :])
    return [tuple(spelling) for spelling in spellings if spelling]
