"""`scripts/check-gpu` as users run it, on a CPU at toy size. Faults are put in by a `sitecustomize`."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import alive, environment, until

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-gpu"

# Starts a child, as the stage with a server does, and then never ends.
HANGS = """
    import os, pathlib, subprocess, time
    child = subprocess.Popen(["sleep", "600"])
    def hang(check):
        check.record("before the hang", report.Figure(1.0))
        pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)
    from check_gpu import report
    from check_gpu.stages import machine
    machine.doctor = hang
"""


def in_stages(folder, **code_by_stage):
    """The environment in which each of these stages first runs some code."""
    lines = ["import sys"]
    for stage, code in code_by_stage.items():
        lines.append(f"if sys.orig_argv[3:5] == ['check_gpu.check', {stage!r}]:")
        lines.append(textwrap.indent(textwrap.dedent(code), "    "))
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": str(folder)}


def start(*arguments, env=None):
    env = environment({"PYTHON": sys.executable} | (env or {}))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([SCRIPT, *map(str, arguments)], env=env, cwd="/", **pipes)


def check_gpu(*arguments, env=None):
    process = start(*arguments, env=env)
    output, _ = process.communicate()
    return process.returncode, output


def stages_in(folder):
    return {stage["name"]: stage for stage in json.loads((folder / "report.json").read_text())["stages"]}


def listed_commands():
    """From --help: for each command, its stages and their time limits."""
    groups = check_gpu("--help")[1].split("--out DIR --stage")[1:]
    return [dict(re.findall(r"^    (\S+) +(\d+) s ", group, re.MULTILINE)) for group in groups]


def test_each_listed_command_ends_within_ten_minutes_even_if_all_its_stages_hang():
    commands = listed_commands()
    assert len(commands) > 1
    for limits in commands:
        assert 0 < sum(int(seconds) + 11 for seconds in limits.values()) < 590  # With the wait for a killed stage.


@pytest.mark.slow
def test_every_stage_passes_with_no_network_and_no_package_that_only_tests_use(tmp_path):
    absent = "import sys; sys.modules.update(dict.fromkeys(['pytest', 'openai', 'hypothesis', 'huggingface_hub']))"
    (tmp_path / "sitecustomize.py").write_text(absent)
    status, output = check_gpu("--device=cpu", "--gpu=h100", "--out", tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert status == 0, output
    stages = stages_in(tmp_path)
    assert [*stages] == [name for limits in listed_commands() for name in limits]
    assert all(stage["ok"] and stage["seconds"] > 0 and stage["figures"] for stage in stages.values())

    decode, prefill = stages["attention-speed"]["figures"].values()
    assert (decode["limit"], prefill["limit"]) == (3352, 989) and decode["beside"]["xla"] > 0
    assert any(re.search(r"top-p: \d+ x ", name) for name in stages["step"]["figures"])
    assert stages["serve"]["figures"]["streams that finished on the next engine after a kill"]["value"] == "8 of 8"
    assert stages["recovery"]["figures"]["it loaded from the host cache"]["value"] > 0
    rows = [line for line in output.splitlines() if line.startswith("|")]
    assert rows == [line for line in (tmp_path / "report.md").read_text().splitlines() if line.startswith("|")]


@pytest.mark.slow
def test_a_stage_that_hangs_or_crashes_loses_only_itself_and_a_later_command_adds_to_the_report(tmp_path):
    env = in_stages(tmp_path, doctor=HANGS, attention="import os; os.abort()")
    status, output = check_gpu(
        "--device=cpu", "--out", tmp_path, "--stage", "attention", "doctor", "--time-limit=5", env=env
    )
    assert status == 1 and "Failed: doctor, attention." in output
    assert "in hang" in output, "the log shows where the stage stood"
    assert not any(map(alive, (tmp_path / "pids").read_text().split()))

    assert check_gpu("--device=cpu", "--out", tmp_path, "--stage", "attention-shapes", env=env)[0] == 0
    hung, crashed, last = stages_in(tmp_path).values()
    assert (hung["ok"], crashed["ok"], last["ok"]) == (False, False, True)
    assert "time limit of 5 s" in hung["error"] and [*hung["figures"]] == ["before the hang"]
    assert "signal 6" in crashed["error"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_command_that_is_killed_leaves_a_true_report_and_no_process(tmp_path, stop):
    with start("--device=cpu", "--out", tmp_path, env=in_stages(tmp_path, doctor=HANGS)) as process:
        pids = until(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text()).split()
        until(lambda: stages_in(tmp_path)["doctor"]["figures"])
        os.kill(process.pid, stop)
    until(lambda: not any(map(alive, pids)))
    [stage] = stages_in(tmp_path).values()
    assert not stage["ok"] and stage["error"] == "it did not finish"


WRONG_PAGE = """
    from jaxserve_kernels.attention import check
    run = check.run_layer
    check.run_layer = lambda attention, arrays, window: run(attention, arrays._replace(pool=arrays.pool[::-1]), window)
"""
IGNORES_TOP_P = """
    from jaxserve.engine.runner import program_cache
    from jaxserve.engine.runner.programs import sampler
    from check_gpu.stages import tokens
    program_cache._find_folder = lambda: None
    sampler.kept_tokens = lambda probs, options, search: probs > 0
    del tokens._PLAIN[1:]
"""


@pytest.mark.slow
def test_a_wrong_kernel_or_sampler_fails_its_stage(tmp_path):
    env = in_stages(tmp_path, attention=WRONG_PAGE, tokens=IGNORES_TOP_P)
    assert check_gpu("--device=cpu", "--out", tmp_path, "--stage", "attention", "tokens", env=env)[0] == 1
    for stage in stages_in(tmp_path).values():
        assert not any(figure["ok"] for figure in stage["figures"].values()), stage
        assert len(stage["figures"]) > 1 and "of its checks failed" in stage["error"]


def test_a_mistake_is_refused_with_its_fix(tmp_path):
    (tmp_path / "report.json").write_text("[]")
    for arguments, env, words in [
        (["--out", tmp_path], {"CUDA_VISIBLE_DEVICES": ""}, "--device cpu"),
        (["--out", tmp_path, "--device=cpu"], {}, "is not a report of this command"),
        (["--out", tmp_path, "--stage", "token"], {}, "tokens"),
        (["--out", tmp_path], {"PYTHON": "no-such-python"}, "PYTHON="),
        ([], {}, "--out is required"),
    ]:
        status, output = check_gpu(*arguments, env=env)
        assert status == 2 and words in output and "Traceback" not in output


def test_wheels_supply_only_what_the_interpreter_lacks(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    for project, tag in (("msgspec", "py3-none-any"), ("llguidance", "cp39-cp39-manylinux2014_x86_64")):
        with zipfile.ZipFile(tmp_path / f"{project}-1.0-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{project}/__init__.py", "raise SystemExit('the wheel was imported')")
    arguments = "--wheels", tmp_path, "--out", tmp_path
    status, output = check_gpu(*arguments, env={"PYTHON": str(tmp_path / "bare/bin/python")})
    assert status == 2 and "--download-wheels" in output and "llguidance" in output and "msgspec" not in output
    assert "has no NVIDIA GPU" in check_gpu(*arguments, env={"CUDA_VISIBLE_DEVICES": ""})[1]
