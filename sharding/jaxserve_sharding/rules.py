"""The one table that maps an array's logical axes to the axes of the mesh."""

from collections.abc import Sequence

TENSOR = "tensor"  # The mesh axis of tensor parallelism.

RULES: dict[str | None, str | None] = {
    None: None,
    "features": TENSOR,  # The side of a linear layer that is split.
    "kv_heads": TENSOR,
    "experts": TENSOR,  # With expert parallelism.
    "vocab": TENSOR,
    "hidden_in_transit": TENSOR,  # Between pipeline stages on two hosts, each device carries a part of a hidden state.
}


def split_axis(axes: Sequence[str | None]) -> int | None:
    """Returns which axis is split across the devices, or None if each device holds the whole array."""
    for index, name in enumerate(axes):
        if RULES[name] == TENSOR:
            return index
    return None


def shard_shape(shape: Sequence[int], axes: Sequence[str | None], num_devices: int) -> tuple[int, ...]:
    sizes = list(shape)
    axis = split_axis(axes)
    if axis is not None:
        sizes[axis] //= num_devices
    return tuple(sizes)
