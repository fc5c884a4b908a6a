"""Installs OpenVINO GenAI in an environment of its own, exports a model for it, and runs it.

It has no HTTP server, so it is timed inside its own process, which favours it a little.
"""

import asyncio
import contextlib
import json
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from launch import CORES

# Exporting a model takes PyTorch, which jaxserve's own environment must not have.
_PACKAGES = ("openvino-genai==2026.4.1.0", "optimum-intel==2.4.0", "torch==2.13.0")
_UNWANTED_PACKAGES = ("openvino-telemetry", "nncf", "torchvision")  # The first would call out. None is needed.
_WORKER = Path(__file__).with_name("openvino_worker.py")


def install(folder: Path, model: str, python: str) -> None:
    """Leaves the environment and the exported model in `folder`. `python` is the interpreter to make it from."""
    programs = folder / "openvino" / "bin"
    marker = folder / "openvino" / "installed.txt"
    if not marker.exists() or marker.read_text() != str(_PACKAGES):
        _run(python, "-m", "venv", programs.parent)
        _run(programs / "pip", "install", "--quiet", *_PACKAGES)
        _run(programs / "pip", "uninstall", "--quiet", "--yes", *_UNWANTED_PACKAGES)
        marker.write_text(str(_PACKAGES))
    exported = _model_folder(folder, model)
    if not (exported / "openvino_detokenizer.xml").exists():
        options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
        _run(programs / "optimum-cli", "export", "openvino", "--model", model, *options, exported)


def _model_folder(folder: Path, model: str) -> Path:
    return folder / f"{Path(model).name}-openvino"


def _run(*command: object) -> None:
    try:
        subprocess.run([*map(str, command)], stdout=sys.stderr, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"OpenVINO could not be set up: {error}") from None


class OpenVino:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def generate(self, prompts: list[list[int]], max_tokens: int) -> tuple[list[list[int]], float]:
        """Runs the prompts as one batch, greedily. Returns their output tokens, and the seconds that it took."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps({"prompts": prompts, "max_tokens": max_tokens}).encode() + b"\n")
        line = await self._process.stdout.readline()
        if not line:
            raise SystemExit("OpenVINO's process ended")
        reply = json.loads(line)
        return reply["outputs"], reply["seconds"]


@contextlib.asynccontextmanager
async def started(folder: Path, model: str) -> AsyncIterator[OpenVino]:
    """Keeps OpenVINO loaded for the length of the block."""
    command = folder / "openvino" / "bin" / "python", _WORKER, _model_folder(folder, model), str(CORES)
    process = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        yield OpenVino(process)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
