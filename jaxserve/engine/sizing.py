"""Works out the engine's limits from the settings, the model and the device's memory. `plan` shares all of it."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import Any

from jaxserve.architecture import Architecture
from jaxserve.config import Config, flag
from jaxserve.engine.batch import Limits
from jaxserve.errors import StartupError
from jaxserve.models.matrices import packed_shapes
from jaxserve.models.weights import ITEMSIZES, bytes_per_device, list_weights
from jaxserve_sharding.gpus import GPUS_A_HOST
from jaxserve_sharding.memory import GIB, Budget, DoesNotFit, plan_pool
from jaxserve_sharding.padding import HeadSplit, even_spans
from jaxserve_sharding.stages import Stage, plan_stages

CPU_POOL_CAP = 2 * GIB  # Across all host devices. A CPU's memory is shared with everything else on the machine.
GPU_HEADROOM = GIB // 2  # For the gaps between allocations, and the compiler's and libraries' scratch space.
MOST_UTILIZATION = 0.95  # That is ever advised: CUDA's context and NCCL need the rest.
USEFUL_LENGTH = 4096  # With no --max-model-len, a change that leaves a shorter context is not advised.

Measure = Callable[[Limits], int]  # What a device needs besides weights and KV.


class NoRoom(StartupError):
    def __init__(self, problem: str, budgets: list[Budget], advice: list[str]) -> None:
        super().__init__(problem, ", or ".join(advice) or "a smaller model")
        self.budgets, self.advice = budgets, advice


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def gpu_dtype(asked: str, published: str, major: int) -> str:
    if asked == "bfloat16" and major < 8:
        raise StartupError(f"a GPU of compute capability {major} has no bfloat16", "--dtype float16")
    if asked != "auto":
        return asked
    return "float16" if major < 8 or published == "float16" else "bfloat16"


def too_few_gpus(config: Config, visible: int) -> StartupError:
    wanted, stages = config.devices_a_host, config.pipeline_parallel_size
    if stages == config.nnodes == 1:
        problem, fix = f"--tensor-parallel-size is {wanted}", f"--tensor-parallel-size {visible}"
    else:
        problem = f"-tp {config.tensor_parallel_size} -pp {stages} --nnodes {config.nnodes} takes {wanted} GPUs a host"
        fix = "a smaller --tensor-parallel-size or --pipeline-parallel-size"
    fix += ", or --nnodes for more hosts, or check CUDA_VISIBLE_DEVICES"
    return StartupError(f"{problem}, but only {visible} GPUs are visible", fix)


def hosts_of(config: Config) -> int:
    """A plan that is not told of --nnodes takes hosts of the usual size."""
    usual = config.devices // GPUS_A_HOST
    width = config.tensor_parallel_size
    regular = config.devices % GPUS_A_HOST == 0 and (width % GPUS_A_HOST == 0 or GPUS_A_HOST % width == 0)
    return usual if config.nnodes == 1 and regular else config.nnodes


def stages_of(config: Config, model: Architecture) -> list[Stage]:
    layers, count = len(model.windows), config.pipeline_parallel_size
    if count > layers:
        problem = f"--pipeline-parallel-size is {count}, but the model has only {layers} layers"
        raise StartupError(problem, f"--pipeline-parallel-size {layers} or less")
    return plan_stages(layers, config.tensor_parallel_size, count, config.nnodes)


def spare_bytes(config: Config, model: Architecture, dtype: str, limits: Limits) -> int:
    """What a GPU needs that the compiler does not count: headroom, and the hidden states between stages."""
    stages = config.pipeline_parallel_size
    tokens = (stages + 1) * limits.tokens if stages > 1 else 0
    blanks = sum(limits.token_buckets) // config.tensor_parallel_size if stages > 1 and config.nnodes > 1 else 0
    return GPU_HEADROOM + (tokens + blanks) * model.embed * ITEMSIZES[dtype]


def estimate_working_bytes(config: Config, model: Architecture, dtype: str, limits: Limits) -> int:
    """Stands in for the compiler's count where nothing is compiled. The factors are fitted to that count."""
    vocab, mlp = (even_spans(width, config.tensor_parallel_size)[0].size for width in (model.vocab, model.mlp))
    held = limits.tokens * model.embed * ITEMSIZES[dtype] + 4 * (limits.slots + 1) * (2 * vocab + limits.table_width)
    forward = limits.tokens * (3 * mlp + 3 * model.embed) * ITEMSIZES[dtype]
    if any(scheme.activations for _, scheme in model.schemes):  # An 8-bit product gives 32 bits.
        forward += limits.tokens * (2 * mlp + 2 * model.embed) * 2
    logits = 4 * vocab * (4 * limits.draws + limits.score_chunk)
    shapes = packed_shapes(model, config.tensor_parallel_size)
    unpacked = max((shape.out * shape.columns * ITEMSIZES[dtype] for shape in shapes), default=0)
    return held + forward + unpacked + logits + spare_bytes(config, model, dtype, limits)


