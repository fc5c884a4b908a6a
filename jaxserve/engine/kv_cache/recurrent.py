"""The cache policy of recurrent layers: a state for each running request, and snapshots for the prefix cache.

A state cannot be cut to a prefix, so a prefix can be reused only where a snapshot was taken. Live states, snapshots and
the states after draft tokens are entries of one pool. A row is cut into segments, each of which reads one entry and
writes one. So nothing is ever copied, and a rejected draft is just an entry that nobody reads.

A row may be scheduled while the drafts before it are still being checked. The device then picks the row's source, and
the positions of the row's entries are corrected once the number of accepted drafts is known.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxserve.engine.kv_cache.host.stores import StoreQueue
from jaxserve.engine.kv_cache.page_pool import PageKey, PagePool
from jaxserve.engine.kv_cache.prefixes import SNAPSHOT_GROUP
from jaxserve.engine.kv_cache.request_pages import CachedRequest, RequestStates
from jaxserve.engine.kv_cache.turns import TurnTracker
from jaxserve.planning.limits import MAX_EXTRA_SEGMENTS, Limits

NO_STATE = 0  # A segment with this source starts from zeros.
LAST_ACCEPTED = -1  # With this one, it starts after the last accepted token of its request's row before.

# A prompt's snapshot lies at least this many tokens before its end. A chat template's generation prompt is shorter, and
# may be gone from the next turn, as Qwen3.5's "<think>\n" is.
PROMPT_MARGIN = 16
# A reply's last few tokens may not come back in the next turn, because of a stop string or of trimmed whitespace. So
# its snapshot is given up only once the next one lies this far back.
REPLY_MARGIN = 8
SNAPSHOT_INTERVAL = 8192  # Within a long prompt.
MAX_PAGES_RECOMPUTED = 2  # Where a prompt leaves a cached one, no snapshot is spent on saving as little as this.

# In a crowded pool, a snapshot that saves a reply must not push out one that saves a whole conversation. These are the
# entries for each running request from which its prompt's snapshots are kept while it runs, and its reply gets any.
_ENTRIES_TO_KEEP_PROMPTS = 3
_ENTRIES_TO_KEEP_REPLIES = 8
LONG_REPLY = 1024  # From this many tokens on, a reply is worth its snapshots anyway.
_ENTRIES_PER_REPLY = 2  # Its latest snapshot, and the one before it.

# A snapshot is large. So of those in a reply, the host cache gets the last, and one in this many for a recovery.
_REPLY_SNAPSHOTS_PER_STORE = 16

HashAt = Callable[[CachedRequest, int], bytes]  # Returns the hash of the request's page in this column.


@dataclass(slots=True)
class StateChanges:
    """What one step does with states."""

    segments: list[int] = field(default_factory=list)  # A size, a source and a destination for each, end to end.
    snapshots: list[int] = field(default_factory=list)  # It writes these, or they entered the prefix cache with it.


class RecurrentStatePolicy:
    """A position is a number of tokens, and the state at a position has taken in that many."""

    def __init__(
        self, limits: Limits, pool: PagePool, hash_at: HashAt, stores: StoreQueue | None, *, prefix_caching: bool
    ) -> None:
        """`stores` takes the snapshots that should go to the host cache, if there is one."""
        self._page_size = limits.page_size
        self._has_drafts = limits.max_drafts > 0
        self._hash_at = hash_at
        self._prefix_caching = prefix_caching
        self._pool = pool
        self._stores = stores
        self._turns = TurnTracker(self._pool, limits.page_size, self._key_at)
        self._num_running = 0
        self._num_kept_replies = 0  # The running requests whose replies get snapshots.
        self._promised: Counter[bytes] = Counter()  # The snapshots that running requests have planned, by hash.
        # The rest belongs to the step that is being built.
        self._changes = StateChanges()
        self._num_extra_segments = 0
        self._still_read: list[int] = []
        self._prefilled: list[CachedRequest] = []

    def should_wait(self, request: CachedRequest, num_cached: int) -> bool:
        """Returns whether no state is free just now, or a running request is about to take a better snapshot."""
        snapshot = [self._snapshot_at(request, num_cached)] if num_cached else []
        if self._pool.num_free <= self._pool.count_free(snapshot):
            return True
        columns = range(num_cached // self._page_size, request.pages.num_in_pages // self._page_size)
        return bool(self._promised) and any(self._hash_at(request, column) in self._promised for column in columns)

    def start(self, request: CachedRequest) -> None:
        num_cached = request.num_computed
        states = request.pages.states = RequestStates(last_published=num_cached)
        self._num_running += 1
        if num_cached:
            states.held[num_cached] = self._snapshot_at(request, num_cached)
            self._pool.share(states.held.values())
            if self._stores:
                self._stores.offer_hits(states.held.values())
        if self._prefix_caching:
            self._plan_snapshots(request)
        [states.own] = self._pool.take(1)

    def room_for_drafts(self) -> int:
        """Returns how many draft tokens the next row may have. Each needs an entry for a moment."""
        num_spare = self._pool.num_free - _ENTRIES_PER_REPLY * self._num_kept_replies - self._half_of_the_rest()
        return max(min(num_spare - 1, MAX_EXTRA_SEGMENTS - self._num_extra_segments), 0)

    def commit(self, request: CachedRequest, row_start: int, row_end: int) -> None:
        """Cuts a row into segments. Its tokens from `num_computed` on are drafts."""
        states = request.pages.states
        end = request.num_computed
        num_unchecked = request.num_drafts_in_flight - (row_end - end)  # The row may start this much later.
        source = states.own if row_start else NO_STATE
        if num_unchecked:
            source = LAST_ACCEPTED
            states.unchecked = states.held
            states.held = {}
        elif states.held:
            source = states.held.get(row_start, source)
            self._publish(request, states.held, row_start)
            self._still_read += states.held.values()
            states.held.clear()
        if len(states.reply_snapshots) > 1 and row_start >= states.reply_snapshots[1] + REPLY_MARGIN:
            self._drop_oldest_reply_snapshot(request)

        drafts = self._pool.take(row_end - end) if row_end > end else []
        self._num_extra_segments += len(drafts)
        self._hold_snapshots(request, row_start, num_unchecked)
        stops = list(states.held.items())
        if end not in states.held:
            stops.append((end, states.own))
        for position, state in enumerate(drafts, end + 1):
            states.held[position] = state
            stops.append((position, state))

        start = row_start
        for position, destination in stops:
            self._changes.segments += position - start, source, destination
            start = position
            source = destination

    def accept_drafts(self, request: CachedRequest, num_accepted: int) -> None:
        """Follows the output of a row with drafts. If the next row has been scheduled, its place is now known."""
        states = request.pages.states
        if states.unchecked:
            self._publish(request, states.unchecked, request.num_computed - 1)
            self._pool.release(states.unchecked.values())  # The step that reads one of them runs before any later one.
            states.unchecked = {}
            states.held = {position + num_accepted: state for position, state in states.held.items()}

    def finish_step(self) -> StateChanges:
        """Only now may another request start from the step's snapshots, or write to the entries that it reads."""
        for request in self._prefilled:
            self._publish(request, request.pages.states.held, request.num_computed)
            self._end_promises(request, request.num_computed)
        self._pool.release(self._still_read)
        changes = self._changes
        self._changes = StateChanges()
        self._num_extra_segments = 0
        self._still_read.clear()
        self._prefilled.clear()
        return changes

    def cache_output(self, request: CachedRequest) -> None:
        states = request.pages.states
        if states.unchecked:  # Its next row is in flight, and counts in `num_computed`.
            self._publish(request, states.unchecked, request.num_computed - 1)
        else:
            self._publish(request, states.held, request.num_computed)

    def free(self, request: CachedRequest) -> None:
        states = request.pages.states
        self._end_promises(request, len(request.tokens))
        if self._stores:
            for position in states.reply_snapshots:
                self._stores.offer(self._key_at(request, position))
        self._pool.release([*states.unchecked.values(), *states.held.values(), states.own])
        self._num_kept_replies -= states.keeps_reply
        self._num_running -= 1
        request.pages.states = RequestStates()

    def evict(self, changes: StateChanges) -> None:
        self._pool.evict(changes.snapshots)

    def _plan_snapshots(self, request: CachedRequest) -> None:
        """Chooses the positions at which the tokens that the request starts with get snapshots."""
        states = request.pages.states
        num_cached = request.num_computed
        num_in_pages = request.pages.num_in_pages
        states.prompt_snapshot = self._page_start(request.num_prompt_tokens - PROMPT_MARGIN)
        is_next_turn = states.prompt_snapshot > num_cached and self._turns.continue_turn(request)
        self._turns.evict_superseded(self._num_running)

        positions = {states.prompt_snapshot, *map(self._page_start, range(0, len(request.tokens), SNAPSHOT_INTERVAL))}
        if not is_next_turn and num_in_pages - num_cached > MAX_PAGES_RECOMPUTED * self._page_size:
            positions.add(num_in_pages)  # Two prompts are the same up to here, so more are likely to be.
        states.planned = sorted(position for position in positions if position > num_cached)
        self._promised.update(self._hash_before(request, position) for position in states.planned)

    def _hold_snapshots(self, request: CachedRequest, row_start: int, num_unchecked: int) -> None:
        """Takes an entry for each snapshot that the row passes. A snapshot for which there is none is left out.

        The state after a draft token has an entry already, which becomes the snapshot if the draft is accepted.
        """
        states = request.pages.states
        end = request.num_computed
        positions = []
        if states.planned:
            positions = [position for position in states.planned if position <= end]
            self._prefilled.append(request)
        boundary = self._page_start(end + request.num_drafts_in_flight)
        is_new_in_reply = boundary > row_start and boundary > request.num_prompt_tokens and boundary not in positions
        if is_new_in_reply and self._prefix_caching:
            if self._pool.size >= _ENTRIES_TO_KEEP_PROMPTS * self._num_running:
                self._turns.keep_for_next_turn(request)
            if not states.keeps_reply and self._has_room_for_reply(boundary - request.num_prompt_tokens):
                states.keeps_reply = True
                self._num_kept_replies += 1
            if states.keeps_reply and boundary <= end + num_unchecked:
                positions.append(min(boundary, end))

        for position in positions:
            if self._pool.num_free and self._num_extra_segments < MAX_EXTRA_SEGMENTS:
                [states.held[position]] = self._pool.take(1)
                self._changes.snapshots.append(states.held[position])
                self._num_extra_segments += 1

    def _has_room_for_reply(self, length: int) -> bool:
        """Returns whether one more reply may have snapshots, which it then gets until it ends."""
        allowance = self._half_of_the_rest() // 2 if self._has_drafts else self._half_of_the_rest()
        if _ENTRIES_PER_REPLY * (self._num_kept_replies + 1) > allowance:
            return False
        is_half_empty = len(self._pool.cached) + self._num_running <= self._pool.size // 2
        return length >= LONG_REPLY or is_half_empty or self._pool.size >= _ENTRIES_TO_KEEP_REPLIES * self._num_running

    def _publish(self, request: CachedRequest, entries: dict[int, int], num_computed: int) -> None:
        """Puts the entries that lie at page boundaries in the prefix cache. A key needs all tokens before it."""
        if not self._prefix_caching:
            return
        states = request.pages.states
        num_known = min(num_computed, len(request.tokens))
        for position, state in entries.items():
            if position % self._page_size or not states.last_published < position <= num_known:
                continue
            is_in_reply = position > request.num_prompt_tokens
            if is_in_reply and not states.keeps_reply and position not in states.planned:
                continue  # It is the state after a draft token.
            states.last_published = position
            key = self._key_at(request, position)
            if key in self._pool.cached:  # That one may be another request's, which has to outlast this reply.
                self._pool.refresh(self._pool.cached[key])
                continue
            self._pool.cache(state, key)
            self._turns.record(request, position, state)
            self._changes.snapshots.append(state)
            if is_in_reply:
                states.reply_snapshots.append(position)
            if self._stores:
                self._stores.withdraw(key)
                if not is_in_reply or position % (_REPLY_SNAPSHOTS_PER_STORE * self._page_size) == 0:
                    self._stores.offer(key)

    def _drop_oldest_reply_snapshot(self, request: CachedRequest) -> None:
        """Its entry is the next to be taken, so a long reply pushes nothing else out of the prefix cache."""
        position = request.pages.states.reply_snapshots.pop(0)
        state = self._pool.cached.get(self._key_at(request, position))
        if state:
            self._pool.evict([state])

    def _end_promises(self, request: CachedRequest, up_to: int) -> None:
        planned = request.pages.states.planned
        while planned and planned[0] <= up_to:
            digest = self._hash_before(request, planned.pop(0))
            self._promised[digest] -= 1
            if not self._promised[digest]:
                del self._promised[digest]

    def _half_of_the_rest(self) -> int:
        """Drafts and running replies together get half of the entries that are no request's own.

        The other half keeps the snapshots of prompts and of finished replies, however many replies are under way.
        """
        return (self._pool.size - self._num_running) // 2

    def _snapshot_at(self, request: CachedRequest, position: int) -> int:
        return self._pool.cached[self._key_at(request, position)]

    def _key_at(self, request: CachedRequest, position: int) -> PageKey:
        return SNAPSHOT_GROUP, self._hash_before(request, position)

    def _page_start(self, position: int) -> int:
        return position - position % self._page_size

    def _hash_before(self, request: CachedRequest, position: int) -> bytes:
        return self._hash_at(request, position // self._page_size - 1)
