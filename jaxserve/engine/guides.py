"""Follows requests through their grammars, and says which tokens may come next."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from jaxserve.grammars.matching import error_of, open_vocabulary, start_matching
from jaxserve.messages import Add, Vocabulary

KEPT_GRAMMARS = 64


class Stuck(Exception):
    """The grammar cannot go on."""


@dataclass(eq=False)
class _Grammar:
    start: LLMatcher | None = None  # Its copies share what they learn of the grammar, and so get quicker.
    spoilt: bool = False  # They share a limit on that too.


class Guide:
    """It catches up with whatever tokens it is shown, so pre-emption and recovery need nothing of their own."""

    def __init__(self, grammar: _Grammar, order: Add) -> None:
        self._grammar, self._order = grammar, order
        self._matcher: LLMatcher | None = None
        self._seen = len(order.prompt)

    @property
    def ready(self) -> bool:
        return self._grammar.start is not None

    def masks(self, tokens: list[int], drafts: Sequence[int]) -> list[bytes]:
        """A bit for each token that may follow `tokens`; then the same after each draft, while they are allowed."""
        assert self._grammar.start
        matcher = self._matcher = self._matcher or self._grammar.start.deep_copy()
        if (new := tokens[self._seen :]) and not matcher.consume_tokens(new):
            raise Stuck("the tokens so far do not follow it")
        self._seen, masks = len(tokens), [self._mask(matcher, len(tokens))]
        ahead = matcher.deep_copy() if drafts else matcher
        for position, draft in enumerate(drafts, len(tokens) + 1):
            if not masks[-1][draft // 8] >> draft % 8 & 1 or draft in self._order.stop_ids:
                break
            ahead.consume_token(draft)
            masks.append(self._mask(ahead, position))
        return masks

    def _mask(self, matcher: LLMatcher, position: int) -> bytes:
        mask, sampling = matcher.compute_bitmask(), self._order.sampling
        if matcher.is_error():
            self._grammar.spoilt = True
            raise Stuck(error_of(matcher))
        if position >= len(self._order.prompt) + sampling.min_tokens:
            return mask
        longer = bytearray(mask)  # min_tokens gives way where the grammar allows nothing but an end.
        for token in sampling.early_ids:
            longer[token // 8] &= ~(1 << token % 8)
        return bytes(longer) if longer.count(0) < len(longer) else mask


class Guides:
    """Compiles grammars on threads, while steps go on, and keeps the latest."""

    def __init__(self) -> None:
        self._threads = futures.ThreadPoolExecutor(2)
        self._tokenizer: futures.Future[LLTokenizer]
        self._kept: OrderedDict[str, _Grammar] = OrderedDict()
        self._compiling: dict[futures.Future[LLMatcher], _Grammar] = {}

    def learn(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = self._threads.submit(open_vocabulary, vocabulary)

    def guide(self, order: Add) -> Guide:
        grammar = self._kept.pop(order.grammar, None)
        if grammar is None or grammar.spoilt:
            grammar = _Grammar()
            job = self._threads.submit(lambda: start_matching(self._tokenizer.result(), order.grammar))
            self._compiling[job] = grammar
        self._kept[order.grammar] = grammar
        if len(self._kept) > KEPT_GRAMMARS:
            self._kept.popitem(last=False)
        return Guide(grammar, order)

    def collect(self, *, wait: float) -> None:
        """Guides become ready here alone, so those of one grammar do it together, and keep their order."""
        if self._compiling:
            for job in futures.wait(self._compiling, wait, futures.FIRST_COMPLETED).done:
                self._compiling.pop(job).start = job.result()
