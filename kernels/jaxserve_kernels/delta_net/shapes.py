"""The sizes of a gated delta-net layer on one device. Nothing here imports JAX."""

from typing import NamedTuple


class DeltaNetShape(NamedTuple):
    key_heads: int
    group: int  # The number of value heads for each key head.
    key_dim: int
    value_dim: int
    conv_size: int  # The convolution sees a token and the `conv_size - 1` before it.

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def channels(self) -> int:
        """The features of one key head that pass through the convolution: its query, its key and its values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def features(self) -> int:
        """The features of one key head: its channels, and then the gates of its outputs."""
        return self.channels + self.group * self.value_dim

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The shape of one state's matrices, with those of all value heads one below the other."""
        return self.value_heads * self.value_dim, self.key_dim

    @property
    def tail_size(self) -> int:
        """The numbers that one state keeps of the convolution's latest inputs."""
        return (self.conv_size - 1) * self.key_heads * self.channels

    @property
    def state_bytes(self) -> int:
        num_rows, num_columns = self.matrix_shape
        return 4 * (num_rows * num_columns + self.tail_size)
