"""What the scheduler keeps of each choice of each prompt, and of the client request that they belong to."""

from collections import OrderedDict
from dataclasses import dataclass, field

from jaxserve.engine.kv_cache.page_pool import page_key, root_key
from jaxserve.engine.scheduler.grammar_masks import GrammarState
from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from jaxserve.ipc.messages import EngineRequest


@dataclass(slots=True, eq=False)
class RequestGroup:
    """The choices and prompts of one client request. They start in their order, and share one part of the engine."""

    arrival: int  # Its place in the order of arrival. It arrives anew with each of its prompts.
    waiting_since: int  # The step in which it came, or last had a request admitted.
    waiting: OrderedDict[int, "Request"] = field(default_factory=OrderedDict)
    running: dict[int, "Request"] = field(default_factory=dict)  # Oldest first.

    @property
    def next_request(self) -> "Request":
        return next(iter(self.waiting.values()))

    @property
    def newest(self) -> "Request":
        return next(reversed(self.running.values()))

    @property
    def pages_held(self) -> int:
        """An estimate, which takes the pages that its requests found in the prefix cache to be the same ones."""
        requests = self.running.values()
        return max(request.cached_pages for request in requests) + sum(request.own_pages for request in requests)


@dataclass(slots=True, eq=False)
class Request:
    order: EngineRequest
    group: RequestGroup
    tokens: list[int]  # The prompt, and the output that has reached the host.
    end: int  # The most that `tokens` may come to.
    drafter: NgramProposer | None
    guide: GrammarState | None
    arrival: int = 0  # Its group's, when it was last admitted.
    pending: int = 0  # Tokens that steps in flight will add, apart from those that drafts may.
    dropped: int = 0  # How many of the pending tokens will be thrown away, because they were drawn with no mask.
    computed: int = 0  # Tokens whose KV is in `pages`, or will be once the steps in flight have run. No draft counts.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    cached_pages: int = 0  # How many of them it found in the prefix cache.
    keys: list[bytes] = field(default_factory=list)  # Of its first full pages, as far as they have been needed.
    published: int = 0  # Pages that the prefix cache has been told of.
    probed: int = 0  # Prompt tokens whose hidden states have been asked to score the next.

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def own_pages(self) -> int:
        return len(self.pages) - self.cached_pages

    @property
    def output_left(self) -> int:
        """The most tokens that it may still make."""
        return self.end - len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no hidden state to draw from or to score by."""
        owes_scores = self.order.prompt_logprobs is not None and self.probed < len(self.order.prompt) - 1
        return self.probed if owes_scores else len(self.tokens) - 1

    def key(self, index: int, page_size: int) -> bytes:
        """The prefix cache's name for one of its full pages."""
        keys = self.keys
        while len(keys) <= index:
            previous = keys[-1] if keys else root_key(self.order.cache_salt, self.order.adapter)
            start = len(keys) * page_size
            keys.append(page_key(previous, self.tokens[start : start + page_size]))
        return keys[index]
