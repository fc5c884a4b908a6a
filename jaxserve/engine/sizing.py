"""Works out the engine's limits from the settings, the model and the device's memory. `plan` shares all of it."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jaxserve.architecture import Architecture
from jaxserve.config import Config, flag
from jaxserve.engine.batch import Limits
from jaxserve.errors import StartupError
from jaxserve.models.weights import list_weights, numbers_per_device
from jaxserve_sharding.memory import GIB, Budget, DoesNotFit, plan_pool
from jaxserve_sharding.padding import HeadSplit, even_spans

CPU_POOL_CAP = 2 * GIB  # Across all host devices. A CPU's memory is shared with everything else on the machine.
GPU_HEADROOM = GIB // 2  # For the gaps between allocations, and the compiler's and libraries' scratch space.
MOST_UTILIZATION = 0.95  # That is ever advised: CUDA's context and NCCL need the rest.
USEFUL_LENGTH = 4096  # With no --max-model-len, a change that leaves a shorter context is not advised.

ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}

Measure = Callable[[Limits], int]  # What a device needs besides weights and KV.


class NoRoom(StartupError):
    def __init__(self, problem: str, budget: Budget, advice: list[str]) -> None:
        super().__init__(problem, ", or ".join(advice) or "a smaller model")
        self.budget, self.advice = budget, advice


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def gpu_dtype(asked: str, published: str, major: int) -> str:
    if asked == "bfloat16" and major < 8:
        raise StartupError(f"a GPU of compute capability {major} has no bfloat16", "--dtype float16")
    if asked != "auto":
        return asked
    return "float16" if major < 8 or published == "float16" else "bfloat16"


def estimate_working_bytes(model: Architecture, devices: int, dtype: str, limits: Limits) -> int:
    """Stands in for the compiler's count where nothing is compiled. The factors are fitted to that count."""
    vocab, mlp = (even_spans(width, devices)[0].size for width in (model.vocab, model.mlp))
    held = limits.tokens * model.embed * ITEMSIZES[dtype] + 4 * (limits.slots + 1) * (2 * vocab + limits.table_width)
    forward = limits.tokens * (3 * mlp + 3 * model.embed) * ITEMSIZES[dtype]
    logits = 4 * vocab * (4 * limits.rows(limits.tokens) + limits.score_chunk)
    return held + forward + logits + GPU_HEADROOM


def plan_limits(
    config: Config, model: Architecture, dtype: str, *, gpu: bool, usable: int, measure: Measure | None = None
) -> tuple[Limits, Budget]:
    """Raises NoRoom. `measure` compiles, so it is called only on a GPU, and only if the weights fit."""
    try:
        return _plan(config, model, dtype, gpu, usable, measure)
    except DoesNotFit as error:
        given = config.max_model_len or 0
        advice = [f"--max-model-len {error.longest}"] if 0 < error.longest < given else []
        if config.num_gpu_blocks_override or config.kv_cache_memory_bytes:
            advice.append("another --kv-cache-memory-bytes or --num-gpu-blocks-override, or neither")
        elif gpu:
            advice += changes_that_fit(config, model, dtype, usable)
        elif dtype == "float32":
            advice.append("--dtype bfloat16")
        raise NoRoom(str(error), error.budget, advice) from None


def changes_that_fit(config: Config, model: Architecture, dtype: str, usable: int) -> list[str]:
    """For each setting that would be enough by itself on these GPUs, its smallest change."""
    memory, tokens = usable / config.gpu_memory_utilization, config.max_num_batched_tokens or 8192

    def fits(name: str, value: Any) -> bool:
        changed = dataclasses.replace(config, **{name: value})
        try:
            share = int(memory * changed.gpu_memory_utilization)
            limits, _ = _plan(changed, model, "float16" if name == "dtype" else dtype, True, share, None)
        except DoesNotFit:
            return False
        return limits.max_length >= (config.max_model_len or min(model.max_length, USEFUL_LENGTH))

    hundredths = range(int(100 * config.gpu_memory_utilization) + 1, round(100 * MOST_UTILIZATION) + 1)
    candidates: dict[str, Iterable[Any]] = {
        "gpu_memory_utilization": [each / 100 for each in hundredths],
        "max_num_batched_tokens": [each for each in (4096, 2048, 1024) if each < tokens],
        "dtype": ["auto"] if dtype == "float32" else [],
        "tensor_parallel_size": [each for each in (2, 4, 8, 16, 32, 64) if each > config.tensor_parallel_size],
    }
    found = {name: next(filter(partial(fits, name), values), None) for name, values in candidates.items()}
    if (count := found["tensor_parallel_size"] or 0) > 8:
        found["tensor_parallel_size"] = f"{count} (which is {count // 8} hosts of 8 GPUs)"
    return [f"{flag(name)} {value}" for name, value in found.items() if value]


def _plan(
    config: Config, model: Architecture, dtype: str, gpu: bool, usable: int, measure: Measure | None
) -> tuple[Limits, Budget]:
    devices, itemsize = config.tensor_parallel_size, ITEMSIZES[dtype]
    local_kv_heads = HeadSplit.best(model.heads, model.kv_heads, devices).local_kv_heads
    budget = Budget(
        usable=usable,
        weights=numbers_per_device(list_weights(model, devices)) * itemsize,
        working=0,
        page=len(model.windows) * local_kv_heads * 2 * config.block_size * model.head_dim * itemsize,
    )
    length = config.max_model_len or model.max_length
    if gpu:
        # The step's needs do not depend on the pool's size. A pool of one page leaves the compiler room to work.
        estimate = partial(estimate_working_bytes, model, devices, dtype)
        count = measure if measure and budget.room else estimate
        budget = dataclasses.replace(budget, working=count(limits_for(config, model, 1, length, gpu)))
    cap = min(_slots(config, gpu) * -(-length // config.block_size), CPU_POOL_CAP // (budget.page * devices))
    pages = config.num_gpu_blocks_override
    if config.kv_cache_memory_bytes:
        pages = config.kv_cache_memory_bytes // budget.page
    pool = plan_pool(
        budget,
        page_size=config.block_size,
        length=length,
        may_shorten=config.max_model_len is None,
        pages=pages,
        cap=None if gpu else cap,
    )
    return limits_for(config, model, pool.pages, pool.max_length, gpu), budget


def _slots(config: Config, gpu: bool) -> int:
    return config.max_num_seqs or (256 if gpu else 32)


def limits_for(config: Config, model: Architecture, pages: int, length: int, gpu: bool) -> Limits:
    slots = _slots(config, gpu)
    tokens = min(config.max_num_batched_tokens or (8192 if gpu else 512), slots * length)
    return Limits(tokens, slots, pages, config.block_size, length, gpu, min(config.max_logprobs, model.vocab))
