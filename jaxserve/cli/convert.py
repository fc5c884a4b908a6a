"""Writes a model as a self-contained Orbax checkpoint that loads on any mesh."""

import argparse
import json
import os
import shlex
import signal
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.kv_scales import is_kv_scale
from jaxserve.checkpoint.open import needed_tensors
from jaxserve.checkpoint.orbax import convert
from jaxserve.checkpoint.overrides import read_with_overrides
from jaxserve.config.given import parse_settings
from jaxserve.config.settings import SETTINGS, flag
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.ipc.messages import Progress
from jaxserve.supervisor.progress import StartupProgress
from jaxserve_sharding.byte_sizes import format_bytes

_FLAGS = ("revision", "download_dir", "tokenizer", "hf_overrides")  # The settings of serve that say what the model is.
_MIB = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=SETTINGS["model"].metadata["help"])
    parser.add_argument("out", metavar="OUT", help="folder to create")
    for name in _FLAGS:
        parser.add_argument(flag(name), help=SETTINGS[name].metadata["help"])


def run(arguments: argparse.Namespace) -> int:
    os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax starts JAX, which would take the memory of every GPU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Like Ctrl-C, it then removes a half-written folder.
    raw_values = {name: getattr(arguments, name) for name in ("model", *_FLAGS)}
    config = parse_settings(raw_values, flag).to_config()
    out = Path(arguments.out).expanduser().resolve()
    start_time = time.monotonic()

    convert.check_destination(out)
    model = open_model(config)
    assert model.tensors
    needed = set(needed_tensors(model.model_config, model.tensors))
    # Every g_idx is kept. One that the model does not need still shows that its matrix has no activation order.
    # The scales for an fp8 KV cache are kept too, since a server may be asked for one later.
    tensor_names = []
    for name in model.tensors.headers:
        is_extra = name.endswith("g_idx") or is_kv_scale(name)
        if name in needed or (is_extra and not model.model_config.spec.ignores(name)):
            tensor_names.append(name)
    files = _existing_files(model.folder, hub.CONFIG_FILES)
    files |= _existing_files(model.tokenizer_folder, hub.TOKENIZER_FILES)

    with StartupProgress("preparing") as progress, tempfile.TemporaryDirectory() as scratch:
        if config.hf_overrides:  # They are written into the checkpoint, which then needs no flag.
            values = read_with_overrides(files["config.json"], config.hf_overrides)
            files["config.json"] = Path(scratch, "config.json")
            files["config.json"].write_text(json.dumps(values, indent=2))

        def show_progress(done_bytes: int, total_bytes: int) -> None:
            total_mib = total_bytes // _MIB
            progress.show(Progress(f"writing {total_mib} MiB of weights", done_bytes // _MIB, total_mib))

        num_bytes = convert.write(out, model.tensors, tensor_names, files, show_progress)
    seconds = time.monotonic() - start_time
    print(f"Wrote {format_bytes(num_bytes)} of weights in {seconds:.0f} s. To serve them:")
    print(f"  jaxserve serve {shlex.quote(str(out))}")
    return 0


def _existing_files(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    return {name: folder / name for name in names if (folder / name).exists()}
