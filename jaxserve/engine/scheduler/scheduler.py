"""Continuous batching with chunked prefill: decides which tokens of which requests each step computes.

Each step has one budget of tokens. Decoding requests get one token each, and prompts get the rest, in chunks. When the
KV cache is full, a request is preempted, and later recomputed or loaded from the host cache. `admission.py` picks the
next waiting request.
"""

import math
from collections import deque

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.kv_cache.host.host_cache import Copiers
from jaxserve.engine.kv_cache.manager import KvCacheManager
from jaxserve.engine.kv_cache.page_pool import root_hash
from jaxserve.engine.kv_cache.request_pages import RequestPages
from jaxserve.engine.scheduler import fairness
from jaxserve.engine.scheduler.admission import AdmissionPolicy
from jaxserve.engine.scheduler.fair_queue import FairQueue
from jaxserve.engine.scheduler.grammar_masks import GrammarState
from jaxserve.engine.scheduler.lora_slots import LoraSlots
from jaxserve.engine.scheduler.pooling import PoolingState
from jaxserve.engine.scheduler.request import ScheduledRequest
from jaxserve.engine.scheduler.speculation import Speculation
from jaxserve.engine.scheduler.step import (
    NO_DRAFT,
    ON_DEVICE,
    REJECTED,
    GrammarMasks,
    NewRequest,
    PromptLogprobRow,
    SampleRow,
    Step,
    StepOutput,
)
from jaxserve.engine.scheduler.step_masks import StepMasks
from jaxserve.engine.scheduler.thinking_budget import BudgetState
from jaxserve.engine.scheduler.token_filter import FilterState
from jaxserve.ipc.messages import NOT_A_NUMBER, EngineOutput, EngineRequest, SchedulerStats, StepCosts
from jaxserve.planning.limits import Limits
from jaxserve_sharding.padding import ceil_div


