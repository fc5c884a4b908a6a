"""Reads the items of a Responses conversation as chat messages."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxserve.api.http.responses.tools import function_name
from jaxserve.api.http.turns import Turns, content_of, objects_in, text_field, unreadable_part
from jaxserve_client import checks
from jaxserve_client.requests import Message

FindItem = Callable[[str], Mapping[str, Any] | None]  # It returns the stored output item that has an id.

_check_role = checks.one_of("system", "developer", "user", "assistant")
_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def read_items(items: Any, find_item: FindItem) -> list[Message]:
    """Adjacent reasoning, text and calls of the assistant become one message."""
    if isinstance(items, str):
        return [Message("user", checks.text("input", items))]
    turns = Turns()
    for name, item in objects_in("input", items):
        is_reference = item.get("type") in ("item_reference", None) and "id" in item and "role" not in item
        is_empty_reasoning = item.get("type") == "reasoning" and not (item.get("content") or item.get("summary"))
        stored = find_item(text_field(name, item, "id")) if is_reference or is_empty_reasoning else None
        if is_reference and stored is None:
            raise checks.invalid(name, "refers to an item that is not stored; send the item itself")
        _add_item(turns, name, stored or item)
    return turns.messages()


def _add_item(turns: Turns, name: str, item: Mapping[str, Any]) -> None:
    item_type = item.get("type") or "message"
    call_id = text_field(name, item, "call_id")
    if item_type == "message":
        role = _check_role(f"{name}.role", item.get("role"))
        turns.add_text(role, _text_of(f"{name}.content", content_of(name, item)))
    elif item_type == "reasoning":
        text = _text_of(f"{name}.content", item.get("content"))
        turns.add_reasoning(text or _text_of(f"{name}.summary", item.get("summary")))
    elif item_type == "function_call":
        turns.add_call(name, call_id, function_name(name, item), item.get("arguments"))
    elif item_type == "custom_tool_call":
        turns.add_call(name, call_id, function_name(name, item), {"input": text_field(name, item, "input")})
    elif item_type in ("function_call_output", "custom_tool_call_output"):
        turns.add_result(call_id, _text_of(f"{name}.output", item.get("output"), in_result=True))
    else:
        expected = "message, reasoning, or the call or output of a function or a custom tool"
        raise checks.wrong_value(f"{name}.type", expected, item_type)


def _text_of(name: str, content: Any, *, in_result: bool = False) -> str:
    if content is None or isinstance(content, str):
        return checks.text(name, content or "")
    texts = []
    for part_name, part in objects_in(name, content):
        if part.get("type") in _TEXT_TYPES:
            texts.append(text_field(part_name, part, "text"))
        elif part.get("type") == "refusal":
            texts.append(text_field(part_name, part, "refusal"))
        else:
            texts.append(unreadable_part(part_name, part, in_result=in_result))
    return "\n".join(texts)
