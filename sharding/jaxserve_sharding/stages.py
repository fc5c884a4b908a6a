"""Shares a model's layers, and a group's devices, among the stages of a pipeline."""

from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Stage:
    layers: range
    devices: range  # Among those of all hosts, in the order of their ranks.
    first: bool = True  # It embeds the tokens.
    last: bool = True  # It makes the logits.
    receives_across: bool = False  # The stage before it is on other hosts.
    sends_across: bool = False


def plan_stages(layers: int, width: int, count: int, hosts: int = 1) -> list[Stage]:
    """`count` stages of `width` devices each.

    The last stage gets the first devices, so that tokens are drawn on the host that schedules them. Layers that are
    left over go to the stages between, which hold neither the embedding nor the head.
    """
    least, left_over = divmod(layers, count)
    sizes = [least + (count - 1 - left_over <= index < count - 1) for index in range(count)]
    bounds, a_host = [0, *accumulate(sizes)], width * count // hosts
    starts = [width * (count - 1 - index) for index in range(count)]
    across = [False, *(start % a_host == 0 for start in starts[:-1]), False]
    return [
        Stage(
            layers=range(bounds[index], bounds[index + 1]),
            devices=range(start, start + width),
            first=index == 0,
            last=index == count - 1,
            receives_across=across[index],
            sends_across=across[index + 1],
        )
        for index, start in enumerate(starts)
    ]