class Scheduler:
    """Schedules asynchronously: it builds each step before the tokens of the one before have reached the host."""

    def __init__(
        self,
        limits: Limits,
        *,
        prefix_caching: bool,
        num_stages: int = 1,
        num_lora_slots: int = 0,
        speculation: SpeculativeConfig | None = None,
        step_costs: StepCosts | None = None,
        copiers: Copiers | None = None,
    ) -> None:
        self._limits = limits
        self.num_stages = num_stages
        self._cache = KvCacheManager(limits, prefix_caching=prefix_caching, copiers=copiers)
        self.host_cache = self._cache.host
        self._speculation = None
        if speculation:
            self._speculation = Speculation(speculation, limits, self._cache, step_costs)
        self._lora_slots = LoraSlots(num_lora_slots)
        self._free_slots = list(range(limits.max_num_seqs))
        self._queue = FairQueue(self._cache.estimate_uncached)
        self._requests: dict[int, ScheduledRequest] = {}  # Waiting or running.
        self._running: dict[int, ScheduledRequest] = {}  # Oldest first. Each is also in one of the next two.
        self._prefilling: dict[int, ScheduledRequest] = {}
        self._decoding: dict[int, ScheduledRequest] = {}
        self._admission = AdmissionPolicy(
            self._queue, self._cache, self._lora_slots, self._running, self._prefilling, limits.max_num_seqs
        )
        self._masks = StepMasks(self._requests, self.remove, self._recompute)
        self._num_preemptions = 0

    @property
    def stats(self) -> SchedulerStats:
        num_running = len(self._running)
        num_waiting = len(self._requests) - num_running
        num_pages = self._cache.usage.used
        host_stats = self.host_cache.stats if self.host_cache else None
        return SchedulerStats(num_running, num_waiting, num_pages, self._num_preemptions, host_stats)

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def add(
        self, params: EngineRequest, grammar: GrammarState | None = None, budget: BudgetState | None = None
    ) -> None:
        """The front end has checked that the request fits in the KV cache when it is alone."""
        pooling_mode = self._limits.pooling
        max_tokens = 0 if pooling_mode else params.max_tokens
        request = ScheduledRequest(
            id=params.id,
            params=params,
            group=self._queue.group_for(params.group, params.priority),
            tokens=params.prompt + params.output,
            max_length=len(params.prompt) + max_tokens,
            pages=RequestPages(root_hash(params.cache_salt, params.lora_key)),
            grammar=grammar,
            thinking_budget=budget,
            token_filter=FilterState(params.token_filter, params) if params.token_filter else None,
            pooling=PoolingState(pooling_mode, len(params.prompt)) if pooling_mode else None,
            num_prompt_logprobs=params.num_prompt_logprobs_done,
        )
        self._requests[request.id] = request
        self._queue.add(request)

    def remove(self, request_id: int) -> None:
        request = self._requests.pop(request_id, None)
        if request is None:
            return
        if request.running:
            self._stop_running(request)
        self._cache.cancel_prefetch(request)
        self._queue.remove(request)
        if request.grammar:
            request.grammar.close()

    def schedule(self, output: EngineOutput) -> Step | None:
        """Returns the next step, or None if there is nothing to compute now."""
        if self._speculation and self._speculation.awaited_step and self.num_stages == 1:
            return None
        step = Step()
        self._queue.current_step += 1
        self._make_room()
        if self._speculation:
            self._speculation.begin_step(len(self._requests))
        max_step_tokens = self._limits.max_num_batched_tokens
        self._schedule_decodes(step, max_step_tokens)
        num_prompt_tokens = self._admission.estimate_prompt_tokens(max_step_tokens)
        budget = self._limits.step_budget(len(step.tokens), num_prompt_tokens)
        begun = sorted(self._prefilling.values(), key=lambda request: request.priority)
        self._schedule_prefills(step, budget, deque(begun), math.inf, output)
        if not step.tokens:
            return None
        step.page_changes = self._cache.finish_step()
        if self._speculation:
            self._speculation.finish_step(step)
        return step

    def _make_room(self) -> None:
        """Gives every running request room for one more token. This may preempt any of them, so it comes first."""
        for victim in self._admission.take_victims():
            if victim.running:
                self._preempt(victim)
        for victim in self._admission.victims_for_slots(self._limits.max_num_batched_tokens):
            self._preempt(victim)
        running = self._running.values()
        full = [request for request in running if request.num_computed == request.pages.capacity]
        for request in full:
            if request.id in self._decoding and request.num_in_flight >= request.max_new_tokens:
                continue  # Its last token, or its embedding, is on its way.
            while request.running and not self._cache.allocate(request, request.num_computed + 1):
                self._preempt(fairness.choose_victim(self._queue.large_groups, self._running))

    def _schedule_decodes(self, step: Step, budget: int) -> None:
        """Adds a token for each decoding request.

        In a pipeline, the first stage cannot see what the last has sampled, so a request waits for its token there.
        A step then takes only its share of the requests, which leaves the other stages something to do.
        """
        is_pipelined = self.num_stages > 1
        share = ceil_div(len(self._running), self.num_stages)
        for request in self._decoding.values():
            if len(step.tokens) >= budget:
                break
            if is_pipelined and (request.num_in_flight or len(step.sample_rows) >= share):
                continue
            if len(request.tokens) + request.num_in_flight >= request.max_length:
                continue
            if request.num_drafts_in_flight and not self._has_room_after_drafts(request):
                continue
            grammar = request.grammar
            if grammar and not grammar.prepare(request.tokens, request.num_in_flight):
                continue
            self._add_row(step, request, 1, budget)

    def _has_room_after_drafts(self, request: ScheduledRequest) -> bool:
        """Returns whether the request could take one more token if all of its drafts in flight were accepted."""
        length = request.most_computed + 1
        return length < request.max_length and self._cache.reserve(request, length) >= length

    def _schedule_prefills(
        self, step: Step, budget: int, begun: deque[ScheduledRequest], max_priority: float, output: EngineOutput
    ) -> None:
        """Adds chunks of prompts whose priority is at most `max_priority`."""
        while len(step.tokens) < budget:
            tokens_left = budget - len(step.tokens)
            request = self._next_prompt(step, tokens_left, begun, max_priority, output)
            if request is None:
                return
            tokens_kept = fairness.tokens_kept(tokens_left)
            if request.num_uncomputed > tokens_kept:  # Shorter prompts may have the rest.
                self._schedule_prefills(step, budget - tokens_kept, begun, request.priority, output)

            chunk = min(request.num_uncomputed, budget - len(step.tokens))
            while not self._cache.allocate(request, request.num_computed + chunk):  # One token always fits.
                chunk //= 2
            if request.params.prompt_logprobs is not None:
                self._add_prompt_logprob_rows(step, request, chunk)
            self._add_row(step, request, chunk, budget)

            if not request.num_uncomputed:
                self._decoding[request.id] = self._prefilling.pop(request.id)
                if request.group in self._queue.partly_running:
                    self._queue.update(request.group)  # Its next choice now finds this prompt in the prefix cache.

    def _next_prompt(
        self, step: Step, tokens_left: int, begun: deque[ScheduledRequest], max_priority: float, output: EngineOutput
    ) -> ScheduledRequest | None:
        """The prompts that have begun go on first, oldest first, unless one that waits is more urgent."""
        begun_priority = begun[0].priority if begun else math.inf
        priority = self._queue.first_priority
        may_admit = priority is not None and priority < begun_priority and priority <= max_priority
        if may_admit and (request := self._admit_next(step, tokens_left, output)):
            return request
        if begun and begun_priority <= max_priority:
            return begun.popleft()
        return None

    def _admit_next(self, step: Step, tokens_left: int, output: EngineOutput) -> ScheduledRequest | None:
        chosen = self._admission.choose(tokens_left)
        if chosen is None:
            return None
        request, num_cached = chosen
        request.num_computed = num_cached
        allocated = self._cache.allocate(request, len(request.tokens))
        assert allocated
        is_first_run = request.slot < 0
        if is_first_run:
            output.started[request.id] = num_cached
            if request.pages.host.num_loads:
                output.loaded[request.id] = max(num_cached - request.pages.host.loaded_from, 0)
        request.slot = self._free_slots.pop()
        request.running = True
        if self._speculation:
            request.proposer = self._speculation.make_proposer(request)
        self._running[request.id] = request
        self._prefilling[request.id] = request
        self._queue.start(request)

        params = request.params
        page_tables = [list(table.pages) for table in request.pages.tables]
        lora_slot = self._lora_slots.take(params.lora_key, step.lora_loads)
        generated = request.tokens[len(params.prompt) :]
        new_request = NewRequest(request.slot, page_tables, params, generated, lora_slot)
        step.new_requests.append(new_request)
        return request

    def _preempt(self, request: ScheduledRequest) -> None:
        self._stop_running(request)
        self._queue.put_back(request)
        self._num_preemptions += 1

    def _recompute(self, request: ScheduledRequest) -> None:
        """Drops the request's tokens in flight. They are sampled again when it has been admitted anew."""
        request.num_to_discard = request.num_in_flight
        if request.running:
            self._preempt(request)

    def _stop_running(self, request: ScheduledRequest) -> None:
        del self._running[request.id]
        self._prefilling.pop(request.id, None)
        self._decoding.pop(request.id, None)
        self._cache.free(request)
        self._free_slots.append(request.slot)
        self._lora_slots.release(request.params.lora_key)
        request.running = False
        request.proposer = None
        request.num_computed = 0

    def _add_row(self, step: Step, request: ScheduledRequest, num_tokens: int, budget: int) -> None:
        """This runs for every stream in every step, so it calls nothing that a plain decode does not need."""
        start = request.num_computed
        end = start + num_tokens
        request.num_computed = end
        token_index = len(step.tokens)
        known_tokens = request.tokens[start:end]  # A token that is in flight is not among them.
        step.tokens += known_tokens or (ON_DEVICE,)
        if request.pooling:
            if pool_row := request.pooling.schedule(request.id, end, len(step.tokens)):
                step.pool_rows.append(pool_row)
                request.num_in_flight += pool_row.is_last
        elif end >= len(request.tokens):
            thinking_budget = request.thinking_budget
            may_be_forced = thinking_budget and thinking_budget.may_force(request.most_computed)
            if request.grammar or request.token_filter or may_be_forced:
                step.grammar_rows.append(len(step.sample_rows))
            logprobs = request.params.sampling.logprobs
            last_index = len(step.tokens) - 1
            step.sample_rows.append(SampleRow(request.id, request.slot, last_index, end, logprobs))
            request.num_in_flight += 1

        row_end = end
        reach = end  # How far its KV may be written, with drafts.
        if self._speculation:
            extension = self._speculation.extend_row(step, request, start, token_index, budget)
            row_end += extension.num_drafts
            reach = extension.reach
        step.rows += request.slot, row_end - start, row_end
        if reach >= request.pages.next_commit:
            self._cache.commit(request, start, row_end, reach)

    def _add_prompt_logprob_rows(self, step: Step, request: ScheduledRequest, chunk: int) -> None:
        prompt = request.params.prompt
        num_top = request.params.prompt_logprobs or 0
        end = min(request.num_computed + chunk, len(prompt) - 1)
        for position in range(request.num_prompt_logprobs, end):
            token_index = len(step.tokens) + position - request.num_computed
            row = PromptLogprobRow(request.id, token_index, prompt[position + 1], num_top)
            step.prompt_logprob_rows.append(row)
            request.num_prompt_logprobs += 1

    def grammar_masks(self, step: Step, output: EngineOutput) -> GrammarMasks:
        return self._masks.for_step(step, output)

    def update_from_output(self, step: Step, step_output: StepOutput, output: EngineOutput) -> None:
        """Takes in what a step sampled, and adds it to `output`. Tokens of requests that have ended are dropped."""
        output.num_step_tokens = len(step.tokens)
        if not step_output.finite:  # The request at fault may be in mid-prompt, or gone.
            self._cache.evict_step(step.page_changes)
        self._update_prompt_logprobs(step, step_output, output)
        if step.pool_rows:
            self._update_embeddings(step, step_output, output)
        num_accepted = self._update_tokens(step, step_output, output)
        if self._speculation:
            self._speculation.update_from_output(step, step_output, self._requests, num_accepted, output)

    def _update_tokens(self, step: Step, step_output: StepOutput, output: EngineOutput) -> dict[int, int]:
        """Returns how many drafts were accepted, for each request that had some."""
        with_drafts = [request_id for request_id in step.num_drafts if request_id in self._requests]
        num_accepted = dict.fromkeys(with_drafts, 0)
        discarded = None  # The request whose rows are being dropped.
        rows = zip(step.sample_rows, step_output.tokens, step_output.logprobs, strict=True)
        for row, token, logprobs in rows:
            request = self._requests.get(row.request_id)
            if request is None or token == REJECTED or request is discarded:
                continue
            if request.num_to_discard:
                request.num_to_discard -= 1
                request.num_in_flight -= 1
                discarded = request
                continue
            if row.draft != NO_DRAFT:
                num_accepted[request.id] += 1
                if request.running:
                    request.num_computed += 1
            else:
                request.num_in_flight -= 1
            if token == NOT_A_NUMBER and request.id in step.num_drafts:
                self._retry_without_drafts(request)
                continue

            if logprobs:
                output.logprobs[len(output.ids)] = logprobs
            output.ids.append(request.id)
            output.tokens.append(token)
            request.tokens.append(token)
            is_at_limit = len(request.tokens) == request.max_length
            if is_at_limit or token == NOT_A_NUMBER or token in request.params.stop_ids:
                self._finish(request)
        return num_accepted

    def _update_prompt_logprobs(self, step: Step, step_output: StepOutput, output: EngineOutput) -> None:
        for row, logprobs in zip(step.prompt_logprob_rows, step_output.prompt_logprobs, strict=True):
            if row.request_id in self._requests:
                output.prompt_logprobs.setdefault(row.request_id, []).append(logprobs)

    def _update_embeddings(self, step: Step, step_output: StepOutput, output: EngineOutput) -> None:
        for row, row_sum in zip(step.pool_rows, step_output.pooled, strict=True):
            request = self._requests.get(row.request_id)
            if request is None or request.pooling is None:
                continue
            request.pooling.add(row_sum)
            if row.is_last:
                output.embeddings[request.id] = request.pooling.embedding()
                if not step_output.finite:  # The NaN may have come from pages that it found in the cache.
                    self._cache.evict_request(request)
                self.remove(request.id)

    def _retry_without_drafts(self, request: ScheduledRequest) -> None:
        """A NaN in a wrong draft's values can spread to the rest of its row, so the request may not be at fault."""
        request.takes_drafts = False
        if request.running:
            self._cache.evict_request(request)
        self._recompute(request)

    def _finish(self, request: ScheduledRequest) -> None:
        if request.tokens[-1] == NOT_A_NUMBER:
            self._cache.evict_request(request)
        else:
            self._cache.cache_output(request)
        self.remove(request.id)
