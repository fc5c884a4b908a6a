"""Keeps the books of the adapters' slots on the devices."""

from collections import Counter, OrderedDict


class LoraSlots:
    """Slots count from 1. An adapter that no running request uses stays until its slot is needed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: OrderedDict[str, int] = OrderedDict()  # The least recently used comes first.
        self._users: Counter[str] = Counter()

    @property
    def free(self) -> int:
        """How many slots no running request uses."""
        return self._count - len(self._users)

    def in_use(self, key: str) -> bool:
        return key in self._users

    def take(self, key: str, installs: list[tuple[int, str]]) -> int:
        """The adapter's slot, or 0 for none. If it must first be put there, that is added to `installs`."""
        if not key:
            return 0
        if key not in self._slots:
            idle = (each for each in self._slots if each not in self._users)
            self._slots[key] = len(self._slots) + 1 if len(self._slots) < self._count else self._slots.pop(next(idle))
            installs.append((self._slots[key], key))
        self._users[key] += 1
        return self._slots[key]

    def release(self, key: str) -> None:
        if key:
            self._users -= Counter([key])
            self._slots.move_to_end(key)
