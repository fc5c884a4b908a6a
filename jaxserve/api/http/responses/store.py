"""Keeps recent responses in memory, for `previous_response_id` and for GET."""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from jaxserve.api.http.body import JsonObject
from jaxserve.api.http.responses.events import response_id_of
from jaxserve_client.checks import invalid
from jaxserve_client.requests import Message
from jaxserve_client.wire import MAX_MESSAGE_BYTES

MAX_BYTES = 256 * 2**20
_ENTRY_BYTES = 512  # What Python needs for an entry beside its contents.


class StoredResponse(NamedTuple):
    """A response, encoded so that its size is known."""

    body: bytes  # As JSON.
    encoded_conversation: bytes  # Its whole conversation, so it does not depend on the responses before it.

    @property
    def size(self) -> int:
        return len(self.body) + len(self.encoded_conversation) + _ENTRY_BYTES

    def conversation(self) -> list[Message]:
        return msgspec.msgpack.decode(self.encoded_conversation, type=list[Message])


class ResponseStore:
    """The responses of one API key. When it is full, those that were used longest ago are dropped."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._num_bytes = 0

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._responses:
            self._responses.move_to_end(response_id)
        return self._responses.get(response_id)

    def peek(self, response_id: str) -> StoredResponse | None:
        """Works like `get`, but changes nothing, so any thread may call it."""
        return self._responses.get(response_id)

    def add(self, response_id: str, body: bytes, conversation: list[Message]) -> None:
        stored = StoredResponse(body, msgspec.msgpack.encode(conversation))
        if stored.size > self._max_bytes:
            return
        self._responses[response_id] = stored
        self._num_bytes += stored.size
        while self._num_bytes > self._max_bytes:
            self.remove(next(iter(self._responses)))

    def remove(self, response_id: str) -> None:
        self._num_bytes -= self._responses.pop(response_id).size


class ItemFinder:
    """Finds the stored output items that one request refers to. Together they may be no larger than its body."""

    def __init__(self, responses: ResponseStore) -> None:
        self._responses = responses
        self._items_by_response: dict[str, dict[str, JsonObject]] = {}
        self._bytes_left = MAX_MESSAGE_BYTES

    def find(self, item_id: str) -> JsonObject | None:
        response_id = response_id_of(item_id)
        if response_id not in self._items_by_response:
            stored = self._responses.peek(response_id)
            items = msgspec.json.decode(stored.body, type=_Output).output if stored else []
            self._items_by_response[response_id] = {item["id"]: item for item in items}
        item = self._items_by_response[response_id].get(item_id)
        self._bytes_left -= len(msgspec.json.encode(item))
        if self._bytes_left < 0:
            raise invalid("input", f"refers to items of more than {MAX_MESSAGE_BYTES} bytes in all")
        return item


class _Output(msgspec.Struct):
    output: list[JsonObject]
