"""Says whether and how a model fits on a kind of GPU. Needs only its config.json."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import re

import msgspec

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.configs import check_length, read_model_config
from jaxserve.checkpoint.open import open_tensors
from jaxserve.checkpoint.tied_head import untie_stored_head
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config.settings import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.ipc.messages import AotCompile, AotCompileResult, StartupFailure
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.plan import Plan, make_plan
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import aot_environment
from jaxserve.supervisor.one_shot import run_one_shot
from jaxserve_sharding.gpus import GPUS, Gpu, cuda_of_driver
from jaxserve_sharding.memory import GIB

SHORT_REQUEST = 2048  # Tokens; a typical chat, for the second figure of concurrency.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", metavar="NAME", help=", ".join(GPUS))
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_argument("--compile", action="store_true", help="compile for those GPUs, with the compile extra")
    parser.add_argument(
        "--driver-version", metavar="N", help="of their driver, such as 535, for --compile (default: 575)"
    )
    add_flags(parser, shown=("model", "placement", "memory", "scheduling", "kernels", "adapters"))
    parser.usage = "%(prog)s MODEL --gpu NAME [flags of serve] [--compile] [--json]"


def run(arguments: argparse.Namespace) -> int:
    config = config_from(arguments)
    if not (gpu := GPUS.get((arguments.gpu or "").strip().lower())):
        problem = f"plan knows no GPU named {arguments.gpu}" if arguments.gpu else "no GPU was given"
        raise StartupError(problem, f"--gpu with one of {', '.join(GPUS)}; on any other, jaxserve doctor MODEL")
    if config.device == "cpu":
        raise StartupError("plan is for GPUs, but --device is cpu", "--device cuda")
    folder = hub.locate(config.model, config.revision, config.download_dir, hub.CONFIG_FILES).folder
    model = read_model_config(folder, config)
    with contextlib.suppress(StartupError):  # The weights need not be here.
        model = untie_stored_head(model, open_tensors(folder), folder)
    check_length(model, config.max_model_len)
    if arguments.driver_version and not arguments.compile:
        raise StartupError("--driver-version matters only to the compiler", "add --compile")
    plan, compiled = make_plan(config, model, gpu), None
    if arguments.compile:
        cuda = _cuda(arguments.driver_version or "575")
        if plan.weights_bytes_per_device < plan.usable_bytes_per_device:
            compiled = _compile(config, model, gpu, cuda)
            plan = make_plan(config, model, gpu, compiled.working_bytes)
    if arguments.json:
        more = {"compiled": compiled and msgspec.structs.asdict(compiled)} if arguments.compile else {}
        print(json.dumps(dataclasses.asdict(plan) | more, indent=2))
    else:
        print(_table(plan, config, model, compiled))
    return 0 if plan.fits else 1


def _cuda(driver: str) -> tuple[int, int]:
    if not (number := re.fullmatch(r"[rR]?(\d{3})(\.\d+)*", driver.strip())):
        raise StartupError(f"--driver-version cannot be {driver!r}", "what nvidia-smi shows, such as 535 or 535.104.05")
    if not (cuda := cuda_of_driver(int(number[1]))):
        fix = "525 or later; with NVIDIA's cuda-compat-12-8 package, 570"
        raise StartupError(f"driver {driver} is too old for CUDA 12", fix)
    return cuda


def _compile(config: Config, model: ModelConfig, gpu: Gpu, cuda: tuple[int, int]) -> AotCompileResult:
    question = AotCompile(dataclasses.replace(config, device="cuda", api_key=()), model, gpu.name, cuda)
    outcome = asyncio.run(run_one_shot(aot_environment(), question))
    if isinstance(outcome, StartupFailure):
        raise StartupError(outcome.problem, outcome.fix)
    if isinstance(outcome, EngineCrash):
        raise EngineCrashError(outcome.summary, outcome.signature.fix)
    assert isinstance(outcome, AotCompileResult)
    return outcome


def _table(plan: Plan, config: Config, model: ModelConfig, compiled: AotCompileResult | None) -> str:
    def size(count: int, note: str = "") -> tuple[str, str]:
        return f"{count / GIB:.2f} GiB", note

    share = f"{config.gpu_memory_utilization:g} of {GPUS[plan.gpu].memory / GIB:.1f} GiB"
    rows = {
        "usable, on each GPU": size(plan.usable_bytes_per_device, share),
        "  weights": size(plan.weights_bytes_per_device, "in the stage with most" if len(plan.stages) > 1 else ""),
        "  working memory": size(plan.working_bytes_per_device, "by the compiler" if compiled else "an estimate"),
    }
    if plan.fits:
        rows["  KV pool"] = size(plan.kv_cache_bytes_per_device, f"{plan.kv_cache_tokens:,} tokens across the GPUs")
        rows["longest context"] = f"{plan.max_model_len:,}", f"the model allows {model.max_length:,}"
        for length in sorted({plan.max_model_len, min(SHORT_REQUEST, plan.max_model_len)}, reverse=True):
            held = plan.kv_cache_tokens // length
            note = f"--max-num-seqs is the limit; the pool holds {held:,}" if held > plan.max_num_seqs else ""
            rows[f"requests of {length:,} at once"] = f"{min(held, plan.max_num_seqs):,}", note
    for number, stage in enumerate(plan.stages if len(plan.stages) > 1 else (), 1):
        pool = f", and {size(stage.kv_cache_bytes_per_device)[0]} of KV" if plan.fits else ""
        rows[f"stage {number}: {stage.layers} layers"] = size(stage.weights_bytes_per_device, f"of weights{pool}")
    if compiled:
        packed = any(scheme.packed for _, scheme in model.schemes)
        outside = (
            f"and {compiled.decode_launches_outside_graphs} launches outside them, for {compiled.decode_tokens} streams"
        )
        rows |= {
            "attention, as compiled": (compiled.attention_backend, ""),
            **({"packed products, as compiled": (compiled.linear_backend, "")} if packed else {}),
            "all-reduces in a step": (str(compiled.all_reduces), ""),
            "CUDA graphs in a decode step": (str(compiled.decode_cuda_graphs), outside),
            "NCCL calls in it": (str(compiled.decode_nccl_calls), ""),
        }
    verdict = "fits" if plan.fits else "does not fit"
    quantised = f" with {model.quantization} weights" if model.quantization else ""
    hosts = f" in {plan.hosts} hosts (--nnodes {plan.hosts})" if plan.hosts > 1 else ""
    lines = [f"{config.model} {verdict} on {plan.devices} x {plan.gpu}{hosts}, in {plan.dtype}{quantised}.", ""]
    lines += [f"{name:<30}{value:>12}   {note}".rstrip() for name, (value, note) in rows.items()]
    if len(plan.layouts) > 1 and any(each.kv_cache_tokens for each in plan.layouts):
        lines += ["", "KV tokens in each layout of these GPUs, by the estimate:"]
        for each in plan.layouts:
            layout = f"  -tp {each.tensor_parallel_size} -pp {each.pipeline_parallel_size}"
            lines.append(f"{layout:<30}{f'{each.kv_cache_tokens:,}' if each.kv_cache_tokens else 'no fit':>12}")
    if plan.problem:
        lines += [
            "",
            f"{plan.problem[0].upper()}{plan.problem[1:]}. Any one of these would make it fit:",
        ]
    elif plan.advice:
        lines += ["", "Worth a look, with your other flags:"]
    return "\n".join([*lines, *(f"  {advice}" for advice in plan.advice)])
