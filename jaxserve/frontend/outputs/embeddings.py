"""Waits for the pooled vectors of a request, and shortens and normalises them as it asks."""

from typing import NamedTuple

import numpy as np

from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.models.pooling import PoolingSpec
from jaxserve.threads import off_loop_if_long
from jaxserve_client.errors import UnavailableError
from jaxserve_client.keywords import EmbeddingOptions
from jaxserve_client.replies import Usage

_SMALLEST_NORM = 1e-12  # This is PyTorch's, so a vector of zeros stays one.


class Embeddings(NamedTuple):
    vectors: np.ndarray  # [inputs, dimensions], in float32.
    usage: Usage


async def read_embeddings(stream: RequestStream, options: EmbeddingOptions, pooling: PoolingSpec) -> Embeddings:
    async for chunk in stream:
        if chunk.finish_reason == "abort":
            raise UnavailableError("the request was aborted")
    pooled = [choice.embedding for choice in stream.choices]
    dimensions = options.dimensions or pooling.dimensions
    normalize = pooling.normalize if options.normalize is None else options.normalize
    vectors = await off_loop_if_long(len(pooled), _finish, pooled, dimensions, normalize)
    return Embeddings(vectors, stream.usage)


def _finish(pooled: list[bytes], dimensions: int | None, normalize: bool) -> np.ndarray:
    vectors = np.frombuffer(b"".join(pooled), np.float32).reshape(len(pooled), -1)[:, :dimensions]
    if not normalize:
        return vectors
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _SMALLEST_NORM)
