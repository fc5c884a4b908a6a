"""Logs what an engine has loaded, once it is ready."""

import logging

from jaxserve.config.settings import Config
from jaxserve.ipc.messages import Ready
from jaxserve.models.model_config import ModelConfig
from jaxserve_sharding.byte_sizes import format_bytes

log = logging.getLogger("jaxserve")


def log_summary(ready: Ready, config: Config, model: ModelConfig, pid: int, phase_seconds: dict[str, float]) -> None:
    """Logs the engine's devices, its memory, and how long each phase of its start-up took."""
    devices = f"{ready.devices} x {ready.device}"
    if config.pipeline_parallel_size > 1:
        devices += f" in {config.pipeline_parallel_size} stages"
    if config.nnodes > 1:
        devices += f" on {config.nnodes} hosts"
    engine = f"{devices}, {ready.dtype}, {ready.attention_backend} attention"
    log.info("engine ready (pid %d): %s", pid, engine, extra={"fields": {"event": "engine_ready", "pid": pid}})
    if ready.quantization:
        log.info("the weights are quantised: %s", ready.quantization)
    if ready.kv_quantization:
        log.info("the KV cache is quantised: %s", ready.kv_quantization)
    if model.draft:
        log.info("%s proposes up to %d tokens a step", _describe_draft(config, model.draft), config.max_drafts)
    log.info(
        "each device holds %s of weights and %s of KV: %d tokens in all, at most %d a request",
        format_bytes(ready.weight_bytes),
        format_bytes(ready.kv_bytes),
        ready.kv_tokens,
        ready.max_model_len,
    )
    if ready.num_states:
        size = format_bytes(ready.state_bytes)
        log.info("it also holds %s for %d recurrent states, of requests and of cached prefixes", size, ready.num_states)
    timings = [f"{seconds:.1f} s {phase}" for phase, seconds in phase_seconds.items() if seconds >= 0.05]
    log.info("took %s", ", ".join(timings))


def _describe_draft(config: Config, draft: ModelConfig) -> str:
    kind = "EAGLE-3 head" if draft.spec.eagle else "draft model"
    text = f"the {kind} {config.draft_name}"
    if draft.weight_format.quantization:
        text += f" ({draft.weight_format.quantization})"
    return text
