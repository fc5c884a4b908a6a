"""Says how a checkpoint's names for its tensors differ from the names in a model's spec."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

# A module's name has this in the place of an expert's number, to stand for that module of all of a layer's experts.
ALL_EXPERTS = "*"

_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class Alias(NamedTuple):
    """Some checkpoints have `other` in a name where the spec has `own`."""

    other: str
    own: str
    is_prefix: bool = False

    def to_own(self, name: str) -> str:
        return self._replace_once(name, self.other, self.own)

    def to_other(self, name: str) -> str:
        return self._replace_once(name, self.own, self.other)

    def _replace_once(self, name: str, old: str, new: str) -> str:
        if self.is_prefix and not name.startswith(old):
            return name
        return name.replace(old, new, 1)


class StoredTensor(msgspec.Struct, frozen=True, array_like=True):
    """Where a checkpoint has a tensor that it does not have under the spec's name."""

    name: str
    is_stacked: bool = False  # It has a first axis for the experts.
    is_transposed: bool = False  # An expert's matrix is stored as [in, out].
    rows: tuple[int, int, int] | None = None  # The start, stop and step of an expert's rows, if they are not all.


def for_expert(name: str, expert: int) -> str:
    return name.replace(ALL_EXPERTS, str(expert))


def for_all_experts(name: str) -> str:
    """Undoes `for_expert`, and leaves any other name as it is."""
    return _EXPERT_NUMBER.sub(ALL_EXPERTS, name)


def expert_number(name: str) -> int | None:
    match = _EXPERT_NUMBER.search(name)
    return int(match[0]) if match else None


def stored_name(stored_tensors: Mapping[str, StoredTensor], name: str) -> str:
    """Takes the spec's name for a tensor, and returns the checkpoint's name for the tensor that holds it."""
    stored = stored_tensors.get(for_all_experts(name))
    return for_expert(stored.name, expert_number(name) or 0) if stored else name
