"""`doctor`, and `serve` on a GPU machine that is played by a stand-in driver and CPU devices."""

import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.checkpoints import CHECKPOINTS, copy, expected
from tests.support.servers import in_engine, jaxserve, until

CASE, TINY = expected("llama3-tiny")["cases"][0], CHECKPOINTS / "llama3-tiny"
FREE = "--port=0", "--grpc-port=0"

PLUGIN = f"""
    from jaxserve.doctor import machine
    names = "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda12-pjrt"
    machine._package_versions = lambda: dict.fromkeys(names, {importlib.metadata.version("jax")!r})
"""
# The engine is told to use CUDA, and uses two CPU devices. `unsafe` is true while XLA's own all-reduce is allowed.
CPUS_FOR_GPUS = """
    import os
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    from jaxserve.engine.devices import open as devices
    from jaxserve.engine.runner.programs import xla_options
    def options(config, real=xla_options.compiler_options):
        global unsafe
        unsafe = "xla_gpu_unsupported_use_all_reduce_one_shot_kernel" not in real(config)
        return {}
    xla_options.compiler_options = options
    devices.open_devices = lambda _: devices.jax.devices()
"""
ALL_REDUCE_CRASHES = f"""{CPUS_FOR_GPUS}
    from jaxserve.engine.devices import collectives
    def crash(mesh, dtype, options, notify, real=collectives.check_all_reduce):
        real(mesh, dtype, options, notify)
        if unsafe: os.kill(os.getpid(), 11)
    collectives.check_all_reduce = crash
"""
# As XLA does, a program captures its graph on its second call. That fails for the sampler, unless graphs are off.
CAPTURE_FAILS = f"""{CPUS_FOR_GPUS}
    import dataclasses, itertools
    from jaxserve.engine.runner.model_runner import ModelRunner
    from jaxserve.planning import advice
    def plan_limits(*arguments, real=advice.plan_limits, **options):
        limits, budgets = real(*arguments, **options)
        return dataclasses.replace(limits, gpu=True), budgets
    def sample(*arguments, real=ModelRunner._run_sample, calls=itertools.count(1)):
        if unsafe and next(calls) == 2: raise RuntimeError("INTERNAL: Failed to instantiate CUDA graph")
        return real(*arguments)
    advice.plan_limits, ModelRunner._run_sample = plan_limits, sample
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in driver needs a C compiler")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).parents[1] / "support" / "libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def doctor(*arguments, **options):
    done = jaxserve("doctor", *FREE, *arguments, "--json", **options)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    assert all(check["fix"] for check in report["checks"] if check["status"] in ("warn", "fail"))
    return report["ok"], {check["check"]: check for check in report["checks"]}


def test_a_healthy_machine_passes_with_real_work_on_its_devices():
    ok, checks = doctor(TINY, "--device=cpu", "-tp", 2)
    assert ok and {"checkpoint", "fit", "product", "collective", "kernel"} <= checks.keys()


def test_a_taken_port_a_cut_off_shard_and_a_broken_install_are_all_found_in_one_run(server, tmp_path):
    shard = next(copy("llama3-tiny", tmp_path).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    broken = in_engine(tmp_path / "site", "sys.modules['jaxserve.engine.main'] = None")
    done = jaxserve(
        "doctor", shard.parent, "--device=cpu", *FREE, "--grpc-port", server.address.split(":")[1], env=broken
    )
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert done.returncode == 1 and done.stdout.count("try: ") == len(failures) == 3
    for line, words in zip(failures, ["(--grpc-port) is in use", shard.name, "could not import"], strict=True):
        assert words in line


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("mistral-tiny-gptq", "--linear-backend=pallas"),
        pytest.param("llama3-tiny", "--attention-backend=pallas", marks=pytest.mark.slow),
        pytest.param("llama3-tiny", "--linear-backend=native --dtype=float16", marks=pytest.mark.slow),
    ],
)
def test_doctor_fails_a_kernel_that_serve_refuses_in_the_same_words(model, flags):
    arguments = CHECKPOINTS / model, "--device=cpu", *flags.split()
    ok, checks = doctor(*arguments)
    refusal = jaxserve("serve", *FREE, *arguments)
    assert not ok and refusal.returncode == 2 and "cannot serve" in checks["devices"]["detail"]
    assert refusal.stderr.endswith(f"error: {checks['devices']['detail']}.\n  try: {checks['devices']['fix']}\n")


def test_doctor_says_why_a_slower_kernel_would_serve():
    ok, checks = doctor("--device=cpu", env={"CXX": "no-such-compiler"})
    assert ok and checks["kernel"]["detail"].startswith("xla attention") and "install g++" in checks["kernel"]["detail"]


@pytest.mark.parametrize(("status", "words"), [("803", "SYSTEM_DRIVER_MISMATCH"), ("crash", "status -6")])
def test_a_faulty_driver_is_named_and_takes_nothing_down(driver, status, words):
    ok, checks = doctor("--device=cuda", env=driver | {"FAKE_INIT": status})
    assert not ok and words in checks["driver"]["detail"] and checks["devices"]["status"] == "skip"


@pytest.mark.slow
def test_a_crash_in_the_all_reduce_on_two_h100s_is_found_with_the_flags_that_avoid_it(driver, tmp_path):
    ok, checks = doctor("--device=cuda", "-tp", 2, env=driver | in_engine(tmp_path, ALL_REDUCE_CRASHES, PLUGIN))
    assert (
        checks["gpus"]["detail"]
        == "2 x NVIDIA H100 80GB HBM3, compute capability 9.0; jaxserve plan knows it as --gpu h100"
    )
    assert checks["gpu memory"]["detail"] == "GPU 0 has 79.0 GiB free of 80.0 GiB"
    assert (checks["driver"]["status"], checks["peer access"]["status"]) == ("warn", "ok")
    assert not ok and "checking the all-reduce, the engine was killed by SIGSEGV" in checks["devices"]["detail"]
    assert checks["devices"]["fix"].endswith("--disable-custom-all-reduce, which pass here")


def test_too_few_gpus_for_the_replicas_are_found_before_the_checkpoint_is_looked_for(driver, tmp_path):
    env = driver | in_engine(tmp_path, "pass", PLUGIN)
    done = jaxserve("serve", tmp_path / "absent", *FREE, "--device=cuda", "-dp", 3, env=env)
    assert done.returncode == 2
    assert (
        "error: -dp 3 -tp 1 -pp 1 takes 3 GPUs, but only 2 are visible.\n  try: --data-parallel-size 2" in done.stderr
    )


def test_serve_runs_the_cheap_checks_itself(driver, tmp_path):
    env = driver | in_engine(tmp_path, "pass", PLUGIN)
    done = jaxserve("serve", TINY, *FREE, "--device=cuda", "--gpu-memory-utilization=1", env=env)
    assert done.returncode == 2 and done.stderr.splitlines()[1].startswith(
        "error: GPU 0 has 79.0 GiB free of 80.0 GiB, but"
    )


@pytest.mark.slow
def test_a_gpu_engine_that_crashes_while_starting_is_followed_by_one_in_safe_mode(serve, driver):
    server = serve(
        "llama3-tiny", "--device=cuda", "-tp", 2, env=driver, engine_code=ALL_REDUCE_CRASHES, server_code=PLUGIN
    )
    assert server.ready().client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
    assert "ERROR SAFE MODE" in server.log and "driver 545" in server.log
    assert server.metrics()["jaxserve:safe_mode"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_limits", "phase"), [(True, "running the first steps"), (False, "serving")])
def test_one_failure_to_capture_a_graph_brings_safe_mode(serve, driver, gpu_limits, phase):
    """With a CPU's limits the warm-up is too short to meet the failure, which then comes in service."""
    code = CAPTURE_FAILS.replace("gpu=True", f"gpu={gpu_limits}")
    server = serve("llama3-tiny", "--device=cuda", env=driver, engine_code=code, server_code=PLUGIN).ready()
    assert server.metrics()["jaxserve:safe_mode"] == gpu_limits
    assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
    assert f"while {phase}, the engine exited with status 1: a CUDA graph could not be captured" in server.log
    assert server.metrics()["jaxserve:safe_mode"] == server.metrics()["jaxserve:engine_deaths_total"] == 1


@pytest.mark.slow
def test_a_crash_in_safe_mode_too_ends_the_start(serve, driver):
    always = ALL_REDUCE_CRASHES.replace("if unsafe", "if True")
    server = serve("llama3-tiny", "--device=cuda", "-tp", 2, env=driver, engine_code=always, server_code=PLUGIN)
    assert server.process.wait(120) == 1 and server.log.count("SAFE MODE") == 1
    assert "a collective between the devices failed" in server.log.splitlines()[-2]


@pytest.mark.slow
def test_the_third_crash_in_service_brings_safe_mode(serve, driver):
    server = serve("llama3-tiny", "--device=cuda", env=driver, engine_code=CPUS_FOR_GPUS, server_code=PLUGIN).ready()
    for safe in (0, 0, 1):
        os.kill(old := server.engine_pid, signal.SIGSEGV)
        until(lambda old=old: server.engine_pid != old)
        assert server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).token_ids == CASE["token_ids"]
        assert server.metrics()["jaxserve:safe_mode"] == safe