def plan_limits(
    config: Config, model: Architecture, dtype: str, *, gpu: bool, usable: int, measure: Measure | None = None
) -> tuple[Limits, list[Budget]]:
    """With a budget for each stage. Raises NoRoom. `measure` compiles, so only a GPU that the weights fit calls it."""
    budgets = _budgets(config, model, dtype, gpu, usable, measure)
    try:
        return _limits(config, model, budgets, gpu), budgets
    except DoesNotFit as error:
        given = config.max_model_len or 0
        advice = [f"--max-model-len {error.longest}"] if 0 < error.longest < given else []
        if config.num_gpu_blocks_override or config.kv_cache_memory_bytes:
            advice.append("another --kv-cache-memory-bytes or --num-gpu-blocks-override, or neither")
        elif gpu:
            advice += changes_that_fit(config, model, dtype, usable)
        elif dtype == "float32":
            advice.append("--dtype bfloat16")
        raise NoRoom(str(error), budgets, advice) from None


def useful_limits(config: Config, model: Architecture, dtype: str, usable: int) -> Limits | None:
    """On GPUs, by the estimate. None unless they leave a context that is worth advising."""
    try:
        limits = _limits(config, model, _budgets(config, model, dtype, True, usable, None), True)
    except DoesNotFit:
        return None
    return limits if limits.max_length >= (config.max_model_len or min(model.max_length, USEFUL_LENGTH)) else None


def changes_that_fit(config: Config, model: Architecture, dtype: str, usable: int) -> list[str]:
    """For each setting that would be enough by itself on these GPUs, its smallest change, with the hosts it takes."""
    memory, tokens = usable / config.gpu_memory_utilization, config.max_num_batched_tokens or 8192

    def advice(name: str, value: Any) -> str | None:
        changes = {name: value}
        if name.endswith("parallel_size"):
            devices = config.devices // getattr(config, name) * value
            if (hosts := -(-devices // GPUS_A_HOST)) > config.nnodes:
                changes["nnodes"] = hosts
        try:
            changed = dataclasses.replace(config, **changes)
        except StartupError:  # The hosts could not share such a layout evenly.
            return None
        share = int(memory * changed.gpu_memory_utilization)
        fits = useful_limits(changed, model, "float16" if name == "dtype" else dtype, share)
        return " ".join(f"{flag(name)} {value}" for name, value in changes.items()) if fits else None

    hundredths = range(int(100 * config.gpu_memory_utilization) + 1, round(100 * MOST_UTILIZATION) + 1)
    candidates: dict[str, Iterable[Any]] = {
        "gpu_memory_utilization": [each / 100 for each in hundredths],
        "max_num_batched_tokens": [each for each in (4096, 2048, 1024) if each < tokens],
        "dtype": ["auto"] if dtype == "float32" else [],
        "tensor_parallel_size": [each for each in (2, 4, 8, 16, 32, 64) if each > config.tensor_parallel_size],
        "pipeline_parallel_size": range(config.pipeline_parallel_size + 1, min(len(model.windows), 16) + 1),
    }
    found = (next(filter(None, (advice(name, value) for value in values)), None) for name, values in candidates.items())
    return [*filter(None, found)]


def _budgets(
    config: Config, model: Architecture, dtype: str, gpu: bool, usable: int, measure: Measure | None
) -> list[Budget]:
    split, itemsize = HeadSplit.best(model.heads, model.kv_heads, config.tensor_parallel_size), ITEMSIZES[dtype]
    page_of_a_layer = split.local_kv_heads * 2 * config.block_size * model.head_dim * itemsize
    budgets = [
        Budget(usable, bytes_per_device(list_weights(model, stage), dtype), 0, len(stage.layers) * page_of_a_layer)
        for stage in stages_of(config, model)
    ]
    if not gpu:
        return budgets
    # The step's needs do not depend on the pool's size. A pool of one page leaves the compiler room to work.
    limits = limits_for(config, model, 1, config.max_model_len or model.max_length, gpu)
    compiles = measure and all(budget.room for budget in budgets)
    working = measure(limits) if measure and compiles else estimate_working_bytes(config, model, dtype, limits)
    return [dataclasses.replace(budget, working=working) for budget in budgets]


def _limits(config: Config, model: Architecture, budgets: list[Budget], gpu: bool) -> Limits:
    """Every stage has the same number of pages, so the one with the least room decides."""
    length, pages = config.max_model_len or model.max_length, config.num_gpu_blocks_override
    if config.kv_cache_memory_bytes:
        pages = config.kv_cache_memory_bytes // max(budget.page for budget in budgets)
    page_on_a_host = sum(budget.page for budget in budgets) * config.tensor_parallel_size // config.nnodes
    cap = min(_slots(config, gpu) * -(-length // config.block_size), CPU_POOL_CAP // page_on_a_host)
    pool = plan_pool(
        min(budgets, key=lambda budget: (budget.room, -budget.weights)),
        page_size=config.block_size,
        length=length,
        may_shorten=config.max_model_len is None,
        pages=pages,
        cap=None if gpu else cap,
    )
    return limits_for(config, model, pool.pages, pool.max_length, gpu)


def _slots(config: Config, gpu: bool) -> int:
    return config.max_num_seqs or (256 if gpu else 32)


def limits_for(config: Config, model: Architecture, pages: int, length: int, gpu: bool) -> Limits:
    slots = _slots(config, gpu)
    tokens = min(config.max_num_batched_tokens or (8192 if gpu else 512), slots * length)
    logprobs = min(config.max_logprobs, model.vocab)
    return Limits(tokens, slots, pages, config.block_size, length, gpu, logprobs, config.drafts)
