"""Divides a device's memory among the weights, a step's working memory and the caches, and so sets the limits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.weights import bytes_per_device
from jaxserve.planning import state_pool
from jaxserve.planning.cache_layout import CacheLayout, candidate_layouts
from jaxserve.planning.limits import Limits
from jaxserve.planning.placement import stages_of
from jaxserve.planning.working_memory import draft_state_bytes, estimate_working_bytes
from jaxserve_sharding.byte_sizes import GIB, format_bytes
from jaxserve_sharding.padding import ceil_div
from jaxserve_sharding.stages import Stage

CPU_POOL_CAP = 2 * GIB  # Across all devices of a host. A CPU shares its memory with everything else on the machine.

# One copy to or from the host cache has at most this many pages, and about this many bytes on each device.
_MAX_PAGES_PER_COPY = 16
_BYTES_PER_COPY = 16 * 2**20

MeasureWorkingBytes = Callable[[Limits], int]


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes on each device of one pipeline stage."""

    usable: int
    weights: int  # This and `page` include the drafter's.
    working: int
    page: int
    state: int = 0  # One recurrent state.
    num_states: int = 0

    @property
    def states(self) -> int:
        """The pool of recurrent states, with the entry that stands for no state."""
        return (self.num_states + 1) * self.state

    @property
    def for_caches(self) -> int:
        return self.usable - self.weights - self.working

    @property
    def max_pages(self) -> int:
        """The number of pages that fit, apart from the one for the writes of padding."""
        return max((self.for_caches - self.states) // self.page - 1, 0)


class MemoryPlan(NamedTuple):
    limits: Limits
    budgets: list[MemoryBudget]  # One for each stage.


class DoesNotFit(Exception):
    def __init__(self, problem: str, longest: int, budgets: list[MemoryBudget]) -> None:
        super().__init__(problem)
        self.longest = longest  # The length of the longest request that would fit, which may be 0.
        self.budgets = budgets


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
    stages = stages_of(config, model)
    layouts = candidate_layouts(model.spec, stages, config.block_size, model.draft)
    weight_bytes = [_weight_bytes(model, stage, dtype) for stage in stages]
    length = config.max_model_len or model.spec.max_model_len

    def make_budgets(layout: CacheLayout, working: int) -> list[MemoryBudget]:
        return [
            MemoryBudget(usable, weights, working, _page_bytes(model, layout, stage, dtype), layout.state_bytes(stage))
            for stage, weights in zip(stages, weight_bytes, strict=True)
        ]

    # What a step needs does not depend on the pool's size. A pool of one page leaves the compiler room to work.
    trial_limits = smallest_limits(config, model, layouts[-1], gpu=gpu)
    working = draft_state_bytes(trial_limits)
    if gpu:
        weights_fit = all(budget.max_pages for budget in make_budgets(layouts[-1], 0))
        if measure and weights_fit:
            working = measure(trial_limits)
        else:
            working = estimate_working_bytes(config, model, dtype, trial_limits)

    plans = []
    failures = []
    for layout in layouts:
        budgets = make_budgets(layout, working)
        num_states = _count_states(config, layout, budgets, length, gpu)
        budgets = [replace(budget, num_states=num_states) for budget in budgets]
        try:
            num_pages = _count_pages(config, layout, budgets, length, gpu)
        except DoesNotFit as failure:
            failures.append(failure)
            continue
        longest = layout.longest_request(num_pages, length, _token_budget(config, gpu))
        limits = _make_limits(config, model, layout, num_pages, num_states, longest, gpu)
        plans.append(MemoryPlan(limits, budgets))
    if not plans:
        raise max(failures, key=lambda failure: failure.longest)
    return max(plans, key=_capacity)


def smallest_limits(config: Config, model: ModelConfig, layout: CacheLayout, *, gpu: bool = True) -> Limits:
    """Returns the limits with one page and one state, whose steps are as large as the settings allow."""
    limits = _make_limits(config, model, layout, 1, 0, config.max_model_len or model.spec.max_model_len, gpu)
    return replace(limits, num_states=1 if model.spec.recurrent_layers() else 0)


def wanted_slots(config: Config, gpu: bool) -> int:
    """Returns --max-num-seqs or its default. A model with recurrent layers gets fewer if their states do not fit."""
    return config.max_num_seqs or (256 if gpu else 32)


def _weight_bytes(model: ModelConfig, stage: Stage, dtype: str) -> int:
    total = bytes_per_device(model.weights(stage), dtype)
    if model.draft and stage.last:
        total += _weight_bytes(model.draft, model.draft.single_stage(len(stage.devices)), dtype)
    return total


def _page_bytes(model: ModelConfig, layout: CacheLayout, stage: Stage, dtype: str) -> int:
    total = layout.page_bytes(stage, model.kv_format.dtype(dtype))
    if model.draft and layout.draft and stage.last:
        total += _page_bytes(model.draft, layout.draft, model.draft.single_stage(len(stage.devices)), dtype)
    return total


def _make_limits(
    config: Config,
    model: ModelConfig,
    layout: CacheLayout,
    num_pages: int,
    num_states: int,
    max_model_len: int,
    gpu: bool,
) -> Limits:
    max_num_seqs = wanted_slots(config, gpu)
    if num_states:
        max_num_seqs = min(max_num_seqs, state_pool.slots_for_states(config, num_states))
    return Limits(
        max_num_batched_tokens=min(_token_budget(config, gpu), max_num_seqs * max_model_len),
        max_num_seqs=max_num_seqs,
        num_pages=num_pages,
        max_model_len=max_model_len,
        cache=layout,
        gpu=gpu,
        max_logprobs=min(config.max_logprobs, model.spec.vocab_size),
        max_drafts=config.max_drafts,
        num_states=num_states,
        pages_per_copy=_pages_per_copy(model, layout) if config.kv_offloading_size else 0,
        processed_logprobs=config.logprobs_mode == "processed_logprobs",
        pooling=model.spec.pooling.mode if model.spec.pooling else None,
    )


def _pages_per_copy(model: ModelConfig, layout: CacheLayout) -> int:
    """It goes by pages of 16-bit numbers, so that it is known before the type is."""
    page_bytes = max(_page_bytes(model, layout, stage, "bfloat16") for stage in layout.num_arrays)
    return min(max(_BYTES_PER_COPY // page_bytes, 1), _MAX_PAGES_PER_COPY)


def _check_kv_cache_dtype(config: Config, dtype: str) -> None:
    if config.kv_cache_dtype not in ("auto", "fp8", dtype):
        problem = f"--kv-cache-dtype is {config.kv_cache_dtype}, but the model computes in {dtype} here"
        raise StartupError(problem, f"--kv-cache-dtype {dtype} or fp8, or --dtype {config.kv_cache_dtype}")


def _capacity(plan: MemoryPlan) -> tuple[int, float]:
    return plan.limits.max_model_len, plan.limits.concurrency(plan.limits.max_model_len)


def _requested_pages(config: Config, layout: CacheLayout, budgets: list[MemoryBudget]) -> int | None:
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes // max(budget.page for budget in budgets)
    if config.num_gpu_blocks_override:  # The flag counts blocks in all layers, as vLLM does for a uniform model.
        return config.num_gpu_blocks_override * layout.num_groups
    return None


def _count_states(config: Config, layout: CacheLayout, budgets: list[MemoryBudget], length: int, gpu: bool) -> int:
    """Every stage has the same number of recurrent states, so the one with the least room decides."""
    requested_pages = _requested_pages(config, layout, budgets)

    def kv_bytes(budget: MemoryBudget, num_tokens: int) -> int:
        return layout.pages_for_request(num_tokens, _token_budget(config, gpu)) * budget.page

    counts = []
    for budget in budgets:
        if not budget.state:
            continue
        required = kv_bytes(budget, config.max_model_len or 1) + budget.page  # One more page takes padding.
        most = budget.for_caches if gpu else CPU_POOL_CAP // config.devices_per_host
        if requested_pages:
            required = most = (requested_pages + 1) * budget.page
        kv = state_pool.KvBytes(
            required=required,
            longest_request=min(kv_bytes(budget, length) + budget.page, most),
            short_request=kv_bytes(budget, min(length, state_pool.SHORT_REQUEST)),
            most=most,
        )
        counts.append(state_pool.count_states(config, wanted_slots(config, gpu), budget.state, budget.for_caches, kv))
    return min(counts, default=0)


def _count_pages(config: Config, layout: CacheLayout, budgets: list[MemoryBudget], length: int, gpu: bool) -> int:
    """Returns the size of a pool that holds at least one request. Without --max-model-len, that may be a short one.

    Every stage has the same number of pages, so the one with the least room decides.
    """
    tightest = min(budgets, key=lambda budget: (budget.max_pages, -budget.weights))
    chunk = _token_budget(config, gpu)
    required_length = config.max_model_len or 1
    min_pages = layout.pages_for_request(required_length, chunk)

    num_pages = _requested_pages(config, layout, budgets)
    needed = max(min_pages, num_pages or 0)
    if needed > tightest.max_pages:
        whole_pages = ceil_div(required_length, layout.page_size) * layout.page_size
        purpose = f"{num_pages} pages of KV" if needed == num_pages else f"one {whole_pages}-token request"
        working = f", {format_bytes(tightest.working)} to work in" if tightest.working else ""
        states = f", {format_bytes(tightest.states)} for recurrent states" if tightest.states else ""
        problem = (
            f"the model needs {format_bytes(tightest.weights)} a device for weights{working}{states} and "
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
    all_slots_full = wanted_slots(config, gpu=False) * ceil_div(length, layout.page_size) * layout.num_groups
    page_on_a_host = sum(budget.page for budget in budgets) * config.tensor_parallel_size // config.nnodes
    return min(all_slots_full, CPU_POOL_CAP // page_on_a_host)


def _token_budget(config: Config, gpu: bool) -> int:
    return config.max_num_batched_tokens or (8192 if gpu else 512)
