"""Writes a reply as Anthropic's message, and as the events of its stream."""

import uuid
from collections.abc import Iterable

from jaxserve.api.http.anthropic.errors import anthropic_error_body
from jaxserve.api.http.blocks import Block, BlockEncoder
from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.errors import ErrorInfo
from jaxserve.api.http.sse import named_event
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve_client.replies import Chunk
from jaxserve_client.tools import parsed_arguments

_SIGNATURE = "unsigned"  # Clients drop a thinking block that has no signature. Any is accepted when one comes back.
# For each kind of block: the type of its deltas, and the field with their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageEncoder(BlockEncoder):
    """Encodes one message."""

    def __init__(self, stream: RequestStream, model: str) -> None:
        super().__init__()
        self._stream = stream
        self._header = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._has_started = False

    def message(self) -> JsonObject:
        """Returns the whole message, once it has had its last chunk."""
        content = [self._block_json(block) for block in self.blocks]
        return self._header | {"content": content, **self._stop_fields(), "usage": self._usage()}

    # `stream_events` calls these.

    def opening_events(self) -> Iterable[bytes]:
        """`message_start` says how much of the prompt was cached, so it waits for the first token or keep-alive."""
        return []

    def chunk_events(self, chunk: Chunk) -> bytes:
        return self._start_once() + super().chunk_events(chunk)

    def keep_alive_events(self) -> bytes:
        return self._start_once() + named_event({"type": "ping"})

    def closing_events(self) -> bytes:
        delta = named_event({"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()})
        return delta + named_event({"type": "message_stop"})

    def error_events(self, error: ErrorInfo) -> bytes:
        return named_event(anthropic_error_body(error))

    # The events of one block.

    def _start_events(self, block: Block) -> bytes:
        content_block = self._block_json(block)
        if block.kind == "reasoning":
            content_block["signature"] = ""
        return named_event({"type": "content_block_start", "index": block.index, "content_block": content_block})

    def _delta_events(self, block: Block, text: str) -> bytes:
        delta_type, text_field = _DELTAS[block.kind]
        return _delta_event(block, {"type": delta_type, text_field: text})

    def _end_events(self, block: Block) -> bytes:
        events = b""
        if block.kind == "reasoning":
            events = _delta_event(block, {"type": "signature_delta", "signature": _SIGNATURE})
        return events + named_event({"type": "content_block_stop", "index": block.index})

    def _block_json(self, block: Block) -> JsonObject:
        if block.call:
            arguments = parsed_arguments(block.text or "{}")
            if arguments is None:  # `input` must be an object, and with an empty one the tool might run.
                arguments = {"INVALID_JSON": block.text}
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        return {"type": "text", "text": block.text}

    def _start_once(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        usage = self._usage() | {"output_tokens": 0}
        message: JsonObject = self._header | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return named_event({"type": "message_start", "message": message})

    def _stop_fields(self) -> JsonObject:
        if self.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if self.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> JsonObject:
        usage = self._stream.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _delta_event(block: Block, delta: JsonObject) -> bytes:
    return named_event({"type": "content_block_delta", "index": block.index, "delta": delta})
