"""The settings of a server. Flags, config files and the keywords of `LLM` all come from this one list."""

import dataclasses
import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve import values
from jaxserve.errors import StartupError


def _setting(group: str, default: Any, parse: Callable[[Any], Any], about: str, *, short: str | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"group": group, "parse": parse, "about": about, "short": short})


@dataclass(frozen=True)
class Config:
    host: str = _setting("listening", "127.0.0.1", values.text, "address to listen on")
    port: int = _setting("listening", 8000, values.port, "HTTP port; 0 picks a free one")
    grpc_port: int = _setting("listening", 50051, values.port, "gRPC port; 0 picks a free one")

    model: str = _setting("model", "", values.text, "Hugging Face id, or a folder in that layout")
    revision: str | None = _setting("model", None, values.text, "branch, tag or commit of a Hugging Face id")
    tokenizer: str | None = _setting("model", None, values.text, "id or folder of a tokenizer other than the model's")
    tokenizer_mode: str = _setting(
        "model", "auto", values.Choice("auto", "slow"), "auto prefers tokenizer.json, slow prefers tokenizer.model"
    )
    chat_template: str | None = _setting("model", None, values.text, "Jinja file, or the template itself")
    served_model_name: tuple[str, ...] = _setting("model", (), values.names, "names to answer to, in place of MODEL")
    dtype: str = _setting(
        "model",
        "auto",
        values.Choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "type of weights, activations and KV",
    )
    max_model_len: int | None = _setting(
        "model", None, values.count, "most tokens in a prompt and its reply (default: the longest that fits)"
    )
    load_format: str = _setting(
        "model", "auto", values.Choice("auto", "dummy", safetensors="auto"), "dummy makes up weights, for benchmarks"
    )
    seed: int | None = _setting("model", None, values.integer, "fixes the seeds picked for requests that give none")

    device: str = _setting(
        "placement", "auto", values.Choice("auto", "cuda", "cpu"), "auto is cuda if the machine has an NVIDIA GPU"
    )
    tensor_parallel_size: int = _setting("placement", 1, values.count, "devices to split each layer over", short="-tp")

    gpu_memory_utilization: float = _setting("memory", 0.9, values.fraction, "share of each GPU's memory to take")
    kv_cache_memory_bytes: int | None = _setting("memory", None, values.size, "the KV pool's size on each device: 4GiB")
    block_size: int = _setting("memory", 16, values.count, "tokens in a page of the KV pool")
    num_gpu_blocks_override: int | None = _setting("memory", None, values.count, "the KV pool's size in pages")

    max_num_seqs: int | None = _setting(
        "scheduling", None, values.count, "most requests running at once (default: 256 on a GPU, 32 on a CPU)"
    )
    max_num_batched_tokens: int | None = _setting(
        "scheduling", None, values.count, "most tokens in one step (default: 8192 on a GPU, 512 on a CPU)"
    )
    enable_prefix_caching: bool = _setting("scheduling", True, values.switch, "reuse the KV of prompts' common starts")
    max_num_queued_reqs: int = _setting("scheduling", 4096, values.count, "most requests waiting and running")

    attention_backend: str = _setting(
        "kernels",
        "auto",
        values.Choice("auto", "xla", "pallas", "pallas-interpret"),
        "auto is pallas where it can run and passes its check, else xla",
    )

    step_timeout: float = _setting(
        "faults", 60.0, values.duration, "seconds after which a silent engine counts as hung"
    )
    shutdown_timeout: float = _setting("faults", 30.0, values.seconds, "seconds that open streams get after SIGTERM")

    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("no model was given", "jaxserve serve HuggingFaceTB/SmolLM2-135M-Instruct")
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise StartupError(
                "--kv-cache-memory-bytes and --num-gpu-blocks-override both size the KV pool", "give one"
            )

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)


SETTINGS = {setting.name: setting for setting in dataclasses.fields(Config)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_settings(given: Mapping[str, Any], describe: Callable[[str], str]) -> dict[str, Any]:
    """Checks and converts what a user gave. `describe` writes a setting's name as that user would know it."""
    parsed = {}
    for key, value in given.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in SETTINGS:
            close = difflib.get_close_matches(name.lower(), SETTINGS, n=1, cutoff=0.75)
            fix = describe(close[0]) if close else "jaxserve serve --help, which lists the settings"
            raise StartupError(f"{describe(name)} is not a setting", fix)
        if name in parsed:
            raise StartupError(f"{describe(name)} is given twice", "keep one")
        if value is not None:
            try:
                parsed[name] = SETTINGS[name].metadata["parse"](value)
            except values.Expected as expected:
                raise StartupError(f"{describe(name)} cannot be {value!r}", str(expected)) from None
    return parsed
