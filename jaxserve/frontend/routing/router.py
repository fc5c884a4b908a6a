"""The rules that choose a replica for a prompt.

- Room: a prompt goes to a replica that can start it now. If there is none, it waits for the first that can.
- Prefix: of those replicas, it takes the one that has most of its prefix, unless that one is much busier.
- Priority: a prompt that finds no room goes to a replica that can preempt a less urgent one for it.
- Backlog: a prompt that an engine has not started after all is taken to a replica that can start it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.frontend.engine_client import EngineClient
from jaxserve.frontend.live import LiveChoice, LivePrompt
from jaxserve.frontend.routing.prefix_map import PrefixMap, PrefixMatch, hash_chunks
from jaxserve.frontend.routing.prompt_queue import PromptQueue

# A replica is much busier if it has this many more choices than the idlest one, and half as many again as that has.
LOAD_MARGIN = 8
# While the replica with a prompt's prefix is full, this many prompts for each replica may overtake it.
PASSES_PER_REPLICA = 4
# A prompt leaves an engine's backlog after this many steps, and after twice as many each time that it has left one.
BACKLOG_STEPS = 4


class Placement(NamedTuple):
    prompt: LivePrompt
    client: EngineClient


class Router:
    """In each method, `clients` are those of the replicas that take new prompts."""

    def __init__(self, config: Config) -> None:
        num_replicas = config.data_parallel_size
        self._has_choice = num_replicas > 1
        self._has_priorities = config.scheduling_policy == "priority"
        self._uses_prefixes = self._has_choice and config.enable_prefix_caching
        self._max_passes = PASSES_PER_REPLICA * num_replicas
        self._prefixes = [PrefixMap() for _ in range(num_replicas)]
        self._turns = itertools.count(1)
        self._last_turn = [0] * num_replicas  # Equally good replicas take turns.

    def next_from_queue(self, queue: PromptQueue, clients: Sequence[EngineClient]) -> Placement | None:
        """Returns the next prompt to place, or None if all have to wait."""
        [first] = queue.front(1)
        if not self._has_choice:  # The engine's own queue is then the one queue.
            return Placement(first, clients[0])

        with_room = self._with_room(first, clients)
        if not with_room:
            if self._has_priorities and (outranked := _least_urgent_replica(first, clients)):
                return Placement(first, outranked)
            # Where pages are scarce, or further choices wait for slots, an engine makes room for a new request.
            with_backlog = [client for client in clients if len(client.prompts) < client.num_slots]
            if with_backlog and not first.request.num_placed:
                return Placement(first, self._best(first, with_backlog))
            return None

        if len(with_room) < len(clients) and first.times_passed < self._max_passes:
            candidates = queue.front(self._max_passes)
            for position, prompt in enumerate(candidates):
                client = self._best(prompt, clients)
                if self._has_room(prompt, client):
                    for passed in candidates[:position]:
                        passed.times_passed += 1
                    return Placement(prompt, client)
        return Placement(first, self._best(first, with_room))

    def next_from_backlog(self, source: EngineClient, clients: Sequence[EngineClient]) -> Placement | None:
        """Returns a better place for the prompt that has waited longest in the engine of `source`, if there is one."""
        if not source.backlog:
            return None
        prompt, waiting = next(iter(source.backlog.items()))
        if source.num_steps - waiting.since_step < BACKLOG_STEPS << prompt.times_rerouted:
            return None
        with_less = [client for client in clients if len(client.backlog) < len(source.backlog)]
        with_room = self._with_room(prompt, with_less)
        if not with_room:
            return None
        return Placement(prompt, self._best(prompt, with_room))

    def count_uncached(self, prompt: LivePrompt, client: EngineClient) -> int:
        """Estimates how many of the prompt's tokens the replica would have to compute."""
        return len(prompt.params.prompt) - self._match(prompt, client).num_tokens

    def on_placed(self, prompt: LivePrompt, client: EngineClient) -> None:
        self._last_turn[client.replica] = next(self._turns)
        if self._uses_prefixes:
            self._prefixes[client.replica].add(self._hashes(prompt))

    def on_finished(self, choice: LiveChoice, client: EngineClient) -> None:
        """Records the reply too, since the conversation's next turn starts with it."""
        if self._uses_prefixes and choice.stream.tokens:
            self._prefixes[client.replica].add(hash_chunks(choice.prompt.params, choice.stream.tokens))

    def on_crash(self, client: EngineClient) -> None:
        self._prefixes[client.replica].clear()

    def _with_room(self, prompt: LivePrompt, clients: Sequence[EngineClient]) -> list[EngineClient]:
        return [client for client in clients if self._has_room(prompt, client)]

    def _has_room(self, prompt: LivePrompt, client: EngineClient) -> bool:
        if len(client.choices) >= client.num_slots:
            return False
        return not client.choices or self.count_uncached(prompt, client) <= client.free_kv_tokens

    def _best(self, prompt: LivePrompt, clients: Sequence[EngineClient]) -> EngineClient:
        least_load = min(len(client.choices) for client in clients)
        ranks = {}
        for client in clients:
            load = len(client.choices)
            match = self._match(prompt, client)
            # A prefix that many prompts share, such as a system prompt, is worth computing on every replica.
            margin = (LOAD_MARGIN + least_load // 2) // max(match.num_branches, 1) ** 2
            if load <= least_load + margin:
                ranks[client] = (-match.num_tokens, load, self._last_turn[client.replica])
        return min(ranks, key=ranks.__getitem__)

    def _match(self, prompt: LivePrompt, client: EngineClient) -> PrefixMatch:
        if not self._uses_prefixes:
            return PrefixMatch()
        return self._prefixes[client.replica].match(self._hashes(prompt))

    def _hashes(self, prompt: LivePrompt) -> list[int]:
        if prompt.chunk_hashes is None:
            prompt.chunk_hashes = hash_chunks(prompt.params)
        return prompt.chunk_hashes


def _least_urgent_replica(prompt: LivePrompt, clients: Sequence[EngineClient]) -> EngineClient | None:
    """Returns the replica with the fewest choices that are as urgent as the prompt, if it can preempt another."""
    num_urgent = {}
    for client in clients:
        count = sum(len(other.choices) for other in client.prompts if other.params.priority <= prompt.params.priority)
        if count < min(len(client.choices), client.num_slots):
            num_urgent[client] = count
    return min(num_urgent, key=num_urgent.__getitem__, default=None)
