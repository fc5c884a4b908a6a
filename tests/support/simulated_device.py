"""Runs the scheduler, the cache manager, the packing and the loop over a device that is simulated in Python.

The device has one layer for each cache group. A layer stores its input as a token's "KV", and its output is a hash of
the KV in its window, read back through the page table. So a page that is shared, reused or released wrongly changes the
tokens, which `alone` computes with a plain loop over one request. A hybrid has one more layer before those, whose
state and output are a hash of its state before and of its input.

A drafter stores what it reads in the same pages, and before it drafts, it checks that they hold the request's tokens.
"""

import itertools
import zlib
from collections import deque

import numpy as np
from msgspec.structs import replace

from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.core import EngineCore
from jaxserve.engine.kv_cache.host.commands import Kind
from jaxserve.engine.kv_cache.recurrent import LAST_ACCEPTED
from jaxserve.engine.runner import packing
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.engine.scheduler.step import NO_DRAFT, ON_DEVICE, REJECTED, StepOutput
from jaxserve.ipc.messages import NOT_A_NUMBER, EngineRequest, SamplingOptions, TokenLogprobs
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits, bucket

VOCAB = 5  # Small, so that prefixes often match and stop ids often come.
FULL = (None,)


def embed(token, position, lora):
    return zlib.crc32(f"{token} {position} {lora}".encode())


def attend(kv, window):
    return zlib.crc32(np.array(kv[-window:] if window else kv, np.int64).tobytes())


def recur(state, x):
    return attend([state, x], None)


def hidden_states(tokens, lora, windows, hybrid):
    states = [embed(token, position, lora) for position, token in enumerate(tokens)]
    if hybrid:
        states = list(itertools.accumulate(states, recur, initial=0))[1:]
    for window in windows:
        states = [attend(states[: position + 1], window) for position in range(len(states))]
    return states


def alone(request, windows=FULL, hybrid=False):
    memory = 0
    caches = [[] for _ in windows]
    tokens = request.prompt + request.output
    for position in range(len(request.prompt) + request.max_tokens - 1):
        state = embed(tokens[position], position, request.lora_key)
        if hybrid:
            state = memory = recur(memory, state)
        for cache, window in zip(caches, windows, strict=True):
            cache.append(state)
            state = attend(cache, window)
        if position == len(tokens) - 1:
            tokens.append((state + request.sampling.seed) % VOCAB)
            if tokens[-1] in request.stop_ids:
                break
    return tokens[len(request.prompt) :]


class Use:
    """The pages and the states that one step touches."""

    def __init__(self):
        self.read = {kind: set() for kind in Kind}
        self.written = {kind: set() for kind in Kind}


