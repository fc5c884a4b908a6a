"""The cheap checks, which every start on a GPU runs."""

import logging

from jaxserve.config.settings import Config
from jaxserve.doctor import machine, rules
from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")


async def insist(config: Config) -> list[str]:
    """Logs each warning, and raises the first failure. Returns the names of the GPUs."""
    if config.device != "cuda":
        return []
    described = await machine.describe(config.devices_a_host)
    findings = rules.judge(described, config)
    # pip's records may be wrong about a plugin that works, so there the engine's own start decides.
    if failure := next((each for each in findings if each.status == "fail" and each.check != "plugin"), None):
        raise StartupError(failure.detail, str(failure.fix))
    for finding in findings:
        if finding.fix:
            log.warning("%s; try: %s", finding.detail, finding.fix)
    return [gpu.name for gpu in described.driver.gpus]
