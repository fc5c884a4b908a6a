"""Writes a model as a self-contained Orbax checkpoint that loads on any mesh."""

import argparse
import os
import shlex
import signal
import time
from pathlib import Path

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.open import expected_tensors
from jaxserve.checkpoint.orbax import convert
from jaxserve.config.settings import SETTINGS, Config, flag, parse_settings
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.ipc.messages import Progress
from jaxserve.supervisor.progress import StartupProgress
from jaxserve_sharding.memory import format_bytes

_SETTINGS = ("revision", "download_dir", "tokenizer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SETTINGS["model"].metadata["about"])
    parser.add_argument("out", metavar="OUT", help="folder to make")
    for name in _SETTINGS:
        parser.add_argument(flag(name), help=SETTINGS[name].metadata["about"])


def run(arguments: argparse.Namespace) -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax starts JAX, which would take the memory of every GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what was half written is removed.
    config = Config(**parse_settings({name: getattr(arguments, name) for name in ("model", *_SETTINGS)}, flag))
    out, began = Path(arguments.out).expanduser().resolve(), time.monotonic()
    convert.check_destination(out)
    model = open_model(config)
    assert model.tensors
    needed = expected_tensors(model.model_config, model.tensors)
    # With every index, also one that shows there to be no order.
    names = [name for name in model.tensors.headers if name in needed or name.endswith("g_idx")]
    files = {name: model.folder / name for name in hub.CONFIG_FILES}
    files |= {name: model.tokenizer_folder / name for name in hub.TOKENIZER_FILES}
    with StartupProgress("preparing") as stages:
        size = convert.write(
            out,
            model.tensors,
            names,
            {name: path for name, path in files.items() if path.exists()},
            lambda done, total: stages.show(Progress(f"writing {total >> 20} MiB of weights", done >> 20, total >> 20)),
        )
    print(f"Wrote {format_bytes(size)} of weights in {time.monotonic() - began:.0f} s. To serve them:")
    print(f"  jaxserve serve {shlex.quote(str(out))}")
    return 0
