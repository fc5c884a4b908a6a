"""Follows requests through their grammars, and says which tokens may come next.

A mask is normally computed while its step's forward pass runs. Work that would hold up the step is done on a thread,
while its own request sits out: compiling a grammar, replaying a long reply, and the masks of a slow grammar.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from time import thread_time
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from jaxserve.engine.scheduler.mask_costs import MaskCosts
from jaxserve.grammars.matching import error_of, has_too_many_items, open_vocabulary, outgrows_grammar, start_matching
from jaxserve.ipc.messages import EngineRequest, Vocabulary

KEPT_GRAMMARS = 64

# Only a mask refills the fuel of llguidance's lexer, so a replay computes one after this many tokens, or this long.
REPLAY_TOKENS = 16
REPLAY_SECONDS = 0.005

# Seconds of CPU for one mask. Past the first, a request fails if a count shows that its parses multiply, and past the
# second in any case. An ordinary grammar takes up to 0.015 with a vocabulary of 200,000 tokens.
SUSPECT_MASK_SECONDS = 0.1
MOST_MASK_SECONDS = 1.0

_TOO_COSTLY = (
    "it costs too much to find the tokens that may come next; use fewer alternatives, no ambiguous rule such as "
    "`e: e e`, no deep recursion on the right, and one terminal for a run of characters"
)


class GrammarError(Exception):
    """The grammar cannot go on."""


@dataclass(eq=False)
class _Grammar:
    start: LLMatcher | None = None  # Its copies share a lexer, which learns the grammar, and so gets quicker.
    spoilt: bool = False  # The lexer has reached a limit, and fails every copy from now on.
    costs: MaskCosts = field(default_factory=MaskCosts)


class GrammarState:
    """It catches up with whatever tokens it is shown, so preemption and recovery need nothing of their own."""

    def __init__(self, guides: "GrammarPool", grammar: _Grammar, order: EngineRequest) -> None:
        self._guides = guides
        self._grammar = grammar
        self._order = order
        self._matcher: LLMatcher | None = None
        self._seen = len(order.prompt)
        self._prepared: futures.Future[bytes] | None = None  # The next mask, if a thread computes it.
        self._suspect_seconds = SUSPECT_MASK_SECONDS
        self._restarted_at = 0
        self._closed = False

    @property
    def slow(self) -> bool:
        return self._grammar.costs.slow

    @property
    def would_stall(self) -> bool:
        """Whether the grammar has become so slow since this request's draw was scheduled that it must be dropped."""
        return not self._prepared and self._grammar.costs.exhausted

    def prepare(self, tokens: list[int], pending: int) -> bool:
        """Returns whether a step may draw the token after `tokens` and the `pending` ones. If not, starts the work."""
        if self._prepared and not pending:
            return self._prepared.done()
        if self._grammar.start is None:
            return False
        slow = self._grammar.costs.slow
        if not slow and len(tokens) - self._seen <= REPLAY_TOKENS:
            return True
        if not pending:
            matcher = self._begin()
            self._prepared = self._guides.submit(lambda: self._catch_up(matcher, tokens), slow=slow)
        return False

    def masks(self, tokens: list[int], drafts: Sequence[int]) -> list[bytes]:
        """A bit for each token that may follow `tokens`; then the same after each draft, while they are allowed."""
        matcher = self._begin()
        prepared = self._prepared
        self._prepared = None
        masks = [prepared.result() if prepared else self._catch_up(matcher, tokens)]
        ahead = matcher.deep_copy() if drafts else matcher
        for position, draft in enumerate(drafts, len(tokens) + 1):
            if not masks[-1][draft // 8] >> draft % 8 & 1 or draft in self._order.stop_ids:
                break
            began = thread_time()
            ahead.consume_token(draft)
            masks.append(self._mask(ahead, position))
            self._grammar.costs.charge(thread_time() - began)
        return masks

    def restart(self, position: int) -> bool:
        """After Stuck, takes a new lexer of its own if the old one is spoilt, since other requests may have done that.

        Returns False if the request has to fail: the fault is another, or the last new lexer got it no further.
        """
        if not self._grammar.spoilt or position <= self._restarted_at:
            return False
        self._leave()
        self._grammar = self._guides.compile(self._order.grammar)
        self._seen = len(self._order.prompt)
        self._restarted_at = position
        return True

    def close(self) -> None:
        """Ends any work that a thread still does for the request."""
        self._closed = True
        self._leave()

    def _begin(self) -> LLMatcher:
        if self._matcher is None:
            assert self._grammar.start
            self._matcher = self._grammar.start.deep_copy()
            self._grammar.costs.requests += 1
        return self._matcher

    def _leave(self) -> None:
        if self._matcher is not None:
            self._matcher = None
            self._grammar.costs.requests -= 1

    def _catch_up(self, matcher: LLMatcher, tokens: list[int]) -> bytes:
        """Consumes the tokens that are new, and returns the mask that follows them."""
        while not self._closed:
            began = thread_time()
            for count, token in enumerate(tokens[self._seen : self._seen + REPLAY_TOKENS]):
                if count and thread_time() - began > REPLAY_SECONDS:
                    break
                if not matcher.consume_token(token):
                    raise self._stuck(matcher, "the tokens so far do not follow it")
                self._seen += 1
            mask = self._mask(matcher, self._seen)
            self._charge(thread_time() - began, tokens)
            if self._seen == len(tokens):
                return mask
        raise GrammarError("the request has ended")

    def _charge(self, seconds: float, tokens: list[int]) -> None:
        self._grammar.costs.charge(seconds)
        if seconds > MOST_MASK_SECONDS:
            raise GrammarError(_TOO_COSTLY)
        if seconds > self._suspect_seconds:
            reply = tokens[len(self._order.prompt) : self._seen]
            if outgrows_grammar(self._guides.tokenizer, self._order.grammar, reply):
                raise GrammarError(_TOO_COSTLY)
            self._suspect_seconds = 2 * seconds  # The count takes a replay, so it is not repeated for every mask.

    def _mask(self, matcher: LLMatcher, position: int) -> bytes:
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise self._stuck(matcher, error_of(matcher))
        sampling = self._order.sampling
        if position >= len(self._order.prompt) + sampling.min_tokens:
            return mask
        longer = bytearray(mask)  # min_tokens gives way where the grammar allows nothing but an end.
        for token in sampling.min_tokens_banned_ids:
            longer[token // 8] &= ~(1 << token % 8)
        return bytes(longer) if longer.count(0) < len(longer) else mask

    def _stuck(self, matcher: LLMatcher, reason: str) -> GrammarError:
        """A fresh copy shows whether the fault is in the lexer that all copies share."""
        assert self._grammar.start
        fresh = self._grammar.start.deep_copy()
        fresh.compute_bitmask()
        if fresh.is_error():
            self._grammar.spoilt = True
            return GrammarError(error_of(fresh))
        return GrammarError(_TOO_COSTLY if has_too_many_items(matcher) else reason)


class GrammarPool:
    """Keeps the latest grammars, and the threads that work on grammars while steps go on."""

    def __init__(self) -> None:
        self._threads = futures.ThreadPoolExecutor(2)
        self._slow_thread = futures.ThreadPoolExecutor(1)  # Slow grammars take one core at most, and delay no other.
        self._tokenizer: futures.Future[LLTokenizer]
        self._kept: OrderedDict[str, _Grammar] = OrderedDict()
        self._compiling: dict[futures.Future[LLMatcher], _Grammar] = {}
        self._preparing: set[futures.Future[bytes]] = set()

    @property
    def tokenizer(self) -> LLTokenizer:
        return self._tokenizer.result()

    def learn(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = self._threads.submit(open_vocabulary, vocabulary)

    def guide(self, order: EngineRequest) -> GrammarState:
        grammar = self._kept.pop(order.grammar, None)
        if grammar is None or grammar.spoilt:
            grammar = self.compile(order.grammar)
        self._kept[order.grammar] = grammar
        if len(self._kept) > KEPT_GRAMMARS:
            self._kept.popitem(last=False)
        return GrammarState(self, grammar, order)

    def compile(self, text: str) -> _Grammar:
        grammar = _Grammar()
        job = self._threads.submit(lambda: start_matching(self.tokenizer, text))
        self._compiling[job] = grammar
        return grammar

    def submit(self, prepare: Callable[[], bytes], *, slow: bool) -> futures.Future[bytes]:
        threads = self._slow_thread if slow else self._threads
        job = threads.submit(prepare)
        self._preparing.add(job)
        return job

    def collect(self, *, wait: float) -> None:
        """Waits this long at most for a thread to finish something, and puts compiled grammars to use."""
        if self._compiling or self._preparing:
            jobs: list[futures.Future[Any]] = [*self._compiling, *self._preparing]
            done = futures.wait(jobs, wait, futures.FIRST_COMPLETED).done
            self._preparing -= done
            for job in done.intersection(self._compiling):
                self._compiling.pop(job).start = job.result()
