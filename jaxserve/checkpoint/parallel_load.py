"""Loads many weights at once, on all cores, while it bounds the host memory that they take on their way."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jax.sharding import Mesh

from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.models.weights import WeightSpec

# Weights in progress have at most this many numbers together, unless one alone has more. That is 2 GiB in 16 bits.
MAX_NUMBERS_IN_PROGRESS = 2**30


def place_all(loader: WeightLoader, weights: Iterable[WeightSpec], mesh: Mesh) -> Iterator[jax.Array]:
    """Yields the arrays in the order of `weights`."""

    def place_group(group: list[WeightSpec]) -> list[jax.Array]:
        return [loader.place(weight, mesh) for weight in group]

    in_progress: deque[tuple[Future[list[jax.Array]], int]] = deque()
    numbers_in_progress = 0
    threads = ThreadPoolExecutor(loader.num_threads)
    try:
        for group in _by_linear_layer(weights):
            size = _numbers_on_host(group[0])
            while in_progress and numbers_in_progress + size > MAX_NUMBERS_IN_PROGRESS:
                oldest, oldest_size = in_progress.popleft()
                yield from oldest.result()
                numbers_in_progress -= oldest_size
            in_progress.append((threads.submit(place_group, group), size))
            numbers_in_progress += size
        for job, _ in in_progress:
            yield from job.result()
    finally:
        threads.shutdown(cancel_futures=True)


def _by_linear_layer(weights: Iterable[WeightSpec]) -> Iterator[list[WeightSpec]]:
    """All fields of a quantised matrix are made at once, so one thread must place them all."""
    for _, group in itertools.groupby(weights, key=lambda weight: id(weight.linear or weight)):
        yield list(group)


def _numbers_on_host(weight: WeightSpec) -> int:
    """A plain weight is read one shard at a time. A quantised matrix is unpacked whole, and then copied."""
    linear = weight.linear
    if linear and linear.scheme and weight.stack:  # Only a few of its experts are unpacked at a time.
        return math.prod(weight.shape)
    if linear and linear.scheme:
        return 2 * math.prod(linear.shard_shape) * len(linear.shards)
    return math.prod(weight.shard_shape)
