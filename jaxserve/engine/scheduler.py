"""Decides what each step computes. There are no phases: a request is tokens known and tokens computed."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from jaxserve.engine.adapter_slots import AdapterSlots
from jaxserve.engine.batch import LAST_SAMPLED, NO_DRAFT, Admission, Draw, Limits, Masks, Outcome, Probe, Step
from jaxserve.engine.drafter import Drafter
from jaxserve.engine.guides import Guide, Stuck
from jaxserve.engine.pages import PagePool, page_key, root_key
from jaxserve.messages import NOT_A_NUMBER, Add, Load, Report
from jaxserve.speculation import Speculation


@dataclass(slots=True)
class Request:
    order: Add
    tokens: list[int]  # The prompt, and the output that has reached the host.
    end: int  # The most that `tokens` may come to.
    drafter: Drafter | None
    guide: Guide | None
    pending: int = 0  # Tokens that steps in flight will add, apart from those that drafts may.
    dropped: int = 0  # How many of the pending tokens will be thrown away, because they were drawn with no mask.
    computed: int = 0  # Tokens whose KV is in `pages`, or will be once the steps in flight have run. No draft counts.
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # Of its full pages.
    published: int = 0  # Pages that the prefix cache has been told of.
    probed: int = 0  # Prompt tokens whose hidden states have been asked to score the next.

    @property
    def decodes(self) -> bool:
        return self.computed == len(self.tokens) - 1

    @property
    def owes_scores(self) -> bool:
        return self.order.prompt_logprobs is not None and self.probed < len(self.order.prompt) - 1


class Scheduler:
    """The device runs steps in order, so a page or a slot may be given away while a step that uses it is in flight."""

    def __init__(
        self,
        limits: Limits,
        *,
        prefix_caching: bool,
        stages: int = 1,
        adapter_slots: int = 0,
        speculation: Speculation | None = None,
    ) -> None:
        self._limits, self._prefix_caching, self.stages = limits, prefix_caching, stages
        self._pool = PagePool(limits.pages)
        self._adapters = AdapterSlots(adapter_slots)
        self._free_slots = list(range(limits.slots))
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # Oldest first.
        self._preemptions = 0
        self._speculation = speculation
        # Drafts are in flight, and their requests' lengths are unknown. With one stage, all wait for them: were those
        # to sit out, each step would serve half of the requests, and read the weights all the same.
        self.blocked = False

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._pool.used, self._preemptions)

    def add(self, order: Add, guide: Guide | None = None) -> None:
        """The front end has checked that the request fits in the pool when alone."""
        end, drafter = len(order.prompt) + order.max_tokens, Drafter(self._speculation) if self._speculation else None
        self._waiting[order.id] = Request(order, order.prompt + order.output, end, drafter, guide, probed=order.scored)

    def remove(self, request_id: int) -> None:
        request = self._waiting.pop(request_id, None)
        if request_id in self._running:
            request = self._running.pop(request_id)
            self._release(request)
        if request and request.guide:
            request.guide.close()

    def schedule(self, report: Report, budget: int) -> Step | None:
        """Spends one budget of tokens: on running requests, oldest first, then on waiting ones.

        In a pipeline the first stage cannot see what the last has drawn, so a request sits out until its token lands.
        A step draws for only its share of the requests, which leaves the other stages something to do.
        """
        if self.blocked:
            return None
        step, preemptions, size = Step(), self._preemptions, self._limits.page_size
        share = -(-len(self._running) // self.stages)
        for request in list(self._running.values()):
            if self.stages > 1 and (request.pending or (request.decodes and len(step.draws) >= share)):
                continue
            if (
                request.guide
                and request.computed >= len(request.tokens) - 1
                and not request.guide.prepare(request.tokens, request.pending)
            ):
                continue
            wants_more = len(request.tokens) + request.pending < request.end and len(step.tokens) < budget
            if wants_more and (request.computed < len(request.pages) * size or self._make_room(request)):
                self._advance(request, step, budget)
        passed = 0  # Requests whose grammars are compiling. Others go ahead of them, but leave them their slots.
        while passed < min(len(self._waiting), len(self._free_slots)) and len(step.tokens) < budget:
            request = next(itertools.islice(self._waiting.values(), passed, None))
            if request.guide and not request.guide.prepare(request.tokens, request.pending):
                passed += 1
                continue
            first_time = request.slot < 0
            if self._preemptions > preemptions or not self._admit(request, step):
                break
            if first_time:
                report.started[request.order.id] = request.computed
            self._advance(request, step, budget)
        self.blocked = bool(step.drafted) and self.stages == 1
        return step if step.tokens else None

    def masks(self, step: Step, report: Report) -> Masks:
        """For the oldest step in flight, before which every token has landed."""
        masks = Masks([], [])
        for place in step.guided:
            request_id = step.draws[place].request_id
            if (request := self._running.get(request_id) or self._waiting.get(request_id)) and request.guide:
                drafts = [draw.draft for draw in step.draws[place + 1 : place + 1 + step.drafted.get(request_id, 0)]]
                bits = self._masks_of(request, request.guide, drafts, report)
                masks.draws += range(place, place + len(bits))
                masks.bits += bits
        return masks

    def land(self, step: Step, outcome: Outcome, report: Report) -> None:
        """Takes what a step made. What is for a request that has ended meanwhile is dropped."""
        if not outcome.finite:  # The request at fault may be in mid-prompt, or gone.
            self._pool.forget(step.published)
        for probe, prompt_score in zip(step.probes, outcome.prompt_scores, strict=True):
            if probe.request_id in self._running or probe.request_id in self._waiting:
                report.prompt_scores.setdefault(probe.request_id, []).append(prompt_score)
        self.blocked &= not step.drafted
        accepted, previous = dict.fromkeys(step.drafted, 0), None
        for draw, token, score in zip(step.draws, outcome.tokens, outcome.scores, strict=True):
            request = self._running.get(draw.request_id) or self._waiting.get(draw.request_id)
            if request is None or draw.draft not in (NO_DRAFT, previous):
                previous = None
                continue
            if request.dropped:
                request.dropped -= 1
                request.pending -= 1
                previous = None
                continue
            if draw.draft == NO_DRAFT:
                request.pending -= 1
            else:
                accepted[draw.request_id] += 1
                request.computed += bool(request.pages)
            if score:
                report.scores[len(report.ids)] = score
            report.ids.append(draw.request_id)
            report.tokens.append(token)
            request.tokens.append(previous := token)
            if token == NOT_A_NUMBER:
                self._pool.forget(request.pages)
                self.remove(draw.request_id)
            elif token in request.order.stop_ids or len(request.tokens) == request.end:
                self._publish(request)
                self.remove(draw.request_id)
        for request_id, drafted in step.drafted.items():
            report.drafts.append((drafted, accepted[request_id]))
            if (request := self._running.get(request_id)) and request.drafter:
                request.drafter.judge(drafted, accepted[request_id])

    def _masks_of(self, request: Request, guide: Guide, drafts: list[int], report: Report) -> list[bytes]:
        """If the masks cannot be had in time, the request is preempted, and its token is drawn again later."""
        if request.dropped:
            return []
        try:
            if not guide.would_stall:
                return guide.masks(request.tokens, drafts)
        except Stuck as reason:
            if not guide.restart(len(request.tokens)):
                report.stuck[request.order.id] = str(reason)
                self.remove(request.order.id)
                return []
        request.dropped = request.pending
        if request.pages:
            self._preempt(request)
        return []

    def _admit(self, request: Request, step: Step) -> bool:
        """Gives a request a slot and the pages of its whole prompt, if each running one can still grow by a page."""
        if request.pending:  # One that was pre-empted may have a token still on its way.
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
                self._preempt(next(reversed(self._running.values())))
        return bool(request.pages)

    def _preempt(self, request: Request) -> None:
        request_id = request.order.id
        del self._running[request_id]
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
        """This runs for every stream in every step, so it calls nothing that a plain decode does not need."""
        order, place, size = request.order, len(step.tokens), self._limits.page_size
        start, known = request.computed, len(request.tokens) + request.pending
        end = request.computed = known if known - start <= budget - place else start + budget - place
        if order.prompt_logprobs is not None:
            self._probe(request, step, start, end)
        step.tokens += request.tokens[start:end] or (LAST_SAMPLED,)
        if end == known:
            if request.guide:
                step.guided.append(len(step.draws))
            step.draws.append(Draw(order.id, request.slot, place + end - start - 1, end, order.sampling.logprobs))
            if request.drafter and end - start == 1 and not (request.guide and request.guide.slow):
                end += self._draft(request, request.drafter, step, budget)
            request.pending += 1
        step.rows += request.slot, end - start, end, request.pages[(end - 1) // size]
        if request.computed // size > request.published and self._prefix_caching:
            step.published += self._publish(request)

    def _draft(self, request: Request, drafter: Drafter, step: Step, budget: int) -> int:
        """Adds guesses to the row. They take only the tokens, draws and pages that no request may need."""
        order, length, size = request.order, request.computed, self._limits.page_size
        wanting = min(len(self._running) + len(self._waiting), self._limits.slots)
        spare = min(self._limits.draws, budget) - wanting - sum(step.drafted.values())
        most = min(spare, budget - len(step.tokens), request.end - length - 1)
        guesses = drafter.propose(request.tokens, request.pending, most) if most > 0 else []
        if length + len(guesses) > len(request.pages) * size:
            request.pages += self._pool.take(1, leaving=len(self._running)) or ()
            del guesses[len(request.pages) * size - length :]
        for position, guess in enumerate(guesses, length + 1):
            step.draws.append(Draw(order.id, request.slot, len(step.tokens), position, order.sampling.logprobs, guess))
            step.tokens.append(guess)
        if guesses:
            step.drafted[order.id] = len(guesses)
        return len(guesses)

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
