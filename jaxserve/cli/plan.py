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
from jaxserve.checkpoint.draft import open_draft_for_planning, with_resolved_method
from jaxserve.checkpoint.open import open_for_planning
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.cli.plan_table import format_plan
from jaxserve.config.settings import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.ipc.messages import AotCompile, AotCompileResult, StartupFailure
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.plan import make_plan
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import aot_environment
from jaxserve.supervisor.one_shot import run_one_shot
from jaxserve_sharding.gpus import GPUS, Gpu, cuda_of_driver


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
    gpu = _find_gpu(arguments.gpu)
    if config.device == "cpu":
        raise StartupError("plan is for GPUs, but --device is cpu", "--device cuda")
    model = _read_model(config)
    config = with_resolved_method(config, model)
    if arguments.driver_version and not arguments.compile:
        raise StartupError("--driver-version matters only to the compiler", "add --compile")

    plan, limits = make_plan(config, model, gpu)
    compiled = None
    if arguments.compile:
        cuda = _cuda_version(arguments.driver_version or "575")
        if plan.weights_bytes_per_device < plan.usable_bytes_per_device:
            compiled = _compile(config, model, gpu, cuda)
            plan, limits = make_plan(config, model, gpu, compiled.working_bytes)

    if arguments.json:
        fields = dataclasses.asdict(plan)
        if arguments.compile:
            fields["compiled"] = compiled and msgspec.structs.asdict(compiled)
        print(json.dumps(fields, indent=2))
    else:
        print(format_plan(plan, limits, config, model, compiled))
    return 0 if plan.fits else 1


def _find_gpu(name: str | None) -> Gpu:
    gpu = GPUS.get((name or "").strip().lower())
    if gpu is None:
        problem = f"plan knows no GPU named {name}" if name else "no GPU was given"
        raise StartupError(problem, f"--gpu with one of {', '.join(GPUS)}; on any other, jaxserve doctor MODEL")
    return gpu


def _read_model(config: Config) -> ModelConfig:
    folder = hub.locate(config.model, config.revision, config.download_dir, hub.CONFIG_FILES).folder
    model = read_model_config(folder, config)
    with contextlib.suppress(StartupError):  # The weights need not be here.
        model = open_for_planning(folder, model)
    check_length(model, config.max_model_len)
    return open_draft_for_planning(config, folder, model)


def _cuda_version(driver: str) -> tuple[int, int]:
    """Returns the newest CUDA that a driver supports."""
    match = re.fullmatch(r"[rR]?(\d{3})(\.\d+)*", driver.strip())
    if not match:
        raise StartupError(f"--driver-version cannot be {driver!r}", "what nvidia-smi shows, such as 535 or 535.104.05")
    cuda = cuda_of_driver(int(match[1]))
    if not cuda:
        fix = "525 or later; with NVIDIA's cuda-compat-12-8 package, 570"
        raise StartupError(f"driver {driver} is too old for CUDA 12", fix)
    return cuda


def _compile(config: Config, model: ModelConfig, gpu: Gpu, cuda: tuple[int, int]) -> AotCompileResult:
    request = AotCompile(dataclasses.replace(config, device="cuda", api_key=()), model, gpu.name, cuda)
    result = asyncio.run(run_one_shot(aot_environment(), request))
    if isinstance(result, StartupFailure):
        raise StartupError(result.problem, result.fix)
    if isinstance(result, EngineCrash):
        raise EngineCrashError(result.summary, result.signature.fix)
    assert isinstance(result, AotCompileResult)
    return result
