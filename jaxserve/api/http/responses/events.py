"""Writes a reply as a Responses object, and as the events of its stream."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterable

import msgspec

from jaxserve.api.http.blocks import Block, BlockEncoder
from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.errors import ErrorInfo
from jaxserve.api.http.responses.custom_input import CustomInput
from jaxserve.api.http.responses.tools import ResponseTools
from jaxserve.api.http.sse import named_event
from jaxserve_client.replies import Chunk, Usage

# The response repeats these fields of the request, with these defaults.
_ECHOED_FIELDS: JsonObject = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
# For each type of item: the name of its events of text, and the field of the last of those.
_TEXT_EVENTS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def response_id_of(item_id: str) -> str:
    """Returns the id of the response that has an item. The id of an item is `PREFIX_RESPONSE_INDEX`."""
    _, _, rest = item_id.partition("_")
    return "resp_" + rest.partition("_")[0]


class ResponseEncoder(BlockEncoder):
    """Encodes one response. `on_done` gets the whole of it before the client does."""

    def __init__(
        self, body: JsonObject, model: str, tools: ResponseTools, on_done: Callable[[JsonObject], None]
    ) -> None:
        super().__init__()
        self._key = uuid.uuid4().hex
        self._header = {"id": f"resp_{self._key}", "object": "response", "created_at": int(time.time()), "model": model}
        for name, default in _ECHOED_FIELDS.items():  # They may be large, and each keep-alive has them.
            self._header[name] = msgspec.Raw(msgspec.json.encode(body.get(name, default)))
        self._tools = tools
        self._on_done = on_done
        self._sequence_numbers = itertools.count()
        self._output: list[JsonObject] = []  # The items that are done.
        self._usage: Usage | None = None
        # These describe the open block.
        self._item: JsonObject = {}
        self._location: JsonObject = {}  # The fields that its events of text have in common.
        self._custom_input: CustomInput | None = None

    def finish(self) -> JsonObject:
        """Returns the response, once it has had its last chunk."""
        if self.is_cut_off(self.blocks[-1]):
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        self._on_done(response)
        return response

    # `stream_events` calls these.

    def opening_events(self) -> Iterable[bytes]:
        return [self._event("created", {"response": self._response("in_progress")}), self.keep_alive_events()]

    def chunk_events(self, chunk: Chunk) -> bytes:
        self._usage = chunk.usage
        return super().chunk_events(chunk)

    def keep_alive_events(self) -> bytes:
        """Codex ignores comments, and only an event resets its idle timer."""
        return self._event("in_progress", {"response": self._response("in_progress")})

    def closing_events(self) -> bytes:
        response = self.finish()
        return self._event(response["status"], {"response": response})

    def error_events(self, error: ErrorInfo) -> bytes:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        if error.context_exceeded:
            code = "context_length_exceeded"
        response = self._response("failed") | {"error": {"code": code, "message": error.message}}
        return self._event("failed", {"response": response})

    # The events of one item.

    def _start_events(self, block: Block) -> bytes:
        item = self._new_item(block)
        self._item = item
        self._custom_input = CustomInput() if item["type"] == "custom_tool_call" else None
        self._location = {"item_id": item["id"], "output_index": block.index}
        events = self._event("output_item.added", {"output_index": block.index, "item": item})
        if block.call:
            return events
        self._location["content_index"] = 0
        events += self._event("content_part.added", self._location | {"part": _part(block, "")})
        if block.kind == "text":
            self._location["logprobs"] = []
        return events

    def _delta_events(self, block: Block, text: str) -> bytes:
        return self._delta_event(self._custom_input.push(text) if self._custom_input else text)

    def _end_events(self, block: Block) -> bytes:
        events = b""
        text = block.text
        if self._custom_input:
            events = self._delta_event(self._custom_input.push("", last=True))
            text = self._custom_input.text
        event_name, text_field = _TEXT_EVENTS[self._item["type"]]
        done = self._location | {text_field: text}
        if self._item["type"] == "function_call":
            done["name"] = self._item["name"]
        events += self._event(f"{event_name}.done", done)

        item = self._item | {"status": "incomplete" if self.is_cut_off(block) else "completed"}
        if block.call:
            item[text_field] = text
        else:
            item["content"] = [_part(block, text)]
            self._location.pop("logprobs", None)
            events += self._event("content_part.done", self._location | {"part": item["content"][0]})
        self._output.append(item)
        return events + self._event("output_item.done", {"output_index": block.index, "item": item})

    def _delta_event(self, text: str) -> bytes:
        if not text:
            return b""
        event_name, _ = _TEXT_EVENTS[self._item["type"]]
        return self._event(f"{event_name}.delta", self._location | {"delta": text})

    def _new_item(self, block: Block) -> JsonObject:
        item: JsonObject
        if block.call:
            tool = self._tools.find(block.call.name)
            item = (
                {"type": "custom_tool_call", "input": ""}
                if tool.is_custom
                else {"type": "function_call", "arguments": ""}
            )
            item |= {"call_id": block.call.id, "name": tool.name}
            if tool.namespace:
                item["namespace"] = tool.namespace
        elif block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        else:
            item = {"type": "message", "role": "assistant", "content": []}
        item_id = f"{_ID_PREFIXES[item['type']]}_{self._key}_{block.index}"
        return {"id": item_id, "status": "in_progress", **item}

    def _response(self, status: str) -> JsonObject:
        output = [] if status == "in_progress" else self._output
        usage = _usage_json(self._usage) if self._usage else None
        return self._header | {
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": output,
            "usage": usage,
        }

    def _event(self, name: str, fields: JsonObject) -> bytes:
        return named_event({"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields})


def _part(block: Block, text: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage_json(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
