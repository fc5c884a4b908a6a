"""The one table that maps an array's logical axes to the axes of the mesh."""

from collections.abc import Sequence

TENSOR = "tensor"

RULES: dict[str | None, str | None] = {
    None: None,
    "embed": None,
    "heads": TENSOR,
    "kv_heads": TENSOR,
    "mlp": TENSOR,
    "vocab": TENSOR,
    "embed_in_transit": TENSOR,  # Between the stages of two hosts, each device carries a part.
}

Axes = Sequence[str | None]


def split_axis(axes: Axes) -> int | None:
    """Which axis is split across the devices, or None if each holds the whole array."""
    return next((index for index, name in enumerate(axes) if RULES[name] == TENSOR), None)


def shard_shape(shape: Sequence[int], axes: Axes, devices: int) -> tuple[int, ...]:
    return tuple(size // devices if index == split_axis(axes) else size for index, size in enumerate(shape))
