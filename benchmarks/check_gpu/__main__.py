"""Checks that jaxserve is right on this machine's GPU, and measures it beside the hardware's limits."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from check_gpu import ROOT, wheels
from check_gpu.report import Report
from check_gpu.schedule import GROUPS, STAGES
from jaxserve_sharding.gpus import GPUS


def parse_arguments() -> argparse.Namespace:
    lines = ["Each of these commands takes less than ten minutes. Without --stage, all of them run."]
    for group in GROUPS:
        lines.append(f"\n  scripts/check-gpu --out DIR --stage {' '.join(stage.name for stage in group)}")
        lines += [f"    {stage.name:<18}{stage.seconds:>4} s  {stage.about}" for stage in group]
    parser = argparse.ArgumentParser(
        "scripts/check-gpu",
        description=__doc__,
        epilog="\n".join(lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, help="folder for report.json, report.md and log.txt")
    add("--stage", metavar="NAME", nargs="+", action="extend", choices=STAGES, help="the stages to run (default: all)")
    add("--device", choices=["cuda", "cpu"], help="cpu runs the same code at toy size, to test the check itself")
    add("--time-limit", metavar="SECONDS", type=float, help="for each stage, in place of its own")
    add("--gpu", metavar="NAME", choices=GPUS, help=f"whose limits to show, if this GPU is none of {', '.join(GPUS)}")
    add("--wheels", metavar="DIR", type=Path, default=ROOT / ".wheels", help="default: .wheels in the checkout")
    add(
        "--download-wheels",
        metavar="PYTHON_VERSION",
        nargs="?",
        const="3.12",
        help="only download what an offline machine with this Python (default: 3.12) is likely to lack",
    )
    arguments = parser.parse_args()
    if not (arguments.out or arguments.download_wheels):
        parser.error("--out is required")
    if arguments.time_limit is not None and not arguments.time_limit > 0:
        parser.error("--time-limit must be more than 0")
    return arguments


def refuse(problem: str, fix: str) -> NoReturn:
    print(f"error: {problem}.\n  try: {fix}", file=sys.stderr)
    sys.exit(2)


def open_report(folder: Path) -> Report:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").touch()
        return Report(folder)
    except OSError as error:
        refuse(f"--out {folder} cannot be written ({error.strerror})", "another folder")
    except (ValueError, KeyError, TypeError, AttributeError):
        refuse(f"{folder / 'report.json'} is not a report of this command", "another folder for --out")


def run_stages(arguments: argparse.Namespace) -> int:
    if missing := wheels.missing_modules():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        fix = f"scripts/setup; or where there is a network, scripts/check-gpu --download-wheels {version}"
        refuse(f"{sys.executable} lacks {', '.join(missing)}", f"{fix}, and bring {arguments.wheels.name} along")

    from check_gpu.runner import StageRunner  # These need the packages that may have come as wheels.
    from jaxserve.supervisor.environment import has_nvidia_gpu

    if not arguments.device and not has_nvidia_gpu():
        refuse("this machine has no NVIDIA GPU", "--device cpu, which runs the stages at toy size")
    report = open_report(arguments.out)
    runner = StageRunner(report, arguments.out / "log.txt", arguments.device or "cuda", arguments.gpu)
    chosen = [stage for stage in STAGES.values() if stage.name in (arguments.stage or STAGES)]
    results = [runner.run(stage, arguments.time_limit or stage.seconds) for stage in chosen]

    failed = [result.name for result in results if not result.ok]
    print(f"Failed: {', '.join(failed)}." if failed else "Every stage passed.", f"The report is in {arguments.out}.")
    return 1 if failed else 0


def main() -> int:
    arguments = parse_arguments()
    if arguments.download_wheels:
        if wheels.download(arguments.wheels, arguments.download_wheels):
            refuse("pip could not download the wheels", "mend the cause above")
        print(f"The wheels are in {arguments.wheels}. Copy that folder with the checkout.")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as unpacked:
        wheels.unpack_missing(arguments.wheels, Path(unpacked))
        try:
            return run_stages(arguments)
        except KeyboardInterrupt:
            return 130


sys.exit(main())
