"""Says whether and how a model fits on a kind of GPU. Needs only its config.json."""

import argparse
import dataclasses
import json
from dataclasses import dataclass

from jaxserve.architecture import Architecture
from jaxserve.checkpoint import hub
from jaxserve.checkpoint.hf_config import check_length, read_architecture
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config import Config
from jaxserve.engine import sizing
from jaxserve.errors import StartupError
from jaxserve_sharding.gpus import GPUS, Gpu
from jaxserve_sharding.memory import GIB

SHORT_REQUEST = 2048  # Tokens; a typical chat, for the second figure of concurrency.


@dataclass(frozen=True)
class Plan:
    """Its fields are the keys of --json."""

    fits: bool
    gpu: str
    devices: int
    dtype: str
    usable_bytes_per_device: int
    weights_bytes_per_device: int
    working_bytes_per_device: int
    advice: list[str]
    problem: str | None = None
    kv_cache_bytes_per_device: int = 0
    kv_cache_tokens: int = 0
    max_model_len: int = 0
    max_num_seqs: int = 0
    max_concurrency: float = 0  # Requests of `max_model_len` that the pool holds.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", metavar="NAME", help=", ".join(GPUS))
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    add_flags(parser)
    parser.usage = "%(prog)s MODEL --gpu NAME [flags of serve] [--json]"


def run(arguments: argparse.Namespace) -> int:
    config = config_from(arguments)
    if not (gpu := GPUS.get((arguments.gpu or "").strip().lower())):
        problem = f"there is no GPU named {arguments.gpu}" if arguments.gpu else "no GPU was given"
        raise StartupError(problem, f"--gpu with one of {', '.join(GPUS)}")
    if config.device == "cpu":
        raise StartupError("plan is for GPUs, but --device is cpu", "--device cuda")
    model = read_architecture(hub.locate(config.model, config.revision, config.download_dir, ["config.json"]).folder)
    check_length(model, config.max_model_len)
    plan = make_plan(config, model, gpu)
    print(json.dumps(dataclasses.asdict(plan), indent=2) if arguments.json else _table(plan, config, model))
    return 0 if plan.fits else 1


def make_plan(config: Config, model: Architecture, gpu: Gpu) -> Plan:
    dtype = sizing.gpu_dtype(config.dtype, model.dtype, gpu.capability[0])
    usable = int(gpu.memory * config.gpu_memory_utilization)
    common = gpu.name, config.tensor_parallel_size, dtype, usable
    try:
        limits, budget = sizing.plan_limits(config, model, dtype, gpu=True, usable=usable)
    except sizing.NoRoom as refusal:
        larger = (other for other in sorted(GPUS.values(), key=lambda each: each.memory) if other.memory > gpu.memory)
        elsewhere = [f"--gpu {other.name}" for other in larger if _fits(config, model, dtype, other)]
        advice = refusal.advice + elsewhere[:1] or [refusal.fix]
        return Plan(False, *common, refusal.budget.weights, refusal.budget.working, advice, refusal.problem)
    tokens, advice = limits.pages * limits.page_size, []
    if limits.max_length < (config.max_model_len or model.max_length):
        whole = dataclasses.replace(config, max_model_len=model.max_length)
        changes = sizing.changes_that_fit(whole, model, dtype, usable)
        advice = [f"{change} would hold the model's whole {model.max_length} tokens" for change in changes]
    return dataclasses.replace(
        Plan(True, *common, budget.weights, budget.working, advice),
        kv_cache_bytes_per_device=limits.pages * budget.page,
        kv_cache_tokens=tokens,
        max_model_len=limits.max_length,
        max_num_seqs=limits.slots,
        max_concurrency=round(tokens / limits.max_length, 2),
    )


def _fits(config: Config, model: Architecture, dtype: str, gpu: Gpu) -> bool:
    try:
        sizing.plan_limits(config, model, dtype, gpu=True, usable=int(gpu.memory * config.gpu_memory_utilization))
    except sizing.NoRoom:
        return False
    return True


def _table(plan: Plan, config: Config, model: Architecture) -> str:
    def size(count: int, note: str = "") -> tuple[str, str]:
        return f"{count / GIB:.2f} GiB", note

    share = f"{config.gpu_memory_utilization:g} of {GPUS[plan.gpu].memory / GIB:.1f} GiB"
    rows = {
        "usable, on each GPU": size(plan.usable_bytes_per_device, share),
        "  weights": size(plan.weights_bytes_per_device),
        "  working memory": size(plan.working_bytes_per_device, "an estimate"),
    }
    if plan.fits:
        rows["  KV pool"] = size(plan.kv_cache_bytes_per_device, f"{plan.kv_cache_tokens:,} tokens across the GPUs")
        rows["longest context"] = f"{plan.max_model_len:,}", f"the model allows {model.max_length:,}"
        for length in sorted({plan.max_model_len, min(SHORT_REQUEST, plan.max_model_len)}, reverse=True):
            held = plan.kv_cache_tokens // length
            note = f"--max-num-seqs is the limit; the pool holds {held:,}" if held > plan.max_num_seqs else ""
            rows[f"requests of {length:,} at once"] = f"{min(held, plan.max_num_seqs):,}", note
    verdict = "fits" if plan.fits else "does not fit"
    lines = [f"{config.model} {verdict} on {plan.devices} x {plan.gpu}, in {plan.dtype}.", ""]
    lines += [f"{name:<30}{value:>12}   {note}".rstrip() for name, (value, note) in rows.items()]
    if plan.problem:
        lines += ["", f"{plan.problem[0].upper()}{plan.problem[1:]}. Any one of these would make it fit:"]
    elif plan.advice:
        lines += ["", "The context is shorter than the model's own:"]
    return "\n".join([*lines, *(f"  {advice}" for advice in plan.advice)])
