"""Tells the model, in its prompt, of the JSON schema that its answer has to follow."""

from dataclasses import replace

from jaxserve.tokenizer.escaping import Escaper
from jaxserve_client.requests import Chat, CheckedRequest


def with_schema_in_prompt(request: CheckedRequest, escaper: Escaper) -> CheckedRequest:
    """Adds the schema to the first message, where it stays in the cached prefix, if the request needs that.

    One with tools does. A model that is not told wants to answer in prose, and when the grammar allows only JSON or a
    call, it calls again, without end.
    """
    constraint = request.constraint
    if not constraint or constraint.kind != "json":
        return request
    chat = request.prompts[0]
    if not isinstance(chat, Chat) or not (request.options.tools or request.shows_schema):
        return request
    first = chat.messages[0]
    instruction = f"Write your final answer as JSON that follows this schema:\n{escaper.escape(constraint.text)}"
    first = replace(first, content=f"{first.content}\n\n{instruction}")
    return replace(request, prompts=[Chat([first, *chat.messages[1:]])])
