"""What the cache manager keeps for each request."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(slots=True)
class PageTable:
    """A request's pages in one cache group. Column c holds the tokens from c * page_size on."""

    pages: list[int]
    first_held: int = 0  # The pages of earlier columns have been released, and may be another request's by now.
    num_on_device: int = 0  # The device's copy of the table has this many columns.

    @property
    def held(self) -> list[int]:
        return self.pages[self.first_held :]


@dataclass(slots=True)
class RequestStates:
    """A running request's entries in the pool of recurrent states. A position is a number of tokens."""

    own: int = 0  # Its rows end here, unless they end at a snapshot.
    held: dict[int, int] = field(default_factory=dict)  # By position: its last row's snapshots and drafts, or its hit.
    unchecked: dict[int, int] = field(default_factory=dict)  # Those of the row before, while its drafts are in flight.
    planned: list[int] = field(default_factory=list)  # The positions of the snapshots that are still to be taken.
    prompt_snapshot: int = 0  # The position of the one near the end of its prompt.
    loop_start: int = 0  # That of the first turn in its tool loop, if it continues an earlier turn.
    last_published: int = 0  # The position of its latest snapshot in the prefix cache.
    keeps_reply: bool = False  # Its reply gets snapshots.
    reply_snapshots: list[int] = field(default_factory=list)  # The positions of those past its prompt.


@dataclass(slots=True)
class HostLookups:
    """What the host cache has done for a request since it began to wait. All but `num_loads` count tokens."""

    estimate: int | None = None  # What it had when the request was queued, until a load is tried.
    tried_from: int | None = None  # What the prefix cache had when a load was last tried.
    loaded_from: int = 0  # The same for the first load that began.
    num_loads: int = 0


@dataclass(slots=True)
class RequestPages:
    """Only the manager changes this. The scheduler reads `capacity`, `next_commit` and the counts of pages."""

    root_hash: bytes
    hashes: list[bytes] = field(default_factory=list)  # Of its first full pages, as far as they have been needed.
    tables: list[PageTable] = field(default_factory=list)  # One for each group while it runs, and otherwise none.
    capacity: int = 0  # It can grow to this many tokens without another page.
    num_in_pages: int = 0  # At its last lookup, the attention layers had this many of its tokens in the prefix cache.
    num_hit_columns: int = 0  # It found these in the prefix cache.
    num_cached_columns: int = 0  # These are in the prefix cache, or have been offered to it.
    num_draft_columns: int = 0  # These are known to hold a draft model's KV too.
    next_commit: int = 0  # Until a row reaches this length, a commit has nothing to do.
    states: RequestStates = field(default_factory=RequestStates)  # Only recurrent layers use this.
    host: HostLookups = field(default_factory=HostLookups)
    is_loading: bool = False  # Its prefix is on its way from the host cache.

    @property
    def num_held(self) -> int:
        return sum(len(table.pages) - table.first_held for table in self.tables)

    @property
    def num_shared(self) -> int:
        """The number of pages that it holds and did not compute itself."""
        return sum(max(self.num_hit_columns - table.first_held, 0) for table in self.tables)

    @property
    def num_own(self) -> int:
        return self.num_held - self.num_shared


class CachedRequest(Protocol):
    """The part of the scheduler's request that the manager reads."""

    tokens: list[int]
    num_computed: int
    num_drafts_in_flight: int
    slot: int
    pages: RequestPages

    @property
    def max_cached_tokens(self) -> int: ...

    @property
    def num_prompt_tokens(self) -> int: ...
