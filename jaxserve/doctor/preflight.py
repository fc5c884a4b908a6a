"""The cheap checks, which every start on a GPU runs."""

import logging

from jaxserve.config import Config
from jaxserve.doctor import machine, rules
from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")


async def insist(config: Config) -> None:
    """Logs each warning, and raises the first failure."""
    if config.device != "cuda":
        return
    findings = rules.judge(await machine.describe(config.tensor_parallel_size), config)
    # pip's records may be wrong about a plugin that works, so there the engine's own start decides.
    if failure := next((each for each in findings if each.status == "fail" and each.check != "plugin"), None):
        raise StartupError(failure.detail, str(failure.fix))
    for finding in findings:
        if finding.fix:
            log.warning("%s; try: %s", finding.detail, finding.fix)
