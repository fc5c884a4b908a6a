"""Decides what each step computes. There are no phases: a request is tokens known and tokens computed."""

from collections import OrderedDict
from dataclasses import dataclass, field

from jaxserve.engine.adapter_slots import AdapterSlots
from jaxserve.engine.batch import LAST_SAMPLED, Admission, Limits, Outcome, Probe, Step
from jaxserve.engine.pages import PagePool, page_key, root_key
from jaxserve.messages import NOT_A_NUMBER, Add, Load, Report


@dataclass(slots=True)
class Request:
    order: Add
    tokens: list[int]  # The prompt, and the output that has reached the host.
    pending: int = 0  # Tokens that steps in flight will add.
    computed: int = 0  # Tokens whose KV is in `pages`, or will be once the steps in flight have run.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # Of its full pages.
    published: int = 0  # Pages that the prefix cache has been told of.
    probed: int = 0  # Prompt tokens whose hidden states have been asked to score the next.

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.order.prompt)

    @property
    def decodes(self) -> bool:
        return self.computed == len(self.tokens) - 1

    @property
    def owes_scores(self) -> bool:
        return self.order.prompt_logprobs is not None and self.probed < len(self.order.prompt) - 1


class Scheduler:
    """The device runs steps in order, so a page or a slot may be given away while a step that uses it is in flight."""

    def __init__(self, limits: Limits, *, prefix_caching: bool, stages: int = 1, adapter_slots: int = 0) -> None:
        self._limits, self._prefix_caching, self.stages = limits, prefix_caching, stages
        self._pool = PagePool(limits.pages)
        self._adapters = AdapterSlots(adapter_slots)
        self._free_slots = list(range(limits.slots))
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # Oldest first.
        self._preemptions = 0

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._pool.used, self._preemptions)

    def add(self, order: Add) -> None:
        """The front end has checked that the request fits in the pool when alone."""
        self._waiting[order.id] = Request(order, order.prompt + order.output, probed=order.scored)

    def remove(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        if request := self._running.pop(request_id, None):
            self._release(request)

    def schedule(self, report: Report, budget: int) -> Step | None:
        """Spends one budget of tokens: on running requests, oldest first, then on waiting ones.

        In a pipeline the first stage cannot see what the last has drawn, so a request sits out until its token lands.
        A step draws for only its share of the requests, which leaves the other stages something to do.
        """
        step, preemptions = Step(), self._preemptions
        share = -(-len(self._running) // self.stages)
        for request in list(self._running.values()):
            if self.stages > 1 and (request.pending or (request.decodes and len(step.draws) >= share)):
                continue
            wants_more = request.output_length + request.pending < request.order.max_tokens
            if wants_more and len(step.tokens) < budget and self._make_room(request):
                self._advance(request, step, budget)
        while self._waiting and len(step.tokens) < budget and self._preemptions == preemptions:
            request = next(iter(self._waiting.values()))
            first_time = request.slot < 0
            if not self._admit(request, step):
                break
            if first_time:
                report.started[request.order.id] = request.computed
            self._advance(request, step, budget)
        return step if step.tokens else None

    def land(self, step: Step, outcome: Outcome, report: Report) -> None:
        """Takes what a step made. What is for a request that has ended meanwhile is dropped."""
        if not outcome.finite:  # The request at fault may be in mid-prompt, or gone.
            self._pool.forget(step.published)
        for probe, prompt_score in zip(step.probes, outcome.prompt_scores, strict=True):
            if probe.request_id in self._running or probe.request_id in self._waiting:
                report.prompt_scores.setdefault(probe.request_id, []).append(prompt_score)
        for draw, token, score in zip(step.draws, outcome.tokens, outcome.scores, strict=True):
            request = self._running.get(draw.request_id) or self._waiting.get(draw.request_id)
            if request is None:
                continue
            report.ids.append(draw.request_id)
            report.tokens.append(token)
            if score:
                report.scores[draw.request_id] = score
            request.pending -= 1
            request.tokens.append(token)
            if token == NOT_A_NUMBER:
                self._pool.forget(request.pages)
                self.remove(draw.request_id)
            elif token in request.order.stop_ids or request.output_length == request.order.max_tokens:
                self._publish(request)
                self.remove(draw.request_id)

    def _admit(self, request: Request, step: Step) -> bool:
        """Gives a request a slot and the pages of its whole prompt, if each running one can still grow by a page."""
        if not self._free_slots or request.pending:  # One that was pre-empted may have a token still on its way.
            return False
        if not self._adapters.has_room_for(request.order.adapter):  # Nobody overtakes it, so its turn comes.
            return False
        size = self._limits.page_size
        # The cache holds no hidden states, and those of the last token and of any still to be scored are needed.
        reusable = request.probed if request.owes_scores else len(request.tokens) - 1
        shared = self._pool.find(self._keys(request)[: reusable // size])
        fresh = -(-len(request.tokens) // size) - len(shared)
        pages = self._pool.take(fresh, shared=shared, leaving=len(self._running))
        if pages is None:
            return False
        request.slot, request.pages = self._free_slots.pop(), pages
        request.computed, request.published = len(shared) * size, len(shared)
        self._running[request.order.id] = self._waiting.pop(request.order.id)
        output = request.tokens[len(request.order.prompt) :]
        adapter_slot = self._adapters.take(request.order.adapter, step.installs)
        step.admissions.append(Admission(request.slot, list(pages), request.order, output, adapter_slot))
        return True

    def _make_room(self, request: Request) -> bool:
        """Finds a page for the request's next token, pre-empting the youngest. False if it was itself pre-empted."""
        while request.pages and request.computed == len(request.pages) * self._limits.page_size:
            if page := self._pool.take(1):
                request.pages += page
            else:
                self._preempt()
        return bool(request.pages)

    def _preempt(self) -> None:
        request_id, request = self._running.popitem()
        self._release(request)
        self._waiting[request_id] = request
        self._waiting.move_to_end(request_id, last=False)
        self._preemptions += 1

    def _release(self, request: Request) -> None:
        self._pool.release(request.pages)
        self._free_slots.append(request.slot)
        self._adapters.release(request.order.adapter)
        request.pages, request.computed = [], 0

    def _advance(self, request: Request, step: Step, budget: int) -> None:
        known = len(request.tokens) + request.pending
        start, end = request.computed, min(known, request.computed + budget - len(step.tokens))
        tokens = request.tokens[start:end] or [LAST_SAMPLED]
        if request.owes_scores:
            self._probe(request, step, start, end)
        step.add_row(request.slot, tokens, end, request.pages[(end - 1) // self._limits.page_size])
        if end == known:
            step.add_draw(request.order.id, request.order.sampling.logprobs)
            request.pending += 1
        request.computed = end
        step.published += self._publish(request)

    def _probe(self, request: Request, step: Step, start: int, end: int) -> None:
        order, place = request.order, len(step.tokens) - start
        positions = range(request.probed, min(end, len(order.prompt) - 1))
        step.probes += (
            Probe(order.id, place + at, order.prompt[at + 1], order.prompt_logprobs or 0) for at in positions
        )
        request.probed += len(positions)

    def _publish(self, request: Request) -> list[int]:
        """Offers full pages as soon as they are scheduled: a layer writes all of a step's KV before it reads any."""
        first, full = request.published, min(request.computed, len(request.tokens)) // self._limits.page_size
        if not self._prefix_caching or full <= first:
            return []
        keys, request.published = self._keys(request), full
        for index in range(first, full):
            self._pool.publish(request.pages[index], keys[index])
        return request.pages[first:full]

    def _keys(self, request: Request) -> list[bytes]:
        keys, size = request.keys, self._limits.page_size
        if self._prefix_caching:
            for start in range(len(keys) * size, len(request.tokens) - size + 1, size):
                previous = keys[-1] if keys else root_key(request.order.cache_salt, request.order.adapter)
                keys.append(page_key(previous, request.tokens[start : start + size]))
        return keys
