"""Checks this machine, and says how to fix what is wrong with it."""

import argparse
import asyncio
import dataclasses
import json
import logging
from collections.abc import Iterator

from jaxserve.api.auth import load_tls
from jaxserve.api.sockets import address, check_free
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config.settings import Config
from jaxserve.doctor import machine, rules
from jaxserve.doctor.finding import Finding
from jaxserve.doctor.self_test import try_devices
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning import advice, memory
from jaxserve.supervisor.environment import resolve_device
from jaxserve.supervisor.multihost import leader
from jaxserve.supervisor.multihost.channel import cluster_secret
from jaxserve_sharding.memory import format_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the checks as JSON")
    add_flags(parser)
    parser.usage = "%(prog)s [MODEL] [flags of serve] [--json]"


def run(arguments: argparse.Namespace) -> int:
    config = dataclasses.replace(resolve_device(config_from(arguments, needs_model=False)), api_key=())
    logging.getLogger("jaxserve").setLevel(logging.WARNING)
    findings = asyncio.run(_check(config))
    failures = sum(finding.status == "fail" for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": not failures, "checks": [*map(dataclasses.asdict, findings)]}, indent=2))
    else:
        for finding in findings:
            print(f"{finding.status if finding.status in ('ok', 'skip') else finding.status.upper():<6}", end="")
            print(f"{finding.check:<13}{finding.detail}" + (f"\n{'':19}try: {finding.fix}" if finding.fix else ""))
        print(f"\n{failures} of {len(findings)} checks failed." if failures else "\nNo check failed.")
    return 1 if failures else 0


async def _check(config: Config) -> list[Finding]:
    described = await machine.describe(config.devices_a_host) if config.device == "cuda" else None
    on_cpu = Finding("device", "ok", "the CPU, so the checks of GPUs are left out; --device cuda runs them")
    findings = rules.judge(described, config) if described else [on_cpu]
    unusable = [each.check for each in findings if each.status == "fail" and each.check in ("driver", "plugin", "gpus")]
    findings += [*_listening(config), *([_meeting(config)] if config.nnodes > 1 else [])]
    finding, model = _checkpoint(config)
    findings.append(finding)
    if unusable:
        return [*findings, Finding("devices", "skip", f"nothing can run until the {unusable[0]} check passes")]
    if model:
        findings.append(_fit(config, model, described))
    return findings + await try_devices(config, model)


def _listening(config: Config) -> Iterator[Finding]:
    ports = ("http port", config.port, "--port"), ("grpc port", config.grpc_port, "--grpc-port")
    for check, port, flag in ports[: 1 if config.node_rank else 2]:
        try:
            check_free(config.host, port, flag)
            yield Finding(check, "ok", f"{address(config.host, port)} is free")
        except StartupError as error:
            yield Finding.of(check, error)
    try:
        if load_tls(config):
            yield Finding("tls", "ok", "the certificate and its key belong together")
    except StartupError as error:
        yield Finding.of("tls", error)


def _meeting(config: Config) -> Finding:
    try:
        cluster_secret(config)
        if config.node_rank == 0:
            leader.listen(config).close()
    except StartupError as error:
        return Finding.of("hosts", error)
    return Finding("hosts", "ok", "this host can take its part; the others and the network are checked by serve")


def _checkpoint(config: Config) -> tuple[Finding, ModelConfig | None]:
    if not config.model:
        return Finding("checkpoint", "skip", "no model was given"), None
    try:
        model = open_model(config, download_weights=False)
    except StartupError as error:
        return Finding.of("checkpoint", error), None
    weights = "every tensor is there" if model.tensors else "the weights are not on this machine, and were not checked"
    return Finding("checkpoint", "ok", f"the config and tokenizer load; {weights}"), model.model_config


def _fit(config: Config, model: ModelConfig, described: machine.Machine | None) -> Finding:
    try:
        if described:
            gpu = min(described.driver.gpus, key=lambda each: each.memory)
            dtype = memory.gpu_dtype(config.dtype, model.dtype, gpu.capability[0])
            usable = int(gpu.memory * config.gpu_memory_utilization)
        else:
            dtype = next(
                each for each in (config.dtype, model.dtype, "float32") if each in ("bfloat16", "float16", "float32")
            )
            usable = memory.host_bytes() // config.devices_a_host
        limits, budgets = advice.plan_limits(config, model, dtype, gpu=bool(described), usable=usable)
    except StartupError as error:
        return Finding.of("fit", error)
    weights, tokens = format_bytes(max(budget.weights for budget in budgets)), limits.pages * limits.page_size
    held = f"{weights} of weights a device, and about {tokens:,} KV tokens"
    return Finding("fit", "ok", held)
