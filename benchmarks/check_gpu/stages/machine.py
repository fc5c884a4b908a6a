"""Records what is installed, and runs `jaxserve doctor`."""

import importlib.metadata
import json
import platform
import re
import subprocess
import sys

from check_gpu.check import Check
from check_gpu.llama import model_folder
from check_gpu.report import Figure

_PACKAGES = re.compile(r"jax|jaxlib|jax.cuda\d+.plugin|flax|numpy|grpcio|nvidia.(cublas|cudnn|nccl)(.cu\d+)?")


def doctor(check: Check) -> None:
    versions = {f"{each.name} {each.version}" for each in importlib.metadata.distributions() if _is_of_interest(each)}
    check.record("versions", Figure(", ".join([f"Python {platform.python_version()}", *sorted(versions)])))

    command = [sys.executable, "-P", "-m", "jaxserve", "doctor", str(model_folder(check)), "--load-format=dummy"]
    command += [f"--device={check.device}", "--port=0", "--grpc-port=0", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if not done.stdout:
        raise RuntimeError(f"jaxserve doctor ended with status {done.returncode}")
    for finding in json.loads(done.stdout)["checks"]:
        text = f"{finding['status']}: {finding['detail']}" + (f"; try: {finding['fix']}" if finding["fix"] else "")
        check.record(finding["check"], Figure(text, ok=finding["status"] != "fail"))


def _is_of_interest(package: importlib.metadata.Distribution) -> bool:
    return bool(_PACKAGES.fullmatch(package.metadata.get("Name") or ""))
