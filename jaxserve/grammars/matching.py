"""Sets llguidance up, in the same way for the check of a grammar and for the engine."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jaxserve.messages import Vocabulary

# Or it would pick the tokens of text that the grammar dictates, for which it would need the tokenizer itself.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_LIMITS = LLParserLimits(verbose_errors=False)  # A verbose error quotes the reply.


class _Pieces:
    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        # llguidance marks a special token with the byte 0xFF, which no text has.
        self.tokens = [b"" if b"\xff" in piece else piece for piece in vocabulary.pieces]
        self.special_token_ids, self.eos_token_id = vocabulary.special, vocabulary.ends[0]

    def __call__(self, text: bytes) -> list[int]:
        return []  # Nothing is forced, so nothing is tokenized.


def open_vocabulary(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Pieces(vocabulary)), eos_token=vocabulary.ends)


def start_matching(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Lets go of the GIL. It raises nothing: the matcher holds any error, also one that only its first mask shows."""
    matcher = LLMatcher(tokenizer, grammar + _OPTIONS, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    return matcher


def error_of(matcher: LLMatcher) -> str:
    """In one line, without the excerpt of the grammar."""
    text = re.split(r"\n +\d+ \| |\n<non-verbose/>|; following special|\nPanic|\n\s+0: ", matcher.get_error())[0]
    text = re.sub(r"regex parse error:\n.*\nerror: ", "", text, flags=re.DOTALL)
    return " ".join(text.replace("NoExtensionBias", "no token can come next").split())[:400]
