"""Finds the snapshots that a conversation has no more use for, so that they are evicted before other conversations'.

A turn continues an earlier one if its prompt starts with that one's whole prompt, as in an agent's tool loop. The
earlier turn's snapshots are then superseded: they serve only someone who edits the conversation. But the loop's first
turn keeps its snapshot. At the user's next message a chat template drops the loop's reasoning, and so returns there.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from jaxserve.engine.kv_cache.page_pool import PageKey, PagePool
from jaxserve.engine.kv_cache.request_pages import CachedRequest

KeyAt = Callable[[CachedRequest, int], PageKey]  # Returns the key of the request's snapshot at this position.

_ENTRIES_PER_CONVERSATION = 4  # Its own state, and the snapshots of its loop's first turn, its prompt and its reply.
_SUPERSEDED_SHARE = 1 / 4  # Of the entries that the running conversations leave.


@dataclass(slots=True)
class Turn:
    """What is known of the request whose prompt a snapshot ends."""

    key: PageKey
    rest_of_prompt: list[int]  # The tokens after the snapshot.
    loop_start: int  # The position of the snapshot of the first turn in its tool loop.
    is_continued: bool = False


class TurnTracker:
    def __init__(self, pool: PagePool, page_size: int, key_at: KeyAt) -> None:
        self._pool = pool
        self._page_size = page_size
        self._key_at = key_at
        # These two go by entry. They are of use while the entry is in the prefix cache under the key that they name.
        self._turns: dict[int, Turn] = {}
        self._in_replies: dict[int, PageKey] = {}
        self._superseded: OrderedDict[PageKey, None] = OrderedDict()  # The oldest comes first.

    def record(self, request: CachedRequest, position: int, state: int) -> None:
        """Follows a snapshot's entry into the prefix cache."""
        states = request.pages.states
        key = self._key_at(request, position)
        self._superseded.pop(key, None)
        self._turns.pop(state, None)
        self._in_replies.pop(state, None)
        if position == states.prompt_snapshot:
            rest_of_prompt = request.tokens[position : request.num_prompt_tokens]
            self._turns[state] = Turn(key, rest_of_prompt, states.loop_start or position)
        elif position > request.num_prompt_tokens:
            self._in_replies[state] = key

    def continue_turn(self, request: CachedRequest) -> bool:
        """Returns whether a new request is the first to continue an earlier turn, and so supersedes its snapshots."""
        replies = []
        for position in range(request.num_computed, 0, -self._page_size):
            key = self._key_at(request, position)
            state = self._pool.cached.get(key, 0)
            if self._in_replies.get(state) == key:
                replies.append(key)
            elif state in self._turns and self._turns[state].key == key:
                return self._continue_from(request, position, self._turns[state], replies)
        return False

    def keep_for_next_turn(self, request: CachedRequest) -> None:
        """Counts the snapshots that the next turn may start from as used just now."""
        states = request.pages.states
        for position in (states.loop_start, states.prompt_snapshot):
            if position > 0 and (state := self._pool.cached.get(self._key_at(request, position))):
                self._pool.refresh(state)

    def evict_superseded(self, num_running: int) -> None:
        """The latest ones are kept while there is room, for an edit of a conversation's last message."""
        room = max(self._pool.size - _ENTRIES_PER_CONVERSATION * num_running, 0)
        while len(self._superseded) > _SUPERSEDED_SHARE * room:
            key, _ = self._superseded.popitem(last=False)
            if key in self._pool.cached:
                self._pool.evict([self._pool.cached[key]])

    def _continue_from(self, request: CachedRequest, position: int, turn: Turn, replies: list[PageKey]) -> bool:
        if request.tokens[position : position + len(turn.rest_of_prompt)] != turn.rest_of_prompt:
            return False
        request.pages.states.loop_start = turn.loop_start
        self.keep_for_next_turn(request)

        keys = replies if position == turn.loop_start else [*replies, self._key_at(request, position)]
        if turn.is_continued:  # The conversation forks here, so they are of use after all.
            for key in keys:
                self._superseded.pop(key, None)
            return False
        turn.is_continued = True
        self._superseded.update(dict.fromkeys(keys))
        return True
