"""Runs a file of requests in OpenAI's batch format, and goes on where an earlier run stopped."""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import signal
import sqlite3
import time

from jaxserve.batch.identity import identify_job
from jaxserve.batch.input_file import InputFile, open_input
from jaxserve.batch.job import BatchJob
from jaxserve.batch.output_file import OutputFile, open_output
from jaxserve.batch.scratch import Scratch
from jaxserve.cli.flags import add_flags, config_from
from jaxserve.config.settings import SETTINGS, Config, flag
from jaxserve.errors import StartupError
from jaxserve.frontend.frontend import Frontend
from jaxserve.frontend.reporting import log_setup
from jaxserve.open_files import allow_many_open_files
from jaxserve.planning.memory import wanted_slots
from jaxserve_client.errors import JaxserveError, UnavailableError

_EXIT_SIGTERM = 143  # As a shell reports that signal.
_LINES_PER_SLOT = 2

_NO_METRICS = "leave it out: run-batch opens no port, and logs its throughput"
_HINTS = {"--enable-metrics": _NO_METRICS, "--url": _NO_METRICS, "": "-i INPUT -o OUTPUT"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group("job")
    job.add_argument("-i", "--input-file", metavar="FILE", required=True, help="JSONL file of requests; - is stdin")
    job.add_argument("-o", "--output-file", metavar="FILE", required=True, help="JSONL file of results, in order")
    job.add_argument("--output-tmp-dir", metavar="DIR", help="folder for temporary files (default: TMPDIR)")
    job.add_argument(
        "--max-inflight",
        metavar="N",
        type=int,
        help="maximum lines that run or wait at once (default: twice --max-num-seqs for each replica)",
    )
    add_flags(parser, shown={setting.metadata["group"] for setting in SETTINGS.values()} - {"listening"})
    parser.usage = "%(prog)s MODEL -i FILE -o FILE [flags]"
    parser.set_defaults(hints=_HINTS)


def run(arguments: argparse.Namespace) -> int:
    allow_many_open_files()
    _check_arguments(arguments)
    with log_setup.holding_records():
        config = _job_config(arguments)
        log_setup.configure_process(config.log_level, config.log_format)
    try:
        with open_input(arguments.input_file, arguments.output_tmp_dir) as input_file:
            input_file.require_usable_request(_served_names(config))
            identity = identify_job(input_file.digest, config)
            with open_output(arguments.output_file, input_file, identity) as output:
                return _finish_job(config, arguments, input_file, output)
    except (OSError, sqlite3.OperationalError) as error:
        fix = "the same command again, once the disks of the output and of temporary files have room"
        raise JaxserveError(f"the job cannot read or write a file: {error}.\n  try: {fix}") from None


def _check_arguments(arguments: argparse.Namespace) -> None:
    for name, setting in SETTINGS.items():
        if setting.metadata["group"] == "listening" and getattr(arguments, name) is not None:
            raise StartupError(f"run-batch listens on nothing, so {flag(name)} has no use", "leave it out")
    for path in (arguments.input_file, arguments.output_file):
        if "://" in path:
            raise StartupError("run-batch reads and writes local files, and no URL", "a path for both -i and -o")
    if arguments.max_inflight is not None and arguments.max_inflight < 1:
        raise StartupError(f"--max-inflight cannot be {arguments.max_inflight}", "a whole number of at least 1")
    folder = arguments.output_tmp_dir
    if folder and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise StartupError(f"--output-tmp-dir {folder} is not a writable folder", "one that is, or leave it out")


def _job_config(arguments: argparse.Namespace) -> Config:
    """A key in the environment or a config file is for servers. Requests are logged only if a setting asks for it."""
    config = config_from(arguments, disable_log_requests=True)
    return dataclasses.replace(config, api_key=())


def _served_names(config: Config) -> list[str]:
    adapter_names = [module.partition("=")[0] for module in config.lora_modules]
    return [*config.model_names, *adapter_names]


def _finish_job(config: Config, arguments: argparse.Namespace, input_file: InputFile, output: OutputFile) -> int:
    """Runs the lines that are left, if any are, and prints the summary."""
    num_done_before = output.num_results
    start_time = time.monotonic()
    try:
        if num_done_before < input_file.num_lines:
            asyncio.run(_run_lines(config, arguments, input_file, output))
    except asyncio.CancelledError:
        return _EXIT_SIGTERM
    finally:
        if output.num_results or not input_file.num_lines:
            print(_summary(output, input_file.num_lines, num_done_before, time.monotonic() - start_time))
    return 0


async def _run_lines(config: Config, arguments: argparse.Namespace, input_file: InputFile, output: OutputFile) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    num_slots = wanted_slots(config, gpu=True) * config.data_parallel_size  # A CPU has no more than a GPU.
    max_open_lines = arguments.max_inflight or _LINES_PER_SLOT * num_slots
    frontend = Frontend(config, waits_for_room=True)
    try:
        await frontend.start()
        with contextlib.closing(Scratch(arguments.output_tmp_dir)) as scratch:
            await BatchJob(frontend, input_file, output, scratch, max_open_lines).run()
    except UnavailableError as error:
        raise frontend.failure or error from None
    finally:
        await frontend.close()
        await frontend.reporter.close()


def _summary(output: OutputFile, total: int, num_done_before: int, seconds: float) -> str:
    num_succeeded = output.num_results - output.num_failed
    counts = f"{num_succeeded} succeeded and {output.num_failed} failed"
    summary = f"{output.path} has {output.num_results} of {total} results: {counts}."
    if num_done_before == total:
        return f"{summary} Nothing was left to do."
    summary += f" This run wrote {output.num_results - num_done_before} in {seconds:.1f} s."
    if output.num_results < total:
        summary += " Run the same command again to go on."
    return summary
