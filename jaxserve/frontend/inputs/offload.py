"""Chooses where a request's prompts are tokenized: on the event loop, on a thread, or on the heavy thread."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxserve.threads import off_loop_if_long, on_heavy_thread
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.requests import Chat, CheckedPrompt

T = TypeVar("T")

# Costs are in characters to tokenize.
_HEAVY_COST = 2**20
_RENDER_COST = 1000  # For the chat template to render one message or one tool call.
_TEXT_OVERHEAD = 20
_TOOL_CALL_OVERHEAD = 100


async def run_tokenization(tokenize: Callable[[], T], prompts: Sequence[CheckedPrompt], options: PromptOptions) -> T:
    """Calls `tokenize`, which renders and tokenizes these prompts, in the place that suits their size."""
    num_characters = sum(map(_count_characters, prompts))
    num_characters += len(str((options.chat_template_kwargs, options.tools)))
    render_cost = _RENDER_COST * sum(map(_count_messages_and_calls, prompts))
    if num_characters + render_cost > _HEAVY_COST:
        return await on_heavy_thread(tokenize)
    return await off_loop_if_long(num_characters, tokenize)


def _count_messages_and_calls(prompt: CheckedPrompt) -> int:
    if not isinstance(prompt, Chat):
        return 0
    return sum(1 + len(message.tool_calls) for message in prompt.messages)


def _count_characters(prompt: CheckedPrompt) -> int:
    if isinstance(prompt, str):
        return _TEXT_OVERHEAD + len(prompt)
    if not isinstance(prompt, Chat):  # It is a list of token ids.
        return 0
    total = 0
    for message in prompt.messages:
        for value in vars(message).values():
            if isinstance(value, str):
                total += _TEXT_OVERHEAD + len(value)
        for call in message.tool_calls:
            total += _TOOL_CALL_OVERHEAD + len(call.arguments)
    return total
