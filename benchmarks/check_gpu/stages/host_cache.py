"""Times the host cache's copies for Llama-3.1-8B, and the steps that run beside them."""

import time

from check_gpu.bench import FULL, SPARE_TOKENS, TOY, Bench
from check_gpu.check import Check
from check_gpu.report import Figure
from jaxserve.engine.core import EngineCore
from jaxserve.engine.kv_cache.host.commands import CopyCommands, Kind, Store
from jaxserve.engine.kv_cache.host.copier import Copier
from jaxserve.ipc.messages import EngineRequest, SamplingOptions

_PAGE_TOKENS = 16
_COPIES_TIMED = 64


def measure(check: Check) -> None:
    """The steps have the sizes of the stage `step`, which runs them with no host cache."""
    sizes = TOY if check.toy else FULL
    streams = sizes.streams[1]
    pool_tokens = max(streams * (sizes.context + SPARE_TOKENS), 2 * sizes.prompt)
    bench = Bench(
        check,
        sizes._replace(streams=(streams,)),
        kv_offloading_size=0.05 if check.toy else 24,
        num_gpu_blocks_override=pool_tokens // _PAGE_TOKENS + streams,
    )
    host_cache = bench.engine.scheduler.host_cache
    assert host_cache
    bench.time_decode(streams, "greedy")
    bench.time_prompt()
    check.record("to the host cache", Figure(_store_bytes_per_second(host_cache.copier) / 1e9, "GB/s"))

    prompt = [position % 256 for position in range(sizes.prompt + 1)]
    _run(bench.engine, prompt)
    from_device, _ = _run(bench.engine, prompt)
    host_cache.copier.trust_all()
    for _ in range(pool_tokens // sizes.prompt + 2):  # These evict it.
        bench.run_prompt()
    loaded_before = host_cache.stats.loaded_bytes
    from_host, seconds = _run(bench.engine, prompt)
    loaded = host_cache.stats.loaded_bytes - loaded_before
    is_whole = loaded == sizes.prompt // _PAGE_TOKENS * host_cache.copier.entry_bytes[Kind.PAGE]
    check.record(f"a prompt of {sizes.prompt:,} from the host cache", Figure(seconds * 1e3, "ms", ok=is_whole))
    check.record("from the host cache, with the step that follows", Figure(loaded / seconds / 1e9, "GB/s"))
    check.record_error("its logprob, against that from the device's own pages", abs(from_host - from_device), 0)
    check.record("pages that were evicted before they were stored", Figure(host_cache.stats.dropped))


def _run(engine: EngineCore, prompt: list[int]) -> tuple[float, float]:
    """Returns the logprob of the prompt's next token, and the seconds until it came."""
    began = time.perf_counter()
    engine.handle(EngineRequest(-1, prompt, [], 1, frozenset(), SamplingOptions(logprobs=0)))
    while not (output := engine.step()).ids:
        pass
    seconds = time.perf_counter() - began
    while not engine.idle:
        engine.step()
    return output.logprobs[0].logprob, seconds


def _store_bytes_per_second(copier: Copier) -> float:
    """Stores the pool's first pages under made-up keys, with no step running."""
    pages = list(range(1, copier.per_copy[Kind.PAGE] + 1))
    stores = []
    for copy in range(_COPIES_TIMED):
        stores.append(Store(Kind.PAGE, [bytes((Kind.PAGE, copy, page)) for page in pages], pages))
    began = time.perf_counter()
    while stores or copier.busy:
        while stores and copier.room_for_stores(Kind.PAGE):
            copier.run(CopyCommands(stores=[stores.pop()]))
        copier.wait(1)
        copier.collect()
    return _COPIES_TIMED * len(pages) * copier.entry_bytes[Kind.PAGE] / (time.perf_counter() - began)
