"""Turns tokens into text one at a time, at a cost that does not grow with the output."""

import codecs
from collections.abc import Collection, Sequence

from jaxserve.tokenizer.tokenizer import Tokenizer

_Utf8 = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Works on bytes, so a character that is split over tokens comes out whole, when its last byte arrives."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        skip_special_tokens: bool,
        spaced: bool = False,
        exact: bool = False,
        kept: Collection[str] = (),
    ) -> None:
        """`spaced` sets special tokens off by spaces, as vLLM does with a slow tokenizer.

        With `exact` no space is added or removed, and the special tokens in `kept` are never skipped.
        """
        self._spaced = spaced and not skip_special_tokens and not exact
        self._after_special = False
        self._pieces, self._special = tokenizer.pieces, tokenizer.special_ids
        self._skip_special, self._kept = skip_special_tokens, {tokenizer.special.get(text) for text in kept}
        self._utf8 = _Utf8(errors="replace")
        self._utf8.decode(b"".join(self._pieces.get(token, b"") for token in prompt[-3:]))
        self._in_prompt = True  # The decoder may hold the start of a character that the prompt ended in.
        self._strip_space = tokenizer.strips_first_space and self._special.issuperset(prompt) and not exact

    def push(self, token: int) -> str:
        special = token in self._special
        piece = b"" if special and self._skip_special and token not in self._kept else self._pieces.get(token, b"")
        if self._spaced and (special or self._after_special):
            piece, self._after_special = b" " + piece.removeprefix(b" "), special
        if piece and self._strip_space and not special:
            piece, self._strip_space = piece.removeprefix(b" "), False
        if piece and self._in_prompt:
            self._in_prompt = False
            if piece[0] & 0xC0 != 0x80:  # It does not go on with the prompt's character, which is not ours to report.
                self._utf8.reset()
        return self._utf8.decode(piece)

    def cuts_off_a_character(self, token: int) -> bool:
        """Whether this token's text would follow a U+FFFD, which stands for the incomplete character before it."""
        piece = self._pieces.get(token, b"")
        pending, _ = self._utf8.getstate()
        return bool(pending and piece and piece[0] & 0xC0 != 0x80 and not self._in_prompt)

    def flush(self) -> str:
        """U+FFFD if the output was cut off inside a character."""
        return "" if self._in_prompt else self._utf8.decode(b"", final=True)


def decode(tokenizer: Tokenizer, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=skip_special_tokens)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()
