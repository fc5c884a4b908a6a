"""Tells a list of prompts from one prompt, and checks each prompt of a list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxserve_client.errors import InternalError, InvalidRequestError, JaxserveError
from jaxserve_client.requests import Chat, CheckedPrompt, checked_prompt

_PROMPT_PARAMS = (None, "prompt", "messages", "tools")  # An error in any other field is not the fault of one prompt.


def is_prompt_list(prompt: str | list[Any]) -> bool:
    """A list of token ids and a list of messages are one prompt each. An empty list is a list of no prompts."""
    if isinstance(prompt, str):
        return False
    if not prompt:
        return True
    return isinstance(prompt[0], Iterable) and not isinstance(prompt[0], Mapping)


def checked_prompts(prompts: Iterable[Any]) -> list[CheckedPrompt]:
    checked = []
    for index, prompt in enumerate(prompts):
        try:
            checked.append(checked_prompt(prompt))
        except InvalidRequestError as error:
            name_prompt(error, index)
            raise
    return checked


def name_prompt(error: JaxserveError, index: int) -> None:
    """Adds a prompt's index to an error, if that prompt is its cause."""
    is_invalid = isinstance(error, InvalidRequestError) and error.param in _PROMPT_PARAMS
    if is_invalid or isinstance(error, InternalError):
        error.prompt_index = index
        error.args = (f"prompt[{index}]: {error}",)


def sending_order(prompts: Sequence[CheckedPrompt]) -> list[int]:
    """Returns the prompts' indexes. The longest of each kind come first, since a server is likeliest to refuse them."""
    lengths = [_length(prompt) for prompt in prompts]
    longest: dict[type, int] = {}
    for index, prompt in enumerate(prompts):
        longest_so_far = longest.setdefault(type(prompt), index)
        if lengths[index] > lengths[longest_so_far]:
            longest[type(prompt)] = index
    first = sorted(longest.values())
    return first + [index for index in range(len(prompts)) if index not in first]


def _length(prompt: CheckedPrompt) -> int:
    if isinstance(prompt, Chat):
        return sum(len(message.content) for message in prompt.messages)
    return len(prompt)
