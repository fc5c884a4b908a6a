"""Divides a device's memory among the weights, a step's working memory and the KV cache, and so sets the limits."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import bytes_per_device
from jaxserve.planning.cache_layout import CacheLayout, candidate_layouts
from jaxserve.planning.limits import Limits
from jaxserve.planning.placement import stages_of
from jaxserve.planning.working_memory import estimate_working_bytes
from jaxserve_sharding.byte_sizes import GIB, format_bytes
from jaxserve_sharding.padding import ceil_div

CPU_POOL_CAP = 2 * GIB  # Across all devices of a host. A CPU shares its memory with everything else on the machine.

MeasureWorkingBytes = Callable[[Limits], int]


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes on each device of one pipeline stage."""

    usable: int
    weights: int
    working: int
    page: int

    @property
    def max_pages(self) -> int:
        """The number of pages that fit, apart from the one for the writes of padding."""
        return max((self.usable - self.weights - self.working) // self.page - 1, 0)


class MemoryPlan(NamedTuple):
    limits: Limits
    budgets: list[MemoryBudget]  # One for each stage.


class DoesNotFit(Exception):
    def __init__(self, problem: str, longest: int, budgets: list[MemoryBudget]) -> None:
        super().__init__(problem)
        self.longest = longest  # The length of the longest request that would fit, which may be 0.
        self.budgets = budgets


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def plan_memory(
    config: Config,
    model: ModelConfig,
    dtype: str,
    *,
    gpu: bool,
    usable: int,
    measure: MeasureWorkingBytes | None = None,
) -> MemoryPlan:
    """Sizes the KV cache, in the layout that holds the longest request, and then the most of them.

    `measure` compiles the model, so it is called only for a GPU that the weights fit on. Without it, the working memory
    is an estimate. Raises DoesNotFit.
    """
    _check_kv_cache_dtype(config, dtype)
    kv_dtype = model.kv_format.dtype(dtype)
    stages = stages_of(config, model)
    layouts = candidate_layouts(model.spec, stages, config.block_size)
    weight_bytes = [bytes_per_device(model.weights(stage), dtype) for stage in stages]
    length = config.max_model_len or model.spec.max_model_len

    def make_budgets(layout: CacheLayout, working: int) -> list[MemoryBudget]:
        return [
            MemoryBudget(usable, weights, working, layout.page_bytes(stage, kv_dtype))
            for stage, weights in zip(stages, weight_bytes, strict=True)
        ]

    working = 0
    if gpu:
        # What a step needs does not depend on the pool's size. A pool of one page leaves the compiler room to work.
        trial_limits = make_limits(config, model, layouts[-1], 1, length, gpu=True)
        weights_fit = all(budget.max_pages for budget in make_budgets(layouts[-1], 0))
        if measure and weights_fit:
            working = measure(trial_limits)
        else:
            working = estimate_working_bytes(config, model, dtype, trial_limits)

    plans = []
    failures = []
    for layout in layouts:
        budgets = make_budgets(layout, working)
        try:
            num_pages = _count_pages(config, layout, budgets, length, gpu)
        except DoesNotFit as failure:
            failures.append(failure)
            continue
        longest = layout.longest_request(num_pages, length, _token_budget(config, gpu))
        plans.append(MemoryPlan(make_limits(config, model, layout, num_pages, longest, gpu=gpu), budgets))
    if not plans:
        raise max(failures, key=lambda failure: failure.longest)
    return max(plans, key=_capacity)


def make_limits(
    config: Config, model: ModelConfig, layout: CacheLayout, num_pages: int, max_model_len: int, *, gpu: bool
) -> Limits:
    max_num_seqs = _max_num_seqs(config, gpu)
    return Limits(
        max_num_batched_tokens=min(_token_budget(config, gpu), max_num_seqs * max_model_len),
        max_num_seqs=max_num_seqs,
        num_pages=num_pages,
        max_model_len=max_model_len,
        cache=layout,
        gpu=gpu,
        max_logprobs=min(config.max_logprobs, model.spec.vocab_size),
        max_drafts=config.max_drafts,
    )


def _check_kv_cache_dtype(config: Config, dtype: str) -> None:
    if config.kv_cache_dtype not in ("auto", "fp8", dtype):
        problem = f"--kv-cache-dtype is {config.kv_cache_dtype}, but the model computes in {dtype} here"
        raise StartupError(problem, f"--kv-cache-dtype {dtype} or fp8, or --dtype {config.kv_cache_dtype}")


def _capacity(plan: MemoryPlan) -> tuple[int, float]:
    return plan.limits.max_model_len, plan.limits.concurrency(plan.limits.max_model_len)


def _count_pages(config: Config, layout: CacheLayout, budgets: list[MemoryBudget], length: int, gpu: bool) -> int:
    """Returns the size of a pool that holds at least one request. Without --max-model-len, that may be a short one.

    Every stage has the same number of pages, so the one with the least room decides.
    """
    tightest = min(budgets, key=lambda budget: (budget.max_pages, -budget.weights))
    chunk = _token_budget(config, gpu)
    required_length = config.max_model_len or 1
    min_pages = layout.pages_for_request(required_length, chunk)

    num_pages = None
    if config.kv_cache_memory_bytes:
        num_pages = config.kv_cache_memory_bytes // max(budget.page for budget in budgets)
    elif config.num_gpu_blocks_override:  # The flag counts blocks in all layers, as vLLM does for a uniform model.
        num_pages = config.num_gpu_blocks_override * layout.num_groups

    needed = max(min_pages, num_pages or 0)
    if needed > tightest.max_pages:
        whole_pages = ceil_div(required_length, layout.page_size) * layout.page_size
        purpose = f"{num_pages} pages of KV" if needed == num_pages else f"one {whole_pages}-token request"
        working = f", {format_bytes(tightest.working)} to work in" if tightest.working else ""
        problem = (
            f"the model needs {format_bytes(tightest.weights)} a device for weights{working} and "
            f"{format_bytes(needed * tightest.page)} for {purpose}; {format_bytes(tightest.usable)} is usable"
        )
        raise DoesNotFit(problem, layout.longest_request(tightest.max_pages, length, chunk), budgets)

    if num_pages is not None:
        if num_pages < min_pages:
            num_tokens = layout.num_tokens(num_pages)
            problem = f"the KV pool was set to {num_tokens} tokens, too few for one request of {length}"
            raise DoesNotFit(problem, layout.longest_request(num_pages, length, chunk), budgets)
        return num_pages
    if gpu:
        return tightest.max_pages
    return min(tightest.max_pages, max(_cpu_page_cap(config, layout, budgets, length), min_pages))


def _cpu_page_cap(config: Config, layout: CacheLayout, budgets: list[MemoryBudget], length: int) -> int:
    """A CPU takes no more than all slots could fill, and no more than CPU_POOL_CAP."""
    all_slots_full = _max_num_seqs(config, gpu=False) * ceil_div(length, layout.page_size) * layout.num_groups
    page_on_a_host = sum(budget.page for budget in budgets) * config.tensor_parallel_size // config.nnodes
    return min(all_slots_full, CPU_POOL_CAP // page_on_a_host)


def _max_num_seqs(config: Config, gpu: bool) -> int:
    return config.max_num_seqs or (256 if gpu else 32)


def _token_budget(config: Config, gpu: bool) -> int:
    return config.max_num_batched_tokens or (8192 if gpu else 512)
