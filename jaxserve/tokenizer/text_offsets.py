"""Finds the offset at which each token begins in its text, for `text_offset` in the completions API."""

import re
from collections.abc import Sequence

from jaxserve.tokenizer.detokenizer import Detokenizer
from jaxserve.tokenizer.tokenizer import Tokenizer

_NOT_SPACE = re.compile(r"\S")


class TextOffsets:
    """Tracks the offsets in one choice. All the tokens of a multi-byte character have that character's offset."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._text_length = start

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        """Returns the offsets of the choice's next tokens."""
        offsets = []
        for token in token_ids:
            offset = self._text_length
            if self._detokenizer.interrupts_character(token):
                offset += 1  # The token's text comes after a U+FFFD.
            offsets.append(offset)
            self._text_length += len(self._detokenizer.push(token))
        return offsets


def prompt_offsets(tokenizer: Tokenizer, token_ids: Sequence[int], text: str) -> list[int]:
    """Returns the offsets of a prompt's tokens in `text`.

    The text may be the prompt as it was sent, which lacks the BOS and the spaces that the tokenizer added.
    """
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False, exact=True)
    offsets = []
    position = 0
    for token in token_ids:
        follows_replacement = detokenizer.interrupts_character(token)
        piece = detokenizer.push(token)
        if not text.startswith(piece, position):
            next_word = _NOT_SPACE.search(text, position)
            if next_word and text.startswith(piece, next_word.start()):
                position = next_word.start()  # A special token has swallowed the spaces beside it.
            elif token in tokenizer.special_ids:
                piece = ""
            else:
                piece = piece.removeprefix(" ")
        offset = position + 1 if follows_replacement else position
        offsets.append(min(offset, len(text)))
        position += len(piece)
    return offsets
