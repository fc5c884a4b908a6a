"""What the scheduler keeps of each request, and of the client request that it belongs to."""

from collections import OrderedDict
from dataclasses import dataclass, field

from jaxserve.engine.kv_cache.request_pages import RequestPages
from jaxserve.engine.scheduler.grammar_masks import GrammarState
from jaxserve.engine.scheduler.pooling import PoolingState
from jaxserve.engine.scheduler.proposer import Proposer
from jaxserve.engine.scheduler.thinking_budget import BudgetState
from jaxserve.engine.scheduler.token_filter import FilterState
from jaxserve.ipc.messages import EngineRequest


@dataclass(slots=True, eq=False)
class RequestGroup:
    """The choices and prompts of one client request. They start in their order, and share one part of the engine."""

    arrival: int  # Its place in the order of arrival. It arrives anew with each of its prompts.
    priority: int
    waiting_since: int  # The step in which it came, or last had a request admitted.
    waiting: OrderedDict[int, "ScheduledRequest"] = field(default_factory=OrderedDict)
    running: dict[int, "ScheduledRequest"] = field(default_factory=dict)  # Oldest first.
    num_uncached: int = 0  # The tokens that its next request had to compute, when the queue last looked.

    @property
    def next_request(self) -> "ScheduledRequest":
        return next(iter(self.waiting.values()))

    @property
    def newest(self) -> "ScheduledRequest":
        return next(reversed(self.running.values()))

    @property
    def pages_held(self) -> int:
        """An estimate, which assumes that the pages that its requests found in the prefix cache are the same ones."""
        num_shared = max(request.pages.num_shared for request in self.running.values())
        return num_shared + sum(request.pages.num_own for request in self.running.values())


@dataclass(slots=True, eq=False)
class ScheduledRequest:
    """One choice of one prompt. To the scheduler, it is the tokens that are known and the tokens that are computed."""

    id: int
    params: EngineRequest
    group: RequestGroup
    tokens: list[int]  # The prompt, and the output that has reached the host.
    max_length: int  # The most that `tokens` may come to.
    pages: RequestPages
    grammar: GrammarState | None
    thinking_budget: BudgetState | None
    token_filter: FilterState | None
    pooling: PoolingState | None
    num_prompt_logprobs: int  # This many of its prompt's logprobs have been scheduled.
    # The tokens whose KV is in its pages, or will be once the steps in flight have run. Draft tokens do not count.
    num_computed: int = 0
    num_in_flight: int = 0  # Steps in flight will add this many tokens, apart from accepted drafts.
    num_drafts_in_flight: int = 0
    num_to_discard: int = 0  # This many of the tokens in flight were sampled without their grammar's mask.
    running: bool = False
    proposer: Proposer | None = None  # With speculation, it has one while it runs.
    takes_drafts: bool = True  # This ends once a row with drafts has given NaN.
    drafts: list[int] = field(default_factory=list)  # The latest that came from the device.
    slot: int = -1  # It is -1 until the request first runs.
    arrival: int = 0  # That of its group, when it was last admitted.

    @property
    def priority(self) -> int:
        return self.group.priority

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def most_computed(self) -> int:
        """What `num_computed` comes to if all drafts in flight are accepted."""
        return self.num_computed + self.num_drafts_in_flight

    @property
    def may_have_drafts(self) -> bool:
        return self.takes_drafts and not (self.grammar and self.grammar.slow)

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.params.prompt)

    @property
    def max_new_tokens(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def max_cached_tokens(self) -> int:
        """How many tokens may come from the prefix cache, which holds no hidden states to take logits from."""
        if self.pooling:
            return min(self.pooling.next_position, len(self.tokens) - 1)
        wants_prompt_logprobs = self.params.prompt_logprobs is not None
        if wants_prompt_logprobs and self.num_prompt_logprobs < len(self.params.prompt) - 1:
            return self.num_prompt_logprobs
        return len(self.tokens) - 1
