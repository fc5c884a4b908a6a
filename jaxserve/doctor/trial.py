"""Has a real engine process run a product, a collective and a kernel on the devices."""

from jaxserve.architecture import Architecture
from jaxserve.config import Config
from jaxserve.doctor.finding import Finding
from jaxserve.messages import Examine, Passed, Refusal
from jaxserve.supervisor.death import Death
from jaxserve.supervisor.environment import engine_environment
from jaxserve.supervisor.errand import run_errand
from jaxserve.supervisor.supervisor import in_safe_mode


async def try_devices(config: Config, model: Architecture | None) -> list[Finding]:
    """If a GPU engine crashes, a second one shows whether safe mode would help."""
    outcome = await _examine(config, model)
    if isinstance(outcome, Passed):
        return [Finding(check, "ok", detail) for check, detail in outcome.trials.items()]
    if isinstance(outcome, Refusal):
        return [Finding("devices", "fail", outcome.problem, outcome.fix)]
    fix, safe = outcome.sign.fix, in_safe_mode(config)
    if config.device == "cuda" and safe != config and isinstance(await _examine(safe, model), Passed):
        fix = (
            f"--attention-backend {safe.attention_backend} --enforce-eager --disable-custom-all-reduce, which pass here"
        )
    return [Finding("devices", "fail", outcome.summary, fix)]


async def _examine(config: Config, model: Architecture | None) -> Passed | Refusal | Death:
    # It takes only the memory that it uses, so that it can run beside a server.
    environment = engine_environment(config) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    outcome = await run_errand(environment, Examine(config, model))
    assert isinstance(outcome, Passed | Refusal | Death)
    return outcome
