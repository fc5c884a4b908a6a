"""Defines the tokenizer as the rest of the server sees it, whichever file it was loaded from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from jaxserve.tokenizer.escaping import Escaper
from jaxserve_client.checks import invalid

# The arguments are the text, and whether to add the special tokens that go around a text, such as BOS.
Encode = Callable[[str, bool], list[int]]


@dataclass(frozen=True)
class Tokenizer:
    """Encodes text as token ids, and holds each token's bytes for the detokenizer."""

    encode: Encode  # It releases the GIL, so a long text may be given to a thread.
    pieces: Mapping[int, bytes]  # By token id. The model's vocabulary may have more ids than these.
    special: Mapping[str, int]  # The ids of the special tokens, by their text.
    escaper: Escaper
    strips_first_space: bool  # SentencePiece puts a space before a text, and removes it again in decoding.
    slow: bool = False  # It was loaded from a tokenizer.model.

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.special.values())

    @cached_property
    def bos_ids(self) -> list[int]:
        """The ids that the tokenizer puts before every text, which are BOS or none."""
        with_special_tokens = self.encode("a", True)
        first_text_id = self.encode("a", False)[0]
        return with_special_tokens[: with_special_tokens.index(first_text_id)]

    def with_eos(self, eos_id: int) -> "Tokenizer":
        """Returns one that closes each text with this token, unless this one already closes it with any."""
        if self.encode("a", True)[-1] != self.encode("a", False)[-1]:
            return self

        def encode(text: str, add_special_tokens: bool) -> list[int]:
            token_ids = self.encode(text, add_special_tokens)
            return [*token_ids, eos_id] if add_special_tokens else token_ids

        return replace(self, encode=encode)


def _refuse_text(text: str, add_special_tokens: bool) -> list[int]:
    raise invalid("prompt", "must be token ids, since this server has no tokenizer")


# This stands in for the tokenizer of a model with dummy weights that has none.
NO_TOKENIZER = Tokenizer(_refuse_text, pieces={}, special={}, escaper=Escaper(()), strips_first_space=False)
