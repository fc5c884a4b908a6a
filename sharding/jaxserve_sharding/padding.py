"""Pads heads, the MLP's intermediate size and the vocabulary, so that any number of devices divides them."""

import functools
from dataclasses import dataclass

ALIGNMENT = 8  # Tensor cores want each side of a 16-bit matrix to be a multiple of 16 bytes.


@dataclass(frozen=True)
class Span:
    """A shard takes start:stop of an axis in the checkpoint, and then zeros up to `size`."""

    start: int
    stop: int
    size: int

    def scaled(self, factor: int) -> "Span":
        return Span(self.start * factor, self.stop * factor, self.size * factor)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def even_spans(total: int, num_devices: int, alignment: int = ALIGNMENT) -> list[Span]:
    """Returns each device's part of an axis. All padding lies at the end, so no index moves."""
    size = ceil_div(total, num_devices * alignment) * alignment
    spans = []
    for device in range(num_devices):
        start = min(device * size, total)
        stop = min(start + size, total)
        spans.append(Span(start, stop, size))
    return spans


@dataclass(frozen=True)
class HeadSplit:
    """Attention heads on a mesh. A device holds whole KV heads and the query heads that read them.

    With more devices than KV heads, each KV head is replicated, and its copies share out its query heads. What is still
    uneven is filled with heads of zeros, which add nothing to the output.
    """

    model_kv_heads: int
    model_group: int  # The model's number of query heads for each KV head.
    num_devices: int
    copies: int  # Of each KV head.

    @staticmethod
    @functools.cache  # Every layer asks.
    def best(num_heads: int, num_kv_heads: int, num_devices: int) -> "HeadSplit":
        """Returns the split with the least KV on a device, then the fewest query heads, then the fewest copies."""
        group = num_heads // num_kv_heads
        splits = [HeadSplit(num_kv_heads, group, num_devices, copies) for copies in range(1, group + 1)]
        return min(splits, key=lambda split: (split.local_kv_heads, split.group))

    @property
    def group(self) -> int:
        return ceil_div(self.model_group, self.copies)

    @property
    def local_kv_heads(self) -> int:
        return ceil_div(self.model_kv_heads * self.copies, self.num_devices)

    def spans(self, device: int) -> list[tuple[Span, Span]]:
        """Returns, for each KV head on a device, the model's query heads and the model's KV head that it stands for."""
        spans = []
        for index in range(device * self.local_kv_heads, (device + 1) * self.local_kv_heads):
            kv_head, copy = divmod(index, self.copies)
            if kv_head >= self.model_kv_heads:
                spans.append((Span(0, 0, self.group), Span(0, 0, 1)))
                continue
            first_query_head = kv_head * self.model_group
            start = first_query_head + min(copy * self.group, self.model_group)
            stop = first_query_head + min((copy + 1) * self.group, self.model_group)
            spans.append((Span(start, stop, self.group), Span(kv_head, kv_head + 1, 1)))
        return spans
