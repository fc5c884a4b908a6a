"""Lays out the KV cache of all layers in one pool of pages. Sizing, the programs and the cache manager all read it.

The layers of a group have the same KV shape and window. A request has a page table for each group, so a group with a
sliding window can release pages while the others keep theirs. All groups take their pages from the same pool.

On the device, the pool is a list of arrays, and a page is the same index into each of them. Array k serves the k-th
layer of every group. With three sliding layers for each full one, and eight layers, there are two arrays:

                 group 0 (full)    group 1 (sliding)    group 2 (sliding)    group 3 (sliding)
    array 0      layer 3           layer 0              layer 1              layer 2
    array 1      layer 7           layer 4              layer 5              layer 6

Where layers differ in their bytes for a token, several small ones share an array, each with its part of every page. So
any free page can serve any group.

Recurrent layers have no pages. Each has arrays of its own, and a state is the same index into those of all layers.

A drafter has arrays of its own too. It reads the page table of a group that keeps all of its pages, so each of those
pages also holds the drafter's KV for the same tokens, and is allocated, shared and evicted as one.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from jaxserve.models.attention import PagedKv
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.spec import ModelSpec
from jaxserve.models.weight_format import ITEM_SIZES
from jaxserve_kernels.delta_net.shapes import DeltaNetShape
from jaxserve_sharding.padding import ceil_div
from jaxserve_sharding.stages import Stage

Cache = TypeVar("Cache")

# Each group costs the host a page table for every request, and the device an attention plan in every step. So there
# are at most this many, and fewer groups are preferred unless they cost this factor more in memory.
MAX_GROUPS = 16
MAX_COST_OF_FEWER_GROUPS = 1.1


class CachePlace(NamedTuple):
    """Where one layer keeps its keys and values."""

    group: int
    array: int  # Among the arrays of its pipeline stage.
    part: int = 0
    num_parts: int = 1  # This many layers of its group share each page of the array.


@dataclass(frozen=True)
class CacheLayout:
    page_size: int  # In tokens.
    windows: tuple[int | None, ...] = (None,)  # For each group. A group with None keeps all of its pages.
    places: Mapping[str, CachePlace] = field(default_factory=dict)  # By the prefix of each block that has a cache.
    num_arrays: Mapping[Stage, int] = field(default_factory=dict)
    array_width: int = 1  # The numbers in one token's keys, in one array of one device.
    head_dim: int = 1  # The last axis of the arrays.
    padding_ratio: tuple[int, int] = (1, 1)  # The width of all arrays together, and that of all layers together.
    states: Mapping[Stage, Mapping[str, DeltaNetShape]] = field(default_factory=dict)  # By the prefix of each block.
    draft: "CacheLayout | None" = None  # That of the drafter, which is one stage on the devices of the last.

    @property
    def num_groups(self) -> int:
        return len(self.windows)

    def page_bytes(self, stage: Stage, dtype: str) -> int:
        """Returns the size of one page on each device of a stage."""
        return self.num_arrays[stage] * 2 * self.page_size * self.array_width * ITEM_SIZES[dtype]

    def state_bytes(self, stage: Stage) -> int:
        """Returns the size of one recurrent state on each device of a stage."""
        return sum(shape.state_bytes for shape in self.states[stage].values())

    def array_shape(self, num_pages: int, tp: int) -> tuple[int, int, int]:
        """Returns the shape of an array across a stage's devices. It has one more page, which no request owns.

        Heads, keys and values are folded into the middle axis, and unfolded for the kernels. With one KV head on a
        device, XLA would give the axis of length 1 a layout of its own, and copy the array to get back.
        """
        return num_pages + 1, tp * 2 * self.page_size * self.array_width // self.head_dim, self.head_dim

    def num_tokens(self, num_pages: int) -> int:
        """Returns the bytes of this many pages over the bytes of one token in all layers."""
        arrays_width, layers_width = self.padding_ratio
        return num_pages * self.page_size * arrays_width // layers_width

    def window_pages(self, window: int, chunk: int) -> int:
        """Returns the most pages that a chunk of tokens and the window before it can touch."""
        return ceil_div(window - 1 + chunk, self.page_size) + 1

    def pages_for_request(self, length: int, chunk: int) -> int:
        """Returns the most pages that a request holds at once, if no step computes more than `chunk` of its tokens."""
        all_pages = ceil_div(length, self.page_size)
        total = 0
        for window in self.windows:
            total += all_pages if window is None else min(all_pages, self.window_pages(window, chunk))
        return total

    def longest_request(self, num_pages: int, max_length: int, chunk: int) -> int:
        """Returns the length of the longest request that fits in this many pages, up to `max_length`."""
        fits = 0
        too_long = max_length + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            if self.pages_for_request(middle, chunk) <= num_pages:
                fits = middle
            else:
                too_long = middle
        return fits

    def concurrency(self, num_pages: int, length: int, chunk: int) -> float:
        """Returns how many requests of this length fit in the pool, while one computes a chunk and the rest decode."""

        def tokens_held(step_tokens: int) -> int:
            total = 0
            for window in self.windows:
                most = length if window is None else self.window_pages(window, step_tokens) * self.page_size
                total += min(length, most)
            return total

        decoding = tokens_held(1)
        extra_for_chunk = tokens_held(chunk) - decoding
        return (num_pages * self.page_size - extra_for_chunk) / decoding


def candidate_layouts(
    spec: ModelSpec, stages: Sequence[Stage], page_size: int, draft: ModelConfig | None = None
) -> list[CacheLayout]:
    """Returns the layout that keeps every page, and if the model has sliding windows, the one that releases pages.

    The second nearly always holds more. It loses if no request outgrows a window, or if groups need much padding.
    """
    caches = {stage: _caches_of(spec, stage, PagedKv) for stage in stages}
    states = {stage: _caches_of(spec, stage, DeltaNetShape) for stage in stages}
    without_windows = {}
    for stage, stage_caches in caches.items():
        without_windows[stage] = {prefix: cache._replace(window=None) for prefix, cache in stage_caches.items()}
    layouts = [_make_layout(without_windows, page_size)]
    if caches != without_windows:
        layouts.append(_make_layout(caches, page_size))
    layouts = [replace(layout, states=states) for layout in layouts]
    if draft is None:
        return layouts
    draft_stage = draft.single_stage(len(stages[-1].devices))
    suitable = [layout for layout in layouts if None in layout.windows]
    return [replace(layout, draft=_draft_layout(draft.spec, draft_stage, layout)) for layout in suitable]


def _draft_layout(spec: ModelSpec, stage: Stage, target: CacheLayout) -> CacheLayout:
    """Puts all of a drafter's layers into one of the target's groups, whatever their shapes and windows."""
    caches = _caches_of(spec, stage, PagedKv)
    group = target.windows.index(None)
    array_width = math.lcm(*map(_width, caches.values()))
    places = {}
    num_arrays = 0
    for width in dict.fromkeys(map(_width, caches.values())):
        prefixes = [prefix for prefix, cache in caches.items() if _width(cache) == width]
        num_parts = array_width // width
        for index, prefix in enumerate(prefixes):
            array, part = divmod(index, num_parts)
            places[prefix] = CachePlace(group, num_arrays + array, part, num_parts)
        num_arrays += ceil_div(len(prefixes), num_parts)
    head_dim = max(cache.head_dim for cache in caches.values())
    states = {stage: _caches_of(spec, stage, DeltaNetShape)}
    return CacheLayout(
        target.page_size, target.windows, places, {stage: num_arrays}, array_width, head_dim, states=states
    )


def _caches_of(spec: ModelSpec, stage: Stage, kind: type[Cache]) -> dict[str, Cache]:
    caches = {}
    for prefix, block in spec.blocks(stage.layers):
        cache = block.body.cache(len(stage.devices))
        if isinstance(cache, kind):
            caches[prefix] = cache
    return caches


def _width(cache: PagedKv) -> int:
    return cache.kv_heads * cache.head_dim


def _make_layout(caches: Mapping[Stage, Mapping[str, PagedKv]], page_size: int) -> CacheLayout:
    layer_counts = [Counter(stage_caches.values()) for stage_caches in caches.values()]
    total_counts: Counter[PagedKv] = sum(layer_counts, Counter())
    array_width = math.lcm(*map(_width, total_counts))
    num_parts = {kind: array_width // _width(kind) for kind in total_counts}
    num_groups = _count_groups(layer_counts, num_parts)

    windows: list[int | None] = []
    first_group = {}
    for kind, count in num_groups.items():
        first_group[kind] = len(windows)
        windows += [kind.window] * count

    # Within each stage, the layers of a kind are dealt round-robin to its groups, so that each has its share.
    places = {}
    num_arrays = {}
    for (stage, stage_caches), counts in zip(caches.items(), layer_counts, strict=True):
        num_dealt: Counter[PagedKv] = Counter()
        for prefix, kind in stage_caches.items():
            index_in_group, group = divmod(num_dealt[kind], num_groups[kind])
            array, part = divmod(index_in_group, num_parts[kind])
            places[prefix] = CachePlace(first_group[kind] + group, array, part, num_parts[kind])
            num_dealt[kind] += 1
        num_arrays[stage] = _count_arrays(counts, num_groups, num_parts)

    arrays_width = sum(num_arrays.values()) * array_width
    layers_width = sum(_width(kind) * count for kind, count in total_counts.items())
    head_dim = max(kind.head_dim for kind in total_counts)
    return CacheLayout(
        page_size, tuple(windows), places, num_arrays, array_width, head_dim, (arrays_width, layers_width)
    )


def _count_groups(layer_counts: Sequence[Counter[PagedKv]], num_parts: Mapping[PagedKv, int]) -> dict[PagedKv, int]:
    """Returns how many groups each kind of layer is cut into, so that groups are as nearly equal as they can be."""
    total_counts: Counter[PagedKv] = sum(layer_counts, Counter())
    candidates: list[dict[PagedKv, int]] = []
    for arrays_per_group in range(total_counts.total(), 0, -1):
        num_groups = {kind: ceil_div(count, arrays_per_group * num_parts[kind]) for kind, count in total_counts.items()}
        if candidates and sum(num_groups.values()) > MAX_GROUPS:
            break
        if num_groups not in candidates:
            candidates.append(num_groups)

    def memory_cost(num_groups: dict[PagedKv, int]) -> int:
        """Multiplies what a token costs within the windows by what it costs behind them, so that both stay low."""
        num_arrays = max(_count_arrays(counts, num_groups, num_parts) for counts in layer_counts)  # The fullest stage.
        num_full_groups = sum(count for kind, count in num_groups.items() if kind.window is None)
        within_windows = sum(num_groups.values()) * num_arrays
        behind_windows = num_full_groups * num_arrays
        return within_windows * (behind_windows or within_windows)

    acceptable_cost = MAX_COST_OF_FEWER_GROUPS * min(map(memory_cost, candidates))
    return next(candidate for candidate in candidates if memory_cost(candidate) <= acceptable_cost)


def _count_arrays(counts: Counter[PagedKv], num_groups: Mapping[PagedKv, int], num_parts: Mapping[PagedKv, int]) -> int:
    return max((ceil_div(count, num_groups[kind] * num_parts[kind]) for kind, count in counts.items()), default=1)
