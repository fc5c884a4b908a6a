"""Checks this machine, and says how to fix what is wrong with it."""

import argparse
import asyncio
import dataclasses
import json
import logging

from jaxserve.api.sockets import address, check_free
from jaxserve.api.tls import load_tls
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config.settings import Config
from jaxserve.doctor.finding import Finding
from jaxserve.doctor.machine import MachineInfo, describe_machine
from jaxserve.doctor.rules import check_machine
from jaxserve.doctor.self_test import check_devices
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning import advice, placement
from jaxserve.planning.host_memory import cpu_device_bytes
from jaxserve.supervisor.environment import resolve_device
from jaxserve.supervisor.multihost.channel import cluster_secret
from jaxserve.supervisor.multihost.ports import listen_for_followers
from jaxserve_sharding.byte_sizes import format_bytes

_NEEDED_TO_RUN = ("driver", "plugin", "gpus")  # If one of these checks fails, nothing can run on the devices.
_STATUS_WIDTH = 6
_CHECK_WIDTH = 13


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")
    add_flags(parser)
    parser.usage = "%(prog)s [MODEL] [flags of serve] [--json]"


def run(arguments: argparse.Namespace) -> int:
    config = resolve_device(config_from(arguments, needs_model=False))
    config = dataclasses.replace(config, api_key=())
    logging.getLogger("jaxserve").setLevel(logging.WARNING)
    findings = asyncio.run(_run_checks(config))

    num_failures = sum(finding.status == "fail" for finding in findings)
    if arguments.json:
        checks = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"ok": not num_failures, "checks": checks}, indent=2))
    else:
        for finding in findings:
            _print_finding(finding)
        print(f"\n{num_failures} of {len(findings)} checks failed." if num_failures else "\nNo check failed.")
    return 1 if num_failures else 0


def _print_finding(finding: Finding) -> None:
    status = finding.status.upper() if finding.status in ("warn", "fail") else finding.status
    print(f"{status:<{_STATUS_WIDTH}}{finding.check:<{_CHECK_WIDTH}}{finding.detail}")
    if finding.fix:
        indent = " " * (_STATUS_WIDTH + _CHECK_WIDTH)
        print(f"{indent}try: {finding.fix}")


async def _run_checks(config: Config) -> list[Finding]:
    machine = None
    if config.device == "cuda":
        machine = await describe_machine(config)
        findings = check_machine(machine, config)
    else:
        findings = [Finding("device", "ok", "the CPU, so the checks of GPUs are left out; --device cuda runs them")]

    findings.append(_check_port("http port", config.host, config.port, "--port"))
    if config.node_rank == 0:
        findings.append(_check_port("grpc port", config.host, config.grpc_port, "--grpc-port"))
    if config.ssl_certfile:
        findings.append(_check_tls(config))
    if config.nnodes > 1:
        findings.append(_check_multihost(config))
    checkpoint_finding, model = _check_checkpoint(config)
    findings.append(checkpoint_finding)

    for finding in findings:
        if finding.status == "fail" and finding.check in _NEEDED_TO_RUN:
            return [*findings, Finding("devices", "skip", f"nothing can run until the {finding.check} check passes")]
    if model:
        findings.append(_check_fit(config, model, machine))
    findings += await check_devices(config, model)
    return findings


def _check_port(check: str, host: str, port: int, flag: str) -> Finding:
    try:
        check_free(host, port, flag)
    except StartupError as error:
        return Finding.from_error(check, error)
    return Finding(check, "ok", f"{address(host, port)} is free")


def _check_tls(config: Config) -> Finding:
    try:
        load_tls(config)
    except StartupError as error:
        return Finding.from_error("tls", error)
    return Finding("tls", "ok", "the certificate and its key belong together")


def _check_multihost(config: Config) -> Finding:
    try:
        cluster_secret(config)
        if config.node_rank == 0:
            listen_for_followers(config).close()
    except StartupError as error:
        return Finding.from_error("hosts", error)
    return Finding("hosts", "ok", "this host can take its part; the others and the network are checked by serve")


def _check_checkpoint(config: Config) -> tuple[Finding, ModelConfig | None]:
    """Opens the checkpoint without downloading its weights. Returns the model too, if it opens."""
    if not config.model:
        return Finding("checkpoint", "skip", "no model was given"), None
    try:
        model = open_model(config, download_weights=False)
    except StartupError as error:
        return Finding.from_error("checkpoint", error), None
    weights = "every tensor is there" if model.tensors else "the weights are not on this machine, and were not checked"
    if model.model_config.draft:
        draft_weights = "has every tensor" if model.draft_tensors else "its weights were not checked"
        weights += f"; the draft matches the model, and {draft_weights}"
    return Finding("checkpoint", "ok", f"the config and tokenizer load; {weights}"), model.model_config


def _check_fit(config: Config, model: ModelConfig, machine: MachineInfo | None) -> Finding:
    """Checks that the model fits in memory. `machine` is None on a CPU."""
    try:
        if machine:
            smallest_gpu = min(machine.driver.gpus, key=lambda gpu: gpu.total_bytes)
            dtype = placement.gpu_dtype(config.dtype, model.spec, smallest_gpu.capability[0])
            usable_bytes = int(smallest_gpu.total_bytes * config.gpu_memory_utilization)
        else:
            dtype = _cpu_dtype(config.dtype, model.spec.dtype)
            usable_bytes = cpu_device_bytes(config)
        limits, budgets = advice.plan_limits(config, model, dtype, gpu=bool(machine), usable=usable_bytes)
    except StartupError as error:
        return Finding.from_error("fit", error)
    weight_bytes = max(budget.weights for budget in budgets)
    kv_tokens = limits.kv_cache_tokens
    return Finding("fit", "ok", f"{format_bytes(weight_bytes)} of weights a device, and about {kv_tokens:,} KV tokens")


def _cpu_dtype(requested: str, checkpoint_dtype: str) -> str:
    """Estimates the type that a CPU engine would choose, without timing a matmul as the engine may."""
    if requested != "auto":
        return requested
    if checkpoint_dtype in ("bfloat16", "float16"):
        return checkpoint_dtype
    return "float32"
