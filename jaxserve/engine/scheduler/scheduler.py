"""Decides what each step computes, by the policy in `fairness.py`. A request is tokens known and tokens computed."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.kv_cache.page_pool import PagePool
from jaxserve.engine.scheduler import fairness
from jaxserve.engine.scheduler.fair_queue import FairQueue, Lane
from jaxserve.engine.scheduler.grammar_masks import GrammarError, GrammarState
from jaxserve.engine.scheduler.lora_slots import LoraSlots
from jaxserve.engine.scheduler.ngram_proposer import NgramProposer
from jaxserve.engine.scheduler.request import Request, RequestGroup
from jaxserve.engine.scheduler.step import (
    LAST_SAMPLED,
    NO_DRAFT,
    GrammarMasks,
    NewRequest,
    PromptLogprobRow,
    SampleRow,
    Step,
    StepOutput,
)
from jaxserve.ipc.messages import NOT_A_NUMBER, EngineOutput, EngineRequest, SchedulerStats
from jaxserve.planning.limits import Limits


@dataclass
class _Passed:
    """What a walk along the queue owes to the requests that it has passed."""

    lanes: dict[Lane, RequestGroup] = field(default_factory=dict)  # Each with the group that has to wait in it.
    slots: int = 0  # That are left free for them.
    pages_left: int | None = None  # That others may take, if one of them waits for pages.
    adapter: str = ""  # The first one that has waited too long for an adapter's slot.


class Scheduler:
    """The device runs steps in order, so a page or a slot may be given away while a step that uses it is in flight."""

    def __init__(
        self,
        limits: Limits,
        *,
        prefix_caching: bool,
        stages: int = 1,
        adapter_slots: int = 0,
        speculation: SpeculativeConfig | None = None,
    ) -> None:
        self._limits = limits
        self._prefix_caching = prefix_caching
        self.stages = stages
        self._pool = PagePool(limits.pages)
        self._adapters = LoraSlots(adapter_slots)
        self._free_slots = list(range(limits.slots))
        self._queue = FairQueue(self._count_uncached)
        self._waiting: dict[int, Request] = {}
        self._running: dict[int, Request] = {}  # Oldest first. Each is also in one of the next two.
        self._prefilling: dict[int, Request] = {}
        self._decoding: dict[int, Request] = {}
        self._victims: list[Request] = []  # To preempt before the next step has any row, to make room for a newcomer.
        self._preemptions = 0
        self._speculation = speculation
        # Drafts are in flight, and their requests' lengths are unknown. With one stage, all wait for them: were those
        # to sit out, each step would serve half of the requests, and read the weights all the same.
        self.blocked = False

    @property
    def load(self) -> SchedulerStats:
        return SchedulerStats(len(self._running), len(self._waiting), self._pool.used, self._preemptions)

    def add(self, order: EngineRequest, guide: GrammarState | None = None) -> None:
        """The front end has checked that the request fits in the pool when alone."""
        group = self._queue.group_of(order)
        end = len(order.prompt) + order.max_tokens
        drafter = NgramProposer(self._speculation) if self._speculation else None
        request = Request(order, group, order.prompt + order.output, end, drafter, guide, probed=order.scored)
        self._waiting[order.id] = request
        self._queue.add(request)

    def remove(self, request_id: int) -> None:
        if request := self._running.get(request_id):
            self._release(request)
        elif not (request := self._waiting.pop(request_id, None)):
            return
        self._queue.remove(request)
        if request.guide:
            request.guide.close()

    def schedule(self, report: EngineOutput, budget: int) -> Step | None:
        """Spends one budget of tokens: on requests that decode, and then on prompts."""
        if self.blocked:
            return None
        step = Step()
        self._queue.step += 1
        self._make_room()
        self._decode(step, budget)
        self._prefill(step, budget, iter(list(self._prefilling.values())), report)
        self.blocked = bool(step.drafted) and self.stages == 1
        return step if step.tokens else None

    def masks(self, step: Step, report: EngineOutput) -> GrammarMasks:
        """For the oldest step in flight, before which every token has landed."""
        masks = GrammarMasks([], [])
        for place in step.guided:
            request_id = step.draws[place].request_id
            if (request := self._running.get(request_id) or self._waiting.get(request_id)) and request.guide:
                drafts = [draw.draft for draw in step.draws[place + 1 : place + 1 + step.drafted.get(request_id, 0)]]
                bits = self._masks_of(request, request.guide, drafts, report)
                masks.draws += range(place, place + len(bits))
                masks.bits += bits
        return masks

    def update_from_output(self, step: Step, outcome: StepOutput, report: EngineOutput) -> None:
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

    def _masks_of(self, request: Request, guide: GrammarState, drafts: list[int], report: EngineOutput) -> list[bytes]:
        """If the masks cannot be had in time, the request is preempted, and its token is drawn again later."""
        if request.dropped:
            return []
        try:
            if not guide.would_stall:
                return guide.masks(request.tokens, drafts)
        except GrammarError as reason:
            if not guide.restart(len(request.tokens)):
                report.grammar_errors[request.order.id] = str(reason)
                self.remove(request.order.id)
                return []
        request.dropped = request.pending
        if request.pages:
            self._preempt(request)
        return []

    def _make_room(self) -> None:
        """Finds a page for each request that has filled its last. Any request may be preempted, so this comes first."""
        for victim in self._victims:
            if victim.pages:
                self._preempt(victim)
        self._victims = []
        size = self._limits.page_size
        for request in [each for each in self._decoding.values() if each.computed == len(each.pages) * size]:
            while request.pages and request.output_left > request.pending:
                if page := self._pool.take(1):
                    request.pages += page
                    break
                self._preempt(fairness.choose_victim(self._queue.crowds, self._running))

    def _decode(self, step: Step, budget: int) -> None:
        """In a pipeline the first stage cannot see what the last has drawn, so a request sits out until that lands.

        A step then draws for only its share of the requests, which leaves the other stages something to do.
        """
        pipelined = self.stages > 1
        share = -(-len(self._running) // self.stages)
        scheduled = step.tokens
        for request in self._decoding.values():
            if pipelined and (request.pending or len(step.draws) >= share):
                continue
            if len(request.tokens) + request.pending >= request.end or len(scheduled) >= budget:
                continue
            if not request.guide or request.guide.prepare(request.tokens, request.pending):
                self._advance(request, step, 1, budget)

    def _prefill(self, step: Step, budget: int, begun: Iterator[Request], report: EngineOutput) -> None:
        """Goes on with the prompts that have begun, oldest first, and then admits others."""
        while (tokens_left := budget - len(step.tokens)) > 0:
            request = next(begun, None) or self._admit_next(step, tokens_left, report)
            if request is None:
                return
            kept = fairness.tokens_kept(tokens_left)
            if request.uncomputed > kept:
                self._prefill(step, budget - kept, begun, report)  # Shorter prompts may have the rest.
            count = min(request.uncomputed, budget - len(step.tokens))
            if request.order.prompt_logprobs is not None:
                self._probe(request, step, request.computed, request.computed + count)
            self._advance(request, step, count, budget)
            if not request.uncomputed:
                self._decoding[request.order.id] = self._prefilling.pop(request.order.id)
                if request.group in self._queue.partly_running:
                    self._queue.update(request.group)  # Its next choice now has this prompt in the prefix cache.

    def _admit_next(self, step: Step, tokens_left: int, report: EngineOutput) -> Request | None:
        """Admits the first request in the queue that can start without holding back one that is ahead of it."""
        if not self._free_slots or not self._waiting:
            return None
        passed = _Passed()
        admitted = None
        for _, _, lane, group in self._queue.in_order(passed.lanes):
            request = group.next_request
            if not self._has_adapter_slot(request, passed) or self._yields_pages(request):
                passed.lanes[lane] = group
            elif not self._is_ready(request):
                passed.slots += 1
            elif not self._take_pages(request, tokens_left, passed):
                passed.slots += 1
                passed.lanes[lane] = group
            else:
                admitted = request
                break
            if passed.slots == len(self._free_slots):
                break
            overdue = self._queue.step - group.waiting_since >= fairness.ADAPTER_PATIENCE
            if overdue and not passed.adapter and not self._adapters.in_use(request.order.adapter):
                passed.adapter = request.order.adapter
        for group in passed.lanes.values():  # What it had in the prefix cache may have gone, and its lane with it.
            self._queue.update(group)
        if admitted:
            self._admit(admitted, step, report)
        return admitted

    def _has_adapter_slot(self, request: Request, passed: _Passed) -> bool:
        """Once a request ahead has waited too long for a slot, the one that is free, or frees first, is kept for it."""
        adapter = request.order.adapter
        if not adapter:
            return True
        is_kept = passed.adapter not in ("", adapter)
        if not self._adapters.in_use(adapter):
            return self._adapters.free > int(is_kept)
        if is_kept and not self._adapters.free:
            return not fairness.delays_adapter_swap(request, self._running.values())
        return True

    def _yields_pages(self, request: Request) -> bool:
        """Pages are scarce once half are in use, and a prompt is large if the pool cannot hold one for each slot."""
        pool = self._pool
        if not self._queue.partly_running or not self._prefix_caching or pool.used <= pool.size // 2:
            return False
        if self._count_uncached(request) <= pool.size * self._limits.page_size // self._limits.slots:
            return False
        return fairness.yields_to_choices(request.group, self._queue.partly_running, pool.size)

    def _is_ready(self, request: Request) -> bool:
        """A group computes one prompt at a time, so its first choice is through a prompt before another has a token."""
        if any(other.group is request.group for other in self._prefilling.values()):
            return False
        return not request.guide or request.guide.prepare(request.tokens, request.pending)

    def _take_pages(self, request: Request, tokens_left: int, passed: _Passed) -> bool:
        """Gives a request the pages of its whole prompt, if it may start and each running one can still grow by one."""
        size = self._limits.page_size
        shared = self._find_prefix(request)
        if self._is_being_computed(request, len(shared)):
            return False
        needed = -(-len(request.tokens) // size)
        fresh = needed - len(shared)
        if passed.pages_left is not None and needed >= passed.pages_left:
            return False
        uncached = len(request.tokens) - len(shared) * size
        # One that was preempted may have a token still on its way.
        may_start = not request.pending and fairness.may_prefill_beside(
            uncached, self._prefilling.values(), tokens_left
        )
        shortfall = self._pool.shortfall(fresh, shared, leaving=len(self._running))
        if shortfall > 0:
            self._wait_for_pages(request.group, needed, shortfall, passed, may_start=may_start)
        elif may_start:
            request.pages = self._pool.take(fresh, shared=shared) or []
            request.cached_pages = len(shared)
        return bool(request.pages)

    def _wait_for_pages(
        self, group: RequestGroup, needed: int, shortfall: int, passed: _Passed, *, may_start: bool
    ) -> None:
        if passed.pages_left is None:
            passed.pages_left = fairness.pages_for_passing(group, needed, self._running.values(), self._pool.size)
        overdue = self._queue.step - group.waiting_since >= fairness.PAGE_PATIENCE
        if may_start and overdue and not group.running and not self._victims:
            self._victims = fairness.victims_for_newcomer(self._queue.crowds, needed, shortfall, self._pool.size)

    def _admit(self, request: Request, step: Step, report: EngineOutput) -> None:
        order = request.order
        request.computed = request.cached_pages * self._limits.page_size
        request.published = request.cached_pages
        if request.slot < 0:
            report.started[order.id] = request.computed
        request.slot = self._free_slots.pop()
        self._running[order.id] = self._waiting.pop(order.id)
        self._prefilling[order.id] = request
        self._queue.start(request)
        output = request.tokens[len(order.prompt) :]
        adapter_slot = self._adapters.take(order.adapter, step.installs)
        step.admissions.append(NewRequest(request.slot, list(request.pages), order, output, adapter_slot))

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._waiting[request.order.id] = request
        self._queue.put_back(request)
        self._preemptions += 1

    def _release(self, request: Request) -> None:
        del self._running[request.order.id]
        self._prefilling.pop(request.order.id, None)
        self._decoding.pop(request.order.id, None)
        self._pool.release(request.pages)
        self._free_slots.append(request.slot)
        self._adapters.release(request.order.adapter)
        request.pages = []
        request.computed = 0

    def _advance(self, request: Request, step: Step, count: int, budget: int) -> None:
        """This runs for every stream in every step, so it calls nothing that a plain decode does not need."""
        order = request.order
        size = self._limits.page_size
        place = len(step.tokens)
        start = request.computed
        end = start + count
        request.computed = end
        step.tokens += request.tokens[start:end] or (LAST_SAMPLED,)
        if end >= len(request.tokens):
            if request.guide:
                step.guided.append(len(step.draws))
            step.draws.append(SampleRow(order.id, request.slot, place + count - 1, end, order.sampling.logprobs))
            if request.drafter and count == 1 and not (request.guide and request.guide.slow):
                end += self._draft(request, request.drafter, step, budget)
            request.pending += 1
        step.rows += request.slot, end - start, end, request.pages[(end - 1) // size]
        if request.computed // size > request.published and self._prefix_caching:
            step.published += self._publish(request)

    def _draft(self, request: Request, drafter: NgramProposer, step: Step, budget: int) -> int:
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
            step.draws.append(
                SampleRow(order.id, request.slot, len(step.tokens), position, order.sampling.logprobs, guess)
            )
            step.tokens.append(guess)
        if guesses:
            step.drafted[order.id] = len(guesses)
        return len(guesses)

    def _probe(self, request: Request, step: Step, start: int, end: int) -> None:
        order, place = request.order, len(step.tokens) - start
        positions = range(request.probed, min(end, len(order.prompt) - 1))
        step.probes += (
            PromptLogprobRow(order.id, place + at, order.prompt[at + 1], order.prompt_logprobs or 0) for at in positions
        )
        request.probed += len(positions)

    def _publish(self, request: Request) -> list[int]:
        """Offers full pages as soon as they are scheduled: a layer writes all of a step's KV before it reads any."""
        size = self._limits.page_size
        first = request.published
        full = min(request.computed, len(request.tokens)) // size
        if not self._prefix_caching or full <= first:
            return []
        request.published = full
        for index in range(first, full):
            self._pool.publish(request.pages[index], request.key(index, size))
        return request.pages[first:full]

    def _find_prefix(self, request: Request) -> list[int]:
        """The pages that the prefix cache has for the request. It hashes no further than they go."""
        if not self._prefix_caching:
            return []
        size = self._limits.page_size
        return self._pool.find(request.key(index, size) for index in range(request.reusable // size))

    def _count_uncached(self, request: Request) -> int:
        return len(request.tokens) - len(self._find_prefix(request)) * self._limits.page_size

    def _is_being_computed(self, request: Request, index: int) -> bool:
        """Whether a prompt that has begun will put this page of the request's in the prefix cache."""
        size = self._limits.page_size
        if not self._prefix_caching or index >= request.reusable // size:
            return False
        coming = (other for other in self._prefilling.values() if other.published <= index < len(other.tokens) // size)
        return any(other.key(index, size) == request.key(index, size) for other in coming)
