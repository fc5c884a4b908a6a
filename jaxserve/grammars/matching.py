"""Sets llguidance up, in the same way for the check of a grammar and for the engine."""

import re
from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jaxserve.ipc.messages import Vocabulary

# Or it would pick the tokens of text that the grammar dictates, for which it would need the tokenizer itself.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# A verbose error quotes the reply. The default fuel is too little for the first mask inside an enum of 10,000 strings.
_LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=1_000_000)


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


def outgrows_grammar(tokenizer: LLTokenizer, grammar: str, tokens: Iterable[int]) -> bool:
    """Whether these tokens leave more parses open at once than the size of the grammar can explain.

    That happens where the number grows with the text, as under an ambiguous rule. llguidance counts the open parses,
    as the items in a row of its Earley parser, but not the time that they take, which can grow with their cube.
    """
    most_items = 100 + len(grammar) // 4
    if most_items >= _LIMITS.max_items_in_row:
        return False
    limits = LLParserLimits(max_items_in_row=most_items, step_lexer_fuel=2**62, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar + _OPTIONS, log_level=0, limits=limits)
    matcher.compute_bitmask()  # This gives the lexer its fuel.
    return not all(map(matcher.consume_token, tokens))


def has_too_many_items(matcher: LLMatcher) -> bool:
    """Whether llguidance stopped at its own limit on the parser's items, in one mask or in one row."""
    return bool(re.match(r"parser error: (Too many items|Current row has)", matcher.get_error(), re.IGNORECASE))


def error_of(matcher: LLMatcher) -> str:
    """In one line, without the excerpt of the grammar."""
    text = re.split(r"\n +\d+ \| |\n<non-verbose/>|; following special|\nPanic|\n\s+0: ", matcher.get_error())[0]
    text = re.sub(r"regex parse error:\n.*\nerror: ", "", text, flags=re.DOTALL)
    return " ".join(text.replace("NoExtensionBias", "no token can come next").split())[:400]
