"""Has a real engine process run a matmul, an all-reduce and the kernels on the devices."""

import dataclasses

from jaxserve.config.settings import Config
from jaxserve.doctor.finding import Finding
from jaxserve.ipc.messages import SelfTest, SelfTestResult, StartupFailure
from jaxserve.models.model_config import ModelConfig
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import engine_environment
from jaxserve.supervisor.one_shot import run_one_shot
from jaxserve.supervisor.restart_policy import in_safe_mode


async def check_devices(config: Config, model: ModelConfig | None) -> list[Finding]:
    """Tests the devices of each replica. Of all but the first, it reports only failures."""
    findings = await _check_replica(config, model, 0)
    num_replicas = config.data_parallel_size if config.device == "cuda" else 1
    for replica in range(1, num_replicas):
        for finding in await _check_replica(config, model, replica):
            if finding.status == "fail":
                findings.append(dataclasses.replace(finding, check=f"replica {replica}"))
    return findings


async def _check_replica(config: Config, model: ModelConfig | None, replica: int) -> list[Finding]:
    """Runs the self-test. If a GPU engine crashes in it, a second run shows whether safe mode would help."""
    result = await _run_self_test(config, model, replica)
    if isinstance(result, SelfTestResult):
        return [Finding(check, "ok", detail) for check, detail in result.details.items()]
    if isinstance(result, StartupFailure):
        return [Finding("devices", "fail", result.problem, result.fix)]

    fix = result.signature.fix
    safe_config = in_safe_mode(config)
    if config.device == "cuda" and safe_config != config:
        safe_result = await _run_self_test(safe_config, model, replica)
        if isinstance(safe_result, SelfTestResult):
            backend = safe_config.attention_backend
            fix = f"--attention-backend {backend} --enforce-eager --disable-custom-all-reduce, which pass here"
    return [Finding("devices", "fail", result.summary, fix)]


async def _run_self_test(
    config: Config, model: ModelConfig | None, replica: int
) -> SelfTestResult | StartupFailure | EngineCrash:
    # The engine takes only the memory that it uses, so that it can run beside a server.
    environment = engine_environment(config, replica) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    result = await run_one_shot(environment, SelfTest(config, model))
    assert isinstance(result, SelfTestResult | StartupFailure | EngineCrash)
    return result
