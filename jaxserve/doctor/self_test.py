"""Has a real engine process run a product, a collective and a kernel on the devices."""

from jaxserve.config.settings import Config
from jaxserve.doctor.finding import Finding
from jaxserve.ipc.messages import SelfTest, SelfTestResult, StartupFailure
from jaxserve.models.model_config import ModelConfig
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve.supervisor.environment import engine_environment
from jaxserve.supervisor.one_shot import run_errand
from jaxserve.supervisor.supervisor import in_safe_mode


async def try_devices(config: Config, model: ModelConfig | None) -> list[Finding]:
    """If a GPU engine crashes, a second one shows whether safe mode would help."""
    outcome = await _examine(config, model)
    if isinstance(outcome, SelfTestResult):
        return [Finding(check, "ok", detail) for check, detail in outcome.trials.items()]
    if isinstance(outcome, StartupFailure):
        return [Finding("devices", "fail", outcome.problem, outcome.fix)]
    fix, safe = outcome.sign.fix, in_safe_mode(config)
    if config.device == "cuda" and safe != config and isinstance(await _examine(safe, model), SelfTestResult):
        fix = (
            f"--attention-backend {safe.attention_backend} --enforce-eager --disable-custom-all-reduce, which pass here"
        )
    return [Finding("devices", "fail", outcome.summary, fix)]


async def _examine(config: Config, model: ModelConfig | None) -> SelfTestResult | StartupFailure | EngineCrash:
    # It takes only the memory that it uses, so that it can run beside a server.
    environment = engine_environment(config) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    outcome = await run_errand(environment, SelfTest(config, model))
    assert isinstance(outcome, SelfTestResult | StartupFailure | EngineCrash)
    return outcome
