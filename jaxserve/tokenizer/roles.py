"""Moves the text of messages whose role a chat template does not show into messages that it does show."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxserve_client.requests import Message

SystemLayout = Callable[[Sequence[Message]], list[Message]]  # One way to rearrange a chat's system messages.

_PARAGRAPH_BREAK = "\n\n"


def developer_as_system(messages: Sequence[Message]) -> list[Message]:
    return [replace(message, role="system") if message.role == "developer" else message for message in messages]


def merge_leading_system_messages(messages: Sequence[Message]) -> list[Message]:
    messages = developer_as_system(messages)
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    if not leading:
        return messages
    merged = replace(leading[0], content=_join_contents(leading, _PARAGRAPH_BREAK))
    return [merged, *messages[len(leading) :]]


def fold_late_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Turns system messages in mid-chat into user messages.

    They keep their position, so the prompt of the previous turn is still a prefix of this one, for the prefix cache.
    """
    messages = _fold_into_results(merge_leading_system_messages(messages))
    if messages[0].role != "system":
        return fold_into_user_messages(messages, "system", _PARAGRAPH_BREAK)
    return [messages[0], *fold_into_user_messages(messages[1:], "system", _PARAGRAPH_BREAK)]


def _fold_into_results(messages: Sequence[Message]) -> list[Message]:
    """Adds to a tool's result the system messages after it, unless the user speaks next.

    As a user message, one would make most templates drop the reasoning of the task so far.
    """
    runs = [list(run) for _, run in itertools.groupby(messages, lambda message: message.role in ("system", "user"))]
    folded: list[Message] = []
    for run in runs:
        if folded and folded[-1].role == "tool" and all(message.role == "system" for message in run):
            folded[-1] = replace(folded[-1], content=_join_contents([folded[-1], *run], _PARAGRAPH_BREAK))
        else:
            folded += run
    return folded


def fold_all_system_messages(messages: Sequence[Message]) -> list[Message]:
    return fold_into_user_messages(developer_as_system(messages), "system", _PARAGRAPH_BREAK)


# These go from the least change to the most.
SYSTEM_LAYOUTS: Sequence[SystemLayout] = (
    list,
    merge_leading_system_messages,
    fold_late_system_messages,
    fold_all_system_messages,
)


def fold_into_user_messages(messages: Sequence[Message], role: str, separator: str) -> list[Message]:
    """Turns the messages of `role` into user messages.

    Each is merged with the user messages beside it, because a template may require the roles to alternate.
    """
    folded = []
    for _, group in itertools.groupby(messages, lambda message: message.role in (role, "user")):
        neighbours = list(group)
        if any(message.role == role for message in neighbours):
            user_names = [message.name for message in neighbours if message.role == "user"]
            name = user_names[0] if user_names else ""
            folded.append(Message("user", _join_contents(neighbours, separator), name))
        else:
            folded += neighbours
    return folded


def _join_contents(messages: Sequence[Message], separator: str) -> str:
    return separator.join(message.content for message in messages if message.content)
