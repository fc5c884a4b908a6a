"""Reads the `system` and `messages` of a Messages request as chat messages."""

import re
from collections.abc import Mapping
from typing import Any

from jaxserve.api.http.turns import Turns, as_object, content_of, objects_in, text_field, unreadable_part
from jaxserve_client import checks
from jaxserve_client.requests import Message

# Anthropic's agent starts its system prompt with this line, which changes with each request and would defeat the
# prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n*")

_check_role = checks.one_of("user", "assistant", "system")


def read_conversation(system: Any, messages: Any) -> list[Message]:
    turns = Turns()
    for name, block in _blocks("system", system):
        if text := _BILLING_LINE.sub("", _text_of(name, block)):
            turns.add_text("system", text)

    items = objects_in("messages", messages)
    if not items:
        raise checks.invalid("messages", "is empty")
    for message_name, message in items:
        role = _check_role(f"{message_name}.role", message.get("role"))
        if role == "system" and turns.last_role not in (None, "system"):
            # It joins the user's turn, which a tool's result is too. Templates refuse it there, or move it to the
            # front, or drop the reasoning before a new user message, and each of those would lose the cached prefix.
            role = "tool" if turns.last_role == "tool" else "user"
        blocks = _blocks(f"{message_name}.content", content_of(message_name, message))
        # Templates expect results directly after their calls.
        for name, block in sorted(blocks, key=lambda entry: entry[1].get("type") != "tool_result"):
            _add_block(turns, role, name, block)
        if not blocks:
            turns.add_text(role, "")
    return turns.messages()


def _add_block(turns: Turns, role: str, name: str, block: Mapping[str, Any]) -> None:
    block_type = block.get("type")
    if block_type in ("tool_use", "thinking", "redacted_thinking") and role != "assistant":
        raise checks.invalid(name, f"has the type {block_type}, which only the role assistant may have")
    if block_type == "tool_use":
        arguments = as_object(f"{name}.input", block.get("input") or {})
        turns.add_call(name, text_field(name, block, "id"), block.get("name"), arguments)
    elif block_type == "tool_result":
        parts = _blocks(f"{name}.content", block.get("content"))
        text = "\n".join(_text_of(part_name, part, in_result=True) for part_name, part in parts)
        turns.add_result(text_field(name, block, "tool_use_id"), f"Error: {text}" if block.get("is_error") else text)
    elif block_type == "thinking":
        turns.add_reasoning(text_field(name, block, "thinking"))
    elif block_type != "redacted_thinking":  # Only Anthropic can read that.
        turns.add_text(role, _text_of(name, block))


def _blocks(name: str, content: Any) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(content, str):
        return [(name, {"type": "text", "text": content})]
    return objects_in(name, () if content is None else content)


def _text_of(name: str, block: Mapping[str, Any], *, in_result: bool = False) -> str:
    if block.get("type") == "text":
        return text_field(name, block, "text")
    if block.get("type") == "tool_reference":  # A search for tools returns these.
        return text_field(name, block, "tool_name")

    source = as_object(f"{name}.source", block.get("source") or {}) if block.get("type") == "document" else {}
    if block.get("type") == "search_result":
        texts = [text_field(name, block, "title"), text_field(name, block, "source")]
        parts = _blocks(f"{name}.content", block.get("content"))
    elif source.get("type") in ("text", "content"):
        texts = [text_field(name, block, "title"), text_field(name, block, "context")]
        parts = _blocks(f"{name}.source", source.get("data") or source.get("content"))
    else:
        return unreadable_part(name, block, in_result=in_result)
    texts += [_text_of(part_name, part, in_result=in_result) for part_name, part in parts]
    return "\n".join(filter(None, texts))
