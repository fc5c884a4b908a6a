"""Opens the device, or a whole engine, inside a stage's own process."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from check_gpu.check import Check
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.draft import open_draft, with_resolved_method
from jaxserve.checkpoint.open import open_checked_tensors
from jaxserve.config.settings import Config
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.core import EngineCore
from jaxserve.engine.devices.open import open_mesh
from jaxserve.engine.devices.self_test import default_model
from jaxserve.engine.jax_hooks import check_compile_cache_entries
from jaxserve.engine.startup import start_engine
from jaxserve.ipc.messages import FromEngine, Progress, Ready, Start
from jaxserve.supervisor.shared_memory import SharedMemory
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.gpus import Gpu

# More than the largest step here needs. Giving the figure spares the compile that would measure it.
_WORKING_BYTES = 4 * 2**30


class Device(NamedTuple):
    target: KernelTarget
    dtype: str  # The 16-bit type that it serves in.
    pallas: str  # The name of the Pallas backend on it.
    limits: Gpu | None


def open_device(check: Check) -> Device:
    check_compile_cache_entries()  # An earlier stage may have been killed while it wrote one.
    config = Config(device=check.device, dtype="float16" if check.toy else "auto")
    config = dataclasses.replace(config, attention_backend="xla", linear_backend="xla")  # No native kernel is built.
    mesh, target, dtype = open_mesh(config, default_model().spec, _log)
    limits = check.limits_of(mesh.devices.flat[0].device_kind)
    if check.toy:
        return Device(target._replace(cores=2), dtype, "pallas-interpret", limits)
    return Device(target, dtype, "pallas", limits)


def open_engine(folder: Path, config: Config) -> tuple[EngineCore, Ready]:
    check_compile_cache_entries()
    model = read_model_config(folder, config)
    if config.load_format != "dummy":
        _, model = open_checked_tensors(folder, model)
    model, draft = open_draft(config, folder, model)
    config = with_resolved_method(config, model)
    start = Start(config, model, str(folder), {}, _WORKING_BYTES, draft_folder=str(draft.folder) if draft else "")
    host_cache = SharedMemory(config)
    return start_engine(start, _log, descriptors=[] if host_cache.descriptor is None else [host_cache.descriptor])


def always_drafting(folder: Path, num_drafts: int) -> SpeculativeConfig:
    """Left to itself, the engine would stop drafting with made-up weights, or with a tiny model."""
    return SpeculativeConfig(
        method="auto", model=str(folder), num_speculative_tokens=num_drafts, drafts_by_batch_size=((1, 1, num_drafts),)
    )


def _log(message: FromEngine) -> None:
    if not (isinstance(message, Progress) and message.done):
        print(message)
