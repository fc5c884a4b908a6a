"""The arithmetic of the engine's limits, from the settings, the model and the device's memory."""

import dataclasses
import os
from collections.abc import Callable

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.matrices import packed_shapes
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights import ITEMSIZES, bytes_per_device, list_weights
from jaxserve.planning.limits import Limits
from jaxserve_sharding.gpus import GPUS_A_HOST
from jaxserve_sharding.memory import GIB, Budget, plan_pool
from jaxserve_sharding.padding import HeadSplit, even_spans
from jaxserve_sharding.stages import Stage, plan_stages

CPU_POOL_CAP = 2 * GIB  # Across all host devices. A CPU's memory is shared with everything else on the machine.
GPU_HEADROOM = GIB // 2  # For the gaps between allocations, and the compiler's and libraries' scratch space.

Measure = Callable[[Limits], int]  # What a device needs besides weights and KV.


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


def stages_of(config: Config, model: ModelConfig) -> list[Stage]:
    layers, count = len(model.windows), config.pipeline_parallel_size
    if count > layers:
        problem = f"--pipeline-parallel-size is {count}, but the model has only {layers} layers"
        raise StartupError(problem, f"--pipeline-parallel-size {layers} or less")
    return plan_stages(layers, config.tensor_parallel_size, count, config.nnodes)


def spare_bytes(config: Config, model: ModelConfig, dtype: str, limits: Limits) -> int:
    """What a GPU needs that the compiler does not count: headroom, and the hidden states between stages."""
    stages = config.pipeline_parallel_size
    tokens = (stages + 1) * limits.tokens if stages > 1 else 0
    blanks = sum(limits.token_buckets) // config.tensor_parallel_size if stages > 1 and config.nnodes > 1 else 0
    return GPU_HEADROOM + (tokens + blanks) * model.embed * ITEMSIZES[dtype]


def estimate_working_bytes(config: Config, model: ModelConfig, dtype: str, limits: Limits) -> int:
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


def budgets_of(
    config: Config, model: ModelConfig, dtype: str, gpu: bool, usable: int, measure: Measure | None = None
) -> list[Budget]:
    """One for each stage."""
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


def limits_within(config: Config, model: ModelConfig, budgets: list[Budget], gpu: bool) -> Limits:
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


def limits_for(config: Config, model: ModelConfig, pages: int, length: int, gpu: bool) -> Limits:
    slots = _slots(config, gpu)
    tokens = min(config.max_num_batched_tokens or (8192 if gpu else 512), slots * length)
    logprobs = min(config.max_logprobs, model.vocab)
    return Limits(tokens, slots, pages, config.block_size, length, gpu, logprobs, config.drafts)
