"""Turns tokens into text one at a time, at a cost that does not grow with the output."""

import codecs
from collections.abc import Collection, Sequence

from jaxserve.tokenizer.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_CONTINUATION_BYTES = range(0x80, 0xC0)  # In UTF-8, these are the bytes of a character after its first.


class Detokenizer:
    """An incremental detokenizer. It works on bytes, so a character that spans tokens comes out whole, at its end."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        skip_special_tokens: bool,
        spaces_between_special_tokens: bool = False,
        exact: bool = False,
        never_skip: Collection[str] = (),
    ) -> None:
        """`spaces_between_special_tokens` puts spaces around special tokens, as vLLM does with a slow tokenizer.

        With `exact`, no space is added or removed. The special tokens in `never_skip` always appear in the text.
        """
        self._pieces = tokenizer.pieces
        self._special_ids = tokenizer.special_ids
        self._skip_special_tokens = skip_special_tokens
        self._never_skip_ids = {tokenizer.special.get(text) for text in never_skip}
        self._add_spaces = spaces_between_special_tokens and not skip_special_tokens and not exact
        self._after_special = False
        prompt_has_no_text = self._special_ids.issuperset(prompt)
        self._strip_next_space = tokenizer.strips_first_space and prompt_has_no_text and not exact

        # The prompt may end inside a character, whose first bytes the decoder then holds.
        self._utf8 = _Utf8Decoder(errors="replace")
        self._utf8.decode(b"".join(self._pieces.get(token, b"") for token in prompt[-3:]))
        self._before_first_byte = True

    def push(self, token: int) -> str:
        """Returns the text that this token completes."""
        is_special = token in self._special_ids
        piece = self._pieces.get(token, b"")
        if is_special and self._skip_special_tokens and token not in self._never_skip_ids:
            piece = b""
        if self._add_spaces and (is_special or self._after_special):
            piece = b" " + piece.removeprefix(b" ")
            self._after_special = is_special
        if piece and self._strip_next_space and not is_special:
            piece = piece.removeprefix(b" ")
            self._strip_next_space = False
        if piece and self._before_first_byte:
            self._before_first_byte = False
            if piece[0] not in _CONTINUATION_BYTES:
                self._utf8.reset()  # A character that the prompt left incomplete is not part of the output.
        return self._utf8.decode(piece)

    def interrupts_character(self, token: int) -> bool:
        """Says whether this token would leave the character before it incomplete, which makes that one a U+FFFD."""
        piece = self._pieces.get(token, b"")
        pending_bytes, _ = self._utf8.getstate()
        if self._before_first_byte or not pending_bytes or not piece:
            return False
        return piece[0] not in _CONTINUATION_BYTES

    def flush(self) -> str:
        """Returns U+FFFD if the output ended inside a character, and else nothing."""
        if self._before_first_byte:
            return ""
        return self._utf8.decode(b"", final=True)


def decode(tokenizer: Tokenizer, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
    """Returns the text of a whole sequence of tokens."""
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=skip_special_tokens)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()
