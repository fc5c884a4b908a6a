"""Runs doctor's cheap checks before every start on a GPU."""

import logging

from jaxserve.config.settings import Config
from jaxserve.doctor.machine import describe_machine
from jaxserve.doctor.rules import check_machine
from jaxserve.errors import StartupError

log = logging.getLogger("jaxserve")


async def check_gpus(config: Config) -> list[str]:
    """Raises the first failure, or else logs each warning. Returns the names of the GPUs, or none on a CPU."""
    if config.device != "cuda":
        return []
    machine = await describe_machine(config)
    findings = check_machine(machine, config)
    for finding in findings:
        # pip's records may be wrong about a plugin that works, so the engine's own start decides that check.
        if finding.status == "fail" and finding.check != "plugin":
            raise StartupError(finding.detail, str(finding.fix))
    for finding in findings:
        if finding.fix:
            log.warning("%s; try: %s", finding.detail, finding.fix)
    return [gpu.name for gpu in machine.driver.gpus]
