"""The host cache as rank 0's engine sees it: it decides on the copies, and has the copier of every host make them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from jaxserve.engine.kv_cache.host.commands import CopyCommands, Kind, ReadDone, entry_key
from jaxserve.engine.kv_cache.host.copier import Copier
from jaxserve.engine.kv_cache.host.loads import LoadQueue, Wanted
from jaxserve.engine.kv_cache.host.stores import StoreQueue
from jaxserve.engine.kv_cache.page_pool import PageKey, PagePool
from jaxserve.engine.kv_cache.request_pages import RequestPages
from jaxserve.ipc.messages import HostCacheStats

_WAIT_SECONDS = 0.02
# If no read ends in this many waits, the requests are computed instead. A step then shows whether a device has hung.
MAX_IDLE_WAITS = 2000


class Followers(Protocol):
    """The engines of the other hosts."""

    @property
    def num_hosts(self) -> int: ...

    def relay(self, message: CopyCommands) -> None: ...

    def receive_answers(self) -> list[ReadDone]: ...


class Copiers(NamedTuple):
    local: Copier
    followers: Followers


class HostCache:
    def __init__(self, copiers: Copiers, pools: Mapping[Kind, PagePool]) -> None:
        self.copier, self._followers = copiers
        self.pools = pools
        self.stats = HostCacheStats()
        self.stores = {kind: StoreQueue(kind, pool, self.copier, self.stats) for kind, pool in pools.items()}
        self._loads = LoadQueue(pools, self.copier, self._followers.num_hosts, self.stats)
        self._to_forget: list[bytes] = []
        self._num_launched = 0
        self._num_finished = 0
        self._num_idle_waits = 0

    @property
    def busy(self) -> bool:
        return self.copier.busy or self._loads.busy or any(queue.busy for queue in self.stores.values())

    # The cache manager calls these.

    def has(self, kind: Kind, key: PageKey) -> bool:
        return self.copier.has(entry_key(kind, key))

    def forget(self, kind: Kind, keys: list[PageKey]) -> None:
        self._to_forget += [entry_key(kind, key) for key in keys]

    def is_loading_any(self, wanted: Mapping[Kind, Wanted]) -> bool:
        """Returns whether another request's load brings the first entry of a kind that the prefix cache lacks."""
        for kind, (keys, _) in wanted.items():
            first_missing = next((key for key in keys if key not in self.pools[kind].cached), None)
            if first_missing and self._loads.is_loading(entry_key(kind, first_missing)):
                return True
        return False

    def begin_load(self, owner: RequestPages, wanted: Mapping[Kind, Wanted]) -> None:
        self._loads.begin(owner, wanted, after_step=self._num_launched)

    def cancel_load(self, owner: RequestPages) -> None:
        self._loads.end(owner)

    # The engine's loop calls these.

    def launch_step(self) -> None:
        self._num_launched += 1

    def finish_step(self, *, finite: bool) -> None:
        self._num_finished += 1
        self.copier.finish_step()
        for queue in self.stores.values():
            queue.finish_step(self._num_finished, finite=finite)

    def launch_copies(self) -> None:
        """Takes in the copies that have ended, and launches those that are due. It never waits."""
        answers = self.copier.collect()
        if self._loads.busy:
            answers += self._followers.receive_answers()
        for answer in answers:
            self._loads.record(answer)
            self._num_idle_waits = 0

        commands = CopyCommands(forget=self._to_forget)
        self._to_forget = []
        if self._loads.busy:
            self._loads.add_commands(commands, self._num_finished)
        for queue in self.stores.values():
            if queue.busy:
                queue.add_commands(commands, self._num_launched)
        if commands:
            self._followers.relay(commands)
            self.copier.run(commands)

    def wait(self) -> None:
        """Waits briefly for a copy, while no step is in flight."""
        self.copier.wait(_WAIT_SECONDS)
        self._num_idle_waits += self._loads.busy
        if self._num_idle_waits >= MAX_IDLE_WAITS:
            self._num_idle_waits = 0
            self._loads.end_all()
