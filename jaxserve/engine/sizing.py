"""Works out the engine's limits from the settings, the model and the device's memory."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxserve.architecture import Architecture
from jaxserve.config import Config
from jaxserve.engine.batch import Limits
from jaxserve.engine.programs import Programs
from jaxserve.errors import StartupError
from jaxserve.models.weights import list_weights, numbers_per_device
from jaxserve_sharding.memory import GIB, Budget, DoesNotFit, plan_pool
from jaxserve_sharding.padding import HeadSplit

CPU_POOL_CAP = 2 * GIB  # Across all host devices. A CPU's memory is shared with everything else on the machine.
GPU_HEADROOM = GIB // 2  # For the gaps between allocations, and the compiler's and libraries' scratch space.


def working_bytes(programs: Programs) -> int:
    """What the largest step needs on a device besides weights and KV, by the compiler's own count.

    Two forward passes may be in flight, but they run one after the other and so share their temporaries.
    """
    limits = programs.limits
    largest = (
        programs.lower_forward(limits.token_buckets[-1]),
        programs.lower_sample(limits.draw_buckets[-1]),
        programs.lower_score(),
    )
    analyses = [lowered.compile().memory_analysis() for lowered in largest]
    return sum(analysis.temp_size_in_bytes for analysis in analyses if analysis) + programs.state_bytes + GPU_HEADROOM


def plan_limits(
    config: Config, model: Architecture, dtype: str, *, gpu: bool, usable: int, measure: Callable[[Limits], int]
) -> tuple[Limits, Budget]:
    """`measure` gives a step's working bytes. It compiles, so it is called only on a GPU, and only if weights fit."""
    devices, itemsize = config.tensor_parallel_size, np.dtype(dtype).itemsize
    local_kv_heads = HeadSplit.best(model.heads, model.kv_heads, devices).local_kv_heads
    budget = Budget(
        usable=usable,
        weights=numbers_per_device(list_weights(model, devices)) * itemsize,
        working=0,
        page=len(model.windows) * local_kv_heads * 2 * config.block_size * model.head_dim * itemsize,
    )
    limits = _fit(config, model, budget, gpu)
    if gpu:
        # The step's needs do not depend on the pool's size. A pool of one page leaves the compiler room to work.
        budget = dataclasses.replace(budget, working=measure(dataclasses.replace(limits, pages=1)))
        limits = _fit(config, model, budget, gpu)
    return limits, budget


def _fit(config: Config, model: Architecture, budget: Budget, gpu: bool) -> Limits:
    slots = config.max_num_seqs or (256 if gpu else 32)
    length = config.max_model_len or model.max_length
    cap = min(slots * -(-length // config.block_size), CPU_POOL_CAP // (budget.page * config.tensor_parallel_size))
    pages = config.num_gpu_blocks_override
    if config.kv_cache_memory_bytes:
        pages = config.kv_cache_memory_bytes // budget.page
    try:
        pool = plan_pool(
            budget,
            page_size=config.block_size,
            length=length,
            may_shorten=config.max_model_len is None,
            pages=pages,
            cap=None if gpu else cap,
        )
    except DoesNotFit as error:
        fixes = [f"--max-model-len {error.longest}"] if 0 < error.longest < (config.max_model_len or 0) else []
        if pages is not None:
            fixes.append("another --kv-cache-memory-bytes or --num-gpu-blocks-override, or neither")
        elif gpu:
            fixes.append(f"--tensor-parallel-size {2 * config.tensor_parallel_size}")
            fixes.append(f"--gpu-memory-utilization above {config.gpu_memory_utilization}")
        else:
            fixes.append("a smaller model, or --dtype bfloat16")
        raise StartupError(str(error), ", or ".join(fixes)) from None
    tokens = min(config.max_num_batched_tokens or (8192 if gpu else 512), slots * pool.max_length)
    return Limits(
        tokens, slots, pool.pages, config.block_size, pool.max_length, gpu, min(config.max_logprobs, model.vocab)
    )
