"""Sets up llguidance's matchers, in the same way for the grammar compiler and for the engine."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jaxserve.ipc.messages import Vocabulary

# Without this, llguidance picks the tokens of any text that the grammar dictates, and needs the real tokenizer for it.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# A verbose error quotes the reply. The default fuel is too little for the first mask inside an enum of 10,000 strings.
_LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=1_000_000)
# A large grammar gets up to this many times the parser's limits. An optional property takes 4 items in a row of the
# parser and up to 100 for a mask, so the limits as they are would fail an object of 500 in mid-reply.
_MAX_LIMIT_FACTOR = 4
_CHARACTERS_PER_FACTOR = 2500

# An error's excerpt of the grammar, or its backtrace, starts with one of these.
_ERROR_DETAILS = re.compile(r"\n +\d+ \| |\n<non-verbose/>|; following special|\nPanic|\n\s+0: ")


class _VocabularyTokenizer:
    """A `Vocabulary` with the attributes that llguidance expects of a tokenizer."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        # llguidance marks a special token with the byte 0xFF, which no text has.
        self.tokens = [b"" if b"\xff" in piece else piece for piece in vocabulary.pieces]
        self.special_token_ids = vocabulary.special
        self.eos_token_id = vocabulary.ends[0]

    def __call__(self, text: bytes) -> list[int]:
        return []  # Nothing is forced, so nothing is tokenized.


def open_vocabulary(vocabulary: Vocabulary) -> LLTokenizer:
    """Returns llguidance's tokenizer for a vocabulary."""
    wrapper = TokenizerWrapper(_VocabularyTokenizer(vocabulary))
    return LLTokenizer(wrapper, eos_token=vocabulary.ends)


def start_matching(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles a grammar, with the GIL released.

    It raises nothing. The matcher holds any error, including one that only the first mask shows.
    """
    matcher = LLMatcher(tokenizer, grammar + _OPTIONS, log_level=0, limits=_limits_for(grammar))
    matcher.compute_bitmask()
    return matcher


def select_valid(schema: dict[str, Any], values: list[Any]) -> list[Any] | None:
    """Returns the values that llguidance allows under a schema, or None if it cannot compile the schema."""
    start = _match_schema(schema)
    if start.is_error():
        return None

    def is_valid(value: Any) -> bool:
        matcher = start.deep_copy()
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        return matcher.consume_tokens(list(text)) and matcher.is_accepting()

    return list(filter(is_valid, values))


def can_start_with(schema: dict[str, Any], text: str) -> bool | None:
    """Says whether a value under a schema can start with a text. It returns None if the schema cannot be compiled."""
    matcher = _match_schema(schema)
    if matcher.is_error():
        return None
    return matcher.consume_tokens(list(text.encode()))


def outgrows_grammar(tokenizer: LLTokenizer, grammar: str, tokens: Iterable[int]) -> bool:
    """Says whether these tokens leave more parses open at once than the size of the grammar can explain.

    That happens where the number grows with the text, as under an ambiguous rule. llguidance counts the open parses,
    as the items in a row of its Earley parser, but not the time that they take, which can grow with their cube.
    """
    max_items = 100 + len(grammar) // 4
    if max_items >= _LIMITS.max_items_in_row:
        return False
    limits = LLParserLimits(max_items_in_row=max_items, step_lexer_fuel=2**62, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar + _OPTIONS, log_level=0, limits=limits)
    matcher.compute_bitmask()  # This gives the lexer its fuel.
    return not all(map(matcher.consume_token, tokens))


def has_too_many_items(matcher: LLMatcher) -> bool:
    """Says whether llguidance stopped at its own limit on the parser's items, in one mask or in one row."""
    return bool(re.match(r"parser error: (Too many items|Current row has)", matcher.get_error(), re.IGNORECASE))


def error_of(matcher: LLMatcher) -> str:
    """Returns the matcher's error in one line, with no excerpt of the grammar. It is empty if there is no error."""
    text = _ERROR_DETAILS.split(matcher.get_error())[0]
    text = re.sub(r"regex parse error:\n.*\nerror: ", "", text, flags=re.DOTALL)
    text = text.replace("NoExtensionBias", "no token can come next")
    one_line = " ".join(text.split())
    return one_line[:400]


def _limits_for(grammar: str) -> LLParserLimits:
    factor = min(1 + len(grammar) // _CHARACTERS_PER_FACTOR, _MAX_LIMIT_FACTOR)
    if factor == 1:
        return _LIMITS
    return LLParserLimits(
        max_items_in_row=factor * _LIMITS.max_items_in_row,
        step_max_items=factor * _LIMITS.step_max_items,
        step_lexer_fuel=_LIMITS.step_lexer_fuel,
        max_lexer_states=_LIMITS.max_lexer_states,
        verbose_errors=False,
    )


def _match_schema(schema: dict[str, Any]) -> LLMatcher:
    return start_matching(_byte_tokenizer(), f"start: %json {json.dumps(schema)}")


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    """Returns a tokenizer in which each byte is the token of the same number."""
    return LLTokenizer("byte")
