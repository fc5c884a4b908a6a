"""Tracks which LoRA adapter is loaded in each of the devices' slots."""

from collections import Counter, OrderedDict


class LoraSlots:
    """Slots count from 1. An adapter that no running request uses stays loaded until its slot is needed."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[str, int] = OrderedDict()  # By the adapter's key. The least recently used is first.
        self._users: Counter[str] = Counter()

    @property
    def num_free(self) -> int:
        """The number of slots that no running request uses."""
        return self._num_slots - len(self._users)

    def in_use(self, key: str) -> bool:
        return key in self._users

    def take(self, key: str, loads: list[tuple[int, str]]) -> int:
        """Returns the adapter's slot, or 0 for no adapter. If it must first be loaded, that is added to `loads`."""
        if not key:
            return 0
        if key not in self._slots:
            self._slots[key] = self._empty_slot()
            loads.append((self._slots[key], key))
        self._users[key] += 1
        return self._slots[key]

    def release(self, key: str) -> None:
        if not key:
            return
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
        self._slots.move_to_end(key)

    def _empty_slot(self) -> int:
        if len(self._slots) < self._num_slots:
            return len(self._slots) + 1
        idle_key = next(key for key in self._slots if key not in self._users)
        return self._slots.pop(idle_key)
