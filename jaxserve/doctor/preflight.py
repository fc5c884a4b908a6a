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
    if failure := next((finding for finding in findings if finding.status == "fail"), None):
        raise StartupError(failure.detail, str(failure.fix))
    for finding in findings:
        if finding.status == "warn":
            log.warning("%s; try: %s", finding.detail, finding.fix)
