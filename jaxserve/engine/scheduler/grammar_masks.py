"""Structured outputs: follows each request through its grammar, and masks the tokens that may not come next.

A mask is normally computed while its step's forward pass runs. Work that would hold up the step is done on a thread,
and its request waits meanwhile: compiling a grammar, replaying a long reply, and the masks of a slow grammar.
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

CACHED_GRAMMARS = 64

# Only a mask refills the fuel of llguidance's lexer, so a replay computes one after this many tokens, or this long.
REPLAY_TOKENS = 16
REPLAY_SECONDS = 0.005

# Seconds of CPU for one mask. Past the first, a request fails if a count shows that its parses multiply, and past the
# second in any case. An ordinary grammar takes up to 0.015 with a vocabulary of 200,000 tokens.
SUSPECT_MASK_SECONDS = 0.1
MAX_MASK_SECONDS = 1.0

_TOO_COSTLY = (
    "it costs too much to find the tokens that may come next; use fewer alternatives, no ambiguous rule such as "
    "`e: e e`, no deep recursion on the right, and one terminal for a run of characters"
)


class GrammarError(Exception):
    """The grammar cannot go on."""


@dataclass(eq=False)
class _Grammar:
    start: LLMatcher | None = None  # Its copies share a lexer, which learns the grammar, and so gets quicker.
    broken: bool = False  # The lexer has reached a limit, and fails every copy from now on.
    costs: MaskCosts = field(default_factory=MaskCosts)


class GrammarState:
    """One request's place in its grammar. It catches up with any tokens, so preemption and recovery need no code."""

    def __init__(self, pool: "GrammarPool", grammar: _Grammar, request: EngineRequest) -> None:
        self._pool = pool
        self._grammar = grammar
        self._request = request
        self._matcher: LLMatcher | None = None
        self._num_consumed = len(request.prompt)
        self._prepared: futures.Future[bytes] | None = None  # The next mask, if a thread computes it.
        self._suspect_seconds = SUSPECT_MASK_SECONDS
        self._restarted_at = 0
        self._closed = False

    @property
    def slow(self) -> bool:
        return self._grammar.costs.slow

    @property
    def would_stall(self) -> bool:
        """Whether the grammar has become so slow since this request was scheduled that its token must be discarded."""
        return not self._prepared and self._grammar.costs.exhausted

    def prepare(self, tokens: list[int], num_in_flight: int) -> bool:
        """Returns whether a step may sample the token after those known and in flight. If not, starts the work."""
        if self._prepared and not num_in_flight:
            return self._prepared.done()
        if self._grammar.start is None:
            return False
        slow = self._grammar.costs.slow
        if not slow and len(tokens) - self._num_consumed <= REPLAY_TOKENS:
            return True
        if not num_in_flight:
            matcher = self._get_matcher()
            self._prepared = self._pool.submit(lambda: self._catch_up(matcher, tokens), slow=slow)
        return False

    def masks(self, tokens: list[int], drafts: Sequence[int]) -> list[bytes]:
        """Returns a bit for each token that may follow `tokens`, and then the same after each allowed draft."""
        matcher = self._get_matcher()
        prepared = self._prepared
        self._prepared = None
        masks = [prepared.result() if prepared else self._catch_up(matcher, tokens)]
        ahead = matcher.deep_copy() if drafts else matcher
        for position, draft in enumerate(drafts, len(tokens) + 1):
            is_allowed = (masks[-1][draft // 8] >> (draft % 8)) & 1
            if not is_allowed or draft in self._request.stop_ids:
                break
            began = thread_time()
            ahead.consume_token(draft)
            masks.append(self._mask(ahead, position))
            self._grammar.costs.charge(thread_time() - began)
        return masks

    def restart(self, position: int) -> bool:
        """Follows a GrammarError. If the shared lexer is broken, perhaps by other requests, this takes a new one.

        Returns False if the request has to fail: the fault is another, or the last new lexer got it no further.
        """
        if not self._grammar.broken or position <= self._restarted_at:
            return False
        self._drop_matcher()
        self._grammar = self._pool.compile(self._request.grammar)
        self._num_consumed = len(self._request.prompt)
        self._restarted_at = position
        return True

    def close(self) -> None:
        """Ends any work that a thread still does for the request."""
        self._closed = True
        self._drop_matcher()

    def _get_matcher(self) -> LLMatcher:
        if self._matcher is None:
            assert self._grammar.start
            self._matcher = self._grammar.start.deep_copy()
            self._grammar.costs.requests += 1
        return self._matcher

    def _drop_matcher(self) -> None:
        if self._matcher is not None:
            self._matcher = None
            self._grammar.costs.requests -= 1

    def _catch_up(self, matcher: LLMatcher, tokens: list[int]) -> bytes:
        """Consumes the tokens that are new, and returns the mask that follows them."""
        while not self._closed:
            began = thread_time()
            for count, token in enumerate(tokens[self._num_consumed : self._num_consumed + REPLAY_TOKENS]):
                if count and thread_time() - began > REPLAY_SECONDS:
                    break
                if not matcher.consume_token(token):
                    raise self._error(matcher, "the tokens so far do not follow it")
                self._num_consumed += 1
            mask = self._mask(matcher, self._num_consumed)
            self._charge(thread_time() - began, tokens)
            if self._num_consumed == len(tokens):
                return mask
        raise GrammarError("the request has ended")

    def _charge(self, seconds: float, tokens: list[int]) -> None:
        self._grammar.costs.charge(seconds)
        if seconds > MAX_MASK_SECONDS:
            raise GrammarError(_TOO_COSTLY)
        if seconds > self._suspect_seconds:
            reply = tokens[len(self._request.prompt) : self._num_consumed]
            if outgrows_grammar(self._pool.tokenizer, self._request.grammar, reply):
                raise GrammarError(_TOO_COSTLY)
            self._suspect_seconds = 2 * seconds  # The count takes a replay, so it is not repeated for every mask.

    def _mask(self, matcher: LLMatcher, position: int) -> bytes:
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise self._error(matcher, error_of(matcher))
        sampling = self._request.sampling
        if position >= len(self._request.prompt) + sampling.min_tokens:
            return mask
        without_ends = bytearray(mask)
        for token in sampling.min_tokens_banned_ids:
            without_ends[token // 8] &= ~(1 << (token % 8))
        if without_ends.count(0) == len(without_ends):  # min_tokens gives way where the grammar allows only an end.
            return mask
        return bytes(without_ends)

    def _error(self, matcher: LLMatcher, reason: str) -> GrammarError:
        """Returns the error to raise. A fresh copy shows whether the fault is in the lexer that all copies share."""
        assert self._grammar.start
        fresh = self._grammar.start.deep_copy()
        fresh.compute_bitmask()
        if fresh.is_error():
            self._grammar.broken = True
            return GrammarError(error_of(fresh))
        return GrammarError(_TOO_COSTLY if has_too_many_items(matcher) else reason)


class GrammarPool:
    """Caches the latest grammars, and has the threads that work on grammars while steps go on."""

    def __init__(self) -> None:
        self._threads = futures.ThreadPoolExecutor(2)
        self._slow_thread = futures.ThreadPoolExecutor(1)  # Slow grammars take one core at most, and delay no other.
        self._tokenizer: futures.Future[LLTokenizer]
        self._cache: OrderedDict[str, _Grammar] = OrderedDict()
        self._compiling: dict[futures.Future[LLMatcher], _Grammar] = {}
        self._preparing: set[futures.Future[bytes]] = set()

    @property
    def tokenizer(self) -> LLTokenizer:
        return self._tokenizer.result()

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = self._threads.submit(open_vocabulary, vocabulary)

    def state_for(self, request: EngineRequest) -> GrammarState:
        grammar = self._cache.pop(request.grammar, None)
        if grammar is None or grammar.broken:
            grammar = self.compile(request.grammar)
        self._cache[request.grammar] = grammar
        if len(self._cache) > CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        return GrammarState(self, grammar, request)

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