class Device:
    def __init__(self, limits, stages, method=None):
        self.limits = limits
        self.stages = stages
        self.windows = limits.cache.windows
        self.computed = 0
        self.spoil = False
        self.in_flight = deque()
        self.uses_in_flight = deque()
        self.pool = np.zeros((limits.num_pages + 1, limits.page_size), np.int64)
        self.tables = np.zeros((limits.max_num_seqs + 1, limits.cache.num_groups, limits.page_table_width), int)
        self.seed, self.lora_slot, self.accepted, self.shift = np.zeros((4, limits.max_num_seqs + 1), int)
        self.recent = np.zeros((limits.max_num_seqs + 1, limits.num_recent_tokens), int)
        self.drafter = Drafter(self, method == "eagle3") if limits.cache.draft else None
        self.sequences = {}  # By slot: the true tokens, which only checks and the drafter's guesses use.
        self.row_states = {}
        self.loras = [""] * 3
        self.states = [0] + [None] * limits.num_states

    def launch(self, step):
        assert self.stages == 1 or ON_DEVICE not in step.tokens  # Only the last stage knows what it sampled.
        self.uses_in_flight.append(Use())
        self.forward(step)
        self.in_flight.append(self.sample(step))
        assert len(self.in_flight) <= max(2, self.stages)

    def finish(self, masks):
        self.uses_in_flight.popleft()
        return self.in_flight.popleft()

    def forward(self, step):
        limits = self.limits
        for slot, key in step.lora_loads:
            self.loras[slot] = key
        for new_request in step.new_requests:
            slots, words, tables = packing.unpack_new_requests(packing.pack_new_requests([new_request], limits), limits)
            options = packing.unpack_options(words.copy())
            self.tables[slots] = tables
            self.seed[slots] = options["seed"][:, 1]
            self.lora_slot[slots] = options["lora_slot"]
            self.sequences[new_request.slot] = new_request.request.prompt + new_request.output
        assert len(step.tokens) <= limits.max_num_batched_tokens
        size = bucket(limits.token_buckets, len(step.tokens))
        inputs = packing.unpack_forward(packing.pack_forward(step, size, limits), size, limits)
        for group, slot, column, page in inputs.page_updates:
            self.tables[slot, group, column] = page

        places = []
        for slot, count, length in zip(inputs.slots, inputs.num_tokens, inputs.lengths, strict=True):
            self.shift[slot] = self.accepted[slot] if count and inputs.tokens[len(places)] == ON_DEVICE else 0
            self.accepted[slot] = 0
            places += [(slot, position + self.shift[slot]) for position in range(length - count, length)]
        self.hidden = []
        for token, (slot, position) in zip(inputs.tokens, places, strict=False):
            token = self.resolve(token, slot, position)
            self.hidden.append(embed(token, position, self.loras[self.lora_slot[slot]]))
        if limits.num_states:
            self.run_recurrent_layer(inputs.slots, inputs.num_tokens, inputs.segments.tolist())
        for group, window in enumerate(limits.cache.windows):
            tables = self.tables[:, group]
            for state, (slot, position) in zip(self.hidden, places, strict=True):  # All writes precede all reads.
                self.pool[tables[slot, position // limits.page_size], position % limits.page_size] = state
                use = self.uses_in_flight[-1]
                use.written[Kind.PAGE].add(tables[slot, position // limits.page_size])
                first = max(position - window + 1, 0) // limits.page_size if window else 0
                use.read[Kind.PAGE].update(tables[slot, first : position // limits.page_size].tolist())
            self.hidden = [attend(self.pool[tables[slot]].ravel()[: at + 1], window) for slot, at in places]
        self.computed += len(self.hidden)

    def resolve(self, token, slot, position):
        return max(self.recent[slot, position % self.limits.num_recent_tokens], 0) if token == ON_DEVICE else token

    def remember(self, token, slot, position):
        self.recent[slot, position % self.limits.num_recent_tokens] = token

    def run_recurrent_layer(self, slots, row_sizes, segments):
        """A real device runs rows in any order, so none may touch a state that another writes."""
        segments = deque(segments)
        readers = []
        writers = {}
        start = 0
        for row, row_end in enumerate(itertools.accumulate(row_sizes)):
            destination = None
            earlier_states = self.row_states.pop(slots[row], None)
            while start < row_end:
                previous = destination
                size, source, destination = segments.popleft()
                if source == LAST_ACCEPTED:
                    source = earlier_states[self.shift[slots[row]]]
                self.row_states.setdefault(slots[row], []).append(destination)
                assert size > 0 and previous in (None, source) and destination and destination not in writers
                readers.append((source, row))
                writers[destination] = row
                self.uses_in_flight[-1].read[Kind.SNAPSHOT].add(source)
                self.uses_in_flight[-1].written[Kind.SNAPSHOT].add(destination)
                memory = self.states[source]
                for index in range(start, start + size):
                    self.hidden[index] = memory = recur(memory, self.hidden[index])
                self.states[destination] = memory
                start += size
            assert start == row_end
        assert not any(size for size, _, _ in segments)
        assert all(writers.get(state, row) == row for state, row in readers)

    def sample(self, step):
        size = bucket(self.limits.sample_buckets, len(step.sample_rows))
        packed = packing.pack_sample_rows(step.sample_rows, size, self.limits)
        tokens = []
        for slot, index, position, draft in packed[: len(step.sample_rows)].tolist():
            position += self.shift[slot]
            token = NOT_A_NUMBER if self.spoil else int(self.hidden[index] + self.seed[slot]) % VOCAB
            if draft != NO_DRAFT and self.resolve(draft, slot, position - 1) != tokens[-1]:
                token = REJECTED
            tokens.append(token)
        for row, token in zip(step.sample_rows, tokens, strict=True):
            self.remember(token, row.slot, row.position + self.shift[row.slot])
            if token != REJECTED:
                self.accepted[row.slot] += row.draft != NO_DRAFT
                self.sequences[row.slot].append(max(token, 0))
        drafts = self.drafter.run(step) if self.drafter else []
        scores = [TokenLogprobs(self.hidden[row.token_index], row.token, [], []) for row in step.prompt_logprob_rows]
        return lambda: StepOutput(tokens, [None] * len(tokens), scores, finite=not self.spoil, drafts=drafts)


class Drafter:
    """Its drafts are right, but at every `wrong_every`-th position. As an EAGLE head, it stores the hidden states."""

    def __init__(self, device, is_eagle):
        self.device = device
        self.is_eagle = is_eagle
        self.pool = np.full_like(device.pool, -1)
        self.tables = device.tables[:, device.limits.cache.windows.index(None)]
        self.wrong_every = 4
        self.num_read = 0

    def run(self, step):
        limits = self.device.limits
        assert len(step.draft_rows) <= limits.max_draft_rows
        assert sum(len(self.read(row)) for row in step.fill_rows) <= limits.fill_buckets[-1]
        assert sum(len(self.read(row)) for row in step.draft_rows) <= limits.max_sample_rows
        return [self.draft(row) for row in step.draft_rows]

    def read(self, row):
        device = self.device
        tokens = row.tokens + [ON_DEVICE] * device.accepted[row.slot]
        start = row.end + device.shift[row.slot] - len(row.tokens)
        for offset, token in enumerate(tokens):
            token = device.resolve(token, row.slot, start + offset)
            assert token == device.sequences[row.slot][start + offset]
            self.store(device.hidden[row.token_index + offset] if self.is_eagle else token, row.slot, start + offset)
        self.num_read += len(tokens)
        return tokens

    def store(self, value, slot, position):
        column, offset = divmod(position - self.is_eagle, self.device.limits.page_size)
        self.pool[self.tables[slot, column], offset] = value

    def draft(self, row):
        device = self.device
        sequence = list(device.sequences[row.slot])
        model = device.loras[device.lora_slot[row.slot]], device.windows, bool(device.limits.num_states)
        wanted = hidden_states(sequence, *model)[:-1] if self.is_eagle else sequence
        assert self.pool[self.tables[row.slot]].ravel()[: len(wanted)].tolist() == wanted
        for index in range(row.num_drafts):
            if index:
                self.store(-1 if self.is_eagle else sequence[-1], row.slot, len(sequence) - 1)
            error = len(sequence) % self.wrong_every == 0
            token = int(hidden_states(sequence, *model)[-1] + device.seed[row.slot] + error) % VOCAB
            device.remember(token, row.slot, len(sequence))
            sequence.append(token)
        return sequence[-row.num_drafts :]


class Harness:
    def __init__(
        self,
        tokens=64,
        slots=4,
        pages=16,
        page_size=4,
        caching=True,
        stages=1,
        drafts=0,
        windows=FULL,
        states=0,
        method="ngram",
        gpu=False,
        costs=None,
        by_batch_size=None,
        hosts=None,
        pages_per_copy=3,
    ):
        """A drafter drafts all that it may, unless it has `costs` to go by or `by_batch_size` says otherwise.

        `hosts` is a `SimulatedHosts`, for a host cache.
        """
        layout = CacheLayout(page_size, windows, draft=None if method == "ngram" else CacheLayout(page_size, windows))
        fixed = () if costs else by_batch_size or ((1, slots, drafts),)
        speculation = SpeculativeConfig(
            method=method,
            num_speculative_tokens=drafts,
            prompt_lookup_min=1,
            prompt_lookup_max=3,
            drafts_by_batch_size=fixed,
        )
        longest = layout.longest_request(pages, 4 * pages * page_size, tokens)
        self.limits = Limits(
            tokens,
            slots,
            pages,
            longest,
            layout,
            gpu,
            max_drafts=drafts,
            num_states=states,
            pages_per_copy=pages_per_copy if hosts else 0,
        )
        self.hosts = hosts
        self._method = method
        self._settings = {
            "prefix_caching": caching,
            "num_stages": stages,
            "num_lora_slots": 2,
            "speculation": speculation if drafts else None,
            "step_costs": costs,
        }
        self.requests = []
        self.outputs = []
        self.cached = {}
        self.loaded = {}
        self.scores = {}
        self._start_engine()

    def _start_engine(self):
        self.device = Device(self.limits, self._settings["num_stages"], self._method)
        copiers = self.hosts.attach(self.device) if self.hosts else None
        self.scheduler = Scheduler(self.limits, **self._settings, copiers=copiers)
        self.engine = EngineCore(self.scheduler, self.device, lambda command: None)

    def crash(self):
        """Replaces the engine and its device, and sends the open requests again, as the front end does."""
        open_ids = list(self.scheduler._requests)
        self._start_engine()
        for request_id in open_ids:
            output = list(self.outputs[request_id])
            num_scores = len(self.scores.get(request_id, []))
            self.scheduler.add(replace(self.requests[request_id], output=output, num_prompt_logprobs_done=num_scores))

    def add(self, prompt, max_tokens, output=(), stop_ids=(), seed=0, **more):
        request = EngineRequest(
            len(self.requests),
            list(prompt),
            list(output),
            max_tokens,
            frozenset(stop_ids),
            SamplingOptions(seed=seed),
            **more,
        )
        self.requests.append(request)
        self.outputs.append(list(output))
        self.scheduler.add(request)
        return request.id

    def run_step(self):
        if self.hosts:
            self.hosts.run_threads()
        output = self.engine.step()
        self.loaded |= output.loaded
        self.cached |= {request_id: count for request_id, count in output.started.items() if count}
        for request_id, scores in output.prompt_logprobs.items():
            self.scores.setdefault(request_id, []).extend((score.logprob, score.rank) for score in scores)
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            self.outputs[request_id].append(token)
        return output

    def finish(self):
        # Even if each token made needed its whole context computed again, one token a step, this would be enough.
        for _ in range(1000 + sum(request.max_tokens * (self.limits.max_model_len + 2) for request in self.requests)):
            if self.engine.idle:
                return
            self.run_step()
        raise AssertionError("some request never finished")
