"""Moves the text of messages whose role a chat template does not show into turns that it does."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxserve_client.requests import Message

_PARAGRAPH = "\n\n"


def developer_as_system(turns: Sequence[Message]) -> list[Message]:
    return [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]


def merge_leading_system_turns(turns: Sequence[Message]) -> list[Message]:
    turns = developer_as_system(turns)
    leading = list(itertools.takewhile(lambda turn: turn.role == "system", turns))
    if not leading:
        return turns
    return [_merged(leading, _PARAGRAPH), *turns[len(leading) :]]


def fold_late_system_turns(turns: Sequence[Message]) -> list[Message]:
    """They stay in their place, so the prompt of the turn before is still a prefix of this one."""
    turns = merge_leading_system_turns(turns)
    if turns[0].role != "system":
        return fold_into_user_turns(turns, "system", _PARAGRAPH)
    return [turns[0], *fold_into_user_turns(turns[1:], "system", _PARAGRAPH)]


def fold_all_system_turns(turns: Sequence[Message]) -> list[Message]:
    return fold_into_user_turns(developer_as_system(turns), "system", _PARAGRAPH)


# From the least change to the most.
SYSTEM_LAYOUTS: Sequence[Callable[[Sequence[Message]], list[Message]]] = (
    list,
    merge_leading_system_turns,
    fold_late_system_turns,
    fold_all_system_turns,
)


def fold_into_user_turns(turns: Sequence[Message], role: str, separator: str) -> list[Message]:
    """Each turn of this role becomes one user turn with the user turns beside it, since roles may have to alternate."""
    folded = []
    for _, group in itertools.groupby(turns, lambda turn: turn.role in (role, "user")):
        neighbours = list(group)
        if any(turn.role == role for turn in neighbours):
            name = next((turn.name for turn in neighbours if turn.role == "user"), "")
            folded.append(Message("user", _merged(neighbours, separator).content, name))
        else:
            folded += neighbours
    return folded


def _merged(turns: Sequence[Message], separator: str) -> Message:
    return replace(turns[0], content=separator.join(turn.content for turn in turns if turn.content))
