"""Presents a reply as a series of blocks of reasoning, text or one call, as the Responses and Messages APIs both do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from jaxserve_client.replies import Chunk, FinishReason, ToolCall

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """One block of a reply."""

    kind: BlockKind
    index: int
    call: ToolCall | None = None  # The call's first part, which has its id and its name.
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Its text so far. For a call, that is the arguments."""
        return "".join(self.pieces)


class BlockEncoder(ABC):
    """Turns chunks into blocks, of which only the last is open. Each API supplies the events of a block."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None

    @abstractmethod
    def _start_events(self, block: Block) -> bytes: ...

    @abstractmethod
    def _delta_events(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _end_events(self, block: Block) -> bytes: ...

    def chunk_events(self, chunk: Chunk) -> bytes:
        events = []
        calls = chunk.tool_calls or ()
        for call in calls:
            if not call.id:  # The rest of the open call comes before anything else in the chunk.
                events.append(self._add("call", call.arguments))
        if chunk.reasoning:
            events.append(self._add("reasoning", chunk.reasoning))
        if chunk.text:
            events.append(self._add("text", chunk.text))
        for call in calls:
            if call.id:
                events.append(self._start("call", call) + self._add("call", call.arguments))
        if chunk.finish_reason:
            if not self.blocks:  # Clients expect a block even of an empty reply.
                events.append(self._start("text"))
            self.finish_reason = chunk.finish_reason
            self.stop_reason = chunk.stop_reason
            events.append(self._end_events(self.blocks[-1]))
        return b"".join(events)

    def is_cut_off(self, block: Block) -> bool:
        return block is self.blocks[-1] and self.finish_reason in ("length", "abort")

    def _add(self, kind: BlockKind, text: str) -> bytes:
        if not text:
            return b""
        events = b""
        if not self.blocks or self.blocks[-1].kind != kind:
            events = self._start(kind)
        block = self.blocks[-1]
        block.pieces.append(text)
        return events + self._delta_events(block, text)

    def _start(self, kind: BlockKind, call: ToolCall | None = None) -> bytes:
        events = self._end_events(self.blocks[-1]) if self.blocks else b""
        self.blocks.append(Block(kind, len(self.blocks), call))
        return events + self._start_events(self.blocks[-1])
