"""Finds where each token begins in the text that was made from it."""

import re
from collections.abc import Sequence

from jaxserve.tokenizer.detokenizer import Detokenizer
from jaxserve.tokenizer.tokenizer import Tokenizer

_NOT_SPACE = re.compile(r"\S")


class TextOffsets:
    """Follows one choice. All the tokens of a character have that character's offset."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer = detokenizer
        self._length = start

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        offsets = []
        for token in token_ids:
            offsets.append(self._length + self._detokenizer.cuts_off_a_character(token))
            self._length += len(self._detokenizer.push(token))
        return offsets


def prompt_offsets(tokenizer: Tokenizer, token_ids: Sequence[int], text: str) -> list[int]:
    """`text` may be the prompt as it was sent, which lacks the BOS and the spaces that the tokenizer added."""
    detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False, exact=True)
    offsets = []
    position = 0
    for token in token_ids:
        cut_off = detokenizer.cuts_off_a_character(token)
        piece = detokenizer.push(token)
        if not text.startswith(piece, position):
            word = _NOT_SPACE.search(text, position)
            if word and text.startswith(piece, word.start()):  # A special token has swallowed the spaces beside it.
                position = word.start()
            else:
                piece = "" if token in tokenizer.special_ids else piece.removeprefix(" ")
        offsets.append(min(position + cut_off, len(text)))
        position += len(piece)
    return offsets
