"""Requests for embeddings in the scheduler, over a device that computes nothing."""

import numpy as np

from jaxserve.engine.core import EngineCore
from jaxserve.engine.scheduler.scheduler import Scheduler
from jaxserve.ipc.messages import EngineRequest, SamplingOptions
from jaxserve.planning.cache_layout import CacheLayout
from jaxserve.planning.limits import Limits
from tests.support.counted_steps import Device


def test_long_texts_with_one_start_all_finish_when_their_sliding_windows_outgrow_the_pool():
    """They share the first window's pages, and need their own as they move on."""
    limits = Limits(64, 8, 30, 2048, CacheLayout(16, windows=(256,)), pooling="lasttoken")
    scheduler = Scheduler(limits, prefix_caching=True)
    engine = EngineCore(scheduler, Device(), lambda command: None)
    for token, length in ((1, 1000), (2, 400)):
        prompt = [0] * 256 + [token] * length + [10 * token]
        engine.handle(EngineRequest(token, prompt, [], 1, frozenset(), SamplingOptions()))
    embeddings = {}
    for _ in range(200):
        embeddings |= engine.step().embeddings
    assert embeddings == {1: np.float32(10).tobytes(), 2: np.float32(20).tobytes()}
    assert engine.idle and scheduler.stats.preemptions
