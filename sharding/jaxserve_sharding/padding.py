"""Pads heads, MLP width and vocabulary, and repeats KV heads, so that any number of devices divides them."""

from dataclasses import dataclass

ALIGNMENT = 8  # Tensor cores want each side of a 16-bit matrix to be a multiple of 16 bytes.


@dataclass(frozen=True)
class Span:
    """A shard takes start:stop of a published axis, then zeros up to `size`."""

    start: int
    stop: int
    size: int

    def scaled(self, factor: int) -> "Span":
        return Span(self.start * factor, self.stop * factor, self.size * factor)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def even_spans(total: int, devices: int, alignment: int = ALIGNMENT) -> list[Span]:
    """Each device's part of an MLP's width or of a vocabulary. All padding lies at the end, so no index moves."""
    size = _ceil_div(total, devices * alignment) * alignment
    return [Span(min(shard * size, total), min((shard + 1) * size, total), size) for shard in range(devices)]


@dataclass(frozen=True)
class HeadSplit:
    """Attention heads on a mesh. A device holds whole KV heads and the query heads that read them.

    With more devices than KV heads, each KV head is repeated and its copies share out its query heads. What is still
    uneven is filled with heads of zeros, which add nothing to the output.
    """

    published_kv_heads: int
    published_group: int
    devices: int
    copies: int

    @classmethod
    def best(cls, heads: int, kv_heads: int, devices: int) -> "HeadSplit":
        """The split with the least KV on a device, then with the fewest query heads, then with the fewest copies."""
        splits = (cls(kv_heads, heads // kv_heads, devices, copies) for copies in range(1, heads // kv_heads + 1))
        return min(splits, key=lambda split: (split.local_kv_heads, split.group))

    @property
    def group(self) -> int:
        return _ceil_div(self.published_group, self.copies)

    @property
    def local_kv_heads(self) -> int:
        return _ceil_div(self.published_kv_heads * self.copies, self.devices)

    @property
    def kv_heads(self) -> int:
        return self.local_kv_heads * self.devices

    def spans(self, device: int) -> list[tuple[Span, Span]]:
        """For each KV head of a device, the published query heads and the published KV head that it stands for."""
        spans = []
        for index in range(device * self.local_kv_heads, (device + 1) * self.local_kv_heads):
            head, copy = divmod(index, self.copies)
            if head < self.published_kv_heads:
                start, stop = (min(n * self.group, self.published_group) for n in (copy, copy + 1))
                first = head * self.published_group
                spans.append((Span(first + start, first + stop, self.group), Span(head, head + 1, 1)))
            else:
                spans.append((Span(0, 0, self.group), Span(0, 0, 1)))
        return spans
