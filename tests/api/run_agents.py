"""Runs the examples of docs/agents.md with the real agents. `scripts/check-release agents` runs this.

Its arguments are a folder with `codex` and `claude`, and optionally the models to serve.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.support import reciter
from tests.support.agents import TEMPLATE
from tests.support.servers import Server

PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text(encoding="utf-8")
# Each has a number of attempts. The agents sample, and a small model sometimes goes astray.
MODELS = {"ibm-granite/granite-4.0-350m": 2, "HuggingFaceTB/SmolLM3-3B": 3}
NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"}
CODEX_OFFLINE = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"


def recited_call(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {json.dumps(arguments)}}}</tool_call>'


# The last script's marker is only in a file, so the model says its answer only if the agent has read that.
SCRIPTS = {
    "codex": ["<think>I will use the shell.</think>", recited_call("exec_command", {"cmd": "cat note.txt"})],
    "claude": ["<think>I will use Bash.</think>", recited_call("Bash", {"command": "cat note.txt"})],
    "note": ["<think>Now I know.</think>", "It is 17", " degrees."],
}


def blocks(language, server):
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    return [code.replace("127.0.0.1:8000", server.http_address) for code in found]


def finishes_task(name, server, command, **options):
    """Says whether an agent gives the answer that only its tool knows. If so, its later requests must hit the cache."""
    before = server.metrics()
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, stdin=subprocess.DEVNULL, **options)
    except subprocess.TimeoutExpired:
        print(f"{name}: no answer in time", flush=True)
        return False
    used = server.metrics() - before
    cached, prompt = (int(used[f"vllm:{each}_total"]) for each in ("prefix_cache_hits", "prefix_cache_queries"))
    print(f"{name}: {cached} of {prompt} prompt tokens cached; {done.stdout.strip()[-200:]!r}", flush=True)
    # An example may have a second task, whose output is a record.
    answer, _, record = done.stdout.partition("city='Bergen'")
    if done.returncode or "17" not in answer or (record and "degrees=17" not in record):
        print(done.stderr[-2000:])
        return False
    assert cached > prompt / 4
    return True


def run_sdks(model, folder):
    with Server(folder / "server", model, "--served-model-name=granite", "--max-model-len=8192", small=False) as server:
        for code in blocks("python", server.ready()):
            name = f"{model}, {code.split()[1]}"
            attempt = partial(finishes_task, name, server, [sys.executable, "-c", code], env=os.environ | NO_TELEMETRY)
            assert any(attempt() for _ in range(MODELS.get(model, 1))), server.log


def run_coding_agents(programs, folder):
    model = reciter.write(folder / "model", SCRIPTS, TEMPLATE, special=["<|im_start|>"])
    (folder / "note.txt").write_text("@@note@@\n")
    with Server(folder / "server", model, "--served-model-name=granite", "--dtype=float32", small=False) as server:
        server.ready()
        options = {"cwd": folder, "env": {"PATH": os.environ["PATH"], "HOME": str(folder)} | NO_TELEMETRY}

        [config] = blocks("toml", server)
        (folder / ".codex").mkdir()
        # A token here is a byte, so the prompt is longer than Codex thinks.
        (folder / ".codex" / "config.toml").write_text(CODEX_OFFLINE + config.replace("32768", "131072"))
        assert finishes_task(
            "codex", server, [programs / "codex", "exec", "--skip-git-repo-check", "@@codex@@"], **options
        )

        exports = blocks("sh", server)[-1]
        assert finishes_task(
            "claude", server, ["bash", "-ec", f"{exports}{programs / 'claude'} -p @@claude@@"], **options
        )


def main(programs, *models):
    with tempfile.TemporaryDirectory() as folder:
        run_coding_agents(Path(programs), Path(folder))
    for model in models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            run_sdks(model, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
